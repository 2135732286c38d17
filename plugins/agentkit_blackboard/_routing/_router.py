"""The router."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from agentkit import BaseAgent, Context, Embedder, NotFound, Runtime, Task, UsageError
from agentkit.plugin import Signal, current_context, require, suggest
from agentkit_blackboard._routing._decision import Candidate, RouteDecision
from agentkit_blackboard._routing._embedders import EMBEDDERS, MAX_CHARACTERS
from agentkit_blackboard._routing._routes import Offer

if TYPE_CHECKING:
    from agentkit_blackboard._routing._index import RouteIndex
    from agentkit_blackboard._routing._space import Embed

CALIBRATED = 0.5
"""Scores are scaled so that the line which calibration finds lies here, for any embedder."""
_TIE = 0.01
_CANDIDATES = 3


class SemanticRouter:
    """Picks the agent whose capabilities are nearest to a task in meaning, or abstains.

    `threshold` is the lowest confidence that is routed: 0.5 by default, and 0 never abstains.
    Nothing is loaded or embedded before the first `route`.
    """

    def __init__(
        self,
        agents: Iterable[BaseAgent[Any]] = (),
        embedder: Embedder | str = "local",
        *,
        threshold: float | None = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UsageError(f"threshold is a confidence from 0 to 1, not {threshold!r}.")
        if not isinstance(embedder, str) and not hasattr(embedder, "embed"):
            raise UsageError(f"embedder is a name or has an async embed(texts), not {embedder!r}.")
        self.threshold = CALIBRATED if threshold is None else threshold
        self._embedder = embedder
        self._agents: dict[str, BaseAgent[Any]] = {}
        self._corrections: dict[str, tuple[str, str | None]] = {}  # text: agent, capability
        self._edits = 0
        self._index: RouteIndex | None = None
        self._indexed: tuple[int, list[Offer]] | None = None
        self._indexing: Signal | None = None
        for agent in agents:
            self.add(agent)

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        return list(self._agents.values())

    def add(self, agent: BaseAgent[Any]) -> None:
        """Route to this agent too, from the next task on."""
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"A router takes agents, not {agent!r}.")
        if self._agents.setdefault(agent.name, agent) is not agent:
            raise UsageError(f"Two agents are named {agent.name!r}. Rename or remove one.")
        self._edits += 1

    def remove(self, name: str) -> None:
        """Stop routing to an agent. Its corrections count again if the name comes back."""
        del self._agents[self._named(name).name]
        self._edits += 1

    def add_example(self, agent: str, text: str, *, capability: str | None = None) -> None:
        """Say that `text`, and what is like it, belongs to `agent` and to no other.

        Without `capability`, it joins the agent's nearest one. It is kept in memory only.
        """
        known = [each.name for each in self._named(agent).capabilities]
        if capability is not None and capability not in known:
            hint = suggest(capability, known)
            raise NotFound(f"Agent {agent!r} has no capability {capability!r}. {hint}")
        if not (text := text[:MAX_CHARACTERS].strip()):
            raise UsageError("The example is empty. Give the words of a request.")
        if self._corrections.get(text) != (agent, capability):
            self._corrections[text] = agent, capability
            self._edits += 1

    def _copy(self) -> Self:
        """A router with its own agents and corrections, which shares what is embedded so far."""
        other = copy.copy(self)
        other._agents, other._corrections = dict(self._agents), dict(self._corrections)
        other._indexing = None
        return other

    async def route(self, task: str | Task[Any], *, limit: int = _CANDIDATES) -> RouteDecision:
        """Rank the agents, and choose the first if it is near enough.

        The task's tags and capability are hard filters. Inside a run nothing is recorded, so
        choose within a `ctx.step`.
        """
        if limit < 1:
            raise UsageError(f"limit is at least 1, not {limit!r}.")
        task = task if isinstance(task, Task) else Task(task)
        return (await self._route(task, current_context(), limit))[0]

    async def _route(
        self, task: Task[Any], ctx: Context[Any] | None, limit: int = _CANDIDATES
    ) -> tuple[RouteDecision, Sequence[float] | None]:
        """The decision, and the prompt's vector if one was made."""
        if not self._agents:
            return self._decide(task, []), None
        embedder = self._resolve(ctx)
        embed = embedder.embed if ctx is None else partial(ctx.embed, embedder)
        text = task.prompt[:MAX_CHARACTERS].strip()
        vectors = await embed([text]) if text else None
        index = await self._current(embed)

        passed, found = set[str](), list[Candidate]()
        for route, score in index.ranked(vectors):
            if len(found) >= limit and score < found[0].score - _TIE:
                break
            if route.agent.name not in passed and route.admits(task.tags, task.capability):
                passed.add(route.agent.name)
                found.append(Candidate(route.agent.name, route.name, score, route.cost))
        if not (text or task.tags or task.capability) and len(self._agents) > 1:
            found = [replace(each, score=0.0) for each in found]  # any choice would be a guess
        if found:  # cost settles a tie, but never takes a task below the threshold
            best = found[0].score
            level = max(best - _TIE, self.threshold if best >= self.threshold else 0.0)
            found.sort(key=lambda each: (0, each.cost) if each.score >= level else (1, 0))
        return self._decide(task, found[:limit]), None if vectors is None else vectors[0]

    def _decide(self, task: Task[Any], found: Sequence[Candidate]) -> RouteDecision:
        chosen = None
        if not found:
            wanted = [f"the tag {tag!r}" for tag in task.tags]
            wanted += [f"the capability {task.capability!r}"] if task.capability else []
            reason = f"No agent is available{' with ' if wanted else ''}{' and '.join(wanted)}."
        elif task.capability is not None:
            chosen = found[0]
            reason = f"{chosen.agent} has the capability {task.capability!r}, which the task names."
        elif found[0].score < self.threshold:
            reason = f"No agent reaches {self.threshold:.2f}. Nearest: {_listed(found[:3])}."
        else:
            chosen = found[0]
            cheaper = len(found) > 1 and found[1].score >= chosen.score - _TIE
            how = "ties and costs least" if cheaper and found[1].cost > chosen.cost else "fits best"
            reason = f"{_listed(found[:1])} {how}"
            reason += f", ahead of {_listed(found[1:2])}." if len(found) > 1 else "."
        return RouteDecision(
            agent=chosen.agent if chosen else None,
            capability=chosen.capability if chosen else None,
            confidence=found[0].score if found else 0.0,
            threshold=self.threshold,
            reason=reason,
            candidates=tuple(found),
        )

    async def _current(self, embed: "Embed") -> "RouteIndex":
        """The index of the agents as they are now. One caller builds it while the rest wait."""
        while True:
            # Capabilities that have not changed are the same objects, so this compares pointers.
            offers: list[Offer] = [(a.description, a.capabilities) for a in self._agents.values()]
            state = self._edits, offers
            if self._index is not None and state == self._indexed:
                return self._index
            if self._indexing is None:
                break
            await self._indexing.wait()
        require("numpy", extra="blackboard")
        from agentkit_blackboard._routing._index import build_index

        done = self._indexing = Signal()
        try:
            offered = list(zip(self._agents.values(), offers, strict=True))
            index = await build_index(offered, dict(self._corrections), embed, self._index)
            self._index, self._indexed = index, state
            return index
        finally:
            self._indexing = None
            done.notify()

    def _resolve(self, ctx: Context[Any] | None) -> Embedder:
        if not isinstance(name := self._embedder, str):
            return name
        prefix, _, rest = name.partition(":")
        if ctx is None and prefix in EMBEDDERS:  # which spares loading every installed plugin
            embedder = EMBEDDERS[prefix](rest)
        else:
            embedder = (Runtime() if ctx is None else ctx.runtime).embedder(name)
        self._embedder = embedder
        return embedder

    def _named(self, name: str) -> BaseAgent[Any]:
        if name not in self._agents:
            raise NotFound(f"The router has no agent {name!r}. {suggest(name, self._agents)}")
        return self._agents[name]


def _listed(candidates: Sequence[Candidate]) -> str:
    return ", ".join(
        f"{each.agent}{f'/{each.capability}' if each.capability else ''} ({each.score:.2f})"
        for each in candidates
    )
