"""Formats and prints text. Results go to standard output, and all else goes to standard error.

Markup is never interpreted and control characters are escaped, so text from users and models
cannot change what the terminal shows.
"""

import io
import json
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TextIO

import typer
from rich.cells import cell_len

from agentkit import AgentkitError, UsageError
from agentkit.plugin import printable

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_PAUSED = 3
EXIT_INTERRUPTED = 130

log = logging.getLogger("agentkit")
# With --json, `sys.stdout` is redirected to standard error, so the real stream is kept here.
_result_stream: TextIO = sys.stdout


def set_result_stream(stream: TextIO) -> None:
    """Print results to `stream`, and escape any character that its encoding lacks."""
    global _result_stream
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    _result_stream = stream


def print_result(text: str = "", *, end: str = "\n") -> None:
    """Print text to standard output."""
    _result_stream.write(printable(text.replace("\r\n", "\n"), keep="\n\t") + end)
    _result_stream.flush()


def print_json(data: object) -> None:
    """Print data to standard output as one line of JSON."""
    print_result(strict_json(data))


def print_note(text: str, *, end: str = "\n") -> None:
    """Print one line to standard error. Line breaks in `text` are escaped."""
    sys.stderr.write(printable(text) + end)
    sys.stderr.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Rows are never wrapped, so that ids can be copied whole."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (w - cell_len(cell)) for cell, w in zip(line, widths, strict=True))
        print_result("  ".join(cells).rstrip())


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar if standard error is a terminal. Yield a function that advances it."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        original = _result_stream
        if original.isatty():
            set_result_stream(sys.stderr)  # Rich has replaced it, and prints above the bar.
        try:
            yield partial(bar.advance, bar.add_task("", total=total))
        finally:
            set_result_stream(original)


def strict_json(data: object) -> str:
    """Encode data as JSON, which has no NaN or infinity, so those become null."""
    try:
        return json.dumps(data, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None))


def as_text(value: object) -> str:
    """Return a string as it is, and any other data as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shorten(value: object, limit: int = 60) -> str:
    """Return a value as one line of at most `limit` characters."""
    text = " ".join(as_text(value).split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 line" or "2 lines"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_time(timestamp: float) -> str:
    """Return a Unix timestamp as a local date and time."""
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))
    except (OSError, OverflowError, ValueError):  # A timer can outlast the calendar.
        return f"{timestamp:g} s after 1970"


def format_error(error: BaseException) -> str:
    """Return an error as one line. Errors that are not agentkit's are shown with their type."""
    text = " ".join(str(error).split())
    if isinstance(error, AgentkitError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def report_error(error: BaseException) -> int:
    """Print the error that ends the command, and return the exit code for it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, BrokenPipeError):
        # The reader has left, as `head` does. Python's flush at exit must not fail as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _result_stream.fileno())
        return EXIT_FAILED
    if isinstance(error, typer.Abort):
        return EXIT_INTERRUPTED
    if isinstance(error, typer.TyperException):
        print_note(f"error: {' '.join(error.format_message().split())}")
        return error.exit_code
    if log.isEnabledFor(logging.DEBUG):
        _print_traceback(error)
    print_note(f"error: {format_error(error)}")
    return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED


def configure_logging(*, verbose: bool) -> None:
    """Print agentkit's log records and Python's warnings to standard error, one line each."""
    log.addHandler(_OneLineHandler())
    log.setLevel(logging.DEBUG if verbose else logging.WARNING)
    log.propagate = False
    if not verbose:
        warnings.formatwarning = _format_warning


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"warning: {printable(str(message))}\n"


class _OneLineHandler(logging.Handler):
    """Prints a record with the place of its exception. It prints tracebacks only if verbose."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "also_warned", False):  # `warnings.warn` prints the same message.
            return
        text, error = record.getMessage(), record.exc_info and record.exc_info[1]
        if error and log.isEnabledFor(logging.DEBUG):
            _print_traceback(error)
        if error and (frames := traceback.extract_tb(error.__traceback__)):
            text += f" {format_error(error)} ({frames[-1].filename}, line {frames[-1].lineno})"
        print_note(f"log: {text}")


def _print_traceback(error: BaseException) -> None:
    sys.stderr.write(printable("".join(traceback.format_exception(error)), keep="\n"))
