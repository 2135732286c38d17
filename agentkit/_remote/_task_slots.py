"""Limits how many tasks one started agent takes from the bus at once."""

import math
from collections.abc import Callable

import anyio

from agentkit._ports._bus import Bus
from agentkit._remote._replies import BUSY, send_reply
from agentkit._values._errors import BusError
from agentkit._values._message import Message
from agentkit._values._signal import Signal

_LONGEST_SILENCE = 0.5


class TaskSlots:
    """Counts an agent's tasks, and keeps those that it has no room for in its mailbox.

    An agent that simply stopped reading would look lost to its callers, and would miss its other
    messages. So while it is full, it goes through its mailbox about twice a second. It tells each
    caller that it is busy, and puts the task back, where another instance can take it.

    Args:
        bus: The runtime's bus.
        name: The agent's name.
        limit: The most tasks that it may have, or None for any number.
    """

    def __init__(self, bus: Bus, name: str, limit: int | None) -> None:
        self._bus = bus
        self._name = name
        self._free = math.inf if limit is None else limit
        self._freed = Signal()
        self._put_back: set[tuple[str | None, float]] = set()  # in this round
        self._round_ended_at = -math.inf

    def take(self) -> Callable[[], None]:
        """Take a slot, and return the function that frees it."""
        self._free -= 1
        return self._give_back

    def _give_back(self) -> None:
        self._free += 1
        self._freed.notify()

    async def make_room_for(self, task: Message) -> bool:
        """Return True if the task can be taken now. Otherwise it is back in the mailbox."""
        if self._free > 0:
            return True
        if (identity := (task.conversation_id, task.timestamp)) in self._put_back:
            self._put_back.clear()
            self._round_ended_at = anyio.current_time()
        beat = task.content.get("beat") if isinstance(task.content, dict) else None
        pause = min(beat, _LONGEST_SILENCE) if isinstance(beat, float) else _LONGEST_SILENCE
        with anyio.move_on_after(self._round_ended_at + pause - anyio.current_time()):
            await self._freed.wait()
        if self._free > 0:
            return True
        self._put_back.add(identity)
        if beat:
            await send_reply(self._bus, task.reply("confirm", BUSY, sender=self._name))
        try:
            await self._bus.send(self._name, task)
        except BusError:  # the mailbox is full, so wait with the task in hand
            while self._free <= 0:
                await self._freed.wait()
            return True
        return False
