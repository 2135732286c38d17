"""A run's use of the store. Its reads are recorded, and its writes are made once."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import anyio

from agentkit._ports._store import Append, Entry, Put, Write
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record
from agentkit._values._errors import Conflict, StoreError
from agentkit._values._json import digest, to_data

T = TypeVar("T")
MAX_ATTEMPTS = 100
TransactionFunction = Callable[[], Awaitable[tuple[T, Sequence[Write]]]]


class Transaction(Operation[Any]):
    """Reads, decides and writes, and tries again after a conflict: `Context.transact`."""

    stored_at_once = False

    def __init__(self, scope: Scope, name: str, function: TransactionFunction[Any]) -> None:
        super().__init__(scope, scope.next_key(name))
        self.action = f"the store operation {name!r}"
        self._function = function

    async def execute(self) -> Record | None:
        run, attempt = self.scope.run, 0
        while True:
            try:
                value, writes = await self._function()
                if not writes:
                    return {"value": to_data(value)}
                await self.commit({"value": to_data(value)}, writes)
                return None
            except Conflict:
                if (attempt := attempt + 1) == MAX_ATTEMPTS:
                    raise
            except StoreError as error:
                await run.abort(error, resumable=True)
            if attempt > 3:  # each run waits for a different time, so that rivals get out of step
                jitter = int(digest([run.id, attempt])[:2], 16) / 256
                await anyio.sleep(jitter * attempt * 0.0005)

    def value(self) -> Any:
        return to_data(self.record["value"])


async def recorded_read(scope: Scope, name: str, read: Callable[[], Awaitable[Any]]) -> Any:
    """Record what a function reads from the store. It is a transaction that writes nothing."""

    async def without_writes() -> tuple[Any, Sequence[Write]]:
        return await read(), ()

    return await scope.perform(Transaction(scope, name, without_writes))


class StoreCommit(Operation[int | None]):
    """Writes that are made once. Its value is the revision, unless a crash lost that."""

    action = "write to the store"
    stored_at_once = False

    def __init__(self, scope: Scope, writes: Sequence[Write]) -> None:
        super().__init__(scope, scope.next_key("commit:" + digest([each.key for each in writes])))
        self._writes = writes

    async def execute(self) -> Record:
        return {"revision": await self.commit({}, self._writes)}

    def value(self) -> int | None:
        return self.record.get("revision")


class RunStore:
    """The runtime's store as a run sees it. This is the `Store` that `Context.store` returns."""

    __slots__ = ("_scope", "_store")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._store = scope.run.services.store

    async def get(self, key: str) -> Entry | None:
        found = await recorded_read(self._scope, f"get:{key}", lambda: self._store.get(key))
        return Entry(**found) if found else None

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        found = await recorded_read(
            self._scope,
            f"list:{prefix}",
            lambda: self._store.list(prefix, after=after, limit=limit),
        )
        return [Entry(**entry) for entry in found]

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """Read a log. A log only grows, so the journal holds how many items were read."""
        items: Sequence[Any] | None = None

        async def read_and_count() -> int:
            nonlocal items
            items = await self._store.read(key, start=start, limit=limit)
            return len(items)

        count = await recorded_read(self._scope, f"read:{key}", read_and_count)
        if items is not None:
            return items
        return await self._scope.run.suspend_on_outage(
            self._store.read(key, start=start, limit=count)
        )

    async def commit(self, writes: Sequence[Write]) -> int:
        revision = await self._scope.perform(StoreCommit(self._scope, writes))
        if revision is not None:
            return revision
        # The process died before it could record the revision, so read it from what was written.
        key = next((write.key for write in writes if isinstance(write, Put | Append)), None)
        if key is None:
            return 0
        entry = await self._scope.run.suspend_on_outage(self._store.get(key))
        return entry.version if entry else 0

    async def aclose(self) -> None:
        """Do nothing, because the runtime closes its own store."""
