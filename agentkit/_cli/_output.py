"""Standard streams that never block the code that prints to them.

A pager stops reading when its screen is full. A direct write would then block the event loop,
and healthy runs would time out. So output is queued in memory, and a thread writes it.
"""

import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TextIO

_CHUNK_BYTES = 64 * 1024
_POLL_SECONDS = 0.05


class BackgroundWriter:
    """Writes to one destination, in order, from a thread of its own.

    Once a write has failed, all later output is discarded, so printing never raises.

    Args:
        on_error: Called from the writing thread when a write first fails.
    """

    def __init__(self, on_error: Callable[[], None] = lambda: None) -> None:
        self.error: OSError | None = None
        self._on_error = on_error
        self._queue: SimpleQueue[tuple[io.RawIOBase, bytes] | threading.Event] = SimpleQueue()
        self._pid = os.getpid()
        self._closed = False
        self._abandoned = False
        self._write_started_at: float | None = None
        self._stall_limit: float | None = None
        threading.Thread(target=self._drain_queue, name="agentkit-output", daemon=True).start()

    @property
    def lost_output(self) -> bool:
        """Whether some output was discarded, after an error or because the reader stalled."""
        return self.error is not None or self._abandoned

    def wrap(self, stream: TextIO) -> TextIO:
        """Return a replacement for `stream` whose output goes through this writer."""
        if not isinstance(stream, io.TextIOWrapper):
            return stream
        stream.flush()
        raw: Any = getattr(stream.buffer, "raw", stream.buffer)
        queued: Any = _QueuedFile(raw, self)
        return io.TextIOWrapper(
            queued, encoding=stream.encoding, errors="backslashreplace", write_through=True
        )

    def write(self, file: io.RawIOBase, data: bytes) -> None:
        """Queue `data` for `file`. After `close`, or in a forked child, write it directly."""
        if self._closed or os.getpid() != self._pid:
            self._write_now(file, data)
        else:
            self._queue.put((file, data))

    def limit_stall(self, seconds: float) -> None:
        """Make `flush` give up once the reader has read nothing for this long."""
        self._stall_limit = seconds

    def flush(self) -> None:
        """Wait until the output that has been queued so far is written."""
        self._queue.put(written := threading.Event())
        while not self._abandoned and not written.wait(_POLL_SECONDS):
            started_at, limit = self._write_started_at, self._stall_limit
            if started_at is not None and limit is not None:
                self._abandoned = time.monotonic() - started_at > limit

    def close(self) -> None:
        """Flush the queue. Later output, such as that of exit handlers, is written directly."""
        self.flush()
        self._closed = True

    def _drain_queue(self) -> None:
        if sys.platform != "win32":
            # A signal that this thread received would not wake a blocked main thread.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
            else:
                self._write_now(*item)

    def _write_now(self, file: io.RawIOBase, data: bytes) -> None:
        remaining = memoryview(data)
        self._write_started_at = time.monotonic()
        try:
            while remaining and self.error is None and not self._abandoned:
                if (count := file.write(remaining[:_CHUNK_BYTES])) is None:
                    time.sleep(_POLL_SECONDS)  # The file is non-blocking, and it is full.
                else:
                    remaining, self._write_started_at = remaining[count:], time.monotonic()
        except (OSError, ValueError) as error:  # A closed file raises ValueError.
            self.error = error if isinstance(error, OSError) else BrokenPipeError()
            self._on_error()
        finally:
            self._write_started_at = None


class _QueuedFile(io.RawIOBase):
    """A binary file that stands in for `file`, and hands its writes to a `BackgroundWriter`."""

    def __init__(self, file: io.RawIOBase, writer: BackgroundWriter) -> None:
        self._file = file
        self._writer = writer

    @property
    def name(self) -> Any:
        return getattr(self._file, "name", None)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def isatty(self) -> bool:
        return self._file.isatty()

    def write(self, data: Any) -> int:
        copied = bytes(data)
        self._writer.write(self._file, copied)
        return len(copied)


def same_destination(first: TextIO, second: TextIO) -> bool:
    """Return whether two streams lead to the same terminal, pipe or file."""
    try:
        return os.path.sameopenfile(first.fileno(), second.fileno())
    except (AttributeError, OSError, ValueError):
        return False
