"""One connection that any number of tasks share, with their commands sent in batches.

It has no task of its own: one of the waiting callers does the reading and writing for all.
"""

from collections import deque
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import anyio

from agentkit.plugin import new_id

if TYPE_CHECKING:
    from redis.asyncio import Connection

_BATCH = 256


class _Command:
    __slots__ = ("over", "packed", "reply", "wake")

    def __init__(self, packed: list[bytes]) -> None:
        self.packed = packed
        self.over = False  # answered, or abandoned by its caller
        self.reply: Any = None
        self.wake = anyio.Event()

    def answer(self, reply: object) -> None:
        self.reply, self.over = reply, True
        self.wake.set()


class Pipeline:
    """Commands run in the order given. `silence` is how long Redis may take over a batch."""

    def __init__(self, connection: "Connection", script: bytes, silence: float) -> None:
        from redis.exceptions import ResponseError

        self.id = new_id()
        self.serials = count(1)
        self.free_slots: list[int] = []
        self.connection = connection
        self._refusal = ResponseError
        self._script = script
        self._silence = silence
        self._unsent: deque[_Command] = deque()
        self._sent: deque[_Command] = deque()
        self._ready = self._busy = False

    async def execute(self, packed: list[bytes]) -> Any:
        """The reply, or the exception that stands for it, which is returned and not raised."""
        command = _Command(packed)
        self._unsent.append(command)
        try:
            while not command.over:
                if self._busy:
                    await command.wake.wait()
                    if not command.over:
                        command.wake = anyio.Event()
                else:
                    await self._pump()
            return command.reply
        finally:
            command.over = True
            if not self._busy:
                heir = next((c for c in chain(self._sent, self._unsent) if not c.over), None)
                if heir is not None:
                    heir.wake.set()

    def reset(self) -> None:
        """Connect afresh before the next batch."""
        self._ready = False

    async def _pump(self) -> None:
        self._busy = True
        try:
            with anyio.fail_after(self._silence):
                if not self._sent:
                    await self._send()
                while self._sent:
                    try:
                        # The parser can resume, so a cancelled reader leaves the rest to its heir.
                        reply = await self.connection.read_response(disconnect_on_error=False)
                    except self._refusal as refusal:
                        reply = refusal
                    self._sent.popleft().answer(reply)
        except Exception as error:
            self._fail(error)
        finally:
            self._busy = False

    async def _send(self) -> None:
        connection = self.connection
        if not (self._ready and connection.is_connected):
            self._ready = False
            await connection.disconnect(nowait=True)
            await connection.send_command("SCRIPT", "LOAD", self._script)
            await connection.read_response()
            self._ready = True
        while self._unsent and len(self._sent) < _BATCH:
            if not (command := self._unsent.popleft()).over:
                self._sent.append(command)
        # If this is cancelled, redis-py disconnects, and the heir's read fails the batch.
        await connection.send_packed_command([b"".join(p for c in self._sent for p in c.packed)])

    def _fail(self, error: Exception) -> None:
        self._ready = False
        for queue in (self._sent, self._unsent):
            while queue:
                queue.popleft().answer(error)
