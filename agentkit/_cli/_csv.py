"""Reads the rows of a CSV file, in the forms that spreadsheets save."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from agentkit import DataError, UsageError
from agentkit._cli._terminal import shorten
from agentkit.plugin import from_json

# The order is part of each line's run id, so it must not change.
ID_FIELDS = ("run_id", "user_id", "tenant_id", "session_id")
_COLUMNS = ("prompt", "id", "data", "tags", "capability", *ID_FIELDS)
_DATA_PREFIX = "data."
_DELIMITERS = ",;\t|"
# A file with only one column has no delimiter, so its commas may be unquoted.
_NO_DELIMITER = "\x1f"
_MAX_TITLE_ROWS = 50
_MAX_CELL_LENGTH = 2**31 - 1
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


@dataclass(frozen=True, slots=True)
class Header:
    """The row that names the columns."""

    row_number: int
    delimiter: str
    columns: list[str]
    """The names, with those that the batch knows in their usual spelling."""

    @property
    def ignored_columns(self) -> list[str]:
        return [name for name in self.columns if name and not _is_used(name)]


def find_header(text: str) -> Header | None:
    """Return the row that has a `prompt` heading, or None. Any rows above it are titles."""
    candidates = []
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = islice(_reader(text, delimiter, strict=False), _MAX_TITLE_ROWS)
            for number, cells in enumerate(rows, 1):
                if "prompt" in (columns := [_column_name(cell) for cell in cells]):
                    used = delimiter if len(columns) > 1 else _NO_DELIMITER
                    candidates.append(Header(number, used, columns))
                    # A lone "Prompt" may be a title, with the real header below it.
                    if sum(map(bool, columns)) > 1:
                        break
    return min(
        candidates,
        key=lambda header: (-sum(map(_is_used, header.columns)), header.row_number),
        default=None,
    )


def read_rows(text: str, header: Header, name: str) -> list[tuple[int, list[str]]]:
    """Return the rows below the header, each with its row number. Empty rows are skipped.

    Raises:
        UsageError: A column appears twice, or broken quotes make it unclear where a row ends.
    """
    for column, count in Counter(filter(_is_used, header.columns)).items():
        if count > 1:
            raise UsageError(f"{name} has {count} columns named {column!r}. Keep only one.")
    rows, number = [], 0
    try:
        for number, cells in enumerate(_reader(text, header.delimiter, strict=True), 1):
            # Files that were joined together repeat their header.
            is_header = [_column_name(cell) for cell in cells] == header.columns
            if number > header.row_number and not is_header and any(map(str.strip, cells)):
                rows.append((number, cells))
    except csv.Error as error:
        raise UsageError(
            f"Row {number + 1} of {name} is not valid CSV: {error}. A cell that begins with a "
            'quote must end with one, and each quote inside it must be written as "".'
        ) from None
    return rows


def row_fields(cells: list[str], header: Header) -> dict[str, Any]:
    """Return a row as the fields that a line of JSON would have. Empty cells are left out.

    Raises:
        UsageError: The row has too many cells, or a cell cannot be used.
    """
    if any(map(str.strip, cells[len(header.columns) :])):
        raise UsageError(
            f"The row has {len(cells)} cells, but the header has {len(header.columns)}. "
            f"Put quotes around any text that contains {header.delimiter!r}."
        )
    values = {
        column: value
        for column, cell in zip(header.columns, cells, strict=False)
        if _is_used(column) and (value := _cell_value(cell))
    }
    # Such a row usually holds totals or units, and must not be run as a task.
    if "prompt" not in values and "capability" not in values:
        raise UsageError("The prompt cell is empty. Fill it in, or remove the row.")
    for column in ID_FIELDS:
        if _ROUNDED_NUMBER.fullmatch(values.get(column, "")):
            raise UsageError(
                f"The {column} {values[column]} looks like a long number that a spreadsheet has "
                "rounded. Format the column as text, and enter the ids again."
            )
    fields: dict[str, Any] = {"prompt": ""} | {c: v for c, v in values.items() if c in _COLUMNS}
    fields["tags"] = _parse_tags(values.get("tags", ""))
    fields["data"] = _parse_data(values.get("data", "{}")) | {
        column.removeprefix(_DATA_PREFIX): value
        for column, value in values.items()
        if column.startswith(_DATA_PREFIX)
    }
    return fields


def _reader(text: str, delimiter: str, *, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(_MAX_CELL_LENGTH)
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _column_name(cell: str) -> str:
    """Return the usual spelling of a heading, such as `user_id` for "User ID"."""
    name = cell.lstrip("\ufeff").strip()
    if name.lower().startswith(_DATA_PREFIX):
        return _DATA_PREFIX + name[len(_DATA_PREFIX) :]
    letters = re.sub(r"[\s_-]", "", name.lower())
    return next((column for column in _COLUMNS if column.replace("_", "") == letters), name)


def _is_used(column: str) -> bool:
    return column in _COLUMNS or column.startswith(_DATA_PREFIX)


def _cell_value(cell: str) -> str:
    """Return a cell's text. Exports write `="007"` so that Excel keeps the leading zeros."""
    text = cell.strip()
    return formula[1] if (formula := _TEXT_FORMULA.fullmatch(text)) else text


def _parse_tags(text: str) -> Any:
    if text.startswith("["):
        return _parse_json(text, "tags")
    return [tag.strip() for tag in re.split("[,;]", text) if tag.strip()]


def _parse_data(text: str) -> dict[str, Any]:
    if not isinstance(data := _parse_json(text, "data"), dict):
        raise UsageError(f"The data cell must hold a JSON object, but it holds {shorten(text)}.")
    return data


def _parse_json(text: str, column: str) -> Any:
    try:
        return from_json(text)
    except DataError as error:
        raise UsageError(f"Cannot read the {column} cell {shorten(text)!r}. {error}") from None
