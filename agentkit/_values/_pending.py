"""Questions that wait for a person, and their answers."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from agentkit._values._json import load_dataclass

PendingKind = Literal["approval", "in_doubt", "escalation"]


@dataclass(slots=True, kw_only=True)
class Decision:
    """The answer to a pending item: what was decided, by whom and when."""

    action: Literal["approve", "reject", "resolve"]
    at: float
    by: str | None = None
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    """The arguments to use instead, if the approval changed them."""
    output: Any = None
    """The outcome that `resolve` supplied."""

    def __bool__(self) -> bool:
        """Return False for a rejection, so that `if await ctx.ask(...)` means what it says."""
        return self.action != "reject"


@dataclass(slots=True, kw_only=True)
class Pending:
    """A call that waits for approval, one whose outcome is in doubt, or an escalation."""

    id: str
    kind: PendingKind
    run_id: str
    """The run to resume once this is answered."""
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
    """For an approval, the JSON Schema that the tool's arguments must fit."""


def load_pending(data: Mapping[str, Any]) -> Pending:
    decision = data.get("decision")
    return load_dataclass(
        Pending, {**data, "decision": decision and load_dataclass(Decision, decision)}
    )


Verdict = bool | Mapping[str, Any]
Approver = Callable[[Pending], Awaitable[Verdict] | Verdict]
"""Answers an approval or an escalation at once: true, false, or the arguments to use."""
