"""Every error that agentkit raises or returns.

AgentkitError
├── UsageError              A mistake by the caller. It is raised, and never returned.
│   ├── MissingExtra
│   ├── RunConflict
│   └── NotFound
├── DataError               A value is not JSON, or is too large or too deeply nested.
├── LimitExceeded           It ends the whole run, without any retry or fallback.
│   ├── BudgetExceeded
│   └── DepthExceeded
├── RunTimeout
├── SignalTimeout
├── RunCancelled
│   └── AgentStopped
├── RunPaused               Result.unwrap() raises it for a paused run.
├── SessionPaused
├── HandedBack              It takes a conversation back to an agent that handed it over.
├── ReplayDiverged
├── PolicyDenied
│   └── Rejected
├── ToolError
│   ├── UnknownTool
│   ├── InvalidArguments
│   ├── ToolCrashed
│   ├── OutcomeUnknown
│   └── NotExecuted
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
    """The base class of agentkit's errors.

    When an error is replayed or sent to another process, it keeps those of its public attributes
    that can be written as JSON.
    """

    partial_output: Any = None
    """The output that the agent had produced so far. It becomes the failed result's `output`."""

    @property
    def safe_message(self) -> str:
        """The text that a model or an outside caller may see. By default it is the class name."""
        return type(self).__name__


class _Explained(AgentkitError):
    """An error whose whole message is safe to show to a model or an outside caller."""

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
    """A value cannot be written as JSON, or is too large or too deeply nested."""


class LimitExceeded(_Explained):
    """A limit on the whole run was reached, so trying another way cannot help."""


class BudgetExceeded(LimitExceeded):
    """A budget does not have enough left for the call."""


class DepthExceeded(LimitExceeded):
    """Delegations nest too deeply, which usually means that agents call each other in a cycle."""


class RunTimeout(_Explained, TimeoutError):
    """The deadline passed and the work was cancelled."""


class SignalTimeout(_Explained, TimeoutError):
    """The signal that `Context.wait_for_signal` waited for did not arrive in time."""


class RunCancelled(_Explained):
    """The run was cancelled."""


class AgentStopped(RunCancelled):
    """The agent or its runtime stopped while the work was in progress."""


class RunPaused(_Explained):
    """The run has no output yet, because it waits for a person, a timer or a signal."""


class SessionPaused(_Explained):
    """An earlier turn of this session is paused."""


class HandedBack(_Explained):
    """`Context.hand_back` raises this to end an agent's task. Let it pass.

    Args:
        to: The name of the agent that gets the conversation back.
    """

    def __init__(self, to: str) -> None:
        super().__init__(f"The conversation was handed back to {to!r}.")
        self.to = to


class ReplayDiverged(AgentkitError):
    """A resumed run no longer matches its journal. The run is blocked, and is not lost."""


class PolicyDenied(_Explained):
    """A policy refused the call."""


class Rejected(PolicyDenied):
    """A person or an approver refused the call, or its approval expired."""


class ToolError(_Explained):
    """A tool failed. Raise this in a tool to show the model your message."""


class UnknownTool(ToolError):
    """The agent has no tool of that name."""


class InvalidArguments(ToolError):
    """The arguments do not fit the tool's parameters."""


class ToolCrashed(ToolError):
    """A tool raised an exception that is not one of agentkit's.

    A model is told the exception's class but not its message, which may hold secrets.

    Args:
        tool: The tool's name.
        cause: The exception, which becomes this error's `__cause__`.
    """

    def __init__(self, tool: str, cause: BaseException) -> None:
        self.summary = f"Tool {tool!r} raised {type(cause).__name__}"
        """The tool's name and the exception's class, without the exception's message."""
        super().__init__(f"{self.summary}: {cause}")
        self.__cause__ = cause

    @property
    def safe_message(self) -> str:
        return self.summary


class OutcomeUnknown(ToolError):
    """A tool began and may or may not have had its effect."""


class NotExecuted(ToolError):
    """A tool's `reconcile` function raises this to say that the call had no effect."""


class ModelError(AgentkitError):
    """A model call failed.

    Args:
        message: What went wrong.
        status: The HTTP status of the provider's reply, if there was one.
        transient: Whether the same call may work later.
    """

    def __init__(self, message: str, *, status: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient


class ContextOverflow(ModelError):
    """The request does not fit the model's context window."""


class InvalidOutput(_Explained):
    """An output does not fit the type or schema that was asked for."""


class NoRoute(_Explained):
    """No agent fits the task.

    Args:
        message: What went wrong.
        candidates: The agents that came closest, each as a dict with `agent` and `score`.
    """

    def __init__(self, message: str, *, candidates: Sequence[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.candidates = list(candidates)


class AgentLost(_Explained):
    """A remote agent stopped responding. It can write no more, so another may take the task."""


class RemoteError(AgentkitError):
    """A stored or remote exception whose class is not loaded in this process."""


class StoreError(AgentkitError):
    """The store failed. A commit that raised this was made either completely or not at all."""


class Conflict(StoreError):
    """A conditional write did not find the version that it expected, so nothing was written.

    Args:
        key: The key whose version or length differed.
    """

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
    """Another process has taken over the work, so this process may no longer write to it."""


class BusError(AgentkitError):
    """The bus failed or refused a message."""


class UnknownReceiver(BusError):
    """No mailbox of that name is open."""


class MailboxFull(BusError):
    """A mailbox stayed full for too long, so the message was not delivered to it."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Write a hint for the end of an error message about an unknown name.

    Args:
        name: The name that was not found.
        known: The names that exist.

    Returns:
        A sentence that suggests the closest name, or else lists up to 20 of the known names.
    """
    from difflib import get_close_matches

    names = sorted(known)
    if close := get_close_matches(name[:200], names, 1):
        return f"Did you mean {close[0]!r}?"
    return f"The known names are: {', '.join(names[:20])}." if names else "There are none."


def first_error(error: BaseException) -> BaseException:
    """Return the first exception inside an exception group, or any other error unchanged."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def safe_message(error: BaseException) -> str:
    """Return what a model or an outside caller may be told about an error.

    The text of an arbitrary exception may hold secrets, so for those it is only the class name.

    Args:
        error: Any exception.
    """
    return error.safe_message if isinstance(error, AgentkitError) else type(error).__name__


def run_cancelled(run_id: str) -> RunCancelled:
    """Return the error with which a run ends when it is cancelled."""
    return RunCancelled(f"Run {run_id!r} was cancelled.")
