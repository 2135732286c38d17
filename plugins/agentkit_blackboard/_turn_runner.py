"""Runs the turns of one task, each under its contract, its tier of model and the observer."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import anyio

from agentkit import (
    AgentkitError,
    BaseAgent,
    Budget,
    Context,
    InvalidOutput,
    Policy,
    PolicyDenied,
    Result,
    RunOptions,
    Task,
    Tier,
)
from agentkit.plugin import digest, lowest_trust, to_data
from agentkit_blackboard._briefing import Briefing
from agentkit_blackboard._config import OrchestratorConfig
from agentkit_blackboard._entries import FINDING, RESULT, BoardEntry
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._safety._audit import Auditor
from agentkit_blackboard._safety._contracts import Contract, budget_of, policy_of
from agentkit_blackboard._safety._critic import Review, review_entry
from agentkit_blackboard._safety._effects import Effects
from agentkit_blackboard._safety._metacognition import Metrics
from agentkit_blackboard._safety._watch import Watch
from agentkit_blackboard._turn_guards import TurnGuards

_APPROVE_EVERY_TOOL = Policy(approval_tools=["*"])
_WEIGHT_OF_NEW_OUTPUT = 1 / 3
# The errors with which a loop agent gives up on its model. Plugins do not import each other.
_NO_PROGRESS_ERRORS = ("NoProgress", "StepLimitReached")


@dataclass(frozen=True, slots=True)
class Job:
    """A task for one agent, and the kind of entry that its output is posted as."""

    agent: BaseAgent[Any]
    task: Task[Any]
    posts: str
    certainty: float
    """How certain it is that this is the right agent. It decides the tier of model."""
    briefing: Briefing


@dataclass(slots=True)
class Turn:
    """The outcome of one agent's turn."""

    result: Result[Any]
    agent: str | None = None
    """Who took the turn. `result.agent` differs if that agent passed on the work of another."""
    posts: str = RESULT
    entry: BoardEntry | None = None
    """The entry that holds the output or the error, once it has been posted."""
    stopped: str | None = None
    """`"kill"` or `"reset"`, if the observer ended the turn."""
    is_stuck: bool = False
    """Whether the observer ended it for its own errors or repeats."""
    has_nested_calls: bool = False
    is_procedure: bool = False
    is_guarded: bool = False
    """Whether the orchestrator's output guard has seen the output."""

    @property
    def has_output(self) -> bool:
        return self.result.ok and self.result.output is not None


