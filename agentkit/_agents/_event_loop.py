"""The event loop that serves all of the threads that have none of their own."""

import threading
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context

import anyio
from anyio.from_thread import BlockingPortal

from agentkit._values._forking import reset_in_child


class SharedEventLoop:
    """Runs an event loop in a thread, for as long as anybody is using it.

    anyio's `BlockingPortalProvider` does the same, but it waits for its thread when it is garbage
    collected. That hangs a forked child, and a program that exits while the loop is in use.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._running: tuple[BlockingPortal, threading.Thread] | None = None

    def acquire(self) -> BlockingPortal:
        """Return the loop's portal. Call `release` when you no longer need it."""
        reset_in_child(self, SharedEventLoop._reset)
        with self._lock:
            if self._running is None:
                self._running = _start_loop()
            self._users += 1
            return self._running[0]

    def release(self) -> None:
        """Stop using the loop. The last user waits until its thread has ended."""
        with self._lock:
            self._users -= 1
            if self._users or self._running is None:
                return
            (portal, thread), self._running = self._running, None
        with suppress(RuntimeError):  # a callback has ended the loop, as with `sys.exit()`
            portal.call(portal.stop)
        thread.join()


def _start_loop() -> tuple[BlockingPortal, threading.Thread]:
    opened: Future[BlockingPortal] = Future()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            opened.set_result(portal)
            await portal.sleep_until_stopped()

    def run() -> None:
        try:
            # A thread can inherit its creator's context, in which a loop may seem to be running.
            Context().run(anyio.run, serve)
        except BaseException as error:
            if opened.done():
                raise
            opened.set_exception(error)

    thread = threading.Thread(target=run, name="agentkit-event-loop", daemon=True)
    thread.start()
    return opened.result(), thread


shared_loop = SharedEventLoop()
