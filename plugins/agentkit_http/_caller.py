"""Who is making a request, and what belongs to them."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from agentkit import Budget, Pending, Policy, RunInfo, UsageError
from agentkit.plugin import digest


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Who is making a request. Your `authenticate` function returns one.

    Args:
        user_id: The user. Their runs are started for this user, and they see no others.
        tenant_id: The user's tenant.
        operator: An operator sees every run of the tenant, or every run at all if there is no
            `tenant_id`. They can start any agent of the runtime, and answer approvals.
        budget: Limits each run that the caller starts, or all of them together if it has a key.
        policy: Restricts the tool calls of the runs that the caller starts.

    Raises:
        UsageError: A caller who is not an operator has no `user_id`, or a value has a wrong type.
    """

    user_id: str | None = None
    tenant_id: str | None = None
    operator: bool = False
    budget: Budget | Sequence[Budget] | None = None
    policy: Policy | Sequence[Policy] | None = None

    def __post_init__(self) -> None:
        for name, value in (("user_id", self.user_id), ("tenant_id", self.tenant_id)):
            if not isinstance(value, str | None) or value == "":
                raise UsageError(f"{name} must be a string that is not empty, but got {value!r}.")
        if not isinstance(self.operator, bool):  # the string "false" would count as true
            raise UsageError(f"operator must be True or False, but got {self.operator!r:.60}.")
        if self.user_id is None and not self.operator:
            raise UsageError("A caller who is not an operator must have a user_id.")


MayAnswer = Callable[[Caller, Pending], Awaitable[bool] | bool]


def can_see(caller: Caller, thing: RunInfo | Pending) -> bool:
    """Return whether a run or a pending item exists, as far as this caller is concerned."""
    if caller.operator:
        return caller.tenant_id in (None, thing.tenant_id)
    if isinstance(thing, RunInfo) and thing.parent_id is not None:
        return False  # a child run is the work of a delegate
    return (caller.tenant_id, caller.user_id) == (thing.tenant_id, thing.user_id)


def may_answer_by_default(caller: Caller, item: Pending) -> bool:
    return caller.operator or item.kind == "external"


def id_prefix(caller: Caller) -> str:
    """Return the text that begins the id of each run and session that this caller starts."""
    return f"http-{digest([caller.tenant_id, caller.user_id])}-"


def full_id(caller: Caller, chosen: str) -> str:
    """Turn an id that a client chose into one that nobody else can choose.

    A client may also send back a full id that it was given.
    """
    prefix = id_prefix(caller)
    return chosen if chosen.startswith(prefix) else prefix + chosen
