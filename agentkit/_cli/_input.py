"""Reads the tasks of a batch from JSON Lines or CSV."""

import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from agentkit import AgentkitError, RunOptions, Task, UsageError
from agentkit._cli._csv import ID_FIELDS, find_header, read_rows, row_fields
from agentkit._cli._terminal import print_note, shorten
from agentkit.plugin import digest, from_json

_CSV_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_JSON_LINE = re.compile(r'^[\ufeff \t]*\{\s*"', re.MULTILINE)

Record = tuple[int, Callable[[], dict[str, Any]]]
"""A line's number, and a function that parses its fields or raises an `AgentkitError`."""


@dataclass(slots=True)
class Line:
    """One line of JSON Lines, or one row of CSV."""

    number: int
    task: Task[Any] | AgentkitError
    """The task, or the error that says why the line cannot be used."""
    options: RunOptions
    id: Any = None
    """The line's own `id` field, which is printed with its result."""


def read_lines(path: Path, *, encoding: str, batch: str, defaults: RunOptions) -> list[Line]:
    """Read a batch's lines. A bad line holds its error, so that the other lines can still run.

    Args:
        path: The file, or `-` for standard input.
        encoding: The file's text encoding.
        batch: The name of the batch, which is part of each line's run id.
        defaults: The options that apply unless a line sets its own.

    Raises:
        UsageError: The file as a whole cannot be read.
    """
    name = "standard input" if str(path) == "-" else str(path)
    text = _read_text(path, name, encoding)
    if _is_csv(path, text):
        records = _csv_records(text, name, encoding)
    else:
        records = _json_records(text, name, encoding)
    lines = [_make_line(record, defaults) for record in records]
    _assign_run_ids(lines, batch)
    return lines


def _read_text(path: Path, name: str, encoding: str) -> str:
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise UsageError(f'{name} is a workbook. Save its sheet as "CSV UTF-8", and use that file.')
    source = sys.stdin.fileno() if str(path) == "-" else path
    try:
        with open(source, encoding=encoding, errors="surrogateescape") as file:
            return file.read().lstrip("\ufeff")
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    except (LookupError, UnicodeError) as error:
        raise UsageError(f"Cannot read {name} as {encoding}: {error}.") from None


def _is_csv(path: Path, text: str) -> bool:
    """Decide the format by the file's suffix, or else by whether it has a CSV header."""
    if path.suffix.lower() in _CSV_SUFFIXES:
        return bool(text.strip()) and not _JSON_LINE.match(text.lstrip())
    # Excel saves "Unicode Text" as .txt in UTF-16. Its header is recognized even if that encoding
    # was not named, so that the error can name it.
    text = _UNDECODED.sub("", text)
    return not _JSON_LINE.search(text) and find_header(text) is not None


def _csv_records(text: str, name: str, encoding: str) -> list[Record]:
    if undecoded := _UNDECODED.search(text):
        line_number = text.count("\n", 0, undecoded.start()) + 1
        found = "a NUL character" if undecoded[0] == "\0" else "a byte that cannot be decoded"
        raise UsageError(
            f"Line {line_number} of {name} is not {encoding} text: it has {found}. "
            'Save the file as "CSV UTF-8", '
            "or name its encoding. Excel's plain CSV usually needs --encoding cp1252, and its "
            '"Unicode Text" needs --encoding utf-16.'
        )
    if (header := find_header(text)) is None:
        first_line = shorten(text.strip().partition("\n")[0], 100)
        raise UsageError(
            f'{name} has no column named "prompt". Its first row is {first_line!r}. '
            'Put the heading "prompt" above the column that holds the tasks.'
        )
    rows = read_rows(text, header, name)
    if ignored := header.ignored_columns:
        print_note(
            f"warning: These columns are ignored: {shorten(', '.join(ignored), 200)}. "
            f'To pass one to the agent, give it a heading such as "data.{ignored[0]}".'
        )
    return [(number, partial(row_fields, cells, header)) for number, cells in rows]


def _json_records(text: str, name: str, encoding: str) -> list[Record]:
    # `splitlines` would also split at U+2028, which JSON allows inside a string.
    lines = [line.lstrip("\ufeff").strip() for line in text.split("\n")]
    if _is_json_array("".join(lines)):
        raise UsageError(
            f"{name} is one JSON array, but a batch needs one JSON object on each line. "
            "You can convert it with `jq -c '.[]'`."
        )
    return [
        (number, partial(_json_fields, line, encoding))
        for number, line in enumerate(lines, 1)
        if line
    ]


def _is_json_array(text: str) -> bool:
    try:
        return text.startswith("[") and isinstance(from_json(text), list)
    except AgentkitError:
        return False


def _json_fields(line: str, encoding: str) -> dict[str, Any]:
    if _UNDECODED.search(line):
        raise UsageError(
            f"The line is not {encoding} text. Name the file's encoding with --encoding."
        )
    if not isinstance(fields := from_json(line), dict):
        raise UsageError(
            'Each line must be a JSON object such as {"prompt": "..."}, '
            f"but this one is {shorten(line)}."
        )
    return fields


def _make_line(record: Record, defaults: RunOptions) -> Line:
    number, parse = record
    fields: dict[str, Any] = {}
    try:
        fields = parse()
        ids: Any = {
            name: str(value) if type(value) is int else value
            for name in ID_FIELDS
            if (value := fields.get(name)) is not None
        }
        return Line(number, _make_task(fields), defaults | ids, fields.get("id"))
    except AgentkitError as error:
        return Line(number, error, {}, fields.get("id"))


def _make_task(fields: dict[str, Any]) -> Task[Any]:
    if "prompt" not in fields:
        raise UsageError(
            f'The line needs a "prompt" field, but its fields are {shorten(list(fields))}.'
        )
    tags, capability = fields.get("tags") or [], fields.get("capability")
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        raise UsageError(f'"tags" must be a list of strings, but got {shorten(repr(tags))}.')
    if not isinstance(capability, str | None):
        raise UsageError(f'"capability" must be a string, but got {shorten(capability)}.')
    return Task(fields["prompt"], data=fields.get("data") or {}, tags=tags, capability=capability)


def _assign_run_ids(lines: list[Line], batch: str) -> None:
    """Give each line an id that stays the same when other lines are added, removed or moved.

    Stored lines are found by this id. If the formula changed, they would all be run again.
    """
    occurrences: Counter[str] = Counter()
    for line in lines:
        if isinstance(line.task, Task) and "run_id" not in line.options:
            content = digest([line.task.to_data(), line.id, *map(line.options.get, ID_FIELDS)])
            occurrences[content] += 1
            line.options["run_id"] = digest([batch, content, occurrences[content]])
