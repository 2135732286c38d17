"""The keyword options of a run, and how they are applied to its configuration."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict

from agentkit._guards._budget import Budget
from agentkit._guards._policy import Policy
from agentkit._runs._config import ModelOverride, RunConfig, is_model_picker
from agentkit._values._durations import positive_seconds
from agentkit._values._errors import UsageError, suggest
from agentkit._values._json import to_data
from agentkit._values._pending import Approver

_MAX_ID_LENGTH = 512


class ResumeOptions(TypedDict, total=False):
    """The options that cannot be stored, and which a resume therefore takes again."""

    deps: Any
    """Your own objects, which agents and tools get as `ctx.deps`. They are never stored."""
    approver: Approver | None
    """A function that answers approvals at once, so that the run does not pause."""
    model: ModelOverride | None
    """The model that every agent below uses instead of its own, or a function that picks it."""


class RetryOptions(ResumeOptions, total=False):
    """The keyword options of `Runtime.retry`. The other options of the failed run are kept."""

    budget: Budget | Sequence[Budget] | None
    """Replaces the budgets that the run was given. What the run has spent counts against it."""
    timeout: float | timedelta | None
    """Replaces the run's timeout, which begins again in any case."""


class RunOptions(ResumeOptions, total=False):
    """The keyword options of `run`, `stream`, `submit` and `delegate`."""

    run_id: str | None
    """Names the run. Running the same id again resumes that run, or returns its result. Work
    inside a run cannot have an id of its own."""
    user_id: str | None
    """The user that the run is for. Sessions, memory and boards are kept apart by user."""
    tenant_id: str | None
    """The tenant that the run is for. Sessions, memory and boards are kept apart by tenant."""
    session_id: str | None
    """The conversation that the run continues. A run that is given none gets a new one."""
    audit_id: str | None
    """An id of your own, which is stored with the run and put on its spans."""
    metadata: Mapping[str, Any] | None
    """JSON data of your own, which is stored with the run and is `ctx.metadata`."""
    timeout: float | timedelta | None
    """Replaces the agent's own timeout. A delegate never outlasts its caller."""
    budget: Budget | Sequence[Budget] | None
    """Limits what the run and all of its delegates spend, in addition to the agents' budgets."""
    policy: Policy | Sequence[Policy] | None
    """Restricts the tool calls of the run and its delegates, as the agents' policies do too."""


def apply_options(config: RunConfig, options: RunOptions) -> None:
    """Check the options, and narrow `config` by them.

    Raises:
        UsageError: An option is unknown or has a bad value.
    """
    value: Any
    for name, value in options.items():
        if name not in RunOptions.__optional_keys__:
            hint = suggest(name, RunOptions.__optional_keys__)
            raise UsageError(f"A run has no option {name!r}. {hint}")
        if value is None:
            continue
        if name.endswith("_id"):
            _set_id(config, name, value)
        elif name == "timeout":
            timeout_seconds(value)
        elif name == "budget":
            config.add_budgets(value)
        elif name == "policy":
            config.add_policies(value)
        elif name == "metadata":
            config.metadata = {**(config.metadata or {}), **to_data(value)}
        elif name == "approver":
            config.approver = config.approver or value
        elif name == "deps":
            config.deps = value
        elif not (config.model and is_model_picker(value) and not is_model_picker(config.model)):
            config.model = value  # a model that a caller fixed is not replaced by a picker below


def _set_id(config: RunConfig, name: str, value: object) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= _MAX_ID_LENGTH:
        raise UsageError(
            f"{name} must be a string of 1 to {_MAX_ID_LENGTH} characters, but got {value!r:.60}."
        )
    to_data(value)  # refuses text that cannot be stored
    if name == "run_id":
        return
    if name in ("user_id", "tenant_id") and getattr(config, name) not in (None, value):
        raise UsageError(f"Work inside a run keeps that run's {name}, and cannot take another.")
    setattr(config, name, value)
    config.session_named |= name == "session_id"


def timeout_seconds(timeout: float | timedelta | None) -> float | None:
    """Return a timeout in seconds, or raise `UsageError` if it is not a positive duration."""
    return None if timeout is None else positive_seconds(timeout, "timeout")
