"""Runs a routed agent's job with the help of its procedures, and learns from what it does."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentkit import (
    BaseAgent,
    CallRecord,
    Context,
    LimitExceeded,
    PolicyDenied,
    Rejected,
    Task,
    ToolRegistry,
)
from agentkit.plugin import has_guard, safe_message, to_data
from agentkit_blackboard._briefing import Briefing
from agentkit_blackboard._config import OrchestratorConfig
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._memory._procedure_book import ProcedureBook, user_digest
from agentkit_blackboard._memory._procedures import (
    TOOL_PREFIX,
    NeedsWording,
    Procedure,
    ProcedureAgent,
    Unfamiliar,
    assisted_tool,
)
from agentkit_blackboard._memory._recipes import Observation, Recipe, tools_of
from agentkit_blackboard._turn_runner import Job, Turn, TurnRunner


class ProcedureRunner:
    """Runs one agent's job. If procedures are turned off, it only passes the job on."""

    def __init__(
        self,
        config: OrchestratorConfig,
        ctx: Context[Any],
        log: BoardLog,
        turns: TurnRunner,
        agent: BaseAgent[Any],
        task: Task[Any],
    ) -> None:
        self._config = config
        self._ctx = ctx
        self._log = log
        self._turns = turns
        self._agent = agent
        self._task = task

    async def find(self) -> dict[str, Any]:
        """Return the fields that `run` needs in the record of what was recalled."""
        # A procedure that runs with no model would take the agent's place, and skip its guards.
        is_guarded = has_guard(self._agent, "input") or has_guard(self._agent, "output")
        if not self._config.procedures or (is_guarded and self._config.procedures != "assisted"):
            return {"learns": False}
        return {"learns": True, "recipes": await self._book().find()}

    async def run(self, job: Job, recalled: Mapping[str, Any]) -> Turn:
        if not recalled["learns"]:
            return await self._turns.run(job)
        if "recipe" in recalled:
            return await self._run_as_0_1(job, recalled["recipe"])
        recipes: list[Recipe] = recalled["recipes"]
        if not recipes:
            turn = await self._turns.run(job)
            await self._learn(turn, turn.result.calls, 0, {})
            return turn
        if recipes[0].get("assisted"):
            return await self._run_assisted(job, recipes)
        return await self._run_unassisted(job, recipes)

    async def _run_unassisted(self, job: Job, recipes: Sequence[Recipe]) -> Turn:
        """Follow the recipes with no model, and let the agent go on from wherever they stop."""
        first, recipe = await self._follow(job, recipes, self._book().cases_key)
        error, made = first.result.error, list(first.result.calls)
        made_all_calls = error is None or isinstance(error, NeedsWording)
        outcomes = {recipe["name"]: True} if made_all_calls else {}
        if self._is_final(first):
            if outcomes:
                await self._book().update(None, outcomes)
            return first

        failure = None
        if error is not None and made and made[-1].status != "completed":
            # The record has the whole error, but a model may be told only its safe message.
            made[-1] = replace(made[-1], error=safe_message(error))
            failure = made[-1], error
        self._turns.effects.discard_turn(failure)
        turn = await self._turns.run(replace(job, briefing=replace(job.briefing, calls=made)))

        own = list(turn.result.calls)
        if failure is not None and _succeeded_with(own, made[-1].tool):
            outcomes[recipe["name"]] = False
        started_over = [(c.tool, c.arguments) for c in own[: len(made)]] == [
            (c.tool, c.arguments) for c in made
        ]
        if started_over and failure is None:
            await self._learn(turn, own, 0, outcomes)
        else:
            await self._learn(turn, [*made, *own], len(made), outcomes)
        return turn

    async def _run_assisted(self, job: Job, recipes: Sequence[Recipe]) -> Turn:
        """Offer each recipe to the agent's model as a tool."""
        agent = self._agent
        tools = [assisted_tool(agent, recipe, self._task) for recipe in recipes]
        # Unlike a clone, a shallow copy keeps the agent's statistics and its initialized state.
        assisted = copy.copy(agent)
        assisted.tools = ToolRegistry([*agent.tools, *agent.tools.sources, *tools])
        turn = await self._turns.run(replace(job, agent=assisted))

        names, all_calls = {tool.name for tool in tools}, turn.result.calls
        calls, decided_from, outcomes = list[CallRecord](), 0, {}
        for position, call in enumerate(all_calls):
            if call.tool not in names:
                calls.append(call)
            elif call.status == "completed":
                # A procedure's own calls end before it does, so they come first in the list.
                name, report = call.tool.removeprefix(TOOL_PREFIX), call.output["calls"]
                decided_from = len(calls)
                failed = [each["tool"] for each in report if "error" in each]
                if len(report) != len(calls):  # The model had begun by itself.
                    turn.has_nested_calls = True
                if call.output["completed"]:
                    outcomes[name] = True
                elif any(_succeeded_with(all_calls[position:], tool) for tool in failed):
                    outcomes[name] = False
        if any(outcomes.values()) and decided_from == len(calls):
            await self._book().update(None, outcomes)  # The model decided nothing to learn from.
        else:
            await self._learn(turn, calls, decided_from, outcomes)
        return turn

    async def _run_as_0_1(self, job: Job, recipe: Recipe | None) -> Turn:
        """Finish a task that release 0.1 began, with the steps that its journal may hold."""
        learns = True
        if recipe is not None:
            turn, _ = await self._follow(job, [recipe], None)
            learns = isinstance(turn.result.error, Unfamiliar)
            if self._is_final(turn):
                return turn
            self._turns.effects.discard_turn()
        turn = await self._turns.run(job)
        seen = await self._observation(turn, turn.result.calls, 0)
        if learns and seen.is_example and seen.is_small:
            await self._book().update(seen, {})
        return turn

    async def _follow(
        self, job: Job, recipes: Sequence[Recipe], cases_key: str | None
    ) -> tuple[Turn, Recipe]:
        """Take a turn with no model. Return it, and the recipe that it followed furthest."""
        reason = f"{Procedure(recipes[0])!r} matches."
        stand_in = ProcedureAgent(self._agent, recipes, cases_key)
        with self._ctx.span("procedure", {"agentkit.reason": reason}):
            turn = await self._turns.run_once(replace(job, agent=stand_in, briefing=Briefing()))
        turn.is_procedure = True
        error, tools = turn.result.error, [call.tool for call in turn.result.calls]
        followed = (each for each in recipes if tools_of(each)[: len(tools)] == tools)
        recipe = min(followed, key=lambda each: len(each["steps"]), default=recipes[0])
        is_excused = turn.stopped or isinstance(error, Unfamiliar | PolicyDenied | LimitExceeded)
        if cases_key is None and not is_excused:  # Release 0.1 counted the outcome at this point.
            await self._book().update(None, {recipe["name"]: error is None})
        is_complete = error is None or isinstance(error, NeedsWording)
        outcome = "completed" if is_complete else type(error).__name__
        await self._log.append(
            "procedure",
            {"name": recipe["name"], "outcome": outcome},
            severity="info" if is_complete else "warning",
        )
        return turn, recipe

    def _is_final(self, turn: Turn) -> bool:
        """Return whether a procedure's turn ends the job, so that the agent does not take over."""
        error = turn.result.error
        is_over = error is None or isinstance(error, Rejected | LimitExceeded)
        return is_over or turn.stopped is not None or not self._turns.effects.is_repeatable

    async def _learn(
        self,
        turn: Turn,
        calls: Sequence[CallRecord],
        decided_from: int,
        outcomes: Mapping[str, bool],
    ) -> None:
        await self._book().update(await self._observation(turn, calls, decided_from), outcomes)

    async def _observation(
        self, turn: Turn, calls: Sequence[CallRecord], decided_from: int
    ) -> Observation:
        agent, result = self._agent, turn.result
        are_plain = not turn.has_nested_calls and all(
            call.status == "completed" and call.agent == agent.name and call.tool in agent.tools
            for call in calls
        )
        is_first_turn = any(entry.task == self._log.task for entry in await self._log.slice(0, 1))
        return Observation(
            task=self._task,
            calls=calls,
            output=to_data(result.output),
            user=user_digest(self._ctx.user_id),
            has_answer=result.ok,
            # An agent that used no model has nothing to gain from a procedure.
            is_example=result.ok and result.steps > 0 and result.trust == "trusted" and are_plain,
            opened_session=is_first_turn and not self._task.conversation,
            decided_from=decided_from,
        )

    def _book(self) -> ProcedureBook:
        return ProcedureBook(
            self._ctx,
            self._agent,
            self._task,
            assisted=self._config.procedures == "assisted",
            shared=self._config.procedure_scope == "tenant",
        )


def _succeeded_with(calls: Sequence[CallRecord], tool: str) -> bool:
    """An error counts against a procedure only if the agent then got past the same tool."""
    return any(call.tool == tool and call.status == "completed" for call in calls)
