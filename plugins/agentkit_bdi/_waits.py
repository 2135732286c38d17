"""Waiting for a condition on beliefs."""

from collections.abc import Callable

from agentkit import Trust
from agentkit.plugin import Signal
from agentkit_bdi._beliefs import Beliefs
from agentkit_bdi._plans import BeliefCondition
from agentkit_bdi._watching import Reading, Watch, Watches


class ConditionWait:
    """Evaluates a condition now and after each change, so that a brief truth counts too.

    Args:
        beliefs: What the condition reads.
        watches: Where it is indexed until it holds, raises, or `close` is called.
        condition: The condition.
        on_done: Called once the condition has held or raised.
    """

    def __init__(
        self,
        beliefs: Beliefs,
        watches: Watches,
        condition: BeliefCondition,
        on_done: Callable[[], object],
    ) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self.reading = Reading(beliefs)
        """What the condition last read."""
        self._beliefs, self._watches = beliefs, watches
        self._condition, self._on_done = condition, on_done
        self._watch: Watch | None = Watch(self._evaluate)
        self._evaluate()

    def close(self) -> None:
        if self._watch is not None:
            self._watches.remove(self._watch)
            self._watch = None

    def _evaluate(self, _: object = None) -> None:
        if self._watch is None:
            return
        reading = self.reading = Reading(self._beliefs)
        try:
            self.is_done = bool(self._condition(reading))
        except Exception as error:
            self.is_done, self.error = True, error
        if self.is_done:
            self.close()
            self._on_done()
        else:
            self._watches.follow(self._watch, reading)


async def wait_until(beliefs: Beliefs, watches: Watches, condition: BeliefCondition) -> Trust:
    """Wait until a condition holds, and return the trust of what it read."""
    done = Signal()
    wait = ConditionWait(beliefs, watches, condition, done.notify)
    try:
        while not wait.is_done:
            await done.wait()
    finally:
        wait.close()
    if wait.error is not None:
        raise wait.error
    return wait.reading.trust
