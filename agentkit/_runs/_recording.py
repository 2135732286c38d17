"""What a run reads, chooses and writes, recorded so that a replay sees and does the same."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from agentkit._calls._state import Frame
from agentkit._ports._store import Entry, Write
from agentkit._values._codec import TypeCodec, return_codec
from agentkit._values._errors import Conflict, StoreError
from agentkit._values._json import digest, to_data

T = TypeVar("T")
MAX_ATTEMPTS = 100
Transaction = Callable[[], Awaitable[tuple[T, Sequence[Write]]]]


async def step(frame: Frame, name: str, function: Callable[[], Any]) -> Any:
    run = frame._run
    key = frame._key(name)
    shape: TypeCodec | None = None
    if "return" in getattr(function, "__annotations__", ()):
        shape = return_codec(function)
    if (record := run.journal.earlier.pop(key, None)) is not None:
        data = record["value"]
    else:
        run.active += 1
        try:
            await run.admit(frame._path, f"the step {name!r}")
            value = function()
            if inspect.isawaitable(value):
                value = await value
            data = to_data(value) if shape is None else shape.dump(value)
            run.journal.add(key, {"value": data})
            if run.journal.durable:
                await run.commit()
        finally:
            run.leave()
    return to_data(data) if shape is None else shape.load_or_keep(data)


async def transact(frame: Frame, /, name: str, transaction: Transaction[T]) -> T:
    """Read, decide and write, once.

    `transaction` reads `runtime.store` and returns a JSON value and a list of writes. They
    commit with the value's record; on a `Conflict` it is called again, up to 100 times.
    A replay returns the value and does not call it.
    """
    run = frame._run
    key = frame._key(name)
    if (record := run.journal.earlier.pop(key, None)) is not None:
        if "conflict" in record:
            raise Conflict(record["conflict"])
        return record["value"]  # type: ignore[no-any-return]
    run.active += 1
    try:
        await run.admit(frame._path, f"the store operation {name!r}")
        for attempt in range(MAX_ATTEMPTS):
            try:
                value, writes = await transaction()
                data = to_data(value)
                given: T = to_data(data)
                if writes:
                    await run.commit(writes, (key, {"value": data}))
                else:
                    run.journal.add(key, {"value": data})
                return given
            except Conflict as conflict:
                contended = conflict.key
            except StoreError as error:
                await run.abort(error, resumable=True)
            if attempt > 2:  # uneven waits, so that rivals fall out of step
                await anyio.sleep(int(digest([run.run_id, attempt])[:2], 16) * attempt * 2e-6)
        run.journal.add(key, {"conflict": contended})
        raise Conflict(contended)
    finally:
        run.leave()


class RunStore:
    """The runtime's store as a run sees it: reads are recorded, and writes happen once."""

    __slots__ = ("_frame", "_store")

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._store = frame._run.core.store

    async def get(self, key: str) -> Entry | None:
        found = await self._read(f"get:{key}", lambda: self._store.get(key))
        return Entry(**found) if found else None

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        name = f"list:{prefix}"
        found = await self._read(name, lambda: self._store.list(prefix, after=after, limit=limit))
        return [Entry(**entry) for entry in found]

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """A log only grows, so the journal holds how much was read, not what."""
        items: Sequence[Any] | None = None

        async def count() -> int:
            nonlocal items
            items = await self._store.read(key, start=start, limit=limit)
            return len(items)

        length = await self._read(f"read:{key}", count)
        if items is None:
            return await self._again(self._store.read(key, start=start, limit=length))
        return items

    async def commit(self, writes: Sequence[Write]) -> int:
        frame = self._frame
        run, key = frame._run, frame._key("commit:" + digest([write.key for write in writes]))
        if (record := run.journal.earlier.pop(key, None)) is not None:
            if "conflict" in record:
                raise Conflict(record["conflict"])
            if "revision" not in record:  # the process died before it could note that
                with suppress(AttributeError, StopIteration):
                    first = next(write for write in writes if hasattr(write, "data"))
                    return (await self._again(self._store.get(first.key))).version  # type: ignore[union-attr]
            return int(record.get("revision", 0))
        run.active += 1
        try:
            await run.admit(frame._path, "write to the store")
            revision = await run.commit(writes, (key, {}))
        except Conflict as conflict:
            run.journal.add(key, {"conflict": conflict.key})
            raise
        finally:
            run.leave()
        run.journal.add(key, {"revision": revision})
        return revision

    async def aclose(self) -> None:
        """The store is the runtime's to close."""

    async def _again(self, read: Awaitable[T]) -> T:
        """What a replay must read from the store, since the journal does not hold it."""
        try:
            return await read
        except StoreError as error:
            await self._frame._run.abort(error, resumable=True)

    async def _read(self, name: str, read: Callable[[], Awaitable[Any]]) -> Any:
        async def transaction() -> tuple[Any, Sequence[Write]]:
            return await read(), ()

        return await transact(self._frame, name, transaction)
