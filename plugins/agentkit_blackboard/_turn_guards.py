"""The middleware around every model call and tool call of one turn."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from agentkit import (
    AgentkitError,
    Budget,
    BudgetExceeded,
    Call,
    CallRecord,
    Context,
    ContextOverflow,
    Model,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    Proceed,
    Result,
    Task,
    Tier,
)
from agentkit.plugin import dump_error, load_error
from agentkit_blackboard._briefing import Briefing
from agentkit_blackboard._config import OrchestratorConfig
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._safety._contracts import key_of, policy_of
from agentkit_blackboard._safety._critic import Review, finished_review, review_entry
from agentkit_blackboard._safety._effects import Effects
from agentkit_blackboard._safety._sandbox import SandboxedTool
from agentkit_blackboard._safety._watch import Watch
from agentkit_blackboard._text import CHARS_PER_TOKEN

_CALLS_SHOWN = "calls shown"
_DELEGATE = "delegate"
_FAILED_REVIEW = "failed review"
_callers: ContextVar[tuple[str, ...]] = ContextVar("agentkit_contracted_callers", default=())
"""The delegates with a contract whose tool calls enclose the current call."""


class TurnGuards:
    """Applies the orchestrator's rules to the calls that are made in this process during a turn.

    Middleware does not see replayed calls. So whatever a later call depends on is derived from
    `ctx.calls`, or is kept in the watch's notes, which are recorded.

    Args:
        config: The orchestrator's options.
        watch: The observer of this turn.
        effects: The effects that must not be repeated.
        budget_for: Returns the budget of an agent's contract.
        agent: The name of the agent whose turn it is.
        task: Its task.
        briefing: What its model is told.
        tier: The tier of model that the turn begins with, if the orchestrator has tiers.
    """

    def __init__(
        self,
        config: OrchestratorConfig,
        watch: Watch,
        effects: Effects,
        budget_for: Callable[[str], Budget | None],
        agent: str,
        task: Task[Any],
        briefing: Briefing,
        tier: Tier | None,
    ) -> None:
        self._config = config
        self._watch = watch
        self._effects = effects
        self._budget_for = budget_for
        self._agent = agent
        self._task = task
        self._briefing = briefing
        self._tier = tier
        self._failed_models: list[Model] = []

    async def middleware(self, call: Call, proceed: Proceed) -> Any:
        guarded = self._model_call if call.kind == "model" else self._tool_call
        return await self._watch.gate(call, partial(guarded, proceed))

    def pick_models(self, own: ModelChoice) -> ModelChoice:
        """Return the models of the turn's tier, with those of higher tiers as fallbacks."""
        self._watch.apply_verdict()
        return self._tier_models()

    def delegates(self, calls: Sequence[CallRecord]) -> dict[str, int]:
        """Return the other agents with a contract that worked in this turn, and their tokens."""
        tokens = {call.agent: 0 for call in calls if self._is_bound(call.agent)}
        for note in self._watch.notes_of(_DELEGATE):
            tokens[note["agent"]] = tokens.get(note["agent"], 0) + note["tokens"]
        return dict(sorted(tokens.items()))

    def failed_reviews(self) -> dict[int, Exception]:
        """Return the error for each tool output that the critic could not review, by position."""
        notes = self._watch.notes_of(_FAILED_REVIEW)
        return {note["entry"]: load_error(note["cause"]) for note in notes}

    # Model calls

    async def _model_call(self, proceed: Proceed, call: Call) -> Any:
        assert call.request is not None and call.model is not None
        name, model, critic = call.ctx.agent.name, call.model, self._config.critic
        if critic is None or name != critic.name:  # The critic sees nothing but the tool's output.
            call.request = self._briefed(call.ctx, call.request)
        if self._tier is not None:
            self._skip_unfit_model(call.ctx, model, call.request)
        bound = self._bound_delegates(name)
        for delegate in bound:
            call.request = self._within_contract(delegate, call.request)
        try:
            response: ModelResponse = await proceed(call)
        except ModelError as error:
            if not isinstance(error, ContextOverflow):
                self._failed_models.append(model)
            raise
        for delegate in bound:
            usage = response.usage.total_tokens if response.usage else 0
            estimate = call.request.estimate_tokens() + len(response.text) // CHARS_PER_TOKEN
            self._watch.add_note(_DELEGATE, {"agent": delegate, "tokens": usage or estimate})
        return response

    def _briefed(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest:
        briefing = self._briefing
        show_calls = ctx.agent.name == self._agent and briefing.can_show_calls(request)
        if show_calls and not self._watch.notes_of(_CALLS_SHOWN):
            self._watch.add_note(_CALLS_SHOWN, {})
        return briefing.apply(request, self._task.prompt, show_calls=show_calls)

    def _tier_models(self) -> list[Model | str]:
        tiers, tier = self._config.tiers, self._tier
        assert tier is not None
        return tiers.models_from((tiers.below(tier) or tier) if self._watch.downgraded else tier)

    def _skip_unfit_model(self, ctx: Context[Any], model: Model, request: ModelRequest) -> None:
        """Raise, so that the kernel tries the next model, if that one has a better chance."""
        models: list[Model] = []
        for each in self._tier_models():
            with suppress(AgentkitError):  # A bad name is reported if its turn comes.
                models.append(ctx.runtime.model(each) if isinstance(each, str) else each)
        position = next((n for n, each in enumerate(models) if each is model), len(models))
        size = request.estimate_tokens()

        def is_fit(each: Model) -> bool:
            has_failed = any(each is failed for failed in self._failed_models)
            return not has_failed and size <= (getattr(each, "context_window", None) or size)

        if not is_fit(model) and any(map(is_fit, models[position + 1 :])):
            raise ModelError("The model has failed in this turn, or its window is too small.")

    def _within_contract(self, delegate: str, request: ModelRequest) -> ModelRequest:
        """Limit a delegate's answer to the tokens that its contract has left."""
        if (budget := self._budget_for(delegate)) is None or budget.tokens is None:
            return request
        spent = budget.spent_tokens + self.delegates(()).get(delegate, 0)
        room = budget.tokens - spent - request.estimate_tokens()
        if room < 1:
            raise BudgetExceeded(
                f"The contract of {delegate!r} allows {budget.tokens:,} tokens. It has spent "
                f"{spent:,}, which leaves no room for another model call."
            )
        return replace(request, max_tokens=min(room, request.max_tokens or room))

    # Tool calls

    async def _tool_call(self, proceed: Proceed, call: Call) -> Any:
        bound = self._bound_delegates(call.ctx.agent.name)
        for delegate in bound:
            if (contract := self._config.contract_for(delegate)) is not None:
                policy_of(contract).check_call(call.name, call.arguments, trust=call.ctx.trust)
        if isinstance(call.tool, SandboxedTool) and self._config.critic is not None:
            proceed = partial(self._run_and_review, proceed)
        was_told = bool(self._briefing.calls and self._watch.notes_of(_CALLS_SHOWN))
        token = _callers.set(tuple(dict.fromkeys([*_callers.get(), *bound])))
        try:
            return await self._effects.call_unless_owed(call, proceed, was_told=was_told)
        finally:
            _callers.reset(token)

    async def _run_and_review(self, proceed: Proceed, call: Call) -> Any:
        """Run a sandboxed tool, and give its caller what the critic finds in the output."""
        reference = await proceed(call)
        ctx, critic, results = call.ctx, self._config.critic, list[Result[Any]]()
        if critic is None or not isinstance(reference, dict) or "note" not in reference:
            return reference  # An inner orchestrator's critic has reviewed it.
        if self._is_bound(critic.name):
            self._watch.add_note(_DELEGATE, {"agent": critic.name, "tokens": 0})

        async def read(task: Task[Any]) -> Result[Any]:
            result = await ctx.delegate(Review(critic), task, review=True, model=lambda own: own)
            results.append(result)
            return result

        log, position, findings = BoardLog.of(ctx), reference["entry"], list[BoardEntry]()
        if ctx.replaying:
            # If a crash came after the tool had ended, the tool's own records are not replayed.
            ctx.abandon("The review starts again.")
            findings = await finished_review(log, position)
        if not findings:
            [entry] = await log.slice(position, position + 1)
            findings = await review_entry(log, critic, self._task.prompt, entry, read)
        if results and (error := results[-1].error) is not None:
            # The call itself has succeeded, and must not be made again. The task fails later.
            self._watch.add_note(_FAILED_REVIEW, {"entry": position, "cause": dump_error(error)})
            return {"entry": position, "note": "The critic could not review the output."}
        for finding in findings:
            ctx.lower_trust(finding.trust)
        contents = [finding.content for finding in findings]
        return {"entry": position, "finding": contents[0] if len(contents) == 1 else contents}

    # The contracts of delegates

    def _is_bound(self, name: str) -> bool:
        return name != self._agent and self._config.contract_for(name) is not None

    def _bound_delegates(self, name: str) -> tuple[str, ...]:
        """Return the delegates whose contracts cover a call that the agent `name` makes.

        The contract of the turn's own agent is not among them, since the kernel enforces it.
        """
        callers = tuple(each for each in _callers.get() if self._is_bound(each))
        if not self._is_bound(name) or name in callers:
            return callers
        key_of(self._config.signing_keys, name)  # Without a key it could leave no trail.
        return (*callers, name)
