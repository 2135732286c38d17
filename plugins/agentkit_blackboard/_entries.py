"""The entries of a board, and the filters that select them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from agentkit import Trust, UsageError
from agentkit.plugin import lowest_trust
from agentkit_blackboard._text import as_text

Severity = Literal["debug", "info", "warning", "error", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)

# The kinds of entry that have a meaning to the orchestrator.
TASK = "task"
RESULT = "result"
ERROR = "error"
RESET = "reset"
TOOL_OUTPUT = "tool_output"
FINDING = "finding"


@dataclass(frozen=True, slots=True, kw_only=True)
class BoardEntry:
    """One item on a board.

    Attributes:
        position: Its place on the board, counting from 0.
        task: The id of the task that it was posted for, or None if it was posted from outside.
        kind: What sort of entry it is, such as `"task"`, `"result"` or `"observation"`.
        severity: One of `"debug"`, `"info"`, `"warning"`, `"error"` and `"critical"`.
        trust: How far its content can be trusted. Reading it lowers the reader's trust to this.
        author: The name of the agent that posted it, or `"user"`.
        content: JSON data.
        at: When it was posted, as a Unix time.
    """

    position: int
    task: str | None
    kind: str
    severity: Severity
    trust: Trust
    author: str
    content: Any
    at: float

    def __str__(self) -> str:
        return f"#{self.position} {self.kind} by {self.author}: {as_text(self.content)}"


class Reviewed(NamedTuple):
    """The position of the tool output that a critic read, and whether this was its last piece."""

    source: int
    is_last: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class FindingEntry(BoardEntry):
    """A critic's finding."""

    review: Reviewed


class Filters(TypedDict, total=False):
    """The keyword arguments that select entries. An entry must pass all that are given."""

    kind: str | Collection[str] | None
    """Only entries of this kind, or of one of these kinds."""
    author: str | Collection[str] | None
    """Only entries by this author, or by one of these authors."""
    task: str | None
    """Only the entries of this task. `Board.task` is the id of the current one."""
    min_severity: Severity
    """Only entries that are at least this severe."""
    min_trust: Trust
    """Only entries that are at least this trusted."""


def check_levels(severity: str, trust: str) -> None:
    for name, given, levels in (
        ("severity", severity, SEVERITIES),
        ("trust", trust, get_args(Trust)),
    ):
        if given not in levels:
            raise UsageError(f"{given!r} is not a level of {name}. Use one of {', '.join(levels)}.")


def check_filters(filters: Filters) -> None:
    if unknown := filters.keys() - Filters.__optional_keys__:
        known = ", ".join(sorted(Filters.__optional_keys__))
        raise UsageError(f"A board has no filter {min(unknown)!r}. Its filters are {known}.")
    check_levels(filters.get("min_severity", "debug"), filters.get("min_trust", "untrusted"))


def passes(entry: BoardEntry, filters: Filters) -> bool:
    min_trust = filters.get("min_trust", "untrusted")
    return (
        _is_among(entry.kind, filters.get("kind"))
        and _is_among(entry.author, filters.get("author"))
        and filters.get("task") in (None, entry.task)
        and entry.severity in SEVERITIES[SEVERITIES.index(filters.get("min_severity", "debug")) :]
        and lowest_trust(min_trust, entry.trust) == min_trust
    )


def _is_among(value: str, wanted: str | Collection[str] | None) -> bool:
    return wanted is None or (value == wanted if isinstance(wanted, str) else value in wanted)
