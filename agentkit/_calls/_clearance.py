"""The guards that decide whether a tool may run: validation, policy, budget and approval."""

from dataclasses import dataclass
from typing import Any

from agentkit._calls._questions import ask
from agentkit._guards._budget import remaining_in
from agentkit._guards._policy import Policy, matches
from agentkit._runs._failures import run_guard
from agentkit._runs._scope import Scope
from agentkit._tools._tool import Tool, function_of
from agentkit._values._errors import (
    AgentkitError,
    BudgetExceeded,
    InvalidArguments,
    Rejected,
)
from agentkit._values._json import digest, same_data
from agentkit._values._names import former_name


@dataclass(slots=True)
class ValidatedCall:
    """A tool call that has passed validation, policy and budget."""

    tool: Tool
    arguments: dict[str, Any]
    """The arguments as JSON data."""
    values: dict[str, Any]
    """The arguments as the objects that the tool's function takes."""


def validate_call(scope: Scope, tool: Tool, arguments: dict[str, Any]) -> ValidatedCall:
    """Check a call against the tool's parameters, and the scope's policies and budgets."""
    try:
        values = function_of(tool).parameters.validate(arguments)
    except AgentkitError:
        raise
    except Exception as error:
        why = f"a validator raised {type(error).__name__}"
        raise InvalidArguments(f"Invalid arguments for tool {tool.name!r}: {why}") from error
    for policy in scope.config.policies:
        name = name_for_policy(policy, tool)
        policy.check_call(name, arguments, trust=scope.state.trust)
        # Validation also decodes JSON that was sent as a string, which could hide a URL.
        if (repaired := function_of(tool).parameters.repair(arguments)) != arguments:
            policy.check_call(name, repaired, trust=scope.state.trust)
    if scope.config.budgets:
        remaining = remaining_in(scope.config.budgets)
        if remaining.tokens < 0 or remaining.usd < 0:
            raise BudgetExceeded(f"The budget is spent, so tool {tool.name!r} was not run.")
    return ValidatedCall(tool, arguments, values)


def name_for_policy(policy: Policy, tool: Tool) -> str:
    """Return the name by which a policy knows a tool. It may forbid or allow it by an alias."""
    if not tool.aliases:
        return tool.name
    names = (tool.name, *tool.aliases)
    forbidden = [name for name in names if matches(name, policy.forbidden_tools)]
    allowed = [name for name in names if matches(name, policy.allowed_tools or ())]
    return (*forbidden, *allowed, tool.name)[0]


def may_need_approval(scope: Scope, tool: Tool) -> bool:
    """Return False if it is clear at a glance that `get_approval` has nothing to do."""
    is_guarded = tool.approval or tool.sensitive or scope.config.policies
    return bool(is_guarded) or scope.run.journal.has_unreplayed


async def get_approval(
    scope: Scope, call: ValidatedCall, call_id: str, *, has_begun: bool
) -> ValidatedCall:
    """Get approval if the call needs it, and return it, or a new call if it was edited.

    Args:
        scope: The call's own scope.
        call: The call.
        call_id: The id that the call has in events.
        has_begun: An earlier attempt began the call, so it is too late to void the approval.

    Raises:
        Rejected: The answer was no.
    """
    tool, journal = call.tool, scope.run.journal
    names = (former_name(tool.name), *tool.aliases)
    keys = [f"{scope.path}/ask:{digest([name, call.arguments])}" for name in names]
    key = next(filter(journal.peek, keys), keys[0])
    # A question that was asked must be answered, even if the reason for it has gone since.
    asked = journal.peek(key)
    reason = "It was asked before." if asked else await _why_approval_is_needed(scope, call)
    if reason is None:
        return call
    decision = await ask(
        scope,
        key,
        "approval",
        reason,
        tool=tool.name,
        arguments=call.arguments,
        schema=tool.parameters,
        call_id=call_id,
    )
    if decision.action != "approve":
        why = f": {decision.reason}" if decision.reason else "."
        raise Rejected(f"The call to {tool.name!r} was rejected{why}")
    if decision.arguments is not None and not same_data(decision.arguments, call.arguments):
        try:
            call = validate_call(scope, tool, decision.arguments)
        except InvalidArguments as error:
            if asked and not same_data(
                asked["item"].get("schema") or tool.parameters, tool.parameters
            ):
                await scope.run.diverge(f"A call was approved, but can no longer be made. {error}")
            raise
    for recheck in () if has_begun else scope.config.rechecks:
        # If the store fails, that is no verdict, so the approval stands.
        await scope.run.suspend_on_outage(run_guard("A check before the approved call", recheck))
    return call


async def _why_approval_is_needed(scope: Scope, call: ValidatedCall) -> str | None:
    tool = call.tool
    if tool.sensitive and scope.state.trust == "untrusted":
        return f"Tool {tool.name!r} is sensitive, and the run has read untrusted content."
    for policy in scope.config.policies:
        if any(matches(name, policy.approval_tools) for name in (tool.name, *tool.aliases)):
            return f"Policy asks for approval of tool {tool.name!r}."
    is_needed = tool.approval
    if callable(is_needed):
        label = f"The approval rule of {tool.name!r}"
        is_needed = await run_guard(label, is_needed, call.values, scope.new_context())
    if is_needed and isinstance(is_needed, str):
        return is_needed
    return f"Tool {tool.name!r} needs approval." if is_needed else None
