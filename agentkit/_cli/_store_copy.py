"""Copies everything in one store to another, and compares the two.

Values keep their versions, because other data refers to them. A paused run may have read a version
that it will expect when it goes on, and audit trails are sorted by version.
"""

import json
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import anyio

from agentkit import Append, Delete, Entry, Put, SQLiteStore, Store, StoreError

# Every runtime refuses a store whose format is newer than its own. The target claims such a format
# until the copy has been checked, so nobody can start working on half of the data.
_FORMAT_KEY = "meta/format"
_UNFINISHED = {"version": 1_000_000, "unfinished_copy": True}
_PAGE_SIZE = 200
_CONCURRENT_LOGS = 16


class CopyableStore(Store, Protocol):
    """A store that has the optional methods which a copy needs. See `Store`."""

    def log_keys(self) -> AsyncIterator[str]: ...

    async def import_entries(self, entries: Sequence[Entry], *, revision: int) -> None: ...


@dataclass(slots=True)
class Totals:
    """How much the source holds."""

    values: int = 0
    logs: int = 0
    items: int = 0


class _Differs(Exception):
    """The two stores do not hold the same data under the key in `args[0]`."""


class StoreCopy:
    """One copy from `source` to `target`. It never changes the source's data.

    Args:
        source: The store to read.
        target: The store to fill. It must be empty, or hold an earlier copy.
        report: Called with the name of a stage, and the number of keys that it has dealt with.
    """

    def __init__(
        self, source: CopyableStore, target: CopyableStore, report: Callable[[str, int], None]
    ) -> None:
        self._source = source
        self._target = target
        self._report = report

    async def run(self) -> Totals:
        """Make the target hold the same as the source, or raise `StoreError`."""
        source, target = self._source, self._target
        await _refuse_if_in_use(source, "source")
        await _refuse_if_in_use(target, "target")
        if _is_unfinished(await source.get(_FORMAT_KEY)):
            raise StoreError(
                "The source is itself an unfinished copy. Check the order of the two URLs."
            )
        if await _is_empty(source):  # A mistyped schema or prefix must not look like a success.
            raise StoreError(
                "The source is empty, so there is nothing to copy. Check its schema or prefix, "
                "and the order of the two URLs."
            )
        marker = await target.get(_FORMAT_KEY)
        if marker is not None and _is_unfinished(marker):
            await self._refuse_writes_since(marker)
        elif not await _is_empty(target):
            try:
                return await self._compare()  # The copy may have finished before.
            except _Differs as difference:
                raise _holds_other_data(difference.args[0]) from None

        revision = await source.commit([])
        await target.import_entries([], revision=revision)
        await target.commit([Put(_FORMAT_KEY, _UNFINISHED, expect=marker.version if marker else 0)])
        await self._copy_logs()  # Logs go first, since replacing one deletes its key's value too.
        await self._copy_values(revision)
        try:
            totals = await self._compare()
        except _Differs as difference:
            raise _changed_meanwhile(f"The stores differ at {difference.args[0]!r}") from None
        if await source.commit([]) != revision:
            raise _changed_meanwhile("The source was written to during the copy")
        await _refuse_if_in_use(source, "source")

        if (source_format := await source.get(_FORMAT_KEY)) is None:
            await target.commit([Delete(_FORMAT_KEY)])  # Release 0.1 recorded no format.
        else:
            await target.import_entries([source_format], revision=revision)
        return totals

    async def _refuse_writes_since(self, marker: Entry) -> None:
        """Going on with a copy deletes what the source lacks, which must not be anybody's data."""
        async for entry in _entries(self._target):
            if entry.version > marker.version:
                raise _holds_other_data(entry.key)

    async def _copy_logs(self) -> None:
        keys = await _log_keys(self._source)
        for key in await _log_keys(self._target) - keys:
            await self._target.commit([Delete(key)])
        await self._for_each_log("Copying logs", keys, self._copy_log)

    async def _copy_log(self, key: str) -> None:
        start = 0
        while True:
            wanted, present = await self._read_both(key, start)
            if not _is_same(wanted[: len(present)], present):
                await self._target.commit([Delete(key)])
                start = 0
                continue
            if missing := wanted[len(present) :]:
                await self._target.commit([Append(key, missing, expect=start + len(present))])
            if len(wanted) < _PAGE_SIZE:
                return
            start += _PAGE_SIZE

    async def _copy_values(self, revision: int) -> None:
        batch: list[Entry] = []
        async for wanted, present in self._paired_entries("Copying values"):
            if wanted is not None and wanted.version > revision:
                raise _changed_meanwhile("The source was written to during the copy")
            if wanted is None and present is not None:
                await self._target.commit([Delete(present.key)])
                await self._copy_log(present.key)
            elif wanted is not None and not _is_same_entry(wanted, present):
                batch.append(wanted)
                if len(batch) == _PAGE_SIZE:
                    await self._target.import_entries(batch, revision=revision)
                    batch = []
        await self._target.import_entries(batch, revision=revision)

    async def _compare(self) -> Totals:
        """Read both stores in full, and raise `_Differs` at the first difference."""
        totals = Totals()
        async for wanted, present in self._paired_entries("Comparing values"):
            if not _is_same_entry(wanted, present):
                raise _Differs(next(entry.key for entry in (present, wanted) if entry))
            totals.values += 1

        async def compare_log(key: str) -> None:
            start = 0
            while True:
                wanted, present = await self._read_both(key, start)
                if not _is_same(wanted, present):
                    raise _Differs(key)
                totals.items += len(wanted)
                if len(wanted) < _PAGE_SIZE:
                    return
                start += _PAGE_SIZE

        keys = await _log_keys(self._source) | await _log_keys(self._target)
        await self._for_each_log("Comparing logs", keys, compare_log)
        totals.logs = len(keys)
        return totals

    async def _read_both(self, key: str, start: int) -> tuple[Sequence[Any], Sequence[Any]]:
        return (
            await self._source.read(key, start=start, limit=_PAGE_SIZE),
            await self._target.read(key, start=start, limit=_PAGE_SIZE),
        )

    async def _paired_entries(self, stage: str) -> AsyncIterator[tuple[Entry | None, Entry | None]]:
        """For each key that has a value in either store, yield the source's and the target's."""
        sources, targets = _entries(self._source), _entries(self._target)
        wanted, present = await anext(sources, None), await anext(targets, None)
        done = 0
        while keys := [entry.key for entry in (wanted, present) if entry is not None]:
            self._report(stage, done)
            in_source = wanted is not None and wanted.key == min(keys)
            in_target = present is not None and present.key == min(keys)
            yield wanted if in_source else None, present if in_target else None
            if in_source:
                wanted = await anext(sources, None)
            if in_target:
                present = await anext(targets, None)
            done += 1

    async def _for_each_log(
        self, stage: str, keys: Iterable[str], action: Callable[[str], Awaitable[None]]
    ) -> None:
        remaining = enumerate(sorted(keys))

        async def work() -> None:
            for done, key in remaining:
                self._report(stage, done)
                await action(key)

        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(_CONCURRENT_LOGS):
                    tasks.start_soon(work)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def _entries(store: Store, prefix: str = "") -> AsyncIterator[Entry]:
    """Yield the values in key order, except for the format, which is copied last."""
    after = None
    while page := await store.list(prefix, after=after, limit=_PAGE_SIZE):
        for entry in page:
            if entry.key != _FORMAT_KEY:
                yield entry
        after = page[-1].key


