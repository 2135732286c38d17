"""The links that decide whether a tool may run: validation, policy, approval and budget."""

import inspect
from dataclasses import dataclass
from typing import Any

from agentkit._calls._asking import ask
from agentkit._calls._state import Frame
from agentkit._guards._policy import matches
from agentkit._guards._reservation import room_in
from agentkit._tools._tool import Tool, function_of
from agentkit._values._errors import (
    AgentkitError,
    BudgetExceeded,
    InvalidArguments,
    PolicyDenied,
    Rejected,
    StoreError,
)
from agentkit._values._json import digest


@dataclass(slots=True)
class Cleared:
    """A call that may run: its arguments as JSON data, and as the values that the tool takes."""

    tool: Tool
    arguments: dict[str, Any]
    values: dict[str, Any]


def check(frame: Frame, tool: Tool, arguments: dict[str, Any]) -> Cleared:
    try:
        values = function_of(tool).parameters.validate(arguments)
    except AgentkitError:
        raise
    except Exception as error:
        why = f"a validator raised {type(error).__name__}"
        raise InvalidArguments(f"Invalid arguments for tool {tool.name!r}: {why}") from error
    for policy in frame._terms.policies:
        policy.check_call(tool.name, arguments, trust=frame._work.trust)
        if (repaired := function_of(tool).parameters.repair(arguments)) != arguments:
            policy.check_call(tool.name, repaired, trust=frame._work.trust)
    if frame._terms.budgets:
        room = room_in(frame._terms.budgets)
        if room.tokens < 0 or room.usd < 0:
            raise BudgetExceeded(f"The budget is spent, so tool {tool.name!r} was not run.")
    return Cleared(tool, arguments, values)


def may_need_approval(frame: Frame, tool: Tool) -> bool:
    return bool(
        tool.approval or tool.sensitive or frame._terms.policies or frame._run.journal.earlier
    )


async def approve(frame: Frame, call: Cleared, *, began: bool) -> Cleared:
    """Get approval if the call needs it. `frame` is the call's own scope."""
    name = call.tool.name
    key = f"{frame._path}/ask:{digest([name, call.arguments])}"
    # A question once asked must be answered, even if the reason for it has gone.
    reason = "asked before" if key in frame._run.journal.earlier else await _reason(frame, call)
    if reason is None:
        return call
    decision = await ask(frame, key, "approval", reason, tool=name, arguments=call.arguments)
    if decision.action != "approve":
        why = f": {decision.reason}" if decision.reason else "."
        raise Rejected(f"The call to {name!r} was rejected{why}")
    if decision.arguments is not None:
        call = check(frame, call.tool, decision.arguments)
    try:
        for recheck in () if began else frame._rechecks:
            await _guard("A check before the approved call", recheck)
    except StoreError as error:  # that is no verdict, so the approval stands
        await frame._run.abort(error, resumable=True)
    return call


async def _reason(frame: Frame, call: Cleared) -> str | None:
    tool = call.tool
    if tool.sensitive and frame._work.trust == "untrusted":
        return f"Tool {tool.name!r} is sensitive, and the run has read untrusted content."
    if any(matches(tool.name, policy.approval_tools) for policy in frame._terms.policies):
        return f"Policy asks for approval of tool {tool.name!r}."
    needed = tool.approval
    if callable(needed):
        needed = await _guard(f"The approval rule of {tool.name!r}", needed, call.values, frame)
    return f"Tool {tool.name!r} needs approval." if needed else None


async def _guard(label: str, function: Any, *args: object) -> Any:
    """A guard that raises denies."""
    try:
        verdict = function(*args)
        return await verdict if inspect.isawaitable(verdict) else verdict
    except AgentkitError:
        raise
    except Exception as error:
        raise PolicyDenied(f"{label} raised {type(error).__name__}.") from error
