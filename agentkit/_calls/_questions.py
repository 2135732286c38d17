"""Asking a person, or the run's approver."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from agentkit._runs._failures import as_failure
from agentkit._runs._scope import Operation, Scope
from agentkit._runs._waiting import wait
from agentkit._storage._records import Record
from agentkit._values._clock import wall_time
from agentkit._values._errors import PolicyDenied, UsageError
from agentkit._values._json import digest, load_dataclass, to_data
from agentkit._values._pending import Approver, Decision, Pending, PendingKind, load_pending

_FOR_APPROVERS = ("approval", "escalation")


async def ask(
    scope: Scope,
    key: str,
    kind: PendingKind,
    reason: str,
    *,
    tool: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    schema: Mapping[str, Any] | None = None,
    call_id: str | None = None,
    undoing: Literal["call", "undo"] | None = None,
    enclosing_calls: Sequence[str] | None = None,
) -> Decision:
    """Return the answer from the journal, the store or the approver. With none, the run pauses."""
    run, config, now = scope.run, scope.config, scope.run.services.leases.clock.estimate()
    timeouts = [p.approval_timeout for p in config.policies if p.approval_timeout is not None]
    item = Pending(
        id=digest([run.id, run.started_at, key]),
        kind=kind,
        run_id=run.root_id,
        agent=scope.state.agent.name,
        tool=tool,
        arguments=to_data(arguments or {}),
        reason=reason,
        created_at=now,
        expires_at=now + min(timeouts) if timeouts and kind != "in_doubt" else None,
        user_id=config.user_id,
        tenant_id=config.tenant_id,
        schema=to_data(schema),
        call_id=call_id,
        session_id=config.session_id,
        undoing=undoing,
    )
    question = Question(scope, key, item)
    decision = await scope.perform(question)
    while decision is None:  # this ends only in a pause or a cancellation
        await wait(run, enclosing_calls or scope.enclosing_calls, (), [question.item])
    return decision


class Question(Operation[Decision | None]):
    """Looks for the answer to an item. If there is none yet, it lists the item and gives None.

    Args:
        scope: Where the question is asked.
        key: The key of its record.
        item: What to ask, unless an earlier attempt has asked already.
        is_relayed: The item is a child run's, so the store may already have it.
    """

    checks_replay_first = stored_at_once = False

    def __init__(self, scope: Scope, key: str, item: Pending, *, is_relayed: bool = False) -> None:
        super().__init__(scope, key)
        self.item = item
        self._is_relayed = is_relayed

    def has_outcome(self) -> bool:
        return "decision" in self.record or "error" in self.record

    async def execute(self) -> Record | None:
        run, approver = self.scope.run, self.scope.config.approver
        items = run.services.repository.pending_items
        stored: Pending | None = None
        if self.record:
            self.item = load_pending(self.record["item"])
        if self.record or self._is_relayed:
            stored = await run.suspend_on_outage(items.find(self.item.id))
        else:
            await run.admit(self.scope.path, f"ask about {self.item.tool or self.item.reason}")
        fields, decision = {"item": to_data(self.item)}, stored.decision if stored else None
        if decision is None and approver is not None and self.item.kind in _FOR_APPROVERS:
            decision = await _ask_approver(approver, load_pending(to_data(self.item)))
            if stored is not None:
                decision = await run.suspend_on_outage(self._store_answer(decision))
        if decision is not None:
            return fields | {"decision": to_data(decision)}
        run.note_question(self.item)
        await self.commit(fields, [] if stored else items.add(self.item))
        return None

    async def _store_answer(self, decision: Decision) -> Decision | None:
        """Answer a listed item, and return the answer that counts. A person may have been first."""
        items = self.scope.run.services.repository.pending_items
        with suppress(UsageError):
            await items.answer(self.item.id, decision, by_person=False)
        answered = await items.find(self.item.id)
        return None if answered is None else answered.decision

    def value(self) -> Decision | None:
        decision = self.record.get("decision")
        return None if decision is None else load_dataclass(Decision, to_data(decision))


async def _ask_approver(approver: Approver, item: Pending) -> Decision:
    try:
        verdict = approver(item)
        if inspect.isawaitable(verdict):
            verdict = await verdict
    except BaseException as raised:
        if as_failure(raised) is None:
            raise
        raise PolicyDenied(f"The approver raised {type(raised).__name__}.") from raised
    decision = Decision(action="reject", at=wall_time(), by="approver")
    if isinstance(verdict, Mapping):
        decision.action, decision.arguments = "approve", to_data(verdict)
    elif verdict is True:
        decision.action = "approve"
    elif verdict is not False:
        decision.reason = f"An approver returns True, False or arguments, not {verdict!r}."
    return decision
