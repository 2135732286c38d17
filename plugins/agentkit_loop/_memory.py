"""Memory: facts about a user that are kept from one session to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agentkit import Embedder, Store, Trust
from agentkit.plugin import current_context, store_key, suspend_on_store_error
from agentkit_loop._cache import RecentCache
from agentkit_loop._fact_search import FactSearcher
from agentkit_loop._fact_store import FactStore, Record

_CACHED_SEARCHERS = 256


@dataclass(frozen=True, slots=True)
class Fact:
    """Something that is remembered about a user.

    Attributes:
        key: A short name for the fact, which is unique among the user's facts.
        value: The fact's text.
        trust: The trust of the run that wrote it. A fact that is written outside a run is trusted.
        updated_at: When it was last written, in seconds since the epoch.
    """

    key: str
    value: str
    trust: Trust = "trusted"
    updated_at: float = 0.0


class Memory:
    """The facts about users that are kept on a store. `LoopAgent.memory` returns an agent's.

    Facts belong to a tenant and a user, and all agents on the store share them. Inside a run, a
    fact that is written gets the run's trust, and reading a fact lowers the run's trust to the
    fact's. If the store fails inside a run, the run stops and stays open, so that it can be
    resumed. Outside a run, the methods raise `StoreError`.

    Args:
        store: The store that holds the facts.
        embedder: Makes `search` match by meaning as well as by words.
    """

    def __init__(self, store: Store, *, embedder: Embedder | None = None) -> None:
        self._store = store
        self._embedder = embedder
        self._facts = FactStore(store, embedder)
        self._searchers: RecentCache[FactSearcher] = RecentCache(_CACHED_SEARCHERS)

    async def update(
        self, facts: Mapping[str, str], *, user_id: str | None, tenant_id: str | None = None
    ) -> None:
        """Remember some facts. Each replaces any fact that has the same key.

        Args:
            facts: The values by key. A key has 1 to 120 characters, not counting the whitespace
                around it, which is removed. A value has up to 10,000 characters.
            user_id: The user that the facts are about. None is the user of runs that name none.
            tenant_id: The user's tenant.

        Raises:
            UsageError: A key or a value is not a string.
            DataError: A key is empty, or a key or a value is too long.
        """
        await self._facts.update(store_key(tenant_id, user_id), facts)

    async def search(
        self, query: str, *, user_id: str | None, tenant_id: str | None = None, limit: int = 5
    ) -> Sequence[Fact]:
        """Search the keys and values of a user's facts.

        Facts match by their words (BM25), regardless of case and accents, and also by meaning if
        there is an embedder. A user's first search builds an index in this process, and later
        searches read only what has changed.

        Args:
            query: The text to look for. If it is blank, the newest facts are returned.
            user_id: The user whose facts to search.
            tenant_id: The user's tenant.
            limit: The most facts to return.

        Returns:
            The matching facts, best first.
        """
        owner = store_key(tenant_id, user_id)
        searcher = self._searchers.take(owner) or FactSearcher(self._store, owner, self._embedder)
        self._searchers.put(owner, searcher)
        async with suspend_on_store_error():
            return _load_facts(await searcher.search(query, limit))

    async def delete(self, key: str, *, user_id: str | None, tenant_id: str | None = None) -> bool:
        """Forget one fact. The journals of runs that used it keep it until `Runtime.prune`.

        Args:
            key: The fact's key.
            user_id: The user that the fact is about.
            tenant_id: The user's tenant.

        Returns:
            Whether there was such a fact.
        """
        return await self._facts.delete(store_key(tenant_id, user_id), key)

    async def clear(self, *, user_id: str | None, tenant_id: str | None = None) -> int:
        """Forget all facts about a user. The journals of runs keep them until `Runtime.prune`.

        Args:
            user_id: The user whose facts to forget.
            tenant_id: The user's tenant.

        Returns:
            The number of facts that were deleted.
        """
        owner = store_key(tenant_id, user_id)
        count = await self._facts.clear(owner)
        self._searchers.take(owner)
        return count

    async def list(self, *, user_id: str | None, tenant_id: str | None = None) -> Sequence[Fact]:
        """List all facts about a user.

        Args:
            user_id: The user whose facts to list.
            tenant_id: The user's tenant.

        Returns:
            The facts, newest first.
        """
        async with suspend_on_store_error():
            return _load_facts(await self._facts.read_all(store_key(tenant_id, user_id)))


def _load_facts(records: Sequence[Record]) -> list[Fact]:
    """Convert records to facts, and lower the current run's trust to theirs."""
    facts = [Fact(each["key"], each["value"], each["trust"], each["at"]) for each in records]
    if (ctx := current_context()) is not None:
        for fact in facts:
            ctx.lower_trust(fact.trust)
    return facts
