"""Beliefs as a plan sees them: reads are recorded, and writes happen once."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from agentkit import Trust
from agentkit.plugin import lowest_trust
from agentkit_bdi._beliefs import (
    Belief,
    BeliefBase,
    BeliefChange,
    Decide,
    Listener,
    checked,
    dump_belief,
    load_belief,
)
from agentkit_bdi._stored import StoreBeliefs

if TYPE_CHECKING:
    from agentkit_bdi._intention import Intention


class RecordedBeliefs(BeliefBase):
    __slots__ = ("_base", "_ctx", "_it")

    def __init__(self, it: "Intention") -> None:
        self._it, self._ctx, self._base = it, it.ctx, it.agent.beliefs

    def get(self, key: str, default: Any = None) -> Any:
        found = self._ctx.record(f"get:{key}", partial(_brief, self._base, key))
        if type(found) is not list:
            return found
        if not found:
            return default
        self._ctx.lower_trust(found[1])
        return found[0]

    def belief(self, key: str) -> Belief | None:
        found = self._ctx.record(f"belief:{key}", lambda: dump_belief(self._base.belief(key)))
        self._noticed(belief := load_belief(found))
        return belief

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        def dumped() -> dict[str, Any]:
            return {key: dump_belief(belief) for key, belief in self._base.scan(prefix).items()}

        found = {k: Belief(*v) for k, v in self._ctx.record(f"scan:{prefix}", dumped).items()}
        for belief in found.values():
            self._noticed(belief)
        return found

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        ctx, agent, condition = self._ctx, self._it.agent, self._it._condition
        change, live = None, not ctx.replaying
        if condition is not None and condition.watched:
            if live and condition.catch_up():
                await checkpoint_if_cancelled()
            condition.before_write()
        try:
            if agent._in_memory and live and not ctx.runtime.durable:
                change = self._revise_in_memory(key, decide)
                if agent._turn_is_due():
                    await checkpoint()
            else:
                change = await self._once(key, decide)
        finally:
            if condition is not None:
                condition.after_write(change)
        return change

    def _revise_in_memory(self, key: str, decide: Decide) -> BeliefChange:
        """Revise inside the record, so that an error from `decide` is recorded too."""
        base: Any = self._base
        changes: list[BeliefChange] = []

        def revise() -> list[Any]:
            changes.append(base._revise_now(key, decide))
            return _dump(changes[0])

        self._ctx.record("believe", revise, copy=False)
        return changes[0]

    async def _once(self, key: str, decide: Decide) -> BeliefChange:
        ctx, base, rules = self._ctx, self._base, self._it.agent._rules
        if isinstance(base, StoreBeliefs) and base._store is ctx.runtime.store:
            # The rules that a write fires are in its record, so a crash can lose neither alone.
            def note(change: BeliefChange) -> Any:
                return [*_dump(change), rules.foresee(change)]

            old, new, firings = await base._revise_once(ctx, key, decide, note)
            for firing in firings:
                await rules.fire(firing, ctx)._stored_for(ctx)
        else:
            old, new = await ctx.step("believe", partial(self._write, key, decide))
        return BeliefChange(key, load_belief(old), load_belief(new))

    def watch(self, listener: Listener) -> Callable[[], None]:
        return self._base.watch(listener)

    async def refresh(self) -> None:
        await self._base.refresh()

    async def _write(self, key: str, decide: Decide) -> list[Any]:
        return _dump(await self._base.revise(key, decide))

    def _stated(self, key: str, value: Any, source: str | None, trust: Trust) -> Belief:
        trust = lowest_trust(trust, self._ctx.trust)
        return Belief(checked(key, value), source or self._it.agent.name, trust)

    def _noticed(self, belief: Belief | None) -> None:
        if belief is not None:
            self._ctx.lower_trust(belief.trust)


def _brief(base: BeliefBase, key: str) -> Any:
    """Most beliefs are trusted scalars, which need no wrapping."""
    if (belief := base.belief(key)) is None:
        return []
    plain = belief.trust == "trusted" and type(belief.value) is not list
    return belief.value if plain else [belief.value, belief.trust]


def _dump(change: BeliefChange) -> list[Any]:
    return [dump_belief(change.old), dump_belief(change.new)]
