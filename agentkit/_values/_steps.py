"""The data that the trace viewer draws. `frontend/src/trace/tree.ts` has the same shapes."""

from collections.abc import Sequence
from typing import Literal, TypedDict


class StepRow(TypedDict):
    """An agent's task, a call or a decision."""

    id: str
    parent: str | None
    name: str
    """What it is and then what it is called, as in a span's name: `execute_tool pay`."""
    start: float | None
    """Seconds after the tree's origin, or None if the time was not recorded."""
    duration: float | None
    status: str
    error: str | None
    tokens: int
    usd: float
    attributes: dict[str, str]
    events: list[tuple[str, dict[str, str]]]
    links: Sequence[str]


class StepTree(TypedDict):
    """The steps of a run or a trace. A parent comes before its children."""

    id: str
    origin: float
    source: Literal["trace", "journal"]
    spans: list[StepRow]
