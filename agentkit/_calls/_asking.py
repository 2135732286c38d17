"""Asking a person, and parking until the run can pause."""

import inspect
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import anyio
from anyio.lowlevel import checkpoint

from agentkit._calls._state import Frame
from agentkit._journal._questions import answer, find_question, open_question
from agentkit._values._errors import PolicyDenied, StoreError, UsageError
from agentkit._values._json import digest, load_dataclass, to_data
from agentkit._values._pending import Approver, Decision, Pending, PendingKind, load_pending
from agentkit._values._signal import Signal

_SETTLE_TURNS = 20  # turns of the event loop in which sibling tasks may begin their calls


async def ask(
    frame: Frame,
    key: str,
    kind: PendingKind,
    reason: str,
    *,
    tool: str | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Decision:
    """The answer from the journal, the store or the approver. With none, it never returns."""
    run, terms = frame._run, frame._terms
    record = run.journal.earlier.pop(key, {})
    if "decision" in record:
        return load_dataclass(Decision, record["decision"])
    if record:
        item = load_pending(record["item"])
    else:
        await run.admit(frame._path, f"ask about {tool or reason}")
        now = time.time()
        limits = [p.approval_timeout for p in terms.policies if p.approval_timeout is not None]
        item = Pending(
            id=digest([run.run_id, run.nonce, key]),
            kind=kind,
            run_id=run.root_id,
            agent=frame._work.agent.name,
            tool=tool,
            arguments=to_data(arguments or {}),
            reason=reason,
            created_at=now,
            expires_at=now + min(limits) if limits and kind != "in_doubt" else None,
            user_id=terms.user_id,
            tenant_id=terms.tenant_id,
        )
    decision = await decide(frame, key, item, stored=bool(record))
    return await park(frame, [item]) if decision is None else decision


async def decide(frame: Frame, key: str, item: Pending, *, stored: bool) -> Decision | None:
    """Record the item's answer if there is one, and otherwise see that it is listed."""
    run, approver = frame._run, frame._terms.approver
    store = run.core.store
    record = {"item": to_data(item)}
    run.active += 1
    try:
        known = await find_question(store, item.id) if stored else None
        decision = known.decision if known else None
        if decision is None and approver is not None and item.kind != "in_doubt":
            decision = await _consult(approver, load_pending(to_data(item)))
            if known is not None:
                with suppress(UsageError):  # a person was quicker, and that answer stands
                    await answer(store, item.id, decision)
                decision = (await find_question(store, item.id) or known).decision
        if decision is not None:
            run.journal.add(key, record | {"decision": to_data(decision)})
            return decision
        run.asked.append(item.id)
        await run.commit([] if known else [open_question(item)], (key, record))
        return None
    except StoreError as error:
        await run.abort(error, resumable=True)
    finally:
        run.leave()


async def _consult(approver: Approver, item: Pending) -> Decision:
    try:
        verdict = approver(item)
        if inspect.isawaitable(verdict):
            verdict = await verdict
    except Exception as error:
        raise PolicyDenied(f"The approver raised {type(error).__name__}.") from error
    decision = Decision(action="reject", at=time.time(), by="approver")
    if isinstance(verdict, Mapping):
        decision.action, decision.arguments = "approve", to_data(verdict)
    elif verdict is True:
        decision.action = "approve"
    elif verdict is not False:
        decision.reason = f"An approver returns True, False or arguments, not {verdict!r}."
    return decision


@contextmanager
def waiting(frame: Frame) -> Iterator[None]:
    """Meanwhile, the tool calls that `frame` is inside do not keep the run from pausing."""
    run = frame._run
    if run.parked is None:
        run.parked = Counter()
    run.parked.update(frame._enclosing)
    if run.changed is not None:
        run.changed.notify()
    try:
        yield
    finally:
        if frame._enclosing and not run.suspending:
            run.parked -= Counter(frame._enclosing)


async def park(frame: Frame, items: Sequence[Pending]) -> NoReturn:
    """Wait until no other call of the run is active, then unwind it."""
    run = frame._run
    run.pending += items
    changed = run.changed = run.changed or Signal()
    try:
        with waiting(frame):
            while True:
                while run.active > len(run.parked or ()):
                    await changed.wait()
                seen = run.activity
                for _ in range(_SETTLE_TURNS):
                    await checkpoint()
                if run.activity == seen and run.active <= len(run.parked or ()):
                    run.stop(None, resumable=True)
                    await anyio.sleep_forever()
    finally:
        if not run.suspending:
            run.pending = [item for item in run.pending if item not in items]
            run.withdrawn = [*run.withdrawn, *(item.id for item in items)]
