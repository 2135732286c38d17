"""A connection that any number of tasks share, and that sends their commands in batches.

It has no background task. One of the waiting callers reads and writes for all of them, and
another takes over when that caller has its reply or is cancelled.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import anyio

from agentkit.plugin import new_id

if TYPE_CHECKING:
    from redis.asyncio import Connection

_MAX_BATCH = 256


class _Command:
    __slots__ = ("is_done", "packed", "reply", "wake")

    def __init__(self, packed: list[bytes]) -> None:
        self.packed = packed
        self.is_done = False  # It has been answered, or its caller has stopped waiting.
        self.reply: Any = None
        self.wake = anyio.Event()

    def answer(self, reply: object) -> None:
        self.reply, self.is_done = reply, True
        self.wake.set()


class Pipeline:
    """Runs commands in the order in which they are given.

    Args:
        connection: The connection to use. The pipeline connects and reconnects it.
        script: The Lua script to load after connecting.
        batch_timeout: The seconds after which an unanswered batch counts as a lost connection.
    """

    def __init__(self, connection: "Connection", script: bytes, batch_timeout: float) -> None:
        from redis.exceptions import ResponseError

        self.connection = connection
        self._client_id = new_id()
        self._serials = count(1)
        self._free_slots: list[int] = []
        self._response_error = ResponseError
        self._script = script
        self._batch_timeout = batch_timeout
        self._unsent: deque[_Command] = deque()
        self._sent: deque[_Command] = deque()
        self._is_ready = self._is_busy = False

    @contextmanager
    def receipt(self, lifetime: int) -> Iterator[str]:
        """Reserve a receipt for one call, in the form that `_prelude.lua` reads.

        The server keeps one reply in each slot, for `lifetime` seconds. Slots are reused, so it
        holds only as many replies as there have been calls in progress at once.
        """
        serial = next(self._serials)
        slot = self._free_slots.pop() if self._free_slots else serial
        try:
            yield f"{self._client_id} {slot} {serial} {lifetime}"
        finally:
            self._free_slots.append(slot)

    async def execute(self, packed: list[bytes]) -> Any:
        """Run a command and return its reply. If it fails, return the exception instead."""
        command = _Command(packed)
        self._unsent.append(command)
        try:
            while not command.is_done:
                if self._is_busy:
                    await command.wake.wait()
                    if not command.is_done:
                        command.wake = anyio.Event()
                else:
                    await self._run_batch()
            return command.reply
        finally:
            command.is_done = True
            if not self._is_busy:
                self._hand_over()

    def reset(self) -> None:
        """Reconnect before the next batch."""
        self._is_ready = False

    def _hand_over(self) -> None:
        """Wake the first caller that is still waiting, so that it does the reading and writing."""
        for command in chain(self._sent, self._unsent):
            if not command.is_done:
                command.wake.set()
                return

    async def _run_batch(self) -> None:
        self._is_busy = True
        try:
            with anyio.fail_after(self._batch_timeout):
                if not self._sent:
                    await self._send()
                while self._sent:
                    try:
                        # If this is cancelled, the next caller resumes where the parser stopped.
                        reply = await self.connection.read_response(disconnect_on_error=False)
                    except self._response_error as error:
                        reply = error
                    self._sent.popleft().answer(reply)
        except Exception as error:
            self._fail_all(error)
        finally:
            self._is_busy = False

    async def _send(self) -> None:
        connection = self.connection
        if not (self._is_ready and connection.is_connected):
            self._is_ready = False
            await connection.disconnect(nowait=True)
            await connection.send_command("SCRIPT", "LOAD", self._script)
            await connection.read_response()
            self._is_ready = True
        while self._unsent and len(self._sent) < _MAX_BATCH:
            if not (command := self._unsent.popleft()).is_done:
                self._sent.append(command)
        # If this is cancelled, redis-py disconnects, and the next caller's read fails the batch.
        await connection.send_packed_command([b"".join(p for c in self._sent for p in c.packed)])

    def _fail_all(self, error: Exception) -> None:
        self._is_ready = False
        for queue in (self._sent, self._unsent):
            while queue:
                queue.popleft().answer(error)
