"""Beliefs as a plan sees them. A replay reads the same values, and writes nothing again."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled

from agentkit import Context, Trust
from agentkit.plugin import to_data
from agentkit_bdi._belief import (
    SCALARS,
    Belief,
    BeliefChange,
    copy_value,
    dump_belief,
    dump_change,
    load_change,
    storable_value,
)
from agentkit_bdi._beliefs import (
    BeliefBase,
    Beliefs,
    Decide,
    DecideMany,
    Listener,
    always,
    revise_many,
)
from agentkit_bdi._execution import Execution
from agentkit_bdi._memory import BeliefTable
from agentkit_bdi._storage import BeliefStorage, Proposal


class RecordedBeliefs(BeliefBase):
    """The beliefs of one execution of a plan, which is `Intention.beliefs`."""

    __slots__ = ("_execution", "_parts", "_table")

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._parts = execution.run.parts
        self._table = self._parts.table if execution.is_quiet else None
        """The beliefs' table, if it is enough to use that and to note what happened."""

    @property
    def _ctx(self) -> Context[Any]:
        return self._execution.ctx

    # Reading

    def get(self, key: str, default: Any = None) -> Any:
        found = self._read(f"get:{key}", _short_form, key)
        if type(found) is not list:
            return to_data(found) if type(found) is dict else found
        if not found:
            return default
        if found[1] != "trusted":
            self._ctx.lower_trust(found[1])
        return copy_value(found[0])

    def belief(self, key: str) -> Belief | None:
        self._note_read(belief := _load_copy(self._read(f"belief:{key}", _read_one, key)))
        return belief

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        record = self._read(f"scan:{prefix}", _read_many, prefix)
        found = {key: Belief(copy_value(value), *rest) for key, (value, *rest) in record.items()}
        for belief in found.values():
            self._note_read(belief)
        return found

    def _read(self, name: str, read: Callable[[Beliefs, str], Any], key: str) -> Any:
        """Return the record of a read, which the caller must not change or give away."""
        if self._table is not None:
            return self._execution.note(name, read(self._table, key))
        return self._ctx.record(name, partial(read, self._parts.reader, key), copy=False)

    def watch(self, listener: Listener) -> Callable[[], None]:
        return self._parts.beliefs.watch(listener)

    async def refresh(self) -> None:
        await self._parts.beliefs.refresh()

    def _note_read(self, belief: Belief | None) -> None:
        if belief is not None and belief.trust != "trusted":
            self._ctx.lower_trust(belief.trust)

    # Writing

    def _new_belief(self, key: str, value: Any, source: str | None, trust: Trust) -> Belief:
        trust, stamp = self._execution.limit_trust(trust), next(self._execution.run.stamps)
        return Belief(storable_value(key, value), source or self._parts.agent.name, trust, stamp)

    async def set(
        self, key: str, value: Any, *, source: str | None = None, trust: Trust = "trusted"
    ) -> None:
        belief = self._new_belief(key, value, source, trust)
        if (table := self._table_to_write_now()) is None:
            await self._write(partial(self._record_one, key, always(belief)))
        elif self._parts.should_yield():
            await self._revise_and_yield(table, key, always(belief))
        else:
            self._write_now(table, BeliefChange(key, table.belief(key), belief))

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        if (table := self._table_to_write_now()) is None:
            return (await self._write(partial(self._record_one, key, decide)))[0]
        if self._parts.should_yield():
            return await self._revise_and_yield(table, key, decide)
        return self._revise_now(table, key, decide)

    async def _revise_and_yield(self, table: BeliefTable, key: str, decide: Decide) -> BeliefChange:
        """Write, and then let other tasks run. If a scope cancels this, nothing was written.

        Yielding first would let a concurrent write take this one's place in the journal.
        """
        await checkpoint_if_cancelled()
        try:
            return self._revise_now(table, key, decide)
        finally:
            await cancel_shielded_checkpoint()

    def _revise_now(self, table: BeliefTable, key: str, decide: Decide) -> BeliefChange:
        try:
            old, new = self._write_now(table, table.propose(key, decide))
        except Exception as error:
            self._ctx.record("believe", partial(_raise, error))  # A replay must raise it too.
        return BeliefChange(key, _load_copy(old), _load_copy(new))

    def _table_to_write_now(self) -> BeliefTable | None:
        """Return the beliefs' table, if a write has no store, turn or replay to wait for."""
        execution, storage = self._execution, self._parts.storage
        if (storage is not None and storage.store is not None) or not execution.run.slot.may_act:
            return None
        if execution.condition is not None and execution.condition.is_watched:
            return None
        return self._table if self._table is not None and execution.admit_now() else None

    def _write_now(self, table: BeliefTable, change: BeliefChange) -> Sequence[Any]:
        """Make a change, and return its record."""
        table.store(change)
        table.announce(change)
        if (condition := self._execution.condition) is not None:
            condition.note_own(change)
        return self._execution.note("believe", (_dump_copy(change.old), _dump_copy(change.new)))

    async def _revise_many(self, decide: DecideMany) -> list[BeliefChange]:
        with self._ctx.span("replace beliefs") as span:
            changes = await self._write(partial(self._record_many, decide))
            span.set_attribute("agentkit.beliefs.changed", len(changes))
        shown = ", ".join(f"{change.key} {change.kind}" for change in changes[:5])
        more = f" and {len(changes) - 5} more" if len(changes) > 5 else ""
        self._execution.attempt.add_note(f"replaced beliefs: {shown or 'none changed'}{more}")
        return changes

    async def _write(
        self, record: Callable[[], Awaitable[list[BeliefChange]]]
    ) -> list[BeliefChange]:
        """Make a write in the goal's turn, and keep it from counting against the plan's `when`."""
        run, condition = self._execution.run, self._execution.condition
        if not run.slot.may_act:
            await run.wait_for_turn(self._ctx)
        if condition is None:
            return await record()
        if not self._ctx.replaying and condition.catch_up():
            await checkpoint_if_cancelled()
        changes: list[BeliefChange] = []
        condition.begin_write()
        try:
            changes = await record()
        finally:
            condition.end_write(changes)
        return changes

    async def _record_one(self, key: str, decide: Decide) -> list[BeliefChange]:
        if (storage := self._storage_of_the_run()) is None:
            write = partial(_revise_one, self._parts.beliefs, key, decide)
            (old, new), _ = _split_firings(await self._ctx.step("believe", write, copy=False))
        else:
            proposal = storage.proposal_for_one(key, decide)
            old, new = await self._commit(storage, "believe", proposal, _dump_one)
        return [BeliefChange(key, _load_copy(old), _load_copy(new))]

    async def _record_many(self, decide: DecideMany) -> list[BeliefChange]:
        if (storage := self._storage_of_the_run()) is None:
            record = await self._ctx.step(
                "replace", partial(_revise_many, self._parts.beliefs, decide)
            )
            changes, _ = _split_firings(record)
        else:
            proposal = storage.proposal_for_many(decide)
            changes = await self._commit(storage, "replace", proposal, _dump_many)
        return [load_change(change) for change in changes]

    def _storage_of_the_run(self) -> BeliefStorage | None:
        """Return the beliefs' storage if it uses the run's store, so one commit can serve both."""
        storage = self._execution.run.parts.storage
        return storage if storage and storage.store is self._ctx.runtime.store else None

    async def _commit(
        self,
        storage: BeliefStorage,
        name: str,
        proposal: Proposal,
        dump: Callable[[Sequence[BeliefChange]], list[Any]],
    ) -> list[Any]:
        """Commit a write with its record. That lists what it fires, so a crash loses neither."""
        ctx, parts = self._ctx, self._execution.run.parts

        def describe(changes: list[BeliefChange]) -> list[Any]:
            return [*dump(changes), parts.reactions.foresee(changes)]

        record, firings = _split_firings(
            await storage.commit_in_run(ctx, name, proposal, describe, parts.reactions)
        )
        for root in [parts.reactions.fire(firing, ctx) for firing in firings]:
            if root is not None:
                await parts.agenda.wait_until_stored(root, ctx)
        return record


