"""The senders of one process that wait for room in the same mailbox or topic."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from itertools import islice

import anyio

from agentkit import BusError

# The seconds between two tries of the first sender. The pause doubles from one value to the other.
_FIRST_PAUSE, _MAX_PAUSE = 0.002, 0.02
_MAX_CONCURRENT_TRIES = 64


class _Sender:
    def __init__(self) -> None:
        self.turn = anyio.Event()  # It stays set while the sender is trying.
        self.failure: BusError | None = None


class SenderQueue:
    """Lets senders try again in turn, so that the load on Redis does not grow with their number.

    Only the first sender polls. Each sender that leaves the queue lets two more try, so the queue
    drains quickly once there is room.
    """

    def __init__(self) -> None:
        self._senders: OrderedDict[_Sender, None] = OrderedDict()

    @property
    def is_empty(self) -> bool:
        return not self._senders

    async def retry(self, attempt: Callable[[], Awaitable[bool]]) -> None:
        """Wait in the queue, and call `attempt` at each turn until it returns True.

        Raises:
            BusError: This sender's attempt raised it, or that of another sender in the queue did.
        """
        sender, pause = _Sender(), _FIRST_PAUSE
        self._senders[sender] = None
        try:
            while True:
                is_first = sender is next(iter(self._senders))
                with anyio.move_on_after(pause if is_first else None):
                    await sender.turn.wait()
                sender.turn.set()
                if sender.failure is not None:
                    raise BusError(str(sender.failure))
                if await self._try(attempt):
                    return
                sender.turn, pause = anyio.Event(), min(2 * pause, _MAX_PAUSE)
        finally:
            del self._senders[sender]
            front = islice(self._senders, _MAX_CONCURRENT_TRIES)
            for other in islice((each for each in front if not each.turn.is_set()), 2):
                other.turn.set()

    async def _try(self, attempt: Callable[[], Awaitable[bool]]) -> bool:
        try:
            return await attempt()
        except BusError as error:
            # The others would each wait out the same outage, one after another.
            for sender in self._senders:
                sender.failure = error
            raise
