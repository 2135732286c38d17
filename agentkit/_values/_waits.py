"""What a paused run is waiting for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypedDict

from agentkit._values._pending import Pending

WaitKind = Literal["person", "timer", "signal"]
"""What a paused run can wait for."""


@dataclass(frozen=True, slots=True)
class Wait:
    """One thing that a paused run is waiting for.

    Attributes:
        kind: `person` for a pending item, `timer` for `Context.sleep`, or `signal` for
            `Context.wait_for_signal`.
        name: The id of the pending item, or the name of the signal. A timer has none.
        until: When the wait ends at the latest, in seconds since the epoch, or None for never.
    """

    kind: WaitKind
    name: str | None = None
    until: float | None = None


class StoredWait(TypedDict):
    """A wait as it is stored and sent. Its id is the same in every attempt at the run."""

    id: str
    kind: WaitKind
    name: str | None
    until: float | None


def public_waits(waits: Iterable[StoredWait]) -> list[Wait]:
    return [Wait(wait["kind"], wait["name"], wait["until"]) for wait in waits]


def wait_for_person(item: Pending) -> StoredWait:
    return StoredWait(id=item.id, kind="person", name=item.id, until=item.expires_at)
