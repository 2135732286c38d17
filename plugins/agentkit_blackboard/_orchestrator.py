"""The public orchestrator. `TaskRunner` does the work on each task."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, Unpack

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
from agentkit.plugin import ToolLike, check_count, suspend_on_store_error
from agentkit_blackboard._autonomy import Autonomy, Level
from agentkit_blackboard._board import Board, BoardOutsideRun
from agentkit_blackboard._config import OrchestratorConfig
from agentkit_blackboard._entries import RESET, RESULT, BoardEntry
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._memory._experience import Experience, ExperienceOutsideRun
from agentkit_blackboard._memory._user_memory import CURRENT_EMBEDDER
from agentkit_blackboard._ownership import TASK_METADATA, UserSpace
from agentkit_blackboard._roster import Roster, Trigger, store_correction
from agentkit_blackboard._routing import RoutingTable, SemanticRouter
from agentkit_blackboard._safety._audit import trails_prefix
from agentkit_blackboard._safety._contracts import AuditTrail, Contract, Keys, key_of
from agentkit_blackboard._safety._metacognition import Metacognition
from agentkit_blackboard._task_runner import TaskRunner
from agentkit_blackboard._tiers import Tiers

log = logging.getLogger("agentkit")


class Orchestrator(BaseAgent[Any]):
    """Gives each task to the agent whose capability fits it, and lets agents share a board.

    A paused run can be resumed as long as these options stay the same.

    Args:
        name: Identifies the orchestrator. Its boards and its memory are stored under this name.
        agents: The agents that tasks are routed to. `add` takes more, and has more options.
        embedder: Turns prompts into vectors for routing and recall. It is an `Embedder`, or a name
            such as `"local"`, `"lexical"` or `"sentence-transformers:NAME"`.
        threshold: The lowest score that is routed, from 0 to 1. The default is 0.5.
        model: Splits a task that needs several agents, and summarises a long board. Without it,
            the highest tier of `models` splits tasks.
        models: A model for each of the tiers `"cheap"`, `"balanced"` and `"premium"`, or a list of
            models that have a `tier`. They replace the agents' own models.
        max_depth: How many times a task and its sub-tasks may be split. 0 turns splitting off.
        retries: How often an agent may try again when its answer does not fit the task's schema.
        examples: How many similar past tasks an agent's model is shown.
        max_episodes: How many past tasks are kept for each user. The default is 100,000, or 1,000
            on `memory://`.
        procedures: Learn the chains of tool calls that an agent repeats. With True, a task with a
            known wording runs its chain with no model. With `"assisted"`, the agent's model is
            offered each chain as one tool.
        procedure_scope: Whether procedures are learnt for each `"user"`, or shared by a `"tenant"`.
        context_tokens: About how much of the board, or of a conversation that it has missed, an
            agent's model is given.
        parallel: Run the agents that one entry wakes at the same time.
        critic: An agent with no tools, which reads the output of sandboxed tools.
        observer: The limits at which work that makes no progress is stopped.
        autonomy: When to ask a person. It is an `Autonomy`, or the name of its level.
        contracts: One `Contract` for all agents, or one for each name, with `"*"` for the rest.
        signing_keys: A key for the orchestrator and for each agent that has a contract, by name, or
            one secret to derive them from. Each has at least 16 characters or bytes.
        **options: The options of any agent.

    Raises:
        UsageError: An option has a bad value, two agents have the same name, the critic has tools,
            or a contract lacks a signing key.
    """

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
        procedures: bool | Literal["assisted"] = False,
        procedure_scope: Literal["user", "tenant"] = "user",
        context_tokens: int = 2000,
        parallel: bool = False,
        critic: BaseAgent[Any] | None = None,
        observer: Metacognition | None = None,
        autonomy: Autonomy | Level = "auto_aggressive",
        contracts: Contract | Mapping[str, Contract] | None = None,
        signing_keys: Keys = b"",
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, **options)
        if isinstance(procedures, str) and procedures != "assisted":
            raise UsageError(
                f"procedures must be True, False or 'assisted', but got {procedures!r}."
            )
        if procedure_scope not in ("user", "tenant"):
            raise UsageError(
                f"procedure_scope must be 'user' or 'tenant', but got {procedure_scope!r}."
            )
        if observer is not None and not isinstance(observer, Metacognition):
            raise UsageError(f"observer must be a Metacognition or None, but got {observer!r}.")
        self.model = model
        self.max_depth = check_count(max_depth, "max_depth", minimum=0)
        self.retries = check_count(retries, "retries", minimum=0)
        self.examples = check_count(examples, "examples", minimum=0)
        self.max_episodes = (
            None if max_episodes is None else check_count(max_episodes, "max_episodes", minimum=0)
        )
        self.procedures = procedures
        self.context_tokens = check_count(context_tokens, "context_tokens", minimum=50)
        self.critic = critic
        self.observer = observer or Metacognition()
        self.autonomy = autonomy if isinstance(autonomy, Autonomy) else Autonomy(autonomy)
        self.__procedure_scope = procedure_scope  # A subclass may already use the plain names.
        self.__parallel = parallel
        self._embedder = embedder
        self._tiers = Tiers(models)
        self._contracts = _contracts_by_name(contracts)
        self._signing_keys = signing_keys
        self._roster = Roster(RoutingTable(embedder, threshold))
        if critic is not None:
            self._check_member(critic)
            if len(critic.tools) or critic.tools.sources:
                raise UsageError(
                    f"A critic must have no tools, but {critic.name!r} has some. "
                    "Pass critic.clone(tools=[]) instead."
                )
        for agent in agents:
            self.add(agent)
        parties = {"*", *(each.name for each in (*self.agents, critic) if each is not None)}
        if self.agents and (strays := self._contracts.keys() - parties):
            log.warning("%r has a contract for %r, but no such agent yet", name, min(strays))

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        """Route a task, and return the answer. The kernel calls this, and you call `run`.

        Args:
            task: What to do.
            ctx: The context of the run.

        Returns:
            The `Result` of the agent that answered, or the outputs of several sub-tasks.

        Raises:
            NoRoute: No agent fits the task.
        """
        parent = ctx.metadata.get(TASK_METADATA, {})
        if parent.get("owner") != self.name:  # Otherwise this is one of its own sub-tasks.
            parent = {}
        current = {
            "owner": self.name,
            "session": parent.get("session", ctx.session_id),
            "task": ctx.idempotency_key,
            "depth": parent.get("depth", -1) + 1,
        }
        config, token = self.__config(), CURRENT_EMBEDDER.set(self._embedder)
        try:
            # Nobody may read an answer before the person who releases it.
            withhold = config.is_supervised
            with ctx.scope(
                "task", metadata={TASK_METADATA: current}, withhold_text=withhold
            ) as inner:
                runner = TaskRunner(config, inner, self._without_own_capability(task))
                return await runner.run(parent.get("plan"))
        finally:
            CURRENT_EMBEDDER.reset(token)

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        """The agents that tasks are routed to, followed by those that entries wake."""
        return self._roster.agents

    @property
    def router(self) -> SemanticRouter:
        """The router that chooses an agent for each task."""
        return self._roster.router

    def add(
        self,
        agent: BaseAgent[Any],
        *,
        on: str | Iterable[str] = (),
        when: Callable[[BoardEntry], object] | None = None,
        posts: str | None = None,
        optional: bool = False,
    ) -> None:
        """Add an agent, which gets routed tasks or is woken by entries. This works at any time.

        Args:
            agent: Any agent.
            on: The kinds of entry that wake the agent, which is then never routed to. It gets the
                task, with the entries that woke it in `task.data["entries"]`.
            when: Takes an entry of those kinds, and returns whether it should wake the agent.
            posts: The kind of entry that the agent's output is posted as. The default is
                `"result"` for a routed agent, and `"observation"` for a woken one.
            optional: If the agent fails, post an `"error"` entry and go on with the task.

        Raises:
            UsageError: The name is taken, the agent is the critic, a kind is not valid, or the
                agent has a contract and no signing key.
        """
        self._check_member(agent)
        if self.critic is not None and agent.name == self.critic.name:
            raise UsageError(f"{agent.name!r} is the critic, which must not also do the work.")
        kinds = (on,) if isinstance(on, str) else tuple(on)
        if when is not None and not kinds:
            raise UsageError("when= narrows down the entries that on= names. Give on= too.")
        posts = ("observation" if kinds else RESULT) if posts is None else posts
        if posts == RESET or not all(isinstance(kind, str) and kind for kind in (posts, *kinds)):
            raise UsageError(
                "on= and posts= take kinds of entry, which are strings other than '' and 'reset', "
                f"but got on={on!r} and posts={posts!r}."
            )
        trigger = Trigger(agent, kinds, when) if kinds else None
        self._roster.add(agent, trigger, posts, optional=optional)

    def remove(self, name: str) -> None:
        """Give an agent no more work. It finishes the work that it already has.

        Args:
            name: The agent's name.

        Raises:
            NotFound: There is no such agent.
        """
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
        """Store that a prompt, and those like it, belong to an agent. The newest 1,000 are kept.

        Args:
            agent: The agent's name.
            prompt: A request that should be routed to it.
            capability: The capability that it is an example of. The default is the nearest one.
            user_id: The user that it applies to. Without one, it applies to the whole tenant.
            tenant_id: The tenant that it applies to.

        Raises:
            NotFound: There is no such agent or capability.
            UsageError: The prompt is empty.
        """
        self._roster.table.copy().add_example(agent, prompt, capability)  # To check the arguments.
        await store_correction(self._space(tenant_id, user_id), None, prompt, agent, capability)

    def board(
        self, session_id: str | None, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Board:
        """Open the board of a session from outside any run.

        Args:
            session_id: The session, such as `result.session_id`.
            user_id: The user that the session's runs were given.
            tenant_id: The tenant that the session's runs were given.

        Returns:
            The board, which is empty if there is no such session yet.

        Raises:
            UsageError: `session_id` is None or empty.
        """
        if not session_id:
            raise UsageError(
                f"A board belongs to a session, but session_id is {session_id!r}. "
                "Pass an id such as result.session_id."
            )
        return BoardOutsideRun(BoardLog(self._space(tenant_id, user_id), session_id, None, None))

    def experience(self, *, user_id: str | None = None, tenant_id: str | None = None) -> Experience:
        """Open what the orchestrator remembers for a user, from outside any run.

        Args:
            user_id: The user. All runs that were given no user count as one user.
            tenant_id: The user's tenant.

        Returns:
            The user's episodes, notes and procedures.
        """
        return ExperienceOutsideRun(self.runtime, self._space(tenant_id, user_id), self._embedder)

    async def audit(self, run_id: str) -> list[AuditTrail]:
        """Read the signed record of each turn that an agent took under a contract.

        Args:
            run_id: The run, such as `result.run_id`. A retry has only the turns that it worked on.

        Returns:
            The trails, in the order in which they were written. Check one with its `verify`.
        """
        async with suspend_on_store_error():
            entries = await self.runtime.store.list(trails_prefix(self.name, run_id))
        return [AuditTrail(entry.value) for entry in sorted(entries, key=lambda e: e.version)]

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """Return an unstarted copy, to which agents can be added without changing this one.

        Args:
            tools: The copy's own tools, if they are to be different.
        """
        other = super().clone(tools=tools)
        other._roster = self._roster.copy()  # noqa: SLF001 - It is a copy of this very object.
        return other

    def settings(self) -> Mapping[str, Any]:
        """Return the options that are part of `snapshot_id`."""
        names = "max_depth", "retries", "examples", "procedures", "context_tokens"
        return {
            **{name: getattr(self, name) for name in names},
            "agents": [[agent.name, self._roster.posts.get(agent.name)] for agent in self.agents],
            "critic": self.critic and self.critic.name,
            "threshold": self.router.threshold,
            "tiers": sorted(self._tiers.available),
            "guards": repr([self.autonomy, self.observer, self._contracts]),
            # These are None by default, so that they leave existing snapshot ids as they are.
            "parallel": self.__parallel or None,
            "optional": sorted(self._roster.optional) or None,
            "procedure_scope": "tenant" if self.__procedure_scope == "tenant" else None,
        }

    def __config(self) -> OrchestratorConfig:
        return OrchestratorConfig(
            name=self.name,
            roster=self._roster,
            model=self.model,
            tiers=self._tiers,
            max_depth=self.max_depth,
            retries=self.retries,
            examples=self.examples,
            max_episodes=self.max_episodes,
            procedures=self.procedures,
            procedure_scope=self.__procedure_scope,
            context_tokens=self.context_tokens,
            parallel=self.__parallel,
            critic=self.critic,
            observer=self.observer,
            autonomy=self.autonomy,
            contracts=self._contracts,
            signing_keys=self._signing_keys,
        )

    def _check_member(self, agent: BaseAgent[Any]) -> None:
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"An orchestrator takes agents, but got {agent!r}.")
        if agent.name in self._contracts or "*" in self._contracts:
            for party in (self.name, agent.name):
                key_of(self._signing_keys, party)

    def _space(self, tenant_id: str | None, user_id: str | None) -> UserSpace:
        return UserSpace(self.runtime.store, self.name, tenant_id, user_id)

    def _without_own_capability(self, task: Task[Any]) -> Task[Any]:
        """Remove the capability that routed a task to this orchestrator, unless an agent has it."""
        own = next((each for each in super().capabilities if each.name == task.capability), None)
        if own is None or any(c.name == own.name for a in self.agents for c in a.capabilities):
            return task
        return replace(task, capability=None, tags=[t for t in task.tags if t not in own.tags])


def _contracts_by_name(given: Contract | Mapping[str, Contract] | None) -> dict[str, Contract]:
    contracts = {"*": given} if isinstance(given, Contract) else {**(given or {})}
    for contract in contracts.values():
        if not isinstance(contract, Contract):
            raise UsageError(
                "contracts must be a Contract, or a mapping from the names of agents to them, "
                f"but got {contract!r}."
            )
    return contracts
