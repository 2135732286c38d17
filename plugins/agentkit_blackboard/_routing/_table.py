"""The agents and examples that a router knows, and how it decides between them."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from agentkit import BaseAgent, Context, Embedder, NotFound, Runtime, Task, UsageError
from agentkit.plugin import Signal, require, suggest
from agentkit_blackboard._routing._decision import Candidate, RouteDecision
from agentkit_blackboard._routing._embedders import (
    EMBEDDERS,
    MAX_CHARACTERS,
    MULTILINGUAL,
    LexicalEmbedder,
)
from agentkit_blackboard._routing._follow_ups import changes_subject
from agentkit_blackboard._routing._routes import Offer

if TYPE_CHECKING:
    from agentkit_blackboard._routing._index import RouteIndex
    from agentkit_blackboard._routing._space import Embed

DEFAULT_CANDIDATES = 3
_DEFAULT_THRESHOLD = 0.5  # Scores are scaled so that the calibrated line is here for any embedder.
_NEAR_MISS = 0.35
_LEXICAL_CHANCE = 0.06  # This much of a lexical score is put down to letters shared by chance.
_TIE = 0.01


@dataclass(frozen=True, slots=True)
class Dialogue:
    """The previous turn of a session."""

    agent: str
    capability: str | None
    prompt: str
    answer: str


class RoutingTable:
    """Holds the agents and the added examples, and rebuilds their index after a change."""

    def __init__(
        self,
        embedder: Embedder | str,
        threshold: float | None,
        earlier_index: "RouteIndex | None" = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UsageError(f"threshold must be a number from 0 to 1, but got {threshold!r}.")
        if not isinstance(embedder, str) and not hasattr(embedder, "embed"):
            raise UsageError(
                "embedder must be a name such as 'local', or an object with an async "
                f"embed(texts) method, but got {embedder!r}."
            )
        self.threshold = _DEFAULT_THRESHOLD if threshold is None else threshold
        self.agents: dict[str, BaseAgent[Any]] = {}
        self.examples: dict[str, tuple[str, str | None]] = {}
        """The agent and the capability of each added example."""
        self.version = 0
        """Goes up with each change to `agents` or `examples`."""
        self.index = earlier_index
        """The latest index. Even if it is out of date, its vectors are used again."""
        self._embedder = embedder
        self._indexed_state: tuple[int, list[Offer]] | None = None
        self._indexing: Signal | None = None

    def copy(self, vectors_from: Iterable["RoutingTable"] = ()) -> "RoutingTable":
        """Return a separate table that reuses the vectors of this one, or else of another."""
        index = next(filter(None, (table.index for table in (self, *vectors_from))), None)
        other = RoutingTable(self._embedder, self.threshold, index)
        other.agents.update(self.agents)
        other.examples.update(self.examples)
        return other

    def add(self, agent: BaseAgent[Any]) -> None:
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"A router takes agents, but got {agent!r}.")
        if self.agents.setdefault(agent.name, agent) is not agent:
            raise UsageError(f"Two agents are named {agent.name!r}. Rename or remove one.")
        self.version += 1

    def remove(self, name: str) -> None:
        self.check_names(name, None)
        del self.agents[name]
        self.version += 1

    def add_example(self, agent: str, text: str, capability: str | None) -> None:
        self.check_names(agent, capability)
        if not (text := text[:MAX_CHARACTERS].strip()):
            raise UsageError("The example is empty. Give the words of a request.")
        if self.examples.get(text) != (agent, capability):
            self.examples[text] = agent, capability
            self.version += 1

    def check_names(self, agent: str, capability: str | None) -> None:
        if agent not in self.agents:
            raise NotFound(f"The router has no agent {agent!r}. {suggest(agent, self.agents)}")
        known = [each.name for each in self.agents[agent].capabilities]
        if capability is not None and capability not in known:
            hint = suggest(capability, known)
            raise NotFound(f"Agent {agent!r} has no capability {capability!r}. {hint}")

    async def route(
        self, task: Task[Any], ctx: Context[Any] | None, *, limit: int = DEFAULT_CANDIDATES
    ) -> tuple[RouteDecision, Sequence[float] | None]:
        """Return the decision, and the prompt's vector if one was made."""
        if not self.agents:
            return self._decide(task, []), None
        embed = self._embed_function(ctx)
        text = task.prompt[:MAX_CHARACTERS].strip()
        vectors = await embed([text]) if text else None
        index = await self._current_index(embed)

        found: dict[str, Candidate] = {}
        best = 0.0
        for route, score in index.ranked(text, vectors):
            if len(found) >= limit and score < best - _TIE:
                break
            if route.agent.name not in found and route.admits(task.tags, task.capability):
                best = best if found else score
                found[route.agent.name] = Candidate(route.agent.name, route.name, score, route.cost)
        candidates = list(found.values())
        if not (text or task.tags or task.capability) and len(self.agents) > 1:
            # With only data to go on, any choice would be a guess.
            candidates, best = [replace(each, score=0.0) for each in candidates], 0.0
        # The lowest cost wins a tie, unless that would take the task below the threshold.
        tied_from = max(best - _TIE, self.threshold if best >= self.threshold else 0.0)
        candidates.sort(key=lambda each: (0, each.cost) if each.score >= tied_from else (1, 0))
        return self._decide(task, candidates[:limit]), None if vectors is None else vectors[0]

    async def route_in_dialogue(
        self,
        task: Task[Any],
        ctx: Context[Any],
        alone: RouteDecision,
        vector: Sequence[float] | None,
        dialogue: Dialogue,
    ) -> tuple[RouteDecision, bool]:
        """Decide between the session's agent and a change of subject.

        Args:
            task: The task.
            ctx: The orchestrator's context.
            alone: What `route` decided, without regard to the session.
            vector: The prompt's vector, which `route` returned.
            dialogue: The previous turn.

        Returns:
            The decision, and whether the task is a follow-up for the session's agent.
        """
        embed = self._embed_function(ctx)
        index = await self._current_index(embed)
        ranked = index.ranked(task.prompt.strip(), None if vector is None else [vector])
        own = {
            route.name: Candidate(dialogue.agent, route.name, score, route.cost)
            for route, score in ranked
            if route.agent.name == dialogue.agent and route.admits(task.tags, None)
        }
        if not own:  # The agent has been removed, or lacks a tag of this task.
            return alone, False
        nearest, rival = next(iter(own.values())), alone.candidates[0]
        is_contested = rival.agent != dialogue.agent and rival.score >= self._lowest_to_move()
        if is_contested and vector is not None:
            last_turn = [text[-MAX_CHARACTERS:] for text in (dialogue.prompt, dialogue.answer)]
            likeness = await index.likeness(vector, [each for each in last_turn if each], embed)
            chance = _LEXICAL_CHANCE if isinstance(self._embedder, LexicalEmbedder) else 0.0
            if changes_subject(task.prompt, rival.score - chance, likeness):
                reason = f"The subject changes from {dialogue.agent} to {_listed([rival])}."
                return self._choose(alone.candidates, reason), False
        reason = f"This follows up on the session's last turn, which went to {dialogue.agent}."
        return self._choose([own.get(dialogue.capability, nearest)], reason), True

    def _lowest_to_move(self) -> float:
        """Return the lowest score at which another agent may take a conversation over.

        The alternative is an agent that fits even less, so a near miss is enough. That does not
        hold for the lexical embedder, whose near misses are chance.
        """
        is_strict = self.threshold > _DEFAULT_THRESHOLD
        if is_strict or isinstance(self._embedder, LexicalEmbedder):
            return max(self.threshold, _DEFAULT_THRESHOLD)
        return _NEAR_MISS

    def _decide(self, task: Task[Any], found: Sequence[Candidate]) -> RouteDecision:
        if not found:
            wanted = [f"the tag {tag!r}" for tag in task.tags]
            wanted += [f"the capability {task.capability!r}"] if task.capability else []
            reason = f"No agent is available{' with ' if wanted else ''}{' and '.join(wanted)}."
            return self._abstain(found, reason)
        first = found[0]
        if task.capability is not None:
            reason = f"{first.agent} has the capability {task.capability!r}, which the task names."
            return self._choose(found, reason)
        if first.score < self.threshold:
            reason = f"No agent reaches {self.threshold:.2f}. Nearest: {_listed(found[:3])}."
            return self._abstain(found, reason)
        if len(found) == 1:
            return self._choose(found, f"{_listed(found)} fits best.")
        wins_tie = found[1].score >= first.score - _TIE and found[1].cost > first.cost
        how = "ties and costs least" if wins_tie else "fits best"
        return self._choose(found, f"{_listed(found[:1])} {how}, ahead of {_listed(found[1:2])}.")

    def _choose(self, found: Sequence[Candidate], reason: str) -> RouteDecision:
        return RouteDecision(
            agent=found[0].agent,
            capability=found[0].capability,
            confidence=found[0].score,
            threshold=self.threshold,
            reason=reason,
            candidates=tuple(found),
        )

    def _abstain(self, found: Sequence[Candidate], reason: str) -> RouteDecision:
        return RouteDecision(
            agent=None,
            capability=None,
            confidence=found[0].score if found else 0.0,
            threshold=self.threshold,
            reason=reason,
            candidates=tuple(found),
        )

    async def _current_index(self, embed: "Embed") -> "RouteIndex":
        """Return the index of the agents as they are now. One caller builds it, and others wait."""
        while True:
            # Capabilities that have not changed are the same objects, so comparing them is quick.
            offers: list[Offer] = [(a.description, a.capabilities) for a in self.agents.values()]
            state = self.version, offers
            if self.index is not None and state == self._indexed_state:
                return self.index
            if self._indexing is None:
                break
            await self._indexing.wait()
        require("numpy", extra="blackboard")
        from agentkit_blackboard._routing._index import build_index

        done = self._indexing = Signal()
        try:
            offered = list(zip(self.agents.values(), offers, strict=True))
            index = await build_index(offered, dict(self.examples), embed, self.index)
            self.index, self._indexed_state = index, state
            if index.unreadable_scripts:
                _warn_unreadable(index.unreadable_scripts)
            return index
        finally:
            self._indexing = None
            done.notify()

    def _embed_function(self, ctx: Context[Any] | None) -> "Embed":
        if isinstance(embedder := self._embedder, str):
            prefix, _, rest = embedder.partition(":")
            if ctx is None and prefix in EMBEDDERS:  # This avoids loading every installed plugin.
                embedder = EMBEDDERS[prefix](rest)
            else:
                embedder = (Runtime() if ctx is None else ctx.runtime).embedder(embedder)
            self._embedder = embedder
        return embedder.embed if ctx is None else partial(ctx.embed, embedder)


def _warn_unreadable(scripts: Sequence[str]) -> None:
    warnings.warn(
        "The router's embedder cannot read the examples that are not in English (script: "
        f"{', '.join(scripts)}). A request in their language is routed only if it is worded much "
        f"like an example. Use a multilingual embedder, such as embedder={MULTILINGUAL!r}.",
        RuntimeWarning,
        stacklevel=2,
    )


def _listed(candidates: Sequence[Candidate]) -> str:
    return ", ".join(
        f"{each.agent}{f'/{each.capability}' if each.capability else ''} ({each.score:.2f})"
        for each in candidates
    )