class TurnRunner:
    """Runs turns, and keeps what they share: budgets, effects and the observer's metrics.

    Args:
        config: The orchestrator's options.
        ctx: The context in which turns are delegated.
        log: The task's board.
        confidence: The confidence that the task began with.
        kill_rate: The share of the user's latest tasks that were killed.
        begun_by_0_1: Release 0.1 began the task, so it must make that release's decisions.
        fork: What it takes over from another runner, if it runs one of several parallel turns.
    """

    def __init__(
        self,
        config: OrchestratorConfig,
        ctx: Context[Any],
        log: BoardLog,
        *,
        confidence: float,
        kill_rate: float,
        begun_by_0_1: bool,
        fork: "_Fork | None" = None,
    ) -> None:
        self._config = config
        self._ctx = ctx
        self._log = log
        self._confidence = confidence
        self._kill_rate = kill_rate
        self._label = fork.label if fork else f"{log.task}"
        self._began = fork.began if fork else anyio.current_time()
        self._budgets: dict[str, Budget | None] = fork.budgets if fork else {}
        self._history: list[Turn] = list(fork.history) if fork else []
        self._may_reset = fork.may_reset if fork else True
        self._turn_count = 0
        self._failed_reviews: dict[int, Exception] = {}
        self.begun_by_0_1 = begun_by_0_1
        self.effects = Effects(ctx, fork.effects if fork else None)

    async def run(self, job: Job) -> Turn:
        """Run a job, and try again if its answer does not fit or its model makes no progress."""
        config, attempt, failures = self._config, job, 0
        tier = config.tiers.choose(job.task, job.certainty, failures=0)
        while True:
            turn = await self.run_once(attempt, tier)
            if self.may_retry(turn):
                self.effects.discard_turn()
                await self._post_problem(job, turn)
                if (failures := failures + 1) > config.retries:
                    return turn
                refusal = f"The last answer to this task was refused. {turn.result.error}"
                attempt = replace(job, briefing=job.briefing.with_paragraph(refusal))
                tier = config.tiers.choose(job.task, job.certainty, failures=failures)
            elif tier and (higher := config.tiers.above(tier)) and self._made_no_progress(turn):
                self.effects.discard_turn()
                await self._post_problem(job, turn)
                tier = higher
            else:
                self.effects.keep_turn()
                return turn

    def may_retry(self, turn: Turn) -> bool:
        """Return whether the answer did not fit its schema, and another try repeats no effect."""
        return isinstance(turn.result.error, InvalidOutput) and self.effects.is_repeatable

    async def run_parallel(self, jobs: Sequence[Job]) -> list[Turn]:
        """Run jobs at the same time, and return their turns in the order of the jobs."""
        self._turn_count += 1
        self.effects.begin_turn()
        branches = [partial(self._run_branch, job, number) for number, job in enumerate(jobs)]
        turns = await self._ctx.gather(*branches)
        self.effects.end_turn([job.agent for job in jobs])
        self.effects.keep_turn()
        self._history += turns
        return turns

    async def review(self, prompt: str, entry: BoardEntry) -> Turn:
        """Have the critic review a tool's output that was not reviewed when it was fetched."""
        critic, turns = self._config.critic, list[Turn]()
        assert critic is not None
        if (error := self._failed_reviews.get(entry.position)) is not None:
            return Turn(failed_result(self._ctx, critic.name, error), critic.name, FINDING)

        async def read(task: Task[Any]) -> Result[Any]:
            turns.append(await self.run_once(Job(Review(critic), task, FINDING, 1.0, Briefing())))
            return turns[-1].result

        findings = await review_entry(self._log, critic, prompt, entry, read)
        if turns[-1].has_output:
            turns[-1].entry = findings[-1]
        for finding in findings:
            self._ctx.lower_trust(finding.trust)
        return turns[-1]

    def reset(self) -> bool:
        """Prepare to start the task over, and return whether that can be done safely."""
        if not (self._may_reset and self.effects.is_resettable):
            return False
        self._may_reset = False
        self.effects.discard_all()
        return True

    async def run_once(self, job: Job, tier: Tier | None = None) -> Turn:
        """Run a single turn, under the agent's contract if it has one."""
        config, name = self._config, job.agent.name
        self._turn_count += 1
        label = f"{self._label}-{self._turn_count}"
        policies = [_APPROVE_EVERY_TOOL] if config.autonomy.level == "manual" else []
        if (contract := config.contract_for(name)) is None:
            turn = await self._run_watched(job, tier, label, {"policy": policies})
        else:
            options: RunOptions = {
                "policy": [*policies, policy_of(contract)],
                "budget": self._budget_for(name),
            }
            auditor = Auditor(self._ctx, config.signing_keys, begun_by_0_1=self.begun_by_0_1)
            async with auditor.turn(contract, name, label) as seal:
                turn = await self._run_watched(job, tier, label, options)
                seal.outcome = turn.stopped or turn.result.status
                seal.trust = turn.result.trust if turn.result.ok else None
            turn.result = self._checked_for_trust(turn.result, contract, name)
        if not isinstance(job.agent, Review):
            self._history.append(turn)
        return turn

    async def _run_watched(
        self, job: Job, tier: Tier | None, label: str, options: RunOptions
    ) -> Turn:
        config, ctx, agent = self._config, self._ctx, job.agent
        is_review = isinstance(agent, Review)
        metrics = Metrics(
            iterations=_iterations(self._history),
            kill_rate=self._kill_rate,
            confidence=self._confidence,
            can_downgrade=tier is not None and config.tiers.below(tier) is not None,
            can_reset=self._may_reset and self.effects.is_resettable,
        )
        watch = Watch(ctx, config.observer, metrics, self._began, may_ask=config.may_ask)
        guards = TurnGuards(
            config, watch, self.effects, self._budget_for, agent.name, job.task, job.briefing, tier
        )
        if tier is not None:
            options["model"] = guards.pick_models
        elif is_review:  # The critic keeps its own model under the tiers of an outer orchestrator.
            options["model"] = lambda own: own

        inner = ctx.scope("turn", middleware=guards.middleware, **options)
        first_call, first_step = len(ctx.calls), ctx.steps
        self.effects.begin_turn()
        outcome = await watch.run(
            inner, partial(_hand_off_or_delegate, inner, agent, job.task, job.posts)
        )
        self.effects.end_turn([agent])
        self._failed_reviews |= guards.failed_reviews()
        for verdict in watch.verdicts:
            said = {"action": verdict["action"], "reason": verdict["reason"], "agent": agent.name}
            with ctx.span("observe", {"agentkit.reason": f"{said['action']}: {said['reason']}"}):
                await self._log.append("decision", said, severity="warning")
        if config.contracts and not self.begun_by_0_1:
            await self._audit_delegates(guards, first_call, label)
        if isinstance(outcome, Exception):
            outcome = failed_result(ctx, agent.name, outcome)
            outcome.steps, outcome.calls = ctx.steps - first_step, ctx.calls[first_call:]
        return Turn(
            outcome,
            agent=agent.name,
            posts=job.posts,
            stopped=watch.stop["action"] if watch.stop else None,
            is_stuck=bool(watch.stop and watch.stop.get("stuck")),
            has_nested_calls=watch.saw_nested_call,
        )

    async def _audit_delegates(self, guards: TurnGuards, first_call: int, label: str) -> None:
        """Leave a trail for each agent with a contract that this turn's agent delegated to."""
        config, calls = self._config, self._ctx.calls[first_call:]
        auditor = Auditor(self._ctx, config.signing_keys)
        for number, (name, tokens) in enumerate(guards.delegates(calls).items()):
            if (contract := config.contract_for(name)) is not None:
                own_calls = [call for call in calls if call.agent == name]
                await auditor.delegation(contract, name, f"{label}-d{number}", own_calls, tokens)
            if (budget := self._budget_for(name)) is not None:
                budget.spent_tokens += tokens

    async def _run_branch(self, job: Job, number: int, branch: Context[Any]) -> Turn:
        fork = _Fork(
            label=f"{self._label}-{self._turn_count}-p{number}",
            began=self._began,
            budgets=self._budgets,
            history=self._history,
            may_reset=self._may_reset,
            effects=self.effects,
        )

        async def run(ctx: Context[Any]) -> Any:
            runner = TurnRunner(
                self._config,
                ctx,
                BoardLog.of(ctx),
                confidence=self._confidence,
                kill_rate=self._kill_rate,
                begun_by_0_1=False,
                fork=fork,
            )
            turn = await runner.run(job)
            outcome = to_data([turn.result.output, turn.stopped, turn.is_stuck])
            # The branch fails if its turn does, so that a retry of the run opens it again.
            if isinstance(turn.result.error, AgentkitError):
                turn.result.error.partial_output = None  # It would take the place of `outcome`.
            return replace(turn.result, output=outcome)

        # A replay skips a finished branch, and then charges only the budgets that are given here.
        budget = self._budget_for(job.agent.name)
        stand_in = _Branch(self._config.name, run)
        result = await _hand_off_or_delegate(
            branch, stand_in, Task(job.agent.name), job.posts, budget=budget
        )
        output, stopped, is_stuck = result.output or result.unwrap()
        result = replace(result, output=output)
        return Turn(result, job.agent.name, job.posts, stopped=stopped, is_stuck=is_stuck)

    def _budget_for(self, agent: str) -> Budget | None:
        """Return the budget of an agent's contract, which covers all of its turns on the task."""
        if agent not in self._budgets:
            contract = self._config.contract_for(agent)
            self._budgets[agent] = None if contract is None else budget_of(contract)
        return self._budgets[agent]

    def _checked_for_trust(
        self, result: Result[Any], contract: Contract, agent: str
    ) -> Result[Any]:
        is_kept = lowest_trust(result.trust, contract.min_trust) == contract.min_trust
        if is_kept or not result.ok or self.begun_by_0_1:
            return result
        breach = PolicyDenied(
            f"The answer of {agent!r} is {result.trust}, but its contract requires "
            f"{contract.min_trust}. Have a critic with a typed answer read untrusted content."
        )
        return replace(result, status="failed", output=None, error=breach)

    def _made_no_progress(self, turn: Turn) -> bool:
        gave_up = type(turn.result.error).__name__ in _NO_PROGRESS_ERRORS
        was_killed = turn.is_stuck and turn.stopped == "kill" and turn.result.steps > 0
        return (gave_up or was_killed) and self.effects.is_repeatable and not self.begun_by_0_1

    async def _post_problem(self, job: Job, turn: Turn) -> None:
        content = {"agent": job.agent.name, "problem": str(turn.result.error)}
        await self._log.append("verification", to_data(content), severity="warning")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Fork:
    """The state that the runner of a parallel turn starts from."""

    label: str
    began: float
    budgets: dict[str, Budget | None]
    history: Sequence[Turn]
    may_reset: bool
    effects: Effects


