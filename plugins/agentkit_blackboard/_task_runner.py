"""Takes one task through its five stages: route, assign, solve, release and remember."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from agentkit import (
    BaseAgent,
    ChatMessage,
    Context,
    Decision,
    InvalidOutput,
    NoRoute,
    PolicyDenied,
    Rejected,
    Result,
    Task,
    UsageError,
)
from agentkit.plugin import (
    block_run,
    guard_output,
    has_guard,
    is_checking_runs,
    redo_on_retry,
    safe_message,
    to_data,
)
from agentkit_blackboard._agenda import CRITIC, Agenda, WakeUp
from agentkit_blackboard._autonomy import Feedback, TrackRecord, route_certainty
from agentkit_blackboard._briefing import brief_woken_agent, recall_briefing
from agentkit_blackboard._config import OrchestratorConfig
from agentkit_blackboard._conversation import Conversation, Exchange
from agentkit_blackboard._decomposition import Plan, Planner, carry_out, needs_several_agents
from agentkit_blackboard._entries import ERROR, RESET, RESULT, TASK, BoardEntry
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._memory._episodes import Outcome, episode_record
from agentkit_blackboard._memory._recall import recall_for
from agentkit_blackboard._memory._user_memory import UserMemory
from agentkit_blackboard._ownership import TASK_METADATA, UserSpace
from agentkit_blackboard._procedure_runner import ProcedureRunner
from agentkit_blackboard._roster import store_correction
from agentkit_blackboard._routing import Candidate, Dialogue, RouteDecision, dump_route, load_route
from agentkit_blackboard._safety._contracts import refusal_to_sign
from agentkit_blackboard._turn_runner import Job, Turn, TurnRunner, failed_result

_MAX_EPISODES_IN_MEMORY = 1000
_MAX_EPISODES_ON_DISK = 100_000
_NEXT_BEST = "It fits next best, and the agent before it gave no usable answer."
_CERTAINTY_OF_WOKEN = 0.6  # Nothing was routed, and this selects the balanced tier.


@dataclass(slots=True, kw_only=True)
class _Routing:
    """What was known when the task arrived."""

    route: RouteDecision
    certainty: float
    track_record: TrackRecord
    wakes_agents: bool
    needs_several_agents: bool


@dataclass(slots=True, kw_only=True)
class _Assignment:
    """Who gets the task."""

    candidates: list[Candidate]
    """The chosen agent, and then those to try if its answers do not fit the schema."""
    certainty: float = 1.0
    confidence: float = 1.0
    reason: str = ""
    rejection: Rejected | None = None


class TaskRunner:
    """Runs one task. A replay runs it again, so each choice that could differ is recorded."""

    def __init__(self, config: OrchestratorConfig, ctx: Context[Any], task: Task[Any]) -> None:
        self._config = config
        self._ctx = ctx
        self._task = task
        self._depth: int = ctx.metadata[TASK_METADATA]["depth"]
        self._space = UserSpace.of(ctx)
        self._log = BoardLog.of(ctx)
        self._memory = UserMemory.of(ctx)
        self._conversation = Conversation(self._log)
        self._begun_by_0_1 = False
        """Release 0.1 began the task, so it must make the decisions that its journal shows."""
        self._assignee: Candidate | None = None
        """The routed agent that had the task last."""
        self._routed_turn: Turn | None = None
        self._feedback: Feedback | None = None

    async def run(self, plan: Plan | None) -> Any:
        """Do the task. `plan` has its sub-tasks, if the task above has already split it."""
        self._log.drop_with_run()
        task_entry = await self._post_task()
        routing = await self._route(task_entry)
        if (plan := plan or await self._split(routing)) is not None:
            return await self._run_plan(plan)

        original = self._task
        assignment = await self._assign(routing)
        if (self._task.prompt, self._task.data) != (original.prompt, original.data):
            task_entry = await self._post_task()  # Agents are woken by what the person approved.

        if assignment.rejection is not None:
            name = next((each.agent for each in assignment.candidates), self._config.name)
            solved = released = Turn(failed_result(self._ctx, name, assignment.rejection))
        else:
            solved = await self._solve(assignment, routing, task_entry)
            released = await self._release(solved)
        await self._remember(assignment, task_entry, solved, released)
        return released.result

    # Route

    async def _route(self, task_entry: BoardEntry) -> _Routing:
        with self._ctx.span("route") as span:
            record = await self._ctx.record_read("route", partial(self._read_routing, task_entry))
            route = load_route(record["route"])
            span.set_attribute("agentkit.reason", route.reason)
        self._begun_by_0_1 = "certainty" not in record
        score = 1.0 if self._task.capability is not None else route.confidence
        return _Routing(
            route=route,
            certainty=record.get("certainty", score),
            track_record=TrackRecord(record["past"]),
            wakes_agents=record["wakes"],
            needs_several_agents=record.get("several", False),
        )

    async def _read_routing(self, task_entry: BoardEntry) -> dict[str, Any]:
        config, ctx, task = self._config, self._ctx, self._task
        table = await config.roster.table_for(self._space)
        for budget in ctx.budgets:
            await budget.refresh(ctx.runtime.store)
        route, vector = await table.route(task, ctx)
        if vector is not None:
            self._memory.reuse_vector(task.prompt, vector)

        is_open_choice = task.capability is None and bool(route.candidates)
        certainty = route_certainty(route.candidates) if is_open_choice else 1.0
        previous = await self._previous_exchange() if is_open_choice else None
        if previous is not None and route.agent == previous["agent"]:
            certainty = max(certainty, previous["certainty"])
        elif previous is not None:
            words = await self._conversation.last_words(previous)
            dialogue = Dialogue(previous["agent"], previous["capability"], *words)
            route, follows_up = await table.route_in_dialogue(task, ctx, route, vector, dialogue)
            certainty = previous["certainty"] if follows_up else certainty

        record = {
            "route": dump_route(route),
            "certainty": certainty,
            "past": await self._memory.track_record(),
            "wakes": any(each.wants(task_entry) for each in config.roster.triggers.values()),
        }
        if is_open_choice and route.agent is not None and self._may_split():
            record["several"] = await needs_several_agents(table, ctx, task)
        return record

    async def _previous_exchange(self) -> Exchange | None:
        if self._depth or self._ctx.session_new:  # A sub-task's prompt stands alone.
            return None
        return await self._conversation.last()

    def _may_split(self) -> bool:
        return self._config.planner is not None and self._depth < self._config.max_depth

    async def _split(self, routing: _Routing) -> Plan | None:
        """Return sub-tasks if no single agent fits, or None if the task is to be assigned."""
        route, cause = routing.route, ""
        if routing.wakes_agents or (route.agent is not None and not routing.needs_several_agents):
            return None
        if route.candidates and self._may_split():
            planner = Planner(self._config, self._ctx, begun_by_0_1=self._begun_by_0_1)
            with self._ctx.span("decompose", {"agentkit.reason": route.reason}):
                plan = await planner.plan(self._task, self._depth, has_route=bool(route.agent))
            if plan is not None:
                return plan
            cause = f" {planner.problem}"
        if route.agent is None and not (self._config.may_ask and route.candidates):
            error = NoRoute(route.reason + cause, candidates=to_data(route.candidates))
            if not cause:  # Otherwise the planner's records follow, and depend on this route.
                redo_on_retry(self._ctx, "route", error)
            raise error
        return None

    async def _run_plan(self, plan: Plan) -> Any:
        config, ctx = self._config, self._ctx
        await self._log.append("plan", plan)
        output = await carry_out(ctx, config.planner, self._task, plan)
        if isinstance(output, Result) or self._task.schema is None:
            return output
        # The answer of each sub-task has been released, but what a model made of them has not.
        turn = Turn(Result(status="completed", output=output, agent=config.name, run_id=ctx.run_id))
        await self._guard(turn)
        if turn.result.ok:
            await self._log.append(RESULT, to_data(turn.result.output))
        return (await self._release(turn)).result

    # Assign

    async def _assign(self, routing: _Routing) -> _Assignment:
        """Take the router's choice, or ask a person if the level of autonomy calls for that."""
        route, autonomy = routing.route, self._config.autonomy
        if route.agent is None and routing.wakes_agents:
            if not self._config.is_supervised:  # Nothing was guessed, so `auto` asks nobody.
                return _Assignment(candidates=[])
            question = f"Give this task to the agents that it wakes? Autonomy is {autonomy.level}."
            rejection, _ = await self._ask_about_task(question, {})
            return _Assignment(candidates=[], rejection=rejection)

        first, *others = route.candidates
        assessment = routing.track_record.assess(
            autonomy, first.agent, routing.certainty, self._task.schema
        )
        is_sure = autonomy.level == "auto" and assessment.confidence >= assessment.threshold
        if route.agent is not None and (is_sure or not self._config.may_ask):
            is_named = self._task.capability is not None
            others = [each for each in others if is_named or each.score >= route.threshold]
            return _Assignment(
                candidates=[first, *others],
                certainty=routing.certainty,
                confidence=assessment.confidence,
                reason=route.reason,
            )

        # A check may end at the question, before the agent is looked up.
        if is_checking_runs(self._ctx):
            await self._agent_named(first.agent)
        rejection, changes = await self._ask_about_task(
            f"Give this task to {first.agent!r}? {route.reason} {assessment} "
            f"Autonomy is {autonomy.level}.",
            {"agent": first.agent, "capability": first.capability},
        )
        if rejection is not None:
            return _Assignment(candidates=[first], rejection=rejection)
        chosen = await self._chosen_by_person(route, changes)
        if (chosen != first or route.agent is None) and "prompt" not in changes:
            await store_correction(
                self._space, self._ctx, self._task.prompt, chosen.agent, chosen.capability
            )
        certainty = routing.certainty if chosen.agent == first.agent else chosen.score
        return _Assignment(candidates=[chosen], certainty=certainty, reason="A person chose it.")

    async def _ask_about_task(
        self, question: str, choice: Mapping[str, Any]
    ) -> tuple[Rejected | None, dict[str, Any]]:
        """Ask a person, and apply their changes to the task. Return a rejection or the changes."""
        task = self._task
        proposed = {**choice, "prompt": task.prompt, "data": task.data}
        decision = await self._ctx.ask(question, arguments=proposed)
        if decision.action != "approve":
            self._feedback = "rejected"
            return _rejection("The task", decision), {}
        changes = _changes_in(decision, proposed)
        self._feedback = "modified" if changes else "approved"
        if changes:
            prompt, data = changes.get("prompt", task.prompt), changes.get("data", task.data)
            self._task = replace(task, prompt=prompt, data=data)
        return None, changes

    async def _chosen_by_person(
        self, route: RouteDecision, changes: Mapping[str, Any]
    ) -> Candidate:
        ctx, roster, chosen = self._ctx, self._config.roster, route.candidates[0]
        if "agent" in changes:
            name = str(changes["agent"])
            if not ctx.record("known", lambda: name in roster.table.agents):
                raise NoRoute(f"The answer names no agent: {name!r}. {roster.suggest(name)}")
            named = (each for each in route.candidates if each.agent == name)
            chosen = next(named, Candidate(name, None, 0.0, 0.0))
        if (wanted := changes.get("capability")) is not None:
            offers = (await self._agent_named(chosen.agent)).capabilities
            if not ctx.record("offered", lambda: any(offer.name == wanted for offer in offers)):
                raise NoRoute(
                    f"The answer names no capability of {chosen.agent!r}: {wanted!r:.60}."
                )
        return replace(chosen, capability=changes.get("capability", chosen.capability))

    # Solve

    async def _solve(
        self, assignment: _Assignment, routing: _Routing, task_entry: BoardEntry
    ) -> Turn:
        """Let the agents work, and start over once if the observer calls for a reset."""
        turns = TurnRunner(
            self._config,
            self._ctx,
            self._log,
            confidence=assignment.confidence,
            kill_rate=routing.track_record.kill_rate,
            begun_by_0_1=self._begun_by_0_1,
        )
        turn = await self._take_turns(turns, assignment, task_entry)
        if turn.stopped == "reset" and turns.reset():
            await self._log.append(RESET, "The entries of this task are withdrawn.")
            turn = await self._take_turns(turns, assignment, task_entry)
        return turn

    async def _take_turns(
        self, turns: TurnRunner, assignment: _Assignment, task_entry: BoardEntry
    ) -> Turn:
        """Run the routed agent and then each that is woken, and return the turn that decides."""
        config, ctx = self._config, self._ctx
        agenda = Agenda(
            ctx,
            self._log,
            config.roster,
            task_entry,
            has_critic=config.critic is not None,
            parallel=config.parallel,
        )
        deciding = _DecidingTurns()
        taken = [await self._run_routed(turns, assignment)] if assignment.candidates else []
        unhandled: BoardEntry | None = None
        while True:
            for turn in taken:
                await self._post_outcome(turn)
            failures = [turn for turn in taken if not (turn.result.ok or self._is_optional(turn))]
            deciding.add(taken, failures)
            if failures and not self._may_be_handled(failures, agenda):
                return failures[0] if failures[0].stopped else deciding.failure or failures[0]
            # After a failure, only its handlers are woken, until one of them has an output.
            if failures:
                unhandled = failures[0].entry
            elif any(turn.has_output for turn in taken):
                unhandled = None
            if not (
                wake_ups := await agenda.next([turn.entry for turn in taken], failure=unhandled)
            ):
                break
            taken = await self._run_woken(turns, wake_ups)
        nobody = NoRoute("No agent took the task.")
        return deciding.decisive() or Turn(failed_result(ctx, config.name, nobody))

    async def _run_routed(self, turns: TurnRunner, assignment: _Assignment) -> Turn:
        """Give the task to each candidate in turn, until one has an answer that fits."""
        config, ctx, candidates = self._config, self._ctx, assignment.candidates
        # After a reset the same agent goes on, since no other knows about its effects.
        start = 0 if self._assignee is None else candidates.index(self._assignee)
        for candidate in candidates[start:]:
            self._assignee, name = candidate, candidate.agent
            agent = await self._agent_named(name)
            is_first = candidate is candidates[0]
            ctx.report_decision("route", name, assignment.reason if is_first else _NEXT_BEST)
            posts = ctx.record("posts", partial(config.roster.kind_posted_by, name))
            contract = config.contract_for(name)
            if contract and (refusal := refusal_to_sign(contract, agent, candidate.capability)):
                turn = Turn(failed_result(ctx, name, refusal), agent=name)
                continue
            task = _task_for(self._task, posts, candidate.capability, self._task.data)
            procedures = ProcedureRunner(config, ctx, self._log, turns, agent, task)
            recalled = await ctx.record_read(
                "recall", partial(self._recall, agent, task, procedures)
            )
            if missed := [*map(ChatMessage.from_data, recalled.get("missed", ()))]:
                task = replace(task, conversation=[*missed, *task.conversation])
            job = Job(agent, task, posts, assignment.certainty, recall_briefing(recalled))
            turn = await procedures.run(job, recalled)
            # Another agent has other tools, so nothing could keep it from repeating an effect.
            if not turns.may_retry(turn) or turns.effects.is_owed_by(name):
                break
        self._routed_turn = turn
        return turn

    async def _recall(
        self, agent: BaseAgent[Any], task: Task[Any], procedures: ProcedureRunner
    ) -> dict[str, Any]:
        """Read the notes, episodes, missed turns and procedures that bear on the task."""
        config, ctx = self._config, self._ctx
        contract = config.contract_for(agent.name)
        max_tokens = contract.max_tokens if contract else None
        # An episode quotes its task as the user gave it, which would bypass the agent's guard.
        examples = 0 if has_guard(agent, "input") else config.examples
        record = await recall_for(self._memory, ctx, agent, task, examples, max_tokens)
        if missed := await self._missed_by(agent.name):
            record["missed"] = [message.to_data() for message in missed]
        return record | await procedures.find()

    async def _missed_by(self, agent: str) -> list[ChatMessage]:
        conversation, handed = self._conversation, self._task.conversation
        if self._ctx.session_new or (handed and await conversation.is_part_of(handed)):
            return []
        return await conversation.missed_by(agent, self._config.context_tokens)

    async def _run_woken(self, turns: TurnRunner, wake_ups: Sequence[WakeUp]) -> list[Turn]:
        config, task = self._config, self._task
        if wake_ups[0].agent == CRITIC:
            if config.critic is None:
                await block_run(self._ctx, "The journal has a turn of the critic, which is gone.")
            return [await turns.review(task.prompt, wake_ups[0].entries[0])]
        jobs = []
        for wake_up in wake_ups:
            agent = await self._agent_named(wake_up.agent)
            entries, briefing = await brief_woken_agent(
                config, self._ctx, agent, wake_up.entries, begun_by_0_1=self._begun_by_0_1
            )
            given = _task_for(task, wake_up.posts, None, {**task.data, "entries": entries})
            jobs.append(Job(agent, given, wake_up.posts, _CERTAINTY_OF_WOKEN, briefing))
        return [await turns.run(jobs[0])] if len(jobs) == 1 else await turns.run_parallel(jobs)

    async def _agent_named(self, name: str) -> BaseAgent[Any]:
        """Return an agent that was chosen. If a deploy has removed it, the run is blocked."""
        try:
            return self._config.roster.assigned(name)
        except NoRoute as error:
            await block_run(self._ctx, str(error))

    async def _post_outcome(self, turn: Turn) -> None:
        if turn.posts == RESULT:
            await self._guard(turn)
        result, log = turn.result, self._log
        if result.error is not None:
            message = safe_message(result.error)
            turn.entry = await log.append(ERROR, message, severity="error", author=result.agent)
        elif result.output is not None and turn.entry is None:
            turn.entry = await log.append(turn.posts, to_data(result.output), author=result.agent)

    async def _guard(self, turn: Turn) -> None:
        """Put an answer through the orchestrator's output guard, before anything stores it."""
        if turn.is_guarded or not (turn.has_output and has_guard(self._ctx.agent, "output")):
            return
        turn.is_guarded = True
        try:
            output = (
                self._task.parse(turn.result.output) if self._task.schema else turn.result.output
            )
            turn.result = replace(turn.result, output=await guard_output(self._ctx, output))
        except (PolicyDenied, InvalidOutput) as error:
            turn.result = replace(turn.result, status="failed", output=None, error=error)

    def _is_optional(self, failed: Turn) -> bool:
        """Return whether the task goes on as if a failed turn had not been taken."""
        if failed.stopped == "reset" or (failed.stopped and not failed.is_stuck):
            return False  # The verdict is about the whole task.
        return self._ctx.record("optional", lambda: failed.agent in self._config.roster.optional)

    def _may_be_handled(self, failures: Sequence[Turn], agenda: Agenda) -> bool:
        """No agent may work around a verdict of the observer or a person's rejection."""
        is_final = any(each.stopped or isinstance(each.result.error, Rejected) for each in failures)
        return not (is_final or self._begun_by_0_1) and agenda.has_handler()

    # Release

    async def _release(self, turn: Turn) -> Turn:
        """Have a person approve the answer if that is required, and check it against the schema."""
        ctx = self._ctx
        if turn.has_output and not turn.is_guarded and has_guard(ctx.agent, "output"):
            turn = Turn(turn.result)  # No agent posted a result, so the last output becomes one.
            await self._post_outcome(turn)
        result = turn.result
        if result.ok and self._config.is_supervised:
            question = f"Release the answer of {result.agent!r}?"
            decision = await ctx.ask(question, arguments={"output": result.output})
            if decision.action != "approve":
                return Turn(failed_result(ctx, result.agent, _rejection("The answer", decision)))
            if changes := _changes_in(decision, {"output": to_data(result.output)}):
                self._feedback, turn = "corrected", Turn(replace(result, output=changes["output"]))
                await self._guard(turn)
                if (result := turn.result).ok:
                    turn.entry = await self._log.append(RESULT, to_data(result.output))
        try:
            if result.ok and self._task.schema is not None:
                self._task.parse(result.output)
        except InvalidOutput as error:
            return Turn(failed_result(ctx, result.agent, error))
        return turn

    # Remember

    async def _remember(
        self, assignment: _Assignment, task_entry: BoardEntry, solved: Turn, released: Turn
    ) -> None:
        """Store the episode, the track record and the turn of the conversation, in one commit."""
        ctx, result = self._ctx, released.result
        outcome: Outcome = "completed" if result.ok else "killed" if solved.stopped else "failed"
        if isinstance(result.error, Rejected):
            outcome = "rejected"
        candidate = self._assignee or next(iter(assignment.candidates), None)
        agent = result.agent if candidate is None else candidate.agent

        exchange: Exchange | None = None
        if self._assignee is not None:
            exchange = {
                "agent": agent,
                "capability": self._assignee.capability,
                "certainty": assignment.certainty,
                "prompt": task_entry.position,
                "answer": released.entry.position if result.ok and released.entry else None,
                "knows": self._known_to_assignee(released),
            }

        limit = self._config.max_episodes
        if limit is None:
            limit = _MAX_EPISODES_ON_DISK if ctx.runtime.durable else _MAX_EPISODES_IN_MEMORY
        await self._memory.add_episode(
            episode_record(ctx, self._task, agent, outcome, result),
            limit,
            update_head=lambda head: TrackRecord(head).add(agent, outcome, self._feedback),
            more_writes=None if exchange is None else partial(self._conversation.adding, exchange),
        )

    def _known_to_assignee(self, released: Turn) -> Literal["nothing", "prompt", "answer"]:
        own = self._routed_turn
        if own is None or own.is_procedure or not (own.result.ok or own.result.steps):
            return "nothing"
        # An agent does not keep an answer that has yet to pass a reviewer or a guard.
        was_withheld = self._config.is_supervised or has_guard(self._ctx.agent, "output")
        return "answer" if released is own and not was_withheld else "prompt"

    async def _post_task(self) -> BoardEntry:
        content = {"prompt": self._task.prompt, "data": self._task.data}
        return await self._log.append(TASK, to_data(content))