def _split_firings(record: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the changes in the record of a write, and what they fire.

    Only a write to the run's own store lists the latter. The beliefs may be kept elsewhere by the
    time of a replay, as they are in a check, so the record itself has to show which kind it is.
    """
    last = record[-1] if record else None
    if isinstance(last, list) and all(isinstance(each, dict) for each in last):
        return record[:-1], last
    return record, []


def _short_form(base: Beliefs, key: str) -> Any:
    """Return `[]` for no belief, a trusted value that is no list as it is, or `[value, trust]`."""
    if (belief := base.belief(key)) is None:
        return []
    value = belief.value if type(belief.value) in SCALARS else to_data(belief.value)
    return value if belief.trust == "trusted" and type(value) is not list else [value, belief.trust]


def _read_one(base: Beliefs, key: str) -> Sequence[Any] | None:
    return _dump_copy(base.belief(key))


def _read_many(base: Beliefs, prefix: str) -> dict[str, Any]:
    return {key: _dump_copy(belief) for key, belief in base.scan(prefix).items()}


def _raise(error: Exception) -> NoReturn:
    raise error


async def _revise_one(base: BeliefBase, key: str, decide: Decide) -> list[Any]:
    change = await base.revise(key, decide)
    return [_dump_copy(change.old), _dump_copy(change.new)]


def _dump_copy(belief: Belief | None) -> Sequence[Any] | None:
    """Only the value can change later, so this is cheaper than copying the whole record."""
    if belief is None:
        return None
    value = belief.value if type(belief.value) in SCALARS else to_data(belief.value)
    return value, belief.source, belief.trust, belief.stamp


def _load_copy(data: Sequence[Any] | None) -> Belief | None:
    return None if data is None else Belief(copy_value(data[0]), *data[1:])


async def _revise_many(base: BeliefBase, decide: DecideMany) -> list[Any]:
    return _dump_many(await revise_many(base, decide))


def _dump_one(changes: Sequence[BeliefChange]) -> list[Any]:
    return [dump_belief(changes[0].old), dump_belief(changes[0].new)]


def _dump_many(changes: Sequence[BeliefChange]) -> list[Any]:
    return [dump_change(change) for change in changes]
