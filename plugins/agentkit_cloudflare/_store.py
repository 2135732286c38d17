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
from agentkit_cloudflare._api import Namespace
from agentkit_cloudflare._pace import OwnWrites

_API = "https://api.cloudflare.com/client/v4"
_MAX_NAME = 512
_MAX_VALUE = 25 * 1024 * 1024
_ITEM = "!!"  # no escaped key holds this
_ID = re.compile(r"[A-Za-z0-9_-]+")
_TOKEN = re.compile(r"[!-~]+")
_HTTP = re.compile(r"https?://[\w.\[\]:-]+(/[\w./-]*)?")
_UNSAFE = re.compile(r'[^"-}]')
_ESCAPED = re.compile(r"!([0-9a-f]{2})|~([0-9a-f]{6})")


class KVStore:
    """A KV namespace, for an agent's `sessions=` and `memory=`. See docs/operations/cloudflare.md.

    It reads its own writes at once, and those of others when KV shows them. `max_calls` is how
    many API calls it may make in any five minutes.
    """

    atomic = False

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
        if base_url is None:  # the environment's token is only for the environment's address
            base_url = os.environ.get("CLOUDFLARE_BASE_URL") or _API
            api_token = api_token or os.environ.get("CLOUDFLARE_API_TOKEN")
        if not _TOKEN.fullmatch(token := (api_token or "").strip()):
            raise UsageError(
                "Workers KV needs an API token, on one line. Pass api_token=, or, with no "
                "base_url=, set CLOUDFLARE_API_TOKEN."
            )
        if not (_ID.fullmatch(account_id) and _ID.fullmatch(namespace_id)):
            raise UsageError("Give the ids of the account and of the namespace, not their names.")
        if not _HTTP.fullmatch(base_url):
            raise UsageError(f"base_url is not an HTTP address such as {_API}.")
        if isinstance(timeout, timedelta) or not 0 < timeout < math.inf or max_calls < 1:
            raise UsageError("timeout is a positive number of seconds, and max_calls at least 1.")
        url = f"{base_url.rstrip('/')}/accounts/{account_id}/storage/kv/namespaces/{namespace_id}"
        self._api = Namespace(url, token, timeout=timeout, max_calls=max_calls)
        self._values, self._logs = f"{_escape(prefix)}v:", f"{_escape(prefix)}l:"
        self._own = OwnWrites()
        self._version = 0

    async def get(self, key: str) -> Entry | None:
        return next(iter(await self._entries([self._values + _escape(key)])), None)

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        names = (await self._names(self._log(key)))[start:][:limit]
        return [value for _, _, value in await self._fetch(names)]

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply the writes, though not atomically. A conditional one is refused."""
        if any(write.expect is not None for write in writes):
            raise UsageError("Workers KV has no compare-and-set, so a write cannot have expect=.")
        version = self._version = max(self._version + 1, time.time_ns() // 1000)
        changes, erased = self._changes(writes, version)
        if erased:
            # One listing for all, since clearing a user's memory deletes many keys.
            shared = os.path.commonprefix(sorted(erased))  # noqa: RUF071 (these are no paths)
            for name in await self._names(shared):
                if name.partition(_ITEM)[0] + _ITEM in erased:
                    changes[name] = None
        await self._own.claim(changes)
        puts = {name: text for name, text in changes.items() if text is not None}
        await self._api.put(puts)
        self._own.note(puts, version)
        deletions = {name: None for name in changes if name not in puts}
        await self._api.delete(deletions)
        self._own.note(deletions, version)
        return version

    async def aclose(self) -> None:
        self._api.close()

    def _changes(
        self, writes: Sequence[Write], version: int
    ) -> tuple[dict[str, str | None], set[str]]:
        """What the writes come to, by KV key, and the logs whose stored items must go."""
        changes: dict[str, str | None] = {}
        items: dict[str, list[bytes]] = {}
        erased: set[str] = set()
        for write in writes:
            name, log = self._values + _escape(write.key), self._log(write.key)
            if isinstance(write, Put):
                changes[name] = _text(name, version, write.data)
            elif isinstance(write, Append):
                items.setdefault(log, []).extend(write.data)
            elif isinstance(write, Delete) and len(name) <= _MAX_NAME:
                changes[name] = None
                items.pop(log, None)
                erased.add(log)
        writer = new_id()[:8]
        for log, appended in items.items():
            for at, data in enumerate(appended):
                name = f"{log}{version:014x}-{at:06x}-{writer}"
                changes[name] = _text(name, version, data)
        return changes, erased

    def _log(self, key: str) -> str:
        return self._logs + _escape(key) + _ITEM

    async def _names(self, prefix: str) -> list[str]:
        names = set(await self._api.names(prefix) if len(prefix) <= _MAX_NAME else ())
        for name, written in self._own.recent().items():
            if name.startswith(prefix):
                (names.discard if written.text is None else names.add)(name)
        return sorted(names)

    async def _fetch(self, names: Iterable[str]) -> list[tuple[str, int, Any]]:
        """Each key that has a value, with the newer of what KV shows and what we wrote."""
        names = [name for name in names if len(name) <= _MAX_NAME]
        shown, own, found = await self._api.texts(names), self._own.recent(), []
        for name in names:
            stored = _parsed(name, shown[name]) if name in shown else None
            if (written := own.get(name)) and (stored is None or stored[0] < written.version):
                stored = None if written.text is None else _parsed(name, written.text)
            if stored is not None:
                found.append((name, *stored))
                self._version = max(self._version, stored[0])  # another's clock may be ahead
        return found

    async def _entries(self, names: Iterable[str]) -> list[Entry]:
        return [
            Entry(_unescape(name.removeprefix(self._values)), value, version)
            for name, version, value in await self._fetch(names)
        ]

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        names = await self._names(self._values + _escape(prefix))
        if after is not None:
            last = self._values + _escape(after)
            names = [name for name in names if name > last]
        entries: list[Entry] = []
        # A listed key may show no value, and a short page would pass for the last.
        while names and (wanted := len(names) if limit is None else limit - len(entries)):
            entries += await self._entries(names[:wanted])
            names = names[wanted:]
        return entries


def _escape(key: str) -> str:
    """Printable ASCII with no space, which keeps both the order of keys and their prefixes."""
    return _UNSAFE.sub(lambda c: f"!{ord(c[0]):02x}" if c[0] < '"' else f"~{ord(c[0]):06x}", key)


def _unescape(name: str) -> str:
    return _ESCAPED.sub(lambda code: chr(int(code[1] or code[2], 16)), name)


def _text(name: str, version: int, data: bytes) -> str:
    text = b"[%d,%b]" % (version, data)
    if len(name) > _MAX_NAME:
        raise DataError(
            f"The key {name[:60]!r}... takes {len(name):,} bytes, and Workers KV allows "
            f"{_MAX_NAME}. Use shorter ids."
        )
    if len(text) > _MAX_VALUE:
        raise DataError(f"A value of {len(text):,} bytes is past Workers KV's limit of 25 MiB.")
    return text.decode()


def _parsed(name: str, text: str) -> tuple[int, Any]:
    try:
        version, value = json.loads(text)
        return int(version), value
    except (TypeError, ValueError):
        raise StoreError(
            f"Another program wrote the KV key {name!r}. Give the store a prefix= of its own."
        ) from None
