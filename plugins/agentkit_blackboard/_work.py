"""Getting a verified answer from an agent: by a procedure, by retries, or from another agent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agentkit import (
    BaseAgent,
    Context,
    InvalidOutput,
    LimitExceeded,
    PolicyDenied,
    Rejected,
    Task,
)
from agentkit.plugin import lowest_trust, to_data
from agentkit_blackboard._board import Board
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._memory._episodes import load_episode
from agentkit_blackboard._memory._experience import Experience
from agentkit_blackboard._memory._procedures import Procedure, ProcedureBook, StandIn, Unfamiliar
from agentkit_blackboard._memory._shelf import Record
from agentkit_blackboard._roster import RESULT
from agentkit_blackboard._routing import Candidate
from agentkit_blackboard._safety._agreement import refusal
from agentkit_blackboard._scope import Scope
from agentkit_blackboard._turns import Turn, Turns, failure
from agentkit_blackboard._writing import read_once

if TYPE_CHECKING:
    from agentkit_blackboard._orchestrator import Orchestrator

_FACTS = "Facts that may bear on the task:"
_EXAMPLES = "Earlier tasks like this one, as examples. Their values are not this task's:"
_BOARD = "The board that the agents on this task share:"
_FACTS_SHOWN = 5
_MIDDLING = 0.6  # stands for routing confidence where nothing was routed


class Work:
    def __init__(
        self,
        desk: "Orchestrator",
        ctx: Context[Any],
        board: Board,
        memory: Experience,
        turns: Turns,
    ) -> None:
        self._desk, self._ctx, self._board = desk, ctx, board
        self._memory, self._turns = memory, turns
        self._book = ProcedureBook(Scope.of(ctx, desk.name), ctx)
        self.assignee: str | None = None
        """The routed agent that had the task last."""

    async def routed(self, task: Task[Any], candidates: Sequence[Candidate]) -> tuple[Turn, str]:
        """The last turn taken, and the kind of entry that its agent posts."""
        desk, ctx, effects = self._desk, self._ctx, self._turns.effects
        # After a reset it goes on with the same agent: no other knows of that one's effects.
        reached = next((n for n, each in enumerate(candidates) if each.agent == self.assignee), 0)
        for candidate in candidates[reached:]:
            agent = desk._roster.chosen(name := candidate.agent)
            self.assignee = name
            posts = ctx.record("posts", lambda: desk._roster.posts.get(self.assignee or "", RESULT))
            contract = desk._contract_for(name)
            if contract is not None and (error := refusal(contract, agent, candidate.capability)):
                turn = Turn(failure(ctx, name, error))
                continue
            given = replace(_as_for(posts, task), capability=candidate.capability)
            turn = await self._by_any_means(agent, given, candidate.score)
            # Another agent's tools are not this one's, so nothing could keep it from a repeat.
            if not self._may_retry(turn) or effects.owed_by(name):
                break
        return turn, posts

    async def woken(
        self, task: Task[Any], name: str, posts: str, entries: Sequence[BoardEntry]
    ) -> Turn:
        desk = self._desk
        self._board._seen(list(entries))
        shown = [{"kind": e.kind, "author": e.author, "content": e.content} for e in entries]
        given = replace(_as_for(posts, task), capability=None, data={**task.data, "entries": shown})
        view = await self._board.view(max_tokens=desk.context_tokens, model=desk.model)
        briefing = [_BOARD, view] if view else []
        return await self._verified(desk._roster.chosen(name), given, _MIDDLING, briefing)

    async def _by_any_means(self, agent: BaseAgent[Any], task: Task[Any], routing: float) -> Turn:
        ctx, effects = self._ctx, self._turns.effects
        recalled = await read_once(ctx, "recall", lambda: self._recall(agent, task))
        learns = recalled["learns"]
        if recalled["recipe"] is not None:
            turn = await self._by_procedure(agent, task, Procedure(recalled["recipe"]))
            error = turn.result.error
            final = error is None or isinstance(error, Rejected | LimitExceeded)
            if final or turn.stopped or not effects.repeatable:
                return turn
            effects.discard_turn()
            learns = isinstance(error, Unfamiliar)  # a way round a fault is not the usual way
        briefing = [_FACTS, *(fact["text"] for fact in recalled["facts"])] * bool(recalled["facts"])
        if recalled["episodes"]:
            briefing += [_EXAMPLES, *(str(load_episode(each)) for each in recalled["episodes"])]
        turn = await self._verified(agent, task, routing, briefing)
        if learns and _instructive(agent, turn):
            first = (await self._board._log.slice(0, 1))[0]
            calls, output = turn.result.calls, to_data(turn.result.output)
            await self._book.learn(
                agent, task, calls, output, opened=first.task == self._board.task
            )
        return turn

    async def _recall(self, agent: BaseAgent[Any], task: Task[Any]) -> Any:
        """Only what is as trusted as the run is handed over unasked, so that it taints nothing."""
        desk, memory, trust = self._desk, self._memory, self._ctx.trust

        def sound(record: Record) -> bool:
            return lowest_trust(trust, record["trust"]) == trust

        def its_own(record: Record) -> bool:
            return record["agent"] == agent.name and sound(record)

        return {
            "facts": await memory._search(memory._notes, task.prompt, _FACTS_SHOWN, sound),
            "episodes": await memory._search(memory._episodes, task.prompt, desk.examples, its_own),
            "recipe": await self._book.find(agent, task) if desk.procedures else None,
            "learns": desk.procedures,
        }

    async def _by_procedure(
        self, agent: BaseAgent[Any], task: Task[Any], procedure: Procedure
    ) -> Turn:
        with self._ctx.span("procedure", {"agentkit.reason": f"{procedure!r} matches."}):
            turn = await self._turns.take(StandIn(agent, procedure), task)
        error = turn.result.error
        if not (turn.stopped or isinstance(error, Unfamiliar | PolicyDenied | LimitExceeded)):
            await self._book.count(agent, task, procedure.name, ok=error is None)
        said = {"name": procedure.name, "outcome": type(error).__name__ if error else "completed"}
        await self._board.post(said, kind="procedure", severity="warning" if error else "info")
        return turn

    async def _verified(
        self, agent: BaseAgent[Any], task: Task[Any], routing: float, briefing: Sequence[str]
    ) -> Turn:
        """The kernel checks an answer against its schema. This tries again if it did not fit."""
        desk, effects, told = self._desk, self._turns.effects, briefing
        for failures in range(desk.retries + 1):
            tier = desk._tiers.choose(task, routing, failures=failures)
            turn = await self._turns.take(agent, task, tier=tier, briefing=told)
            if not self._may_retry(turn):
                effects.keep_turn()
                break
            effects.discard_turn()
            problem = str(turn.result.error)
            said = {"agent": agent.name, "problem": problem}
            await self._board.post(said, kind="verification", severity="warning")
            told = [*briefing, f"The last answer to this task was refused. {problem}"]
        return turn

    def _may_retry(self, turn: Turn) -> bool:
        return isinstance(turn.result.error, InvalidOutput) and self._turns.effects.repeatable


def _as_for(posts: str, task: Task[Any]) -> Task[Any]:
    """The schema is that of the answer, so it binds only an agent that posts the answer."""
    return task if posts == RESULT else replace(task, output_schema=None, output_type=None)


def _instructive(agent: BaseAgent[Any], turn: Turn) -> bool:
    """Whether a model chose the calls, nothing tainted it, and the calls are the whole story."""
    result = turn.result
    plain = all(
        call.status == "completed" and call.agent == agent.name and call.tool in agent.tools
        for call in result.calls
    )
    return (
        result.ok and result.steps > 0 and result.trust == "trusted" and plain and not turn.nested
    )
