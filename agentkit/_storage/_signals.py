"""The signals that have been sent to runs.

A root run and all of its children share one buffer. These are its keys under `signals/BUFFER/`:

- `count` says how many signals were ever sent, and how many of them are still in the buffer.
- `new/NAME/NUMBER` is a signal that nothing has consumed.
- `key/KEY` notes that a signal with this key has arrived.
- `taken/WAIT` holds what a wait got: a signal, or null after a timeout. A wait that asks again
  gets the same, so it does not matter whether a child run or its caller asks first.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict
from weakref import WeakValueDictionary

import anyio

from agentkit._ports._store import Check, Delete, Put, Store, Write
from agentkit._storage._header_store import HeaderStore, StoredHeader
from agentkit._storage._headers import FINAL_STATUSES, run_key, signal_buffer, waits_in
from agentkit._storage._liveness import StoreClock
from agentkit._storage._scanning import scan_all
from agentkit._values._clock import has_come
from agentkit._values._errors import Conflict, DataError, NotFound
from agentkit._values._json import digest, to_data, to_json
from agentkit._values._trust import Trust
from agentkit._values._waits import StoredWait

MAX_BUFFERED = 1000
MAX_PAYLOAD_BYTES = 1024 * 1024
_PUBLIC_FIELDS = ("name", "payload", "trust", "at")


class StoredSignal(TypedDict):
    name: str
    payload: Any
    trust: Trust
    at: float
    number: int


class Delivery(NamedTuple):
    """How a wait ends. It counts only once `writes` have been committed."""

    signal: StoredSignal | None
    """None if the wait timed out."""
    writes: Sequence[Write]


class Signals:
    """Stores signals, and decides which one a wait gets."""

    def __init__(self, store: Store, headers: HeaderStore, clock: StoreClock) -> None:
        self._store = store
        self._headers = headers
        self._clock = clock
        self._senders: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self.has_stored = False
        """Whether this runtime has ever stored anything about a signal."""

    async def send(
        self, run_id: str, name: str, payload: object, *, key: str | None, trust: Trust
    ) -> None:
        """Add a signal to a run's buffer and wake the run, in one commit.

        Raises:
            NotFound: The run does not exist or has ended.
            DataError: The payload is not JSON or is too large, or the buffer is full.
        """
        if (size := len(to_json(payload))) > MAX_PAYLOAD_BYTES:
            raise DataError(
                f"A signal's payload may have at most {MAX_PAYLOAD_BYTES:,} bytes of JSON, but "
                f"got {size:,}. Send a reference to the data instead."
            )
        signal = StoredSignal(name=name, payload=to_data(payload), trust=trust, at=0, number=0)
        self.has_stored = True
        # The senders in one process take turns, which keeps their order and avoids conflicts.
        async with self._senders.setdefault(run_id, anyio.Lock(fast_acquire=True)):
            await self._headers.make_current()
            while True:
                with suppress(Conflict):
                    return await self._try_to_send(await self._receiver(run_id), signal, key)

    async def _receiver(self, run_id: str) -> StoredHeader:
        stored = await self._headers.latest_retry(await self._headers.get_root(run_id))
        if stored.header["status"] in FINAL_STATUSES:
            status = stored.header["status"]
            raise NotFound(f"Run {run_id!r} has ended ({status}), so it takes no more signals.")
        return stored

    async def _try_to_send(self, run: StoredHeader, signal: StoredSignal, key: str | None) -> None:
        prefix, header = _prefix(signal_buffer(run.run_id, run.header)), run.header
        writes: list[Write] = []
        if key is not None:
            if await self._store.get(seen := f"{prefix}key/{digest(key)}") is not None:
                return
            writes.append(Put(seen, True, expect=0))
        sent, buffered, version = await self._read_count(prefix)
        if buffered >= MAX_BUFFERED:
            raise DataError(
                f"Run {run.run_id!r} already has {MAX_BUFFERED:,} signals that it has not "
                "consumed, which is the limit. Send this one again later."
            )
        signal["at"], signal["number"] = await self._clock.wall_time(), sent
        writes.append(Put(prefix + "count", [sent + 1, buffered + 1], expect=version))
        writes.append(Put(f"{prefix}new/{digest(signal['name'])}/{sent:012d}", signal))
        awaited = {wait["name"] for wait in waits_in(header) if wait["kind"] == "signal"}
        if header["status"] == "running" or signal["name"] in awaited:
            writes += await self._headers.waking(run, "event")
        else:
            writes.append(Check(run_key(run.run_id), expect=run.version))
        await self._store.commit(writes)

    async def delivery(self, buffer: str, wait: StoredWait) -> Delivery | None:
        """Return how a wait for a signal ends, or None if it must go on."""
        prefix, deadline = _prefix(buffer), wait["until"]
        now = await self._clock.wall_time()  # first, so that a slow read loses no timely signal
        first = await self._store.list(f"{prefix}new/{digest(wait['name'])}/", limit=1)
        if (taken := await self._store.get(key := f"{prefix}taken/{wait['id']}")) is not None:
            return Delivery(taken.value, ())
        if first and (deadline is None or first[0].value["at"] <= deadline):
            sent, buffered, version = await self._read_count(prefix)
            writes: list[Write] = [
                Put(key, first[0].value, expect=0),
                Delete(first[0].key, expect=first[0].version),
                Put(prefix + "count", [sent, buffered - 1], expect=version),
            ]
            return Delivery(first[0].value, writes)
        if deadline is not None and has_come(deadline, now):
            self.has_stored = True
            return Delivery(None, [Put(key, None, expect=0)])
        return None

    async def history(self, buffer: str) -> list[dict[str, Any]]:
        """Return every signal that was sent to a buffer, in order, and whether it was consumed."""
        signals = {
            entry.value["number"]: {name: entry.value[name] for name in _PUBLIC_FIELDS}
            | {"consumed": folder == "taken/"}
            for folder in ("new/", "taken/")
            for entry in await scan_all(self._store, _prefix(buffer) + folder)
            if entry.value is not None
        }
        return [signals[number] for number in sorted(signals)]

    async def deletion(self, buffer: str) -> list[Write]:
        return [Delete(entry.key) for entry in await scan_all(self._store, _prefix(buffer))]

    async def _read_count(self, prefix: str) -> tuple[int, int, int]:
        entry = await self._store.get(prefix + "count")
        return (0, 0, 0) if entry is None else (entry.value[0], entry.value[1], entry.version)


def _prefix(buffer: str) -> str:
    return f"signals/{buffer}/"
