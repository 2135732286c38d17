"""All that the command prints. Results go to standard output, and the rest to standard error.

Nothing here reads markup, and control characters are spelled out, so users' text stays text.
"""

import io
import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import typer
from rich.cells import cell_len

from agentkit import AgentkitError, UsageError
from agentkit.plugin import printable

FAILED, MISUSED, PAUSED, INTERRUPTED = 1, 2, 3, 130
log = logging.getLogger("agentkit")
_results = sys.stdout  # kept, since `sys.stdout` is turned away from programs that read this


def prepare() -> None:
    if isinstance(_results, io.TextIOWrapper):
        _results.reconfigure(errors="backslashreplace")


def say(text: str = "", *, end: str = "\n") -> None:
    _results.write(printable(text.replace("\r\n", "\n"), keep="\n\t") + end)
    _results.flush()


def say_json(data: object) -> None:
    say(json.dumps(data))


def note(text: str, *, end: str = "\n") -> None:
    """One line for the person, whatever `text` holds."""
    sys.stderr.write(printable(text) + end)
    sys.stderr.flush()


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A line for each row, however narrow the terminal: ids must stay whole, to be copied."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (w - cell_len(cell)) for cell, w in zip(line, widths, strict=True))
        say("  ".join(cells).rstrip())


@contextmanager
def progress(total: int) -> Iterator[Callable[[], None]]:
    """A bar on standard error, if that is a terminal. Each call of the function is one step."""
    global _results
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        direct = _results
        if direct.isatty():
            _results = sys.stderr  # which now prints above the bar
        try:
            yield partial(bar.advance, bar.add_task("", total=total))
        finally:
            _results = direct


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def brief(value: object, limit: int = 60) -> str:
    text = " ".join(as_text(value).split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def explain(error: BaseException) -> str:
    """An error on one line. The kernel's own explain themselves; others need their type."""
    text = " ".join(str(error).split())
    if isinstance(error, AgentkitError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def report(error: BaseException) -> int:
    """Print the error that ends the command, and return the exit code for it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, BrokenPipeError):  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), _results.fileno())
        return FAILED
    if isinstance(error, typer.Abort):
        return INTERRUPTED
    if isinstance(error, typer.TyperException):
        note(f"error: {' '.join(error.format_message().split())}")
        return error.exit_code
    if log.isEnabledFor(logging.DEBUG):
        _note_traceback(error)
    note(f"error: {explain(error)}")
    return MISUSED if isinstance(error, UsageError) else FAILED


def show_log(*, verbose: bool) -> None:
    log.addHandler(_LogLines())
    log.setLevel(logging.DEBUG if verbose else logging.WARNING)
    log.propagate = False


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, error = record.getMessage(), record.exc_info and record.exc_info[1]
        if error and log.isEnabledFor(logging.DEBUG):
            _note_traceback(error)
        if error and (frames := traceback.extract_tb(error.__traceback__)):
            text += f" {explain(error)} ({frames[-1].filename}, line {frames[-1].lineno})"
        note(f"log: {text}")


def _note_traceback(error: BaseException) -> None:
    sys.stderr.write(printable("".join(traceback.format_exception(error)), keep="\n"))
