"""The options of a run, and how they become its terms."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from agentkit._calls._terms import ModelOverride, Terms, picks_model
from agentkit._guards._budget import Budget
from agentkit._guards._policy import Policy
from agentkit._values._errors import UsageError
from agentkit._values._json import to_data
from agentkit._values._pending import Approver

_MAX_ID = 512


class ResumeOptions(TypedDict, total=False):
    """The options that a store cannot hold, so that a resume takes them again."""

    deps: Any
    approver: Approver | None
    model: ModelOverride | None
    """The model that every agent below uses instead of its own, or a function that picks it."""


class RunOptions(ResumeOptions, total=False):
    """What `run`, `stream`, `submit` and `delegate` take."""

    run_id: str | None
    user_id: str | None
    tenant_id: str | None
    session_id: str | None
    audit_id: str | None
    metadata: Mapping[str, Any] | None
    timeout: float | None
    """Replaces the agent's own. A delegate never outlasts its caller."""
    budget: Budget | Sequence[Budget] | None
    policy: Policy | Sequence[Policy] | None


def narrow(terms: Terms, options: RunOptions) -> None:
    for name, value in options.items():
        if name not in RunOptions.__optional_keys__:
            raise UsageError(f"A run has no option {name!r}.")
        if value is None:
            continue
        if name.endswith("_id"):
            _set_id(terms, name, value)
        elif name == "timeout":
            check_timeout(value)
        elif name == "budget":
            terms.add_budgets(value)  # type: ignore[arg-type]
        elif name == "policy":
            terms.add_policies(value)  # type: ignore[arg-type]
        elif name == "metadata":
            terms.metadata = {**(terms.metadata or {}), **to_data(value)}
        elif name == "approver":
            terms.approver = terms.approver or options["approver"]
        elif not (
            name == "model" and terms.model and picks_model(value) and not picks_model(terms.model)
        ):
            setattr(terms, name, value)  # a model that the caller fixed outranks a picker below


def _set_id(terms: Terms, name: str, value: object) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= _MAX_ID:
        raise UsageError(f"{name} is a string of 1 to {_MAX_ID} characters, not {value!r:.60}.")
    to_data(value)
    if name == "run_id":
        return
    if name in ("user_id", "tenant_id") and getattr(terms, name) not in (None, value):
        raise UsageError(f"Work inside a run keeps that run's {name}, and cannot take another.")
    setattr(terms, name, value)
    terms.session_named |= name == "session_id"


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"A timeout is a number of seconds above 0, or None, not {timeout!r}.")
