"""Notices handlers that keep waking each other."""

from dataclasses import dataclass, field

from agentkit import DepthExceeded

MAX_REPEATS = 1000
FORGIVEN_AFTER = 0.05
"""Each time that a handler has worked or waited for this many seconds, one repeat is forgiven."""


@dataclass(slots=True)
class _Repeats:
    count: int = 0


@dataclass(frozen=True, slots=True)
class Cascade:
    """The handlers that have woken each other on the way to a goal.

    A repeat is a handler waking one that is already in its chain. All branches of a cascade share
    one count of repeats, so a cascade that grows wider is stopped as soon as one that grows longer.
    The first repeat of a branch is free, so that one goal may hand out any amount of work.
    """

    handlers: tuple[str, ...]
    """Each handler once, in the order in which they were last woken."""
    _has_repeated: bool = False
    _repeats: _Repeats = field(default_factory=_Repeats)

    def wake(self, handler: str, after: float) -> "Cascade":
        """Return the cascade of a handler that this one wakes, `after` seconds since it began."""
        if self._repeats.count <= MAX_REPEATS:
            forgiven = min(self._repeats.count, int(after / FORGIVEN_AFTER))
            self._repeats.count += self._counts(handler) - forgiven
        others = (each for each in self.handlers if each != handler)
        has_repeated = self._has_repeated or handler in self.handlers
        return Cascade((*others, handler), has_repeated, self._repeats)

    def _counts(self, handler: str) -> bool:
        return self._has_repeated and handler in self.handlers

    def check(self, handler: str) -> None:
        """Raise `DepthExceeded` if waking `handler` is a repeat that is past the limit."""
        if self._repeats.count > MAX_REPEATS and self._counts(handler):
            cycle = [*self.handlers[self.handlers.index(handler) :], handler]
            raise DepthExceeded(
                f"Handlers have woken each other more than {MAX_REPEATS:,} times in a row, and "
                f"were stopped: {' -> '.join(cycle)}. Change a belief only when it must change, "
                "or use every() or maintain() for work that repeats."
            )
