"""Who works for an orchestrator: those that tasks are routed to, and those that entries wake."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from agentkit import BaseAgent, Context, NoRoute, NotFound, Put, UsageError, Write
from agentkit.plugin import suggest
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._routing import SemanticRouter
from agentkit_blackboard._scope import Scope
from agentkit_blackboard._writing import write

RESULT = "result"
"""The kind of the entry that holds a task's answer."""
_CORRECTIONS_KEPT, _CORRECTION_LENGTH = 1000, 1000
_ROUTERS_KEPT, _DEPARTED_KEPT = 64, 256


@dataclass(frozen=True, slots=True)
class Trigger:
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
    def __init__(self, router: SemanticRouter) -> None:
        self.router = router
        self.triggers: dict[str, Trigger] = {}
        self.posts: dict[str, str] = {}
        self._departed: OrderedDict[str, BaseAgent[Any]] = OrderedDict()
        self._corrected: OrderedDict[str, tuple[object, SemanticRouter]] = OrderedDict()

    def copy(self) -> "Roster":
        other = Roster(self.router._copy())
        other.triggers, other.posts = dict(self.triggers), dict(self.posts)
        return other

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        return [*self.router.agents, *(trigger.agent for trigger in self.triggers.values())]

    def get(self, name: str) -> BaseAgent[Any] | None:
        return self.triggers[name].agent if name in self.triggers else self.router._agents.get(name)

    def add(self, agent: BaseAgent[Any], trigger: Trigger | None, posts: str) -> None:
        if self.get(agent.name) is not None:
            raise UsageError(f"Two agents are named {agent.name!r}. Rename or remove one.")
        if trigger is None:
            self.router.add(agent)
        else:
            self.triggers[agent.name] = trigger
        self.posts[agent.name] = posts

    def remove(self, name: str) -> None:
        if (agent := self.get(name)) is None:
            raise NotFound(f"There is no agent {name!r}. {self.hint(name)}")
        if self.triggers.pop(name, None) is None:
            self.router.remove(name)
        self.posts.pop(name, None)
        _keep(self._departed, name, agent, _DEPARTED_KEPT)

    def chosen(self, name: str) -> BaseAgent[Any]:
        """The agent that a task was given to. One that has left since still finishes that task."""
        if (agent := self.get(name) or self._departed.get(name)) is None:
            raise NoRoute(f"The task was given to {name!r}, which is not here. {self.hint(name)}")
        return agent

    def hint(self, name: str) -> str:
        return suggest(name, [agent.name for agent in self.agents])

    async def router_for(self, scope: Scope) -> SemanticRouter:
        """The router, with the corrections of the user's tenant and then the user's own."""
        keys = dict.fromkeys(s.key("corrections") for s in (replace(scope, user_id=None), scope))
        entries = [entry for key in keys if (entry := await scope.store.get(key)) is not None]
        if not entries:
            return self.router
        state = self.router._edits, self.router.threshold, entries
        known = self._corrected.get(entries[-1].key)
        if known is None or known[0] != state:
            known = state, self.router._copy()
            if self.router._index is None:  # as when all use the tenant's corrections
                built = (router._index for _, router in reversed(self._corrected.values()))
                known[1]._index = next(filter(None, built), None)  # for its vectors
            for text, agent, capability in (each for entry in entries for each in entry.value):
                with suppress(NotFound):  # it counts again if the agent comes back
                    known[1].add_example(agent, text, capability=capability)
        _keep(self._corrected, entries[-1].key, known, _ROUTERS_KEPT)
        return known[1]


async def store_correction(
    scope: Scope, ctx: Context[Any] | None, text: str, agent: str, capability: str | None
) -> None:
    key, text = scope.key("corrections"), text.strip()[:_CORRECTION_LENGTH]

    async def change() -> tuple[None, Sequence[Write]]:
        entry = await scope.store.get(key)
        others = [each for each in entry.value if each[0] != text] if entry else []
        kept = [*others, [text, agent, capability]][-_CORRECTIONS_KEPT:]
        return None, [Put(key, kept, expect=entry.version if entry else 0)]

    if text:
        await write(scope.store, key, ctx, change)


def _keep(recent: OrderedDict[str, Any], key: str, value: object, limit: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > limit:
        recent.popitem(last=False)
