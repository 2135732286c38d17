"""Stores the goals that an agent has accepted and cannot begin at once.

A goal that begins at once needs no entry here, because its run is stored. An entry is deleted when
its goal ends. If a crash comes first, the goal is loaded again, and finds that its run has ended.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import anyio

from agentkit import Context, Delete, Message, Put, Store, StoreError, Task, Trust, Write
from agentkit.plugin import inherited_terms, store_key
from agentkit_bdi._goal import state_of
from agentkit_bdi._launcher import Launcher
from agentkit_bdi._root import Cause, RootGoal, root_from_own_task, task_of

log = logging.getLogger("agentkit")
GOAL_PREFIX = "bdi-goal"
_RETRY_DELAY = 1.0
_MAX_WRITES_PER_COMMIT = 500


@dataclass(slots=True)
class Need:
    """A goal that a stored goal was still waiting for."""

    id: str
    name: str
    run_id: str


class Backlog:
    """Keeps the stored entries of one agent's goals up to date, in the background.

    Args:
        launcher: Knows the store, and starts the background work.
        on_written: Called for each goal that was saved, with the error if the store failed.
        on_erased: Called for a goal whose entry turns out to have been erased by another process.
    """

    def __init__(
        self,
        launcher: Launcher,
        on_written: Callable[[RootGoal, StoreError | None], None],
        on_erased: Callable[[RootGoal], None],
    ) -> None:
        self._launcher = launcher
        self._on_written = on_written
        self._on_erased = on_erased
        self._erasable: set[str] = set()  # The goals of users and tenants that have an entry.
        self._accepted_at: dict[str, float] = {}  # By id, for each goal that has or gets an entry.
        self._last_accepted_at = 0.0
        self._unwritten: dict[str, RootGoal | None] = {}  # None stands for a deletion.
        self._is_flush_due = False
        self._lock: anyio.Lock | None = None

    def __contains__(self, root: RootGoal) -> bool:
        return root.goal.id in self._accepted_at

    def save(self, root: RootGoal) -> bool:
        """Write a goal's entry soon. Return False if that cannot be done now, or is not needed."""
        if root.origin.task is not None or self._launcher.durable_store is None:
            return False
        self._note_accepted(root)
        self._unwritten[root.goal.id] = root
        return self._flush_soon()

    def may_be_erased(self, root: RootGoal) -> bool:
        return root.goal.id in self._erasable

    async def check_not_erased(self, root: RootGoal) -> None:
        """Call `on_erased` if a goal's entry has gone.

        Raises:
            StoreError: The store failed.
        """
        store, key = self._launcher.durable_store, self._key(root.goal.id)
        if self.may_be_erased(root) and store is not None and await store.get(key) is None:
            self._on_erased(root)

    def remove(self, root: RootGoal) -> None:
        self._erasable.discard(root.goal.id)
        if self._accepted_at.pop(root.goal.id, None) is not None:
            self._unwritten[root.goal.id] = None
            self._flush_soon()

    def write_for(self, root: RootGoal) -> Write:
        """Return the write of a goal's entry, for a commit that the caller makes."""
        goal, state = root.goal, state_of(root.goal)
        needs = [
            Need(need.id, need.name, need.run_id or self._launcher.run_id_for(need.id))
            for need in state.needs
            if need.status != "achieved"
        ]
        entry = {
            "task": task_of(root).to_data(),
            "terms": _terms_of(root.cause),
            "trust": "trusted" if root.cause is None else root.cause.trust,
            "needs": needs,
            "suspension": root.suspension,
            "notes": state.notes,
            "accepted": self._note_accepted(root),
        }
        return Put(self._key(goal.id), entry)

    async def flush(self) -> None:
        """Write all that is waiting. If the store fails, it is tried again later.

        Raises:
            StoreError: The store failed.
        """
        self._lock = lock = self._lock or anyio.Lock(fast_acquire=True)
        with anyio.CancelScope(shield=True):
            async with lock:
                while self._unwritten and (store := self._launcher.durable_store) is not None:
                    await self._write_batch(store)
        if not lock.locked():  # A lock belongs to one event loop.
            self._lock = None

    async def load(self, store: Store) -> list[tuple[RootGoal, Sequence[Need]]]:
        """Return the stored goals in the order in which they were accepted, with their needs."""
        loaded = []
        for entry in await store.list(store_key(GOAL_PREFIX, self._launcher.agent_name) + "/"):
            try:
                root, needs = _restore(entry.value)
                accepted_at = float(entry.value["accepted"])
            except (KeyError, TypeError, ValueError) as error:
                log.warning("The stored goal %r is damaged, and is skipped: %r", entry.key, error)
                continue
            if self._unwritten.get(root.goal.id, root) is not None:
                self._accepted_at.setdefault(root.goal.id, accepted_at)
                self._note_has_entry(root)
                loaded.append((root, needs))
        return sorted(loaded, key=lambda pair: self._accepted_at[pair[0].goal.id])

    async def _write_batch(self, store: Store) -> None:
        # Deletions go last, so that no entry ever waits for a goal that has vanished.
        ids = sorted(self._unwritten, key=lambda id: self._unwritten[id] is None)
        batch = {id: self._unwritten.pop(id) for id in ids[:_MAX_WRITES_PER_COMMIT]}
        try:
            for root in filter(None, batch.values()):
                await self.check_not_erased(root)
            await store.commit(
                [
                    Delete(self._key(id))
                    if root is None or root not in self
                    else self.write_for(root)
                    for id, root in batch.items()
                ]
            )
        except StoreError as error:
            self._unwritten = batch | self._unwritten
            self._launcher.call_later(_RETRY_DELAY, self._flush_soon)
            for root in filter(None, [*self._unwritten.values()]):
                self._on_written(root, error)
            raise
        for root in filter(None, batch.values()):
            self._note_has_entry(root)
            self._on_written(root, None)

    def _note_has_entry(self, root: RootGoal) -> None:
        if root in self and (root.tenant_id is not None or root.user_id is not None):
            self._erasable.add(root.goal.id)

    def _flush_soon(self) -> bool:
        if not self._is_flush_due:
            self._is_flush_due = self._launcher.start_soon(self.flush_or_log)
        return self._is_flush_due

    async def flush_or_log(self) -> None:
        self._is_flush_due = False
        try:
            await self.flush()
        except StoreError as error:
            name = self._launcher.agent_name
            log.warning("The waiting goals of agent %r could not be stored: %s", name, error)

    def _note_accepted(self, root: RootGoal) -> float:
        if root.goal.id not in self._accepted_at:
            self._last_accepted_at = max(time.time(), self._last_accepted_at + 1e-6)
            self._accepted_at[root.goal.id] = self._last_accepted_at
        return self._accepted_at[root.goal.id]

    def _key(self, goal_id: str) -> str:
        return store_key(GOAL_PREFIX, self._launcher.agent_name, goal_id)


def _restore(entry: dict[str, Any]) -> tuple[RootGoal, Sequence[Need]]:
    if entry["trust"] not in get_args(Trust):
        raise ValueError(f"{entry['trust']!r} is not a level of trust.")
    cause = Message("request", terms=entry["terms"], trust=entry["trust"])
    root = root_from_own_task(Task.from_data(entry["task"]), cause)
    root.is_restored, root.suspension = True, entry["suspension"]
    state_of(root.goal).restore(entry["suspension"], entry["notes"])
    return root, [Need(**need) for need in entry["needs"]]


def _terms_of(cause: Cause) -> dict[str, Any] | None:
    """Return the user, policy and budget of a cause, in the form of `Message.terms`."""
    if isinstance(cause, Context):
        return inherited_terms(cause)
    return None if cause is None else cause.terms
