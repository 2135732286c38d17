"""A `Store` on Workers KV.

A value is the KV key `PREFIXv:KEY`. Each item of a log has a key of its own,
`PREFIXl:KEY!!TIME-INDEX-WRITER`, so that two writers never overwrite each other's items. Every
KV value is the JSON text `[version, value]`, and a version is a time in microseconds.
"""

import json
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from agentkit import Append, DataError, Delete, Entry, Put, StoreError, UsageError, Write
from agentkit.plugin import new_id
from agentkit_cloudflare._api import NamespaceClient
from agentkit_cloudflare._limits import RecentWrites

_DEFAULT_BASE_URL = "https://api.cloudflare.com/client/v4"
_MAX_KEY_BYTES = 512
_MAX_VALUE_BYTES = 25 * 1024 * 1024
_ITEM_SEPARATOR = "!!"  # This cannot occur in an escaped key.
_ID = re.compile(r"[A-Za-z0-9_-]+")
_TOKEN = re.compile(r"[!-~]+")
_HTTP = re.compile(r"https?://[\w.\[\]:-]+(/[\w./-]*)?")
_UNSAFE = re.compile(r'[^"-}]')
_ESCAPED = re.compile(r"!([0-9a-f]{2})|~([0-9a-f]{6})")


class KVStore:
    """A store on Cloudflare Workers KV, for an agent's `sessions=` and `memory=`.

    KV has no transactions, so this cannot be a runtime's own store. The store reads its own writes
    at once, but those of other processes can take a minute or more to appear.

    Args:
        account_id: The id of the Cloudflare account.
        namespace_id: The id of the KV namespace, which is not its name.
        api_token: A token with the permission Workers KV Storage Write. The default is
            `CLOUDFLARE_API_TOKEN`, but that variable is not read if you pass `base_url`.
        prefix: Text to put before every key, so that several programs can share a namespace.
        base_url: The address of the API. The default is `CLOUDFLARE_BASE_URL`, or else Cloudflare's
            own.
        timeout: How many seconds the server may stay silent during a call.
        max_calls: The most API calls to make in any five minutes. Beyond that, operations fail with
            `StoreError` until there is room again.

    Raises:
        UsageError: There is no token, or an argument is not valid.
    """

    atomic = False
    """A commit that fails may be partly applied, so a runtime keeps no journals here."""

    def __init__(
        self,
        account_id: str,
        namespace_id: str,
        *,
        api_token: str | None = None,
        prefix: str = "",
        base_url: str | None = None,
        timeout: float = 30.0,
        max_calls: int = 1000,
    ) -> None:
        if base_url is None:
            # The token in the environment is never sent to an address that the caller chose.
            base_url = os.environ.get("CLOUDFLARE_BASE_URL") or _DEFAULT_BASE_URL
            api_token = api_token or os.environ.get("CLOUDFLARE_API_TOKEN")
        if not _TOKEN.fullmatch(token := (api_token or "").strip()):
            raise UsageError(
                "The API token for Workers KV is missing, or has a space or a line break. Pass "
                "api_token=, or set CLOUDFLARE_API_TOKEN. The variable is ignored if you pass "
                "base_url=."
            )
        if not (_ID.fullmatch(account_id) and _ID.fullmatch(namespace_id)):
            raise UsageError(
                "account_id and namespace_id can contain only letters, digits, _ and -. "
                "Give the ids of the account and the namespace, not their names."
            )
        if not _HTTP.fullmatch(base_url):
            raise UsageError(f"base_url is not an HTTP address such as {_DEFAULT_BASE_URL}.")
        if isinstance(timeout, timedelta) or not 0 < timeout < math.inf:
            raise UsageError(f"timeout must be a positive number of seconds, but got {timeout!r}.")
        if max_calls < 1:
            raise UsageError(f"max_calls must be at least 1, but got {max_calls!r}.")
        url = f"{base_url.rstrip('/')}/accounts/{account_id}/storage/kv/namespaces/{namespace_id}"
        self._api = NamespaceClient(url, token, timeout=timeout, max_calls=max_calls)
        self._value_prefix, self._log_prefix = f"{_escape(prefix)}v:", f"{_escape(prefix)}l:"
        self._recent_writes = RecentWrites()
        self._version = 0

    async def get(self, key: str) -> Entry | None:
        """Return the value under `key`, or None. See `Store.get`."""
        return next(iter(await self._entries([self._value_prefix + _escape(key)])), None)

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """Return the items of the log under `key`. See `Store.read`."""
        names = (await self._list_keys(self._item_prefix(key)))[start:][:limit]
        return [value for _, _, value in await self._fetch(names)]

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply writes, though not atomically.

        Args:
            writes: The writes. None of them may have an `expect`.

        Returns:
            The version of the values that were put, which is a time in microseconds.

        Raises:
            UsageError: A write has an `expect`.
            DataError: A key or a value is too large for KV. Nothing was written.
            StoreError: KV failed. Some of the writes may have been applied.
        """
        if any(write.expect is not None for write in writes):
            raise UsageError(
                "Workers KV has no compare-and-set, so a write cannot have expect=. "
                "Leave it out, or use a store such as SQLite or Redis."
            )
        version = self._version = max(self._version + 1, time.time_ns() // 1000)
        changes, erased = self._plan_changes(writes, version)
        if erased:
            # Clearing a user's memory deletes many logs, so find all their items in one listing.
            shared = os.path.commonprefix(sorted(erased))  # noqa: RUF071 (These are keys, not paths.)
            for name in await self._list_keys(shared):
                if name.partition(_ITEM_SEPARATOR)[0] + _ITEM_SEPARATOR in erased:
                    changes[name] = None
        await self._recent_writes.wait_until_writable(changes)
        puts = {name: text for name, text in changes.items() if text is not None}
        await self._api.put(puts)
        self._recent_writes.record(puts, version)
        deletions = {name: None for name in changes if name not in puts}
        await self._api.delete(deletions)
        self._recent_writes.record(deletions, version)
        return version

    async def aclose(self) -> None:
        """Close the store's connections. It connects again if it is used afterwards."""
        self._api.close()

    def _plan_changes(
        self, writes: Sequence[Write], version: int
    ) -> tuple[dict[str, str | None], set[str]]:
        """Turn writes into changes to KV keys.

        Returns:
            The new text of each KV key, or None to delete it, and the prefixes of the logs whose
                stored items must be deleted too.
        """
        changes: dict[str, str | None] = {}
        items: dict[str, list[bytes]] = {}
        erased: set[str] = set()
        for write in writes:
            name, log = self._value_prefix + _escape(write.key), self._item_prefix(write.key)
            if isinstance(write, Put):
                changes[name] = _encode(name, version, write.data)
            elif isinstance(write, Append):
                items.setdefault(log, []).extend(write.data)
            elif isinstance(write, Delete) and len(name) <= _MAX_KEY_BYTES:
                changes[name] = None
                items.pop(log, None)
                erased.add(log)
        writer = new_id()[:8]
        for log, appended in items.items():
            for at, data in enumerate(appended):
                name = f"{log}{version:014x}-{at:06x}-{writer}"
                changes[name] = _encode(name, version, data)
        return changes, erased

    def _item_prefix(self, key: str) -> str:
        return self._log_prefix + _escape(key) + _ITEM_SEPARATOR

    async def _list_keys(self, prefix: str) -> list[str]:
        """List the KV keys with a prefix, including recent writes that KV does not show yet."""
        names = set(await self._api.list_keys(prefix) if len(prefix) <= _MAX_KEY_BYTES else ())
        for name, written in self._recent_writes.by_key().items():
            if name.startswith(prefix):
                (names.discard if written.text is None else names.add)(name)
        return sorted(names)

    async def _fetch(self, names: Iterable[str]) -> list[tuple[str, int, Any]]:
        """Return the key, version and value of each of these KV keys that exists.

        If this store has written a newer value than KV shows, that value is returned.
        """
        names = [name for name in names if len(name) <= _MAX_KEY_BYTES]
        visible = await self._api.read_values(names)
        recent = self._recent_writes.by_key()
        found = []
        for name in names:
            stored = _decode(name, visible[name]) if name in visible else None
            if (written := recent.get(name)) and (stored is None or stored[0] < written.version):
                stored = None if written.text is None else _decode(name, written.text)
            if stored is not None:
                found.append((name, *stored))
                # Our next version must be higher, even if another writer's clock is ahead.
                self._version = max(self._version, stored[0])
        return found

    async def _entries(self, names: Iterable[str]) -> list[Entry]:
        return [
            Entry(_unescape(name.removeprefix(self._value_prefix)), value, version)
            for name, version, value in await self._fetch(names)
        ]

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        """List the values whose keys start with `prefix`. See `Store.list`."""
        names = await self._list_keys(self._value_prefix + _escape(prefix))
        if after is not None:
            last = self._value_prefix + _escape(after)
            names = [name for name in names if name > last]
        entries: list[Entry] = []
        # A listed key may have no value yet. Keep reading until the page is full, because a caller
        # takes a short page to be the last one.
        while names and (wanted := len(names) if limit is None else limit - len(entries)):
            entries += await self._entries(names[:wanted])
            names = names[wanted:]
        return entries


