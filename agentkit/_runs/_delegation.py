"""One agent calling another, inside the caller's run."""

from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._calls._state import Frame, Work
from agentkit._runs._options import RunOptions, narrow
from agentkit._runs._performance import Performance
from agentkit._values._error_codec import load_error
from agentkit._values._errors import DepthExceeded, UsageError
from agentkit._values._json import digest
from agentkit._values._result import Result
from agentkit._values._task import Task

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent

MAX_DEPTH = 32


async def delegate(
    caller: Frame, agent: "BaseAgent[Any]", task: Task[Any], options: RunOptions, *, review: bool
) -> Result[Any]:
    if options.get("run_id") is not None:
        raise UsageError(
            "Work inside a run is part of that run, and takes no run_id. "
            "For a run of its own, use `runtime.submit`."
        )
    run = caller._run
    journal = run.journal
    terms = caller._terms.copy()
    narrow(terms, options)
    terms.depth += 1
    key = caller._key(f"{agent.name}:{digest([task.prompt, task.data, task.capability])}")
    work = Work(agent, caller._work.trust, caller._work)
    frame = type(caller)(run, terms, work, key, caller._enclosing, caller._rechecks)
    performance = Performance(frame, task)

    if (record := journal.earlier.pop(key, None)) is not None:
        performance.frame._recount(journal.take_under(key))
        performance.data, performance.by = record["out"], record.get("by", agent.name)
        performance.error = load_error(record["error"]) if "error" in record else None
        work.lower_trust(record.get("trust", "trusted"))
    else:
        if journal.earlier:
            journal.open_scopes[key] = None
        agent._agentkit.delegations.add(performance)
        try:
            play = partial(_play, performance, options.get("timeout", agent.timeout))
            await (run.core.hosting(play) if agent.spawns and not run.core.host() else play())
        except BaseException:
            caller._work.lower_trust(work.trust)
            raise
        finally:
            journal.open_scopes.pop(key, None)
            agent._agentkit.delegations.remove(performance)
        journal.add(key, performance.outcome())
        agent._agentkit.count(performance.error is None, performance.duration)

    result = performance.result()
    if review and result.trust == "untrusted":
        result.trust = "verified"
    caller._work.lower_trust(result.trust)
    return result


async def _play(performance: Performance, timeout: float | None) -> None:
    frame = performance.frame
    if frame._terms.depth > MAX_DEPTH:
        performance.error = DepthExceeded(
            f"Delegation is more than {MAX_DEPTH} deep at agent {performance.by!r}. "
            "Do agents call each other in a cycle?"
        )
        return
    scope, backend = None, frame._run.backend
    if timeout is not None:
        deadline = backend.current_time() + timeout
        if deadline < backend.current_effective_deadline():
            scope = backend.create_cancel_scope(deadline=deadline)
    if frame._run.telemetry is None:
        await _finish(performance, scope, timeout)
        return
    operation = performance.operation(frame._run.telemetry)
    with operation:
        await _finish(performance, scope, timeout)
        performance.report(operation, "completed" if performance.error is None else "failed")


async def _finish(
    performance: Performance, scope: anyio.CancelScope | None, timeout: float | None
) -> None:
    await performance.play(scope, timeout, performance.frame._run.backend.current_time())
    if performance.frame._run.scope.cancel_called:
        # Whatever the agent returned or raised while unwinding is not its result.
        await checkpoint_if_cancelled()
