"""Asking a tool's `reconcile` function what became of a call."""

import logging

from agentkit._calls._tool_function import call_hook, tool_output_as_data
from agentkit._calls._waits import delay_until
from agentkit._runs._scope import Scope
from agentkit._storage._records import Record
from agentkit._tools._tool import Tool
from agentkit._values._clock import has_come
from agentkit._values._errors import NotExecuted
from agentkit._values._json import new_id, to_data

log = logging.getLogger("agentkit")


async def reconcile(
    caller: Scope, tool: Tool, record: Record, key: str, *, has_ended: bool
) -> Record:
    """Find out what became of a call that is in doubt.

    Args:
        caller: The scope in which the function runs. The call's own may have stale records.
        tool: A tool that has a `reconcile` function.
        record: The call's record, with its idempotency `key` and the time it `began_at`.
        key: The key of the call in progress, which may let the run pause while this waits.
        has_ended: The attempt is known to have ended, so it cannot take effect later.

    Returns:
        The field `reconciled`, and `out` if the call was executed.
    """
    clock = caller.run.services.leases.clock
    certain_from = 0.0 if has_ended else record["began_at"] + tool.reconcile_after
    await caller.run.admit(caller.path, f"reconcile {tool.name}")
    while True:
        # The time is read first, since the attempt could take effect while the function runs.
        is_certain = has_come(certain_from, await caller.run.suspend_on_outage(clock.wall_time()))
        found = await _ask(caller, tool, record)
        if is_certain or found["reconciled"] != "not executed":
            return found
        calls = (*caller.enclosing_calls, key)
        await delay_until(caller, f"{key}/ctx.delay:{new_id()}", certain_from, calls)


async def _ask(caller: Scope, tool: Tool, record: Record) -> Record:
    assert tool.reconcile is not None
    scope = caller.aside(f"{caller.path}/ctx.reconcile:{new_id()}", idempotency_key=record["key"])
    arguments = to_data(record.get("used", record["args"]))
    with scope.span(f"reconcile {tool.name}", {"gen_ai.tool.name": tool.name}) as span:
        try:
            output = await call_hook(scope, tool, tool.reconcile, arguments)
            found = {"reconciled": "executed", "out": tool_output_as_data(tool, output)}
        except NotExecuted:
            found = {"reconciled": "not executed"}
        except Exception:
            if caller.run.suspending:
                raise
            log.exception("The reconcile function of tool %r raised", tool.name)
            found = {"reconciled": "failed"}
        span.set_attribute("agentkit.reconciled", found["reconciled"])
    return found