def _escape(key: str) -> str:
    """Encode a key as printable ASCII without spaces. Keys keep their order and their prefixes."""
    return _UNSAFE.sub(lambda c: f"!{ord(c[0]):02x}" if c[0] < '"' else f"~{ord(c[0]):06x}", key)


def _unescape(name: str) -> str:
    return _ESCAPED.sub(lambda code: chr(int(code[1] or code[2], 16)), name)


def _encode(name: str, version: int, data: bytes) -> str:
    """Return the text to store under a KV key, or raise `DataError` if either is too large."""
    text = b"[%d,%b]" % (version, data)
    if len(name) > _MAX_KEY_BYTES:
        raise DataError(
            f"The key {name[:60]!r}... takes {len(name):,} bytes, and Workers KV allows "
            f"{_MAX_KEY_BYTES}. Use shorter ids."
        )
    if len(text) > _MAX_VALUE_BYTES:
        raise DataError(
            f"A value of {len(text):,} bytes is past Workers KV's limit of 25 MiB. "
            "Store less under one key."
        )
    return text.decode()


def _decode(name: str, text: str) -> tuple[int, Any]:
    """Return the version and the value in a KV key's text."""
    try:
        version, value = json.loads(text)
        return int(version), value
    except (TypeError, ValueError):
        raise StoreError(
            f"The KV key {name!r} is not in this store's format, so another program may have "
            "written it. Give the store a prefix= of its own."
        ) from None
