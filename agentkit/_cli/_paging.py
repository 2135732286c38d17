"""Prints one page of a listing, and says how to get the next."""

import shlex
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from agentkit import Runtime
from agentkit._cli._opening import with_runtime
from agentkit._cli._terminal import print_json, print_note, print_table

T = TypeVar("T")


def print_page(
    store: str | None,
    read: Callable[[Runtime, int | None], Awaitable[Sequence[T]]],
    *,
    limit: int,
    noun: str,
    header: Sequence[str],
    row: Callable[[T], Sequence[str]],
    data: Callable[[T], object] | None,
) -> None:
    """Read a page from the store, and print it.

    Args:
        store: The URL of the store.
        read: Lists at most the given number of things, or all of them if that is None.
        limit: The size of the page, or 0 for no limit.
        noun: What is listed, in the plural.
        header: The headings of the table.
        row: Returns the cells for one thing. The first is the id that `--after` takes.
        data: If given, it returns the JSON data to print for one thing, instead of a row.
    """
    found = with_runtime(store, lambda runtime: read(runtime, limit + 1 if limit else None))
    page = found[: limit or None]
    if data is None:
        print_table(header, map(row, page))
    else:
        for each in page:
            print_json(data(each))
    if len(found) > len(page):
        last_id = shlex.quote(row(page[-1])[0])
        print_note(f"There are more {noun}. For the next page, add --after {last_id}")