class _Branch(BaseAgent[Any]):
    """Runs one of several parallel turns as a delegate, so that it has its own calls and usage."""

    workflow = True

    def __init__(self, name: str, run: Callable[[Context[Any]], Awaitable[Any]]) -> None:
        super().__init__(name)
        self._run = run

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        return await self._run(ctx)


async def _hand_off_or_delegate(
    ctx: Context[Any],
    agent: BaseAgent[Any],
    task: Task[Any],
    posts: str,
    **options: Unpack[RunOptions],
) -> Result[Any]:
    """Hand the conversation to an agent that answers the user, and delegate to any other."""
    if posts != RESULT:
        return await ctx.delegate(agent, task, review=isinstance(agent, Review), **options)
    result = await ctx.hand_off(agent, task, can_hand_back=False, **options)
    assert result is not None
    return result


def failed_result(ctx: Context[Any], agent: str, error: Exception) -> Result[Any]:
    return Result(status="failed", output=None, error=error, agent=agent, run_id=ctx.run_id)


def _iterations(history: Sequence[Turn]) -> int:
    """Count the turns of the two busiest agents, since it takes two to go round in a loop.

    A turn whose outcome the agent had no other time may be progress, so it counts for less.
    """
    if len(history) < 2:
        return 0
    outcomes = Counter(
        (turn.agent, digest([to_data(turn.result.output), str(turn.result.error)]))
        for turn in history
    )
    weights: dict[str | None, float] = {}
    for (agent, _), count in outcomes.items():
        weights[agent] = weights.get(agent, 0) + (count if count > 1 else _WEIGHT_OF_NEW_OUTPUT)
    return int(sum(sorted(weights.values())[-2:]) + 1e-9)
