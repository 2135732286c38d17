"""Questions that wait for a person, and their answers."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from agentkit._values._json import load_dataclass

PendingKind = Literal["approval", "in_doubt", "escalation", "external"]
"""Why a run needs a person. `Pending` describes each kind."""


@dataclass(slots=True, kw_only=True)
class Decision:
    """The answer to a pending item.

    `Context.ask` returns one, and an answered item has one in `Pending.decision`. A decision is
    false if the item was rejected, and true otherwise, so you can write `if await ctx.ask(...)`.

    Attributes:
        action: What was decided. `resolve` supplies the output of a call that was in doubt, or
            of an external tool.
        at: When it was decided, in seconds since the epoch.
        by: Who decided, if they gave a name.
        reason: Why the item was rejected, if a reason was given.
        arguments: The arguments to use instead, if the approval changed them.
        output: The outcome that `resolve` supplied.
    """

    action: Literal["approve", "reject", "resolve"]
    at: float
    by: str | None = None
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    output: Any = None

    def __bool__(self) -> bool:
        """Return False for a rejection, so that `if await ctx.ask(...)` means what it says."""
        return self.action != "reject"


@dataclass(slots=True, kw_only=True)
class Pending:
    """A question that a run has put to a person.

    Attributes:
        id: The id to pass to `Runtime.approve`, `Runtime.reject` or `Runtime.resolve`.
        kind: `approval` for a tool call that needs approval, `in_doubt` for a call that began and
            whose outcome is unknown, `escalation` for a question from `Context.ask`, or `external`
            for a call of an external tool, whose output `Runtime.resolve` supplies.
        run_id: The run to resume once this is answered.
        agent: The name of the agent that asked.
        tool: The name of the tool, if the question is about a tool call.
        arguments: The call's arguments or the question's details, as JSON data.
        reason: Why a person is needed.
        created_at: When the question was asked, in seconds since the epoch.
        expires_at: When it counts as rejected if nobody has answered, or None for never.
        user_id: The user that the run is for.
        tenant_id: The tenant that the run is for.
        decision: The answer, once there is one.
        schema: For an approval, the JSON Schema that the tool's arguments must fit.
        call_id: The id that the tool call has in events, if the question is about one.
        session_id: The session of the agent that asked.
        undoing: Set if the item is `in_doubt` and was asked while calls were being undone. With
            `call`, it asks whether the call had its effect, and approving undoes the call. With
            `undo`, it asks whether the undo worked, and approving tries the undo again.
    """

    id: str
    kind: PendingKind
    run_id: str
    agent: str
    tool: str | None
    arguments: dict[str, Any]
    reason: str
    created_at: float
    expires_at: float | None = None
    user_id: str | None = None
    tenant_id: str | None = None
    decision: Decision | None = None
    schema: dict[str, Any] | None = None
    call_id: str | None = None
    session_id: str | None = None
    undoing: Literal["call", "undo"] | None = None


def load_pending(data: Mapping[str, Any]) -> Pending:
    """Rebuild a pending item from its JSON form."""
    decision = data.get("decision")
    return load_dataclass(
        Pending, {**data, "decision": decision and load_dataclass(Decision, decision)}
    )


Verdict = bool | Mapping[str, Any]
Approver = Callable[[Pending], Awaitable[Verdict] | Verdict]
"""A function that answers an approval or an escalation without pausing the run.

It returns True to approve, False to reject, or the arguments to approve the call with.
"""
