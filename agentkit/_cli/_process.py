"""The process of a command that runs agents: its streams, event loop, signals and exit."""

import itertools
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn, Self

import anyio
import typer

from agentkit import Runtime
from agentkit._cli._exit import ExitWatchdog
from agentkit._cli._output import BackgroundWriter, same_destination
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import EXIT_FAILED, print_note, report_error, set_result_stream
from agentkit._runs._interceptors import intercept

_SIGHUP: int | None = getattr(signal, "SIGHUP", None)  # Windows does not have it.
_READER_STALL_SECONDS = 2.0

Work = Callable[[GracefulShutdown], Awaitable[int]]


class CommandProcess:
    """Runs a command's work, and exits: `with CommandProcess() as process`.

    Enter it before the user's program is imported, so that the program's own log handlers get
    the streams that never block.

    Args:
        results_only: Send what agents print to standard error, to keep the results parseable.
        is_server: Keep working if standard output closes, and exit with 0 after a signal.
        stdout_is_protocol: Leave standard output alone, because a protocol is spoken on it.
    """

    def __init__(
        self,
        *,
        results_only: bool = False,
        is_server: bool = False,
        stdout_is_protocol: bool = False,
    ) -> None:
        self._results_only = results_only
        self._is_server = is_server
        self._stdout_is_protocol = stdout_is_protocol
        self._watchdog = ExitWatchdog()
        self._shutdown: GracefulShutdown | None = None
        self._signal: int | None = None
        self._stop_signal_count = itertools.count(1)
        self._stdout = BackgroundWriter(self._on_output_error)
        # Two streams that share a destination share a writer, which keeps their lines in order.
        shared = same_destination(sys.stdout, sys.stderr)
        self._stderr = self._stdout if shared else BackgroundWriter()

    def __enter__(self) -> Self:
        sys.stderr = self._stderr.wrap(sys.stderr)
        if not self._stdout_is_protocol:
            sys.stdout = self._stdout.wrap(sys.stdout)
            set_result_stream(sys.stdout)
        if self._results_only:
            sys.stdout = sys.stderr
        return self

    def __exit__(self, *_: object) -> None:
        self._close_streams()

    @property
    def output_closed(self) -> bool:
        """Whether standard output can no longer be written, as after `| head`."""
        return self._stdout.error is not None

    def run(
        self,
        runtime: Runtime,
        work: Work,
        *,
        grace: float = 0,
        on_stopped: Callable[[], None] = lambda: None,
        on_exit: Callable[[], None] = lambda: None,
    ) -> NoReturn:
        """Open the runtime, do the work, and exit with the code that the work returns.

        If the work is stopped early, its runs stay open in the store.

        Args:
            runtime: The runtime to open and close.
            work: The command's work.
            grace: How many seconds running tools get to finish when the work is stopped.
            on_stopped: Called if a signal or a closed standard output stopped the work.
            on_exit: Called last, once all results have been written.
        """

        async def main() -> int:
            try:
                code = await self._run_until_stopped(runtime, work, grace)
                if code is None:
                    on_stopped()
            except Exception as error:
                code = report_error(error)
            self._stdout.flush()
            code = self._exit_code(code)
            on_exit()
            self._close_streams()
            self._watchdog.start(code)
            return code

        raise typer.Exit(anyio.run(main))

    async def _run_until_stopped(self, runtime: Runtime, work: Work, grace: float) -> int | None:
        """Return the work's exit code, or None if it was stopped."""
        shutdown = self._shutdown = GracefulShutdown(grace)
        # These are not asyncio's handlers, so a second signal works even if the loop is blocked.
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        # `nohup` ignores SIGHUP, and that must stay so.
        if _SIGHUP is not None and signal.getsignal(_SIGHUP) == signal.SIG_DFL:
            signal.signal(_SIGHUP, self._on_signal)
        if self.output_closed:
            self._on_output_error()
        code = None
        with intercept(shutdown.middleware):
            async with runtime, anyio.create_task_group() as tasks:
                tasks.start_soon(shutdown.cancel_when_requested, tasks.cancel_scope)
                code = await work(shutdown)
                # Other runs may have become due meanwhile, and their tools must not be cut off.
                shutdown.request()
        return code

    def _on_signal(self, number: int, _: object) -> None:
        assert self._shutdown is not None
        if number == signal.SIGINT and self._signal is None and self._shutdown.interrupt_block():
            return
        # A terminal that closes often sends SIGHUP twice, so it never counts as a second signal.
        # `next` is atomic, which matters because one signal can interrupt another's handler.
        if number != _SIGHUP and next(self._stop_signal_count) > 1:
            os._exit(128 + number)  # Despite its name, this function is public and documented.
        # After Ctrl-C a person may still be reading in a pager. After other signals nobody is.
        if number != signal.SIGINT:
            for writer in (self._stdout, self._stderr):
                writer.limit_stall(_READER_STALL_SECONDS)
        self._signal = self._signal or number
        self._shutdown.request()

    def _on_output_error(self) -> None:
        if self._shutdown is not None and not self._is_server:
            self._shutdown.request()

    def _exit_code(self, work_code: int | None) -> int:
        """Return the exit code, and report an error on standard output if there was one."""
        if self._is_server:
            return work_code or 0
        if work_code is None and self._signal is not None:
            return 128 + self._signal
        error = self._stdout.error
        if error is not None and not isinstance(error, BrokenPipeError):
            print_note(f"error: Cannot write to standard output: {error.strerror}.")
        return EXIT_FAILED if work_code is None or self._stdout.lost_output else work_code

    def _close_streams(self) -> None:
        self._stdout.close()
        self._stderr.close()