async def _log_keys(store: CopyableStore) -> set[str]:
    return {key async for key in store.log_keys()}


async def _is_empty(store: CopyableStore) -> bool:
    """A store that a runtime has opened but never used has a format, and counts as empty."""
    keys = {entry.key for entry in await store.list("", limit=2)}
    return keys <= {_FORMAT_KEY} and not await _log_keys(store)


def _is_unfinished(marker: Entry | None) -> bool:
    return marker is not None and marker.value == _UNFINISHED


def _is_same(first: object, second: object) -> bool:
    return json.dumps(first) == json.dumps(second)  # With ==, 1 would equal 1.0 and True.


def _is_same_entry(first: Entry | None, second: Entry | None) -> bool:
    if first is None or second is None:
        return False
    return first.version == second.version and _is_same(first.value, second.value)


async def _refuse_if_in_use(store: Store, role: str) -> None:
    """Raise `StoreError` if another process holds a lease, or has the store's file open."""
    if isinstance(store, SQLiteStore):
        await store.aclose()
        if _is_open_elsewhere(store.path):
            raise StoreError(
                f"The {role} is in use: another process has {store.path} open. "
                "Stop every process that uses it, and try again."
            )
    now = await store.now() if hasattr(store, "now") else time.time()
    expiries = [entry.value async for entry in _entries(store, "alive/")]
    expiries += [entry.value[1] async for entry in _entries(store, "lease/")]
    if (remaining := max(expiries, default=0) - now) > 0:
        raise StoreError(
            f"The {role} is in use: a process holds a lease on it. Stop every process that uses "
            f"it. If they have all ended, try again in {remaining + 1:.0f} s."
        )


def _is_open_elsewhere(path: str) -> bool:
    """Every connection keeps a shared lock on the file, even while it is idle."""
    if not os.path.isfile(path):
        return False
    try:
        with closing(sqlite3.connect(path, timeout=0.2, isolation_level=None)) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error as error:  # The store itself explains any other error better.
        return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
    return False


def _holds_other_data(key: str) -> StoreError:
    return StoreError(
        f"The target already holds other data: it differs from the source at {key!r}. "
        "Nothing was copied. Name an empty store, such as a new file, schema or prefix."
    )


def _changed_meanwhile(what: str) -> StoreError:
    return StoreError(
        f"{what}, so the target cannot be used yet. Stop every process that uses either store, "
        "and run this command again."
    )
