"""What is posted on a board, and how entries are picked out."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from agentkit import Trust, UsageError
from agentkit.plugin import lowest_trust, to_json

Severity = Literal["debug", "info", "warning", "error", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
RAW = "tool_output"
"""The kind of the entries that a sandboxed tool posts."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BoardEntry:
    """One item of a board. `position` counts from 0, and `at` is a Unix time."""

    position: int
    task: str | None
    kind: str
    severity: Severity
    trust: Trust
    author: str
    content: Any
    at: float

    def __str__(self) -> str:
        text = self.content if isinstance(self.content, str) else to_json(self.content).decode()
        return f"#{self.position} {self.kind} by {self.author}: {text}"


class Filters(TypedDict, total=False):
    kind: str | Collection[str] | None
    author: str | Collection[str] | None
    task: str | None
    min_severity: Severity
    min_trust: Trust


def check_levels(severity: str, trust: str) -> None:
    for given, levels in ((severity, SEVERITIES), (trust, get_args(Trust))):
        if given not in levels:
            raise UsageError(f"{given!r} is not a level. Use one of {', '.join(levels)}.")


def check_filters(filters: Filters) -> None:
    if unknown := filters.keys() - Filters.__optional_keys__:
        raise UsageError(f"A board has no filter {min(unknown)!r}.")
    check_levels(filters.get("min_severity", "debug"), filters.get("min_trust", "untrusted"))


def passes(entry: BoardEntry, filters: Filters) -> bool:
    floor = filters.get("min_trust", "untrusted")
    return (
        _among(entry.kind, filters.get("kind"))
        and _among(entry.author, filters.get("author"))
        and filters.get("task") in (None, entry.task)
        and entry.severity in SEVERITIES[SEVERITIES.index(filters.get("min_severity", "debug")) :]
        and lowest_trust(floor, entry.trust) == floor
    )


def _among(value: str, wanted: str | Collection[str] | None) -> bool:
    return wanted is None or (value == wanted if isinstance(wanted, str) else value in wanted)
