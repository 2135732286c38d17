"""Every error that agentkit raises or returns.

AgentkitError
├── UsageError              the caller's mistake; raised, never returned
│   ├── MissingExtra
│   ├── RunConflict
│   └── NotFound
├── DataError               not JSON, or past a limit of size or nesting
├── LimitExceeded           ends the whole run: nothing retries or falls back after one
│   ├── BudgetExceeded
│   └── DepthExceeded
├── RunTimeout
├── RunCancelled
│   └── AgentStopped
├── RunPaused               from Result.unwrap()
├── SessionPaused
├── ReplayDiverged
├── PolicyDenied
│   └── Rejected
├── ToolError
│   ├── UnknownTool
│   ├── InvalidArguments
│   ├── ToolCrashed
│   └── OutcomeUnknown
├── ModelError
│   └── ContextOverflow
├── InvalidOutput
├── NoRoute
├── AgentLost
├── RemoteError
├── StoreError
│   ├── Conflict
│   ├── DamagedRecord
│   └── LeaseLost
└── BusError
    ├── UnknownReceiver
    └── MailboxFull
"""

from collections.abc import Iterable, Sequence
from typing import Any


class AgentkitError(Exception):
    """The root of the tree. A subclass's JSON attributes survive replay and the bus."""

    partial_output: Any = None
    """What the agent had so far. It becomes the failed result's `output`."""

    @property
    def safe_message(self) -> str:
        """What a model or an outside caller may be told: by default, only the type."""
        return type(self).__name__


class _Explained(AgentkitError):
    @property
    def safe_message(self) -> str:
        return str(self)


class UsageError(AgentkitError, ValueError):
    """The API was called in a way that cannot work."""


class MissingExtra(UsageError, ImportError):
    """A feature needs an extra that is not installed."""


class RunConflict(UsageError):
    """A run id was reused with another agent, task, user or tenant."""


class NotFound(UsageError, LookupError):
    """No run, pending item or registered name matches."""


class DataError(_Explained, ValueError):
    """A value cannot be written as JSON, or is past a limit of size or nesting."""


class LimitExceeded(_Explained):
    """A limit on the whole run was reached, so trying another way cannot help."""


class BudgetExceeded(LimitExceeded):
    """A budget has no room for the call."""


class DepthExceeded(LimitExceeded):
    """Delegations nest too deeply, which usually means that agents call each other in a cycle."""


class RunTimeout(_Explained, TimeoutError):
    """The deadline passed and the work was cancelled."""


class RunCancelled(_Explained):
    """The run was cancelled."""


class AgentStopped(RunCancelled):
    """The agent or its runtime stopped with the work in flight."""


class RunPaused(_Explained):
    """The run has no output yet, because it waits for a person."""


class SessionPaused(_Explained):
    """An earlier turn of this session waits for a person."""


class ReplayDiverged(AgentkitError):
    """Resumed code took another path than the one in its journal."""


class PolicyDenied(_Explained):
    """A policy refused the call."""


class Rejected(PolicyDenied):
    """A person or an approver refused the call, or its approval expired."""


class ToolError(_Explained):
    """A tool failed. Raise it with text that a model should see."""


class UnknownTool(ToolError):
    """The agent has no tool of that name."""


class InvalidArguments(ToolError):
    """The arguments do not fit the tool's parameters."""


class ToolCrashed(ToolError):
    """A tool raised an exception from outside this tree, which is the `__cause__`."""

    def __init__(self, tool: str, cause: BaseException) -> None:
        self.summary = f"Tool {tool!r} raised {type(cause).__name__}"
        super().__init__(f"{self.summary}: {cause}")
        self.__cause__ = cause

    @property
    def safe_message(self) -> str:
        return self.summary


class OutcomeUnknown(ToolError):
    """A tool began and may or may not have had its effect."""


class ModelError(AgentkitError):
    """A model call failed. `transient` says that the same call may work later."""

    def __init__(self, message: str, *, status: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient


class ContextOverflow(ModelError):
    """The request does not fit the model's context window."""


class InvalidOutput(_Explained):
    """An output does not fit the type or schema that was asked for."""


class NoRoute(_Explained):
    """No agent fits the task. `candidates` holds the nearest, each with `agent` and `score`."""

    def __init__(self, message: str, *, candidates: Sequence[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.candidates = list(candidates)


class AgentLost(_Explained):
    """A remote agent went silent. Its attempt is fenced off, and the task can go to another."""


class RemoteError(AgentkitError):
    """Stands for a stored or remote exception whose class cannot be rebuilt here."""


class StoreError(AgentkitError):
    """The store failed. A commit that raised it took effect whole or not at all."""


class Conflict(StoreError):
    """A conditional write found another version under `key`. Nothing was written."""

    def __init__(self, key: str) -> None:
        super().__init__(f"{key!r} was changed by another writer.")
        self.key = key


class DamagedRecord(StoreError):
    """What is stored under `key` cannot be decoded. The key can still be written or deleted."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(
            f"The record stored under {key!r} is damaged: {reason}. "
            "Restore it from a backup, or delete it."
        )
        self.key = key


class LeaseLost(StoreError):
    """Another process took over, so this one may write no more."""


class BusError(AgentkitError):
    """The bus failed or refused a message."""


class UnknownReceiver(BusError):
    """Nobody has a mailbox of that name."""


class MailboxFull(BusError):
    """A mailbox stayed full, so it did not get the message."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an error about an unknown name: the nearest match, or what there is."""
    from difflib import get_close_matches

    names = sorted(known)
    if close := get_close_matches(name[:200], names, 1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(names[:20])}." if names else "There are none."


def first_error(error: BaseException) -> BaseException:
    """The first exception inside a task group's wrapping, or `error` itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
