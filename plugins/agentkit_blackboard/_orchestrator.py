"""The orchestrator."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, Unpack

from agentkit import (
    AgentOptions,
    BaseAgent,
    Context,
    Embedder,
    Model,
    ModelChoice,
    Task,
    Tier,
    UsageError,
)
from agentkit.plugin import ToolLike, suspend_on_store_error
from agentkit_blackboard._autonomy import Autonomy, Level
from agentkit_blackboard._board import Board
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._job import Job
from agentkit_blackboard._log import Log
from agentkit_blackboard._memory._experience import EMBEDDER, Experience
from agentkit_blackboard._roster import RESULT, Roster, Trigger, store_correction
from agentkit_blackboard._routing import SemanticRouter
from agentkit_blackboard._safety._agreement import trails_of
from agentkit_blackboard._safety._contracts import AuditTrail, Contract, Keys, key_of
from agentkit_blackboard._safety._metacognition import Metacognition
from agentkit_blackboard._scope import PLACE, Scope
from agentkit_blackboard._tiers import Tiers

log = logging.getLogger("agentkit")


class Orchestrator(BaseAgent[Any]):
    """Hands each task to the agent whose capability fits it. See docs/guides/blackboard.md."""

    workflow = True

    def __init__(
        self,
        name: str,
        *,
        agents: Iterable[BaseAgent[Any]] = (),
        embedder: Embedder | str = "local",
        threshold: float | None = None,
        model: ModelChoice | None = None,
        models: Mapping[Tier, ModelChoice] | Iterable[Model] = (),
        max_depth: int = 2,
        retries: int = 1,
        examples: int = 3,
        max_episodes: int | None = None,
        procedures: bool = False,
        context_tokens: int = 2000,
        critic: BaseAgent[Any] | None = None,
        observer: Metacognition | None = None,
        autonomy: Autonomy | Level = "auto_aggressive",
        contracts: Contract | Mapping[str, Contract] | None = None,
        signing_keys: Keys = b"",
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, **options)
        self.model = model
        self.max_depth = _count("max_depth", max_depth)
        self.retries = _count("retries", retries)
        self.examples = _count("examples", examples)
        self.max_episodes = None if max_episodes is None else _count("max_episodes", max_episodes)
        self.procedures = procedures
        self.context_tokens = _count("context_tokens", context_tokens, least=50)
        self.critic = critic
        self.observer = observer or Metacognition()
        self.autonomy = autonomy if isinstance(autonomy, Autonomy) else Autonomy(autonomy)
        self._embedder = embedder
        self._tiers = Tiers(models)
        self._contracts = (
            {"*": contracts} if isinstance(contracts, Contract) else {**(contracts or {})}
        )
        self._keys = signing_keys
        self._roster = Roster(SemanticRouter((), embedder=embedder, threshold=threshold))
        if not isinstance(self.observer, Metacognition):
            raise UsageError(f"observer is a Metacognition, not {observer!r}.")
        if not all(isinstance(each, Contract) for each in self._contracts.values()):
            raise UsageError("contracts is a Contract, or a mapping of agents' names to them.")
        if critic is not None:
            self._check_member(critic)
            if len(critic.tools) or critic.tools.sources:
                raise UsageError(f"A critic has no tools. Pass {critic.name}.clone(tools=[]).")
        for agent in agents:
            self.add(agent)
        parties = {"*", *(each.name for each in (*self.agents, critic) if each is not None)}
        if self.agents and (strays := self._contracts.keys() - parties):
            log.warning("%r has a contract for %r, and no such agent yet", name, min(strays))

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        outer = ctx.metadata.get(PLACE, {})
        outer = outer if outer.get("owner") == self.name else {}  # it is then a sub-task
        place = {
            "owner": self.name,
            "session": outer.get("session", ctx.session_id),
            "task": ctx.idempotency_key,
            "depth": outer.get("depth", -1) + 1,
        }
        key = Scope.of(ctx, self.name).key("board", place["session"])
        entries = Log(ctx.runtime.store, key, kept=ctx.session_named)
        token = EMBEDDER.set(self._embedder)
        try:
            with ctx.scope("task", metadata={PLACE: place}) as inner:
                board = Board._open(entries, inner, place["task"])
                return await Job(self, inner, self._unwrapped(task), board, place["depth"]).run()
        finally:
            EMBEDDER.reset(token)

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        """Those that tasks are routed to, then those that entries wake."""
        return self._roster.agents

    @property
    def router(self) -> SemanticRouter:
        return self._roster.router

    def add(
        self,
        agent: BaseAgent[Any],
        *,
        on: str | Iterable[str] = (),
        when: Callable[[BoardEntry], object] | None = None,
        posts: str | None = None,
    ) -> None:
        """Route tasks to an agent or, with `on`, wake it for entries of those kinds instead.

        `posts` is the kind of entry that its output becomes: by default `result` for a routed
        agent, and `observation` for a woken one. The last `result` is the task's answer.
        """
        self._check_member(agent)
        if self.critic is not None and agent.name == self.critic.name:
            raise UsageError(f"{agent.name!r} is the critic, which must not also do the work.")
        kinds = (on,) if isinstance(on, str) else tuple(on)
        if when is not None and not kinds:
            raise UsageError("when= narrows the entries that on= names. Give on= too.")
        posts = ("observation" if kinds else RESULT) if posts is None else posts
        if posts == "reset" or not all(isinstance(k, str) and k for k in (posts, *kinds)):
            raise UsageError("on= and posts= take kinds of entry: any strings but '' and 'reset'.")
        self._roster.add(agent, Trigger(agent, kinds, when) if kinds else None, posts)

    def remove(self, name: str) -> None:
        """Give an agent no more work. It finishes what it has."""
        self._roster.remove(name)

    async def correct(
        self,
        agent: str,
        prompt: str,
        *,
        capability: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> None:
        """Store that such a prompt belongs to `agent`: for one user, or else for the tenant."""
        self.router._copy().add_example(agent, prompt, capability=capability)  # it checks the names
        await store_correction(self._scope(tenant_id, user_id), None, prompt, agent, capability)

    def board(
        self, session_id: str | None, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Board:
        """The board of a session, such as `result.session_id`, from outside any run."""
        if not session_id:
            raise UsageError("A board belongs to a session. Give its id.")
        key = self._scope(tenant_id, user_id).key("board", session_id)
        return Board._open(Log(self.runtime.store, key, kept=True), None, None)

    def experience(self, *, user_id: str | None = None, tenant_id: str | None = None) -> Experience:
        """What is remembered for a user, from outside any run."""
        scope = self._scope(tenant_id, user_id)
        return Experience.__new__(Experience)._open(self.runtime, scope, self._embedder, None)

    async def audit(self, run_id: str) -> list[AuditTrail]:
        """The trail of each turn that an agent took under a contract in that run, in order."""
        async with suspend_on_store_error():
            entries = await self.runtime.store.list(trails_of(self.name, run_id))
        return [AuditTrail(entry.value) for entry in sorted(entries, key=lambda e: e.version)]

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        other = super().clone(tools=tools)
        other._roster = self._roster.copy()
        return other

    def settings(self) -> Mapping[str, Any]:
        plain = "max_depth", "retries", "examples", "procedures", "context_tokens"
        return {
            **{name: getattr(self, name) for name in plain},
            "agents": [[agent.name, self._roster.posts.get(agent.name)] for agent in self.agents],
            "critic": self.critic and self.critic.name,
            "threshold": self.router.threshold,
            "tiers": sorted(self._tiers.models),
            "guards": repr([self.autonomy, self.observer, self._contracts]),
        }

    @property
    def _asks(self) -> bool:
        return self.autonomy.level != "auto_aggressive"

    def _contract_for(self, agent: str) -> Contract | None:
        return self._contracts.get(agent, self._contracts.get("*"))

    def _check_member(self, agent: BaseAgent[Any]) -> None:
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"An orchestrator takes agents, not {agent!r}.")
        if self._contract_for(agent.name) is not None:
            for party in (self.name, agent.name):
                key_of(self._keys, party)

    def _scope(self, tenant_id: str | None, user_id: str | None) -> Scope:
        return Scope(self.runtime.store, self.name, tenant_id, user_id)

    def _unwrapped(self, task: Task[Any]) -> Task[Any]:
        """A capability of its own is how a task got here, and says nothing of where it goes."""
        own = next((each for each in super().capabilities if each.name == task.capability), None)
        if own is None or any(c.name == own.name for a in self.agents for c in a.capabilities):
            return task
        return replace(task, capability=None, tags=[t for t in task.tags if t not in own.tags])


def _count(option: str, value: int, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise UsageError(f"{option} is a whole number from {least} up, not {value!r}.")
    return value
