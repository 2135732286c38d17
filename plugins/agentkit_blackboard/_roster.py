"""The agents of an orchestrator: those that tasks are routed to, and those that entries wake."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentkit import BaseAgent, Context, NoRoute, NotFound, Put, UsageError, Write
from agentkit.plugin import suggest
from agentkit_blackboard._entries import RESULT, BoardEntry
from agentkit_blackboard._ownership import CORRECTIONS, UserSpace
from agentkit_blackboard._routing import RoutingTable, SharedRouter
from agentkit_blackboard._writing import write

_MAX_CORRECTIONS = 1000
_MAX_CORRECTION_LENGTH = 1000
_MAX_CACHED_TABLES = 64
_MAX_REMOVED_AGENTS = 256


@dataclass(frozen=True, slots=True)
class Trigger:
    """The entries that wake an agent."""

    agent: BaseAgent[Any]
    kinds: tuple[str, ...]
    when: Callable[[BoardEntry], object] | None

    def wants(self, entry: BoardEntry) -> bool:
        return (
            entry.kind in self.kinds
            and entry.author != self.agent.name
            and (self.when is None or bool(self.when(entry)))
        )


class Roster:
    """Knows each agent by name, how it gets work, and what becomes of its output."""

    def __init__(self, table: RoutingTable) -> None:
        self.table = table
        self.router = SharedRouter(table)
        self.triggers: dict[str, Trigger] = {}
        self.posts: dict[str, str] = {}
        """The kind of entry that each agent's output is posted as."""
        self.optional: set[str] = set()
        """The agents whose failure does not fail a task."""
        self._removed: OrderedDict[str, BaseAgent[Any]] = OrderedDict()
        self._corrected_tables: OrderedDict[str, tuple[object, RoutingTable]] = OrderedDict()

    def copy(self) -> "Roster":
        other = Roster(self.table.copy())
        other.triggers.update(self.triggers)
        other.posts.update(self.posts)
        other.optional.update(self.optional)
        return other

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        return [*self.table.agents.values(), *(each.agent for each in self.triggers.values())]

    def get(self, name: str) -> BaseAgent[Any] | None:
        return self.triggers[name].agent if name in self.triggers else self.table.agents.get(name)

    def kind_posted_by(self, name: str) -> str:
        return self.posts.get(name, RESULT)

    def knows(self, name: str) -> bool:
        """Return whether an agent is on the roster, or was and may still have work."""
        return self.get(name) is not None or name in self._removed

    def add(
        self, agent: BaseAgent[Any], trigger: Trigger | None, posts: str, *, optional: bool
    ) -> None:
        if self.get(agent.name) is not None:
            raise UsageError(f"Two agents are named {agent.name!r}. Rename or remove one.")
        if trigger is None:
            self.table.add(agent)
        else:
            self.triggers[agent.name] = trigger
        self.posts[agent.name] = posts
        (self.optional.add if optional else self.optional.discard)(agent.name)

    def remove(self, name: str) -> None:
        if (agent := self.get(name)) is None:
            raise NotFound(f"There is no agent {name!r}. {self.suggest(name)}")
        if self.triggers.pop(name, None) is None:
            self.table.remove(name)
        self.posts.pop(name, None)
        _put_recent(self._removed, name, agent, _MAX_REMOVED_AGENTS)

    def assigned(self, name: str) -> BaseAgent[Any]:
        """Return the agent that has been given a task, even if it has been removed since."""
        if (agent := self.get(name) or self._removed.get(name)) is None:
            raise NoRoute(
                f"The task was given to {name!r}, which is not here. Add that agent to the "
                f"orchestrator before its runs are resumed. {self.suggest(name)}"
            )
        return agent

    def suggest(self, name: str) -> str:
        return suggest(name, [agent.name for agent in self.agents])

    async def table_for(self, space: UserSpace) -> RoutingTable:
        """Return the routing table with the tenant's stored corrections, and then the user's."""
        keys = dict.fromkeys(each.key(CORRECTIONS) for each in (space.of_tenant(), space))
        entries = [entry for key in keys if (entry := await space.store.get(key)) is not None]
        if not entries:
            return self.table
        state = self.table.version, self.table.threshold, entries
        cached = self._corrected_tables.get(entries[-1].key)
        if cached is None or cached[0] != state:
            # If every user has corrections, the plain table is never indexed and has no vectors.
            others = (table for _, table in reversed(self._corrected_tables.values()))
            cached = state, self.table.copy(vectors_from=others)
            for text, agent, capability in (each for entry in entries for each in entry.value):
                with suppress(NotFound):  # The correction counts again if the agent comes back.
                    cached[1].add_example(agent, text, capability)
        _put_recent(self._corrected_tables, entries[-1].key, cached, _MAX_CACHED_TABLES)
        return cached[1]


async def store_correction(
    space: UserSpace, ctx: Context[Any] | None, text: str, agent: str, capability: str | None
) -> None:
    """Store that prompts like `text` belong to `agent`."""
    key, text = space.key(CORRECTIONS), text.strip()[:_MAX_CORRECTION_LENGTH]

    async def change() -> tuple[None, Sequence[Write]]:
        entry = await space.store.get(key)
        others = [each for each in entry.value if each[0] != text] if entry else []
        kept = [*others, [text, agent, capability]][-_MAX_CORRECTIONS:]
        return None, [Put(key, kept, expect=entry.version if entry else 0)]

    if text:
        await write(space.store, key, ctx, change)


def _put_recent(recent: OrderedDict[str, Any], key: str, value: object, limit: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > limit:
        recent.popitem(last=False)
