"""The protocol of a store, which holds versioned values and append-only logs."""

import json
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import quote, unquote

from agentkit._values._errors import DamagedRecord
from agentkit._values._json import to_json

PAGE_SIZE = 500


@dataclass(slots=True)
class Entry:
    """A stored value.

    Attributes:
        key: The key that the value is stored under.
        value: The value, as JSON data.
        version: The revision of the commit that wrote it. Pass it as a write's `expect`.
    """

    key: str
    value: Any
    version: int

    @classmethod
    def decode(cls, key: str, data: bytes | str, version: int) -> "Entry":
        """Build an entry from what a store has kept. Stores call this.

        Args:
            key: The key of the value or the log.
            data: The JSON text of `Put.data`, or of one item of `Append.data`.
            version: The revision of the commit that wrote the value.

        Returns:
            The entry, with its value decoded.

        Raises:
            StoreError: The data is not JSON. The error's `key` attribute names the record.
        """
        return cls(key, decode_record(key, data), version)


def decode_record(key: str, data: bytes | str) -> Any:
    """Decode a value or a log item that is stored under `key`, or raise `DamagedRecord`."""
    try:
        return json.loads(data if isinstance(data, str) else data.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedRecord(key, f"it is not valid JSON ({error})") from None


class Put:
    """A write that sets the value under a key.

    Args:
        key: The key.
        value: The value. It is encoded as JSON at once, into the attribute `data`.
        expect: The version that the value must have now, or 0 if there must be no value. With
            None, the write is unconditional.

    Raises:
        DataError: The value cannot be written as JSON.
    """

    __slots__ = ("data", "expect", "key")

    def __init__(self, key: str, value: object, *, expect: int | None = None) -> None:
        self.key = key
        self.data = to_json(value)
        """The value, encoded as JSON."""
        self.expect = expect


class Append:
    """A write that adds items to the end of the log under a key.

    Args:
        key: The key.
        items: The items. They are encoded as JSON at once, into the list `data`.
        expect: The length that the log must have now. With None, the write is unconditional.

    Raises:
        DataError: An item cannot be written as JSON.
    """

    __slots__ = ("data", "expect", "key")

    def __init__(self, key: str, items: Iterable[object], *, expect: int | None = None) -> None:
        self.key = key
        self.data = [*map(to_json, items)]
        """The items, each encoded as JSON."""
        self.expect = expect


class Delete:
    """A write that removes both the value and the log under a key.

    Args:
        key: The key.
        expect: The version that the value must have now. With None, the write is unconditional.
    """

    __slots__ = ("expect", "key")

    def __init__(self, key: str, *, expect: int | None = None) -> None:
        self.key = key
        self.expect = expect


class Check:
    """A condition on a commit, which writes nothing itself.

    Args:
        key: The key.
        expect: The version that the value must have now, or 0 if there must be no value.
    """

    __slots__ = ("expect", "key")

    def __init__(self, key: str, *, expect: int) -> None:
        self.key = key
        self.expect = expect


Write = Put | Append | Delete | Check
"""One of the writes that `Store.commit` applies."""


class Store(Protocol):
    """The storage for journals, sessions, memory, beliefs and the blackboard.

    A key can hold a value, a log, or both. A store connects on first use, and again after
    `aclose`. Every method raises `StoreError` if the store fails, or if a record that it reads is
    damaged. A store that cannot commit atomically sets `atomic = False`, and a runtime then
    refuses to keep journals on it.

    A store that has a clock of its own may also define `async def now(self) -> float`, which
    returns that clock's time in seconds since the epoch. Processes on different machines then
    measure leases by it, so it does not matter if their own clocks disagree.

    `agentkit store copy` needs two more optional methods, which the built-in stores have:

    - `log_keys()` is an async iterator over the keys of all logs that have items, in any order.
    - `async def import_entries(self, entries, *, revision)` writes each `Entry` with the version
      that it already has. Every later commit must get a revision that is higher than `revision`.

    The command also takes `commit([])` on a durable store to return its latest revision.
    """

    async def get(self, key: str) -> Entry | None:
        """Read the value under a key.

        Args:
            key: The key.

        Returns:
            The value with its version, or None if there is no value.
        """

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        """List the values whose keys start with a prefix.

        Args:
            prefix: The beginning of the keys. It is plain text, without wildcards.
            after: Return only the keys that sort after this one, to read the next page.
            limit: The most entries to return.

        Returns:
            The entries, sorted by the code points of their keys.
        """

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """Read the items of a log.

        Args:
            key: The log's key.
            start: The position of the first item to return, counted from 0.
            limit: The most items to return.

        Returns:
            The items, oldest first. A log that does not exist has none.
        """

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply all the writes in order, or none, and return the commit's revision.

        Args:
            writes: The writes. Each `expect` is tested against the state before the commit.

        Returns:
            The revision, which becomes the version of each value that was put. A commit with a
            `Put` gets a higher revision than any before it, so no key has a version twice.

        Raises:
            Conflict: An `expect` did not hold. The error names the first such key.
        """

    async def aclose(self) -> None:
        """Close the store's connections."""


async def list_pages(store: Store, prefix: str) -> AsyncIterator[Sequence[Entry]]:
    """List the values under a prefix in pages, so that they need not all fit in memory.

    You may delete the entries of one page before you read the next.

    Args:
        store: The store to read.
        prefix: The beginning of the keys.

    Yields:
        Between 1 and 500 entries at a time, in the order of their keys.

    Raises:
        StoreError: The store failed, or a value is damaged.
    """
    after = None
    while page := await store.list(prefix, after=after, limit=PAGE_SIZE):
        yield page
        if len(page) < PAGE_SIZE:
            return
        after = page[-1].key


def store_key(*parts: str | None) -> str:
    """Join parts into a store key, with slashes between them.

    Args:
        *parts: Any strings, or None. They are escaped, so a slash inside a part is never taken
            for a separator. None and the empty string give different keys.

    Returns:
        The key, which `key_parts` can split again.
    """
    return "/".join(map(key_part, parts))


def key_part(part: str | None) -> str:
    """Escape one part of a key."""
    return "!" if part is None else part if part.isalnum() else quote(part, safe="")


def key_parts(key: str) -> list[str | None]:
    """Split a key into the parts that it was made from.

    Args:
        key: What `store_key` returned.
    """
    return [None if part == "!" else unquote(part) for part in key.split("/")]
