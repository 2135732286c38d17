"""Ends the process even if a thread never returns."""

import atexit
import logging
import os
import signal
import sys
import threading
from contextlib import suppress

_WAIT_SECONDS = 0.5


class ExitWatchdog:
    """Limits how long Python waits for threads before it exits.

    The thread of a synchronous tool cannot be stopped, and Python would wait for it forever.
    The watchdog interrupts that wait with a signal, as Ctrl-C does. Python then runs the exit
    handlers as usual, so traces are still saved.

    Create it before the user's program is imported. Exit handlers run in reverse order, so the
    one that ends the process then comes after the program's own.
    """

    def __init__(self) -> None:
        self._code = 0
        self._fired = False
        self._disarmed = False
        atexit.register(self._exit_if_fired)

    def start(self, code: int) -> None:
        """Exit with `code` if the process is still waiting for threads after a short time."""
        self._code = code
        if sys.platform == "win32":
            # No signal can interrupt the wait on Windows, so the exit handlers do not run.
            timer = threading.Timer(_WAIT_SECONDS, self._exit_now)
            timer.daemon = True
            atexit.register(timer.cancel)
            timer.start()
        else:
            atexit.register(self._disarm)
            signal.signal(signal.SIGALRM, self._interrupt_wait)
            # The timer repeats, because asyncio waits for its threads before Python does.
            signal.setitimer(signal.ITIMER_REAL, _WAIT_SECONDS, _WAIT_SECONDS)

    def _interrupt_wait(self, *_: object) -> None:
        if not self._disarmed:
            self._fired = True
            sys.unraisablehook = lambda _: None  # Python would report the interruption.
            raise SystemExit(self._code)

    def _disarm(self) -> None:
        self._disarmed = True
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _exit_if_fired(self) -> None:
        # It is not safe to finalize the interpreter while a thread may hold a stream's lock.
        if self._fired:
            self._exit_now()

    def _exit_now(self) -> None:
        with suppress(Exception):
            logging.shutdown()
            sys.stdout.flush()
        os._exit(self._code)  # Despite its name, this function is public and documented.