class _DecidingTurns:
    """Which of the turns so far would decide the task, if it ended now."""

    def __init__(self) -> None:
        self.failure: Turn | None = None
        """A failure that no `result` has been posted after."""
        self._result: Turn | None = None
        self._output: Turn | None = None
        self._silent: Turn | None = None  # It had no output, or it failed and was optional.

    def add(self, taken: Sequence[Turn], failures: Sequence[Turn]) -> None:
        for turn in taken:
            if turn.has_output:
                self._output = turn
                if turn.posts == RESULT:
                    self._result, self.failure = turn, None
            elif self._silent is None or (turn.result.ok and not self._silent.result.ok):
                self._silent = turn
        self.failure = self.failure or next(iter(failures), None)

    def decisive(self) -> Turn | None:
        return self.failure or self._result or self._output or self._silent


def _task_for(
    task: Task[Any], posts: str, capability: str | None, data: Mapping[str, Any]
) -> Task[Any]:
    """Return the task for one agent. The schema binds only an agent that posts the answer."""
    if posts == RESULT:
        return replace(task, capability=capability, data=data)
    return replace(task, capability=capability, data=data, output_schema=None, output_type=None)


def _rejection(subject: str, decision: Decision) -> Rejected:
    return Rejected(f"{subject} was rejected{f': {decision.reason}' if decision.reason else '.'}")


def _changes_in(decision: Decision, proposed: Mapping[str, Any]) -> dict[str, Any]:
    given = decision.arguments or {}
    if unknown := given.keys() - proposed.keys():
        raise UsageError(f"An answer can change {', '.join(proposed)}, but not {min(unknown)!r}.")
    return {key: value for key, value in given.items() if value != proposed[key]}
