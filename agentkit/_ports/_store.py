"""The store: versioned values and append-only logs, changed by atomic commits."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import quote, unquote

from agentkit._values._errors import DamagedRecord
from agentkit._values._json import to_json


@dataclass(slots=True)
class Entry:
    """A stored value. Its `version` is the revision of the commit that wrote it."""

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
    """Set a value. With `expect`, only if that is its version; 0 means that it is absent."""

    __slots__ = ("data", "expect", "key")

    def __init__(self, key: str, value: object, *, expect: int | None = None) -> None:
        self.key = key
        self.data = to_json(value)
        self.expect = expect


class Append:
    """Add items to a log. With `expect`, only if that is its length."""

    __slots__ = ("data", "expect", "key")

    def __init__(self, key: str, items: Iterable[object], *, expect: int | None = None) -> None:
        self.key = key
        self.data = [*map(to_json, items)]
        self.expect = expect


class Delete:
    """Remove the value and the log under a key. `expect` is the value's version."""

    __slots__ = ("expect", "key")

    def __init__(self, key: str, *, expect: int | None = None) -> None:
        self.key = key
        self.expect = expect


class Check:
    """Write nothing, but fail the commit unless the value has this version."""

    __slots__ = ("expect", "key")

    def __init__(self, key: str, *, expect: int) -> None:
        self.key = key
        self.expect = expect


Write = Put | Append | Delete | Check


class Store(Protocol):
    """Where journals, sessions, memory, beliefs and the board live.

    A key can hold a value, a log, or both. A store connects on first use, and again after
    `aclose`. Its failures are `StoreError`. One that cannot commit atomically sets
    `atomic = False`, and a runtime then refuses to keep journals on it.

    A store that has a clock of its own may also define `async def now(self) -> float`, which
    returns that clock's time in seconds since the epoch. Processes on different machines then
    measure leases by it, so it does not matter if their own clocks disagree.
    """

    async def get(self, key: str) -> Entry | None:
        """The value under `key`."""

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        """The values whose keys start with `prefix` and follow `after`, in code point order."""

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """The items of a log from position `start`. A missing log is empty."""

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply all the writes in order, or none, and return the commit's revision.

        Each `expect` is tested against the state before the commit, and the first that fails
        raises `Conflict`. A commit with a `Put` gets a higher revision than any before it, so a
        key never has the same version twice.
        """

    async def aclose(self) -> None:
        """Release connections."""


def store_key(*parts: str | None) -> str:
    """Join parts into a key, escaped so that no part can pass for two. `None` differs from ""."""
    key = ""
    for part in parts:
        key += "/!" if part is None else "/" + (part if part.isalnum() else quote(part, safe=""))
    return key[1:]


def key_parts(key: str) -> list[str | None]:
    """The parts that `store_key` joined."""
    return [None if part == "!" else unquote(part) for part in key.split("/")]
