"""One task, from its posting on the board to its episode."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agentkit import Context, InvalidOutput, NoRoute, Rejected, Result, Task
from agentkit.plugin import safe_message, to_data
from agentkit_blackboard._assignment import Assignment, assign, assign_to_woken, changes_in
from agentkit_blackboard._autonomy import TrackRecord
from agentkit_blackboard._board import Board
from agentkit_blackboard._decomposition import carry_out, split
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._memory._episodes import Outcome, episode_record
from agentkit_blackboard._memory._experience import Experience
from agentkit_blackboard._roster import RESULT
from agentkit_blackboard._routing import RouteDecision
from agentkit_blackboard._safety._critic import FINDING, Review
from agentkit_blackboard._scope import Scope
from agentkit_blackboard._triggers import Agenda
from agentkit_blackboard._turns import Turn, Turns, failure
from agentkit_blackboard._work import Work
from agentkit_blackboard._writing import read_once

if TYPE_CHECKING:
    from agentkit_blackboard._orchestrator import Orchestrator

_EPISODES_IN_MEMORY, _EPISODES_ON_DISK = 1000, 100_000


class Job:
    def __init__(
        self, desk: "Orchestrator", ctx: Context[Any], task: Task[Any], board: Board, depth: int
    ) -> None:
        self._desk, self._ctx, self._task, self._board, self._depth = desk, ctx, task, board, depth
        self._memory = Experience(ctx)
        self._turns = Turns(desk, ctx, board)
        self._work = Work(desk, ctx, board, self._memory, self._turns)

    async def run(self) -> Any:
        desk, ctx, task = self._desk, self._ctx, self._task
        opening = await self._post_task()
        with ctx.span("route") as span:
            survey = await read_once(ctx, "route", lambda: self._survey(opening))
            route, past = RouteDecision._from_data(survey["route"]), TrackRecord(survey["past"])
            span.set_attribute("agentkit.reason", route.reason)

        if route.agent is None and not survey["wakes"]:
            model = desk.model or desk._tiers.best
            if model is not None and route.candidates and self._depth < desk.max_depth:
                with ctx.span("decompose", {"agentkit.reason": route.reason}):
                    plan = await split(ctx, model, task, desk.router.agents)
                if plan is not None:
                    await self._post("plan", plan, desk.name)
                    return await self._joined(await carry_out(ctx, model, task, plan))
            if not (desk._asks and route.candidates):
                raise NoRoute(route.reason, candidates=to_data(route.candidates))
        if route.agent is not None or not survey["wakes"]:
            assignment = await assign(desk, ctx, task, route, past)
        else:
            assignment = await assign_to_woken(desk, ctx, task)

        self._task = assignment.task
        if (self._task.prompt, self._task.data) != (task.prompt, task.data):
            opening = await self._post_task()  # agents are woken by what the person let go
        self._turns.metrics = replace(
            self._turns.metrics, confidence=assignment.confidence, kill_rate=past.kill_rate
        )
        if assignment.refusal is not None:
            name = next((each.agent for each in assignment.candidates), desk.name)
            turn = Turn(failure(ctx, name, assignment.refusal))
        else:
            turn = await self._solve(assignment, opening)
            if turn.stopped == "reset" and self._turns.metrics.can_reset:
                turn = await self._start_over(assignment, opening, turn)
            turn.result = await self._released(turn.result, assignment)
        await self._remember(turn, assignment)
        return turn.result

    async def _joined(self, output: Any) -> Any:
        """Each sub-task's answer has been released. What a model made of them has not."""
        if isinstance(output, Result) or self._task.schema is None:
            return output
        name, run_id = self._desk.name, self._ctx.run_id
        await self._post(RESULT, output, name)
        result = Result(status="completed", output=output, agent=name, run_id=run_id)
        assignment = Assignment(task=self._task, candidates=[], confidence=1.0)
        return await self._released(result, assignment)

    async def _survey(self, opening: BoardEntry) -> Any:
        desk, ctx = self._desk, self._ctx
        router = await desk._roster.router_for(Scope.of(ctx, desk.name))
        for budget in ctx.budgets:
            await budget.refresh(ctx.runtime.store)
        route, vector = await router._route(self._task, ctx)
        if vector is not None:
            self._memory._reuse(self._task.prompt, vector)
        return {
            "route": route._to_data(),
            "past": (await self._memory._episodes.head())[0],
            "wakes": any(trigger.wants(opening) for trigger in desk._roster.triggers.values()),
        }

    async def _solve(self, assignment: Assignment, opening: BoardEntry) -> Turn:
        """The routed agent, then each that an entry wakes, until nobody has anything to add."""
        desk, ctx, task = self._desk, self._ctx, self._task
        answer = latest = None
        if assignment.candidates:
            latest, posts = await self._work.routed(task, assignment.candidates)
            if not await self._report(latest, posts):
                return latest
            answer = latest if posts == RESULT and latest.result.output is not None else None
        agenda = Agenda(ctx, self._board, desk._roster, opening)
        while (woken := await agenda.next(critic=desk.critic is not None)) is not None:
            name, posts, entries = woken
            if name is not None:
                turn = await self._work.woken(task, name, posts, entries)
                if turn.result.output is None:
                    latest = latest or turn
                else:
                    answer, latest = turn if posts == RESULT else answer, turn
            else:
                assert desk.critic is not None
                reading = Task(task.prompt, data={"entry": entries[0].position})
                turn = await self._turns.take(Review(desk.critic), reading, review=True)
            if not await self._report(turn, posts or FINDING):
                return turn
        return answer or latest or Turn(failure(ctx, desk.name, NoRoute("No agent took the task.")))

    async def _start_over(self, assignment: Assignment, opening: BoardEntry, turn: Turn) -> Turn:
        turns = self._turns
        if not turns.effects.resettable:
            return turn
        await self._post("reset", "The entries of this task are withdrawn.", self._desk.name)
        turns.effects.discard_all()
        turns.metrics = replace(turns.metrics, can_reset=False)
        return await self._solve(assignment, opening)

    async def _report(self, turn: Turn, kind: str) -> bool:
        """Put a turn's outcome on the board, and say whether the task goes on."""
        result = turn.result
        if result.error is not None:
            draft = self._board._draft(
                "error", safe_message(result.error), "error", None, result.agent
            )
            await self._board._append([draft])
        elif result.output is not None:
            await self._post(kind, result.output, result.agent)
        return result.ok

    async def _released(self, result: Result[Any], assignment: Assignment) -> Result[Any]:
        """The answer, once it fits the schema and has passed any checkpoint."""
        ctx = self._ctx
        if result.ok and self._desk.autonomy.level in ("manual", "supervised"):
            question = f"Release the answer of {result.agent!r}?"
            decision = await ctx.ask(question, arguments={"output": result.output})
            if decision.action != "approve":
                why = f": {decision.reason}" if decision.reason else "."
                return failure(ctx, result.agent, Rejected(f"The answer was rejected{why}"))
            if changes := changes_in(decision, {"output": to_data(result.output)}):
                result, assignment.answer = replace(result, output=changes["output"]), "corrected"
                await self._post(RESULT, result.output, self._desk.name)
        try:
            if result.ok and self._task.schema is not None:
                self._task.parse(result.output)
        except InvalidOutput as error:
            return failure(ctx, result.agent, error)
        return result

    async def _remember(self, turn: Turn, assignment: Assignment) -> None:
        ctx, result = self._ctx, turn.result
        outcome: Outcome = "completed" if result.ok else "killed" if turn.stopped else "failed"
        outcome = "rejected" if isinstance(result.error, Rejected) else outcome
        agent = self._work.assignee or next((c.agent for c in assignment.candidates), result.agent)
        record = episode_record(
            self._task.prompt,
            agent,
            outcome,
            problem=None if result.error is None else safe_message(result.error),
            calls=ctx.calls,
            output=result.output if result.ok else None,
            trust=ctx.trust,
        )
        usual = _EPISODES_ON_DISK if ctx.runtime.durable else _EPISODES_IN_MEMORY
        await self._memory._add_episode(
            record,
            usual if self._desk.max_episodes is None else self._desk.max_episodes,
            lambda head: TrackRecord(head).add(agent, outcome, assignment.answer),
        )

    async def _post_task(self) -> BoardEntry:
        content = {"prompt": self._task.prompt, "data": self._task.data}
        return await self._post("task", content, self._desk.name)

    async def _post(self, kind: str, content: object, author: str) -> BoardEntry:
        """Unlike `Board.post`, it takes anything that the kernel would carry."""
        draft = self._board._draft(kind, to_data(content), author=author)
        return (await self._board._append([draft]))[0]
