"""The steps of one turn: ask the model, run its tools, and check that the turn makes progress."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from agentkit import (
    AgentkitError,
    ChatMessage,
    Context,
    ContextOverflow,
    InvalidOutput,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    OutcomeUnknown,
    Result,
    Task,
    Text,
    ToolCall,
    UsageError,
)
from agentkit.plugin import (
    describe_output_type,
    digest,
    from_json,
    guard_output,
    peek_record,
    set_output_type,
)
from agentkit_loop._attachments import split_output
from agentkit_loop._compat import ReplyRules, json_text_in_0_1
from agentkit_loop._errors import NoProgress
from agentkit_loop._handoffs import Handoffs
from agentkit_loop._history import (
    HISTORY_KEY,
    normalize_call,
    opening_message,
    pair_calls_with_results,
    parse_history,
)
from agentkit_loop._output import json_text, parse_answer, without_thinking
from agentkit_loop._prompt import build_system_prompt
from agentkit_loop._replies import Problem, cut_off_error, find_problem
from agentkit_loop._tool_control import ToolControl, check_choice, is_forced, warn_if_ignored
from agentkit_loop._toolbox import Toolbox
from agentkit_loop._transcript import catch_up, count_since_last_handoff
from agentkit_loop._turn import Turn
from agentkit_loop._window import MAX_SUMMARY_TOKENS

if TYPE_CHECKING:
    from agentkit_loop._agent import LoopAgent

_USABLE_SHARE = 0.75
"""The share of the context window to fill. Sizes are estimates, and the answer needs room too."""
_MAX_HANDED_TOKENS = 50_000
"""The limit on the history of an agent that only passes turns on, if its window is unknown."""
_MAX_OVERFLOWS = 3
_MAX_REPEATED_ASKS = 2
_NOT_FOR_SUMMARIES = ("tools", "tool_choice", "parallel_tool_calls", "response_format", "stop")
_INTERRUPTED = "\n\n[This answer was interrupted here.]"
_HANDED_BACK = "{} has handed the conversation back to you, since it cannot help with this request."
_NOT_TRANSFERRED = "The conversation was not transferred."
_WITHHELD = "[The output is the answer, which had to pass a guard.]"
_IN_DOUBT = "\n[An action has an unknown outcome. Call no more tools, and tell the user so.]"


async def resolve_option(value: Any, ctx: Context[Any]) -> Any:
    """Return the value of an option that may be a sync or async function of the context."""
    if not callable(value) or hasattr(value, "complete"):
        return value
    value = value(ctx)
    return await value if inspect.isawaitable(value) else value


class Conversation:
    """The exchange with the model during one turn."""

    def __init__(
        self,
        agent: "LoopAgent[Any]",
        ctx: Context[Any],
        turn: Turn,
        toolbox: Toolbox,
        task: Task[Any],
        instructions: str,
        schema: Mapping[str, Any] | None,
        control: ToolControl,
    ) -> None:
        self._control = control
        self._choice: str | None = None
        """The `tool_choice` of the next request."""
        self._forced: str | None = None
        """The forced choice that the model has made already, so that it may now answer."""
        self._agent = agent
        self._ctx = ctx
        self._turn = turn
        self._instructions = instructions
        self._schema = schema
        self._toolbox = toolbox
        self._system = self._system_prompt()
        self._rules = ReplyRules(ctx)
        self._context_window: int | None = None
        self._reported_window: int | None = None
        self._problem: Problem | None = None
        """What is wrong with the last reply, if anything."""
        self._repeated_asks = 0
        self._paused: list[ChatMessage] = []
        """The parts of a reply that the provider paused. They join the history once it ends."""
        self._advice: list[ChatMessage] = []
        """What the next request says about an unusable reply. It never joins the history."""
        self._earlier_text = ""
        """The text of the paused parts that came before the last reply."""
        self._seen_calls: set[tuple[str, str, str]] = set()
        self._repeats = self._checked_calls = 0
        self._tool_in_doubt: str | None = None
        self.last_text: str | None = None
        self.calls: Sequence[ToolCall] = ()
        """The calls of the last reply that may run, as the history holds them."""
        turn.may_have_files = bool(task.files or task.conversation or task.data)
        if HISTORY_KEY in task.data:
            if turn.base is not None:
                raise UsageError(
                    f"history= can only begin a session, but session {ctx.session_id!r} has begun "
                    "already. Leave out history= to continue it, or use a new session_id."
                )
            turn.add(
                *pair_calls_with_results(
                    parse_history(task.data[HISTORY_KEY]), turn.window.call_ids
                )
            )
        self._prompt = opening_message(task)
        if task.conversation or ctx.handed_by:
            last = (turn.base or {}).get("position")
            messages, turn.position = catch_up(
                agent.name, task.conversation, self._prompt, last, ctx.root_id
            )
            turn.add(*pair_calls_with_results(messages, turn.window.call_ids))
        else:
            turn.add(self._prompt)

    async def ask(self) -> ModelResponse:
        """Return the model's next reply, and add it to the history if it can be used."""
        turn, agent = self._turn, self._agent
        model: Any = (
            await resolve_option(agent.model, self._ctx) if callable(agent.model) else agent.model
        )
        if self._control.select_tools or self._control.tool_choice is not None:
            await self._choose_tools()
        self._context_window = (
            self._reported_window or agent.context_window or self._context_window_of(model)
        )
        # The window may have been given or taken away since the run began, so a replay follows.
        upcoming = peek_record(self._ctx) if turn.began_in_replay else None
        if upcoming[0] == "keep" if upcoming else self._context_window is not None:
            await self._fit_history(model)
        overflows = 0
        while True:
            request = self._request()
            pieces: list[str] = []
            try:
                reply = await self._ctx.call_model(model, request, on_text=pieces.append)
                break
            except ModelError as error:
                if getattr(error, "finish_reason", None) == "malformed":
                    reply = _unparsed_reply(error)
                    break
                if not isinstance(error, ContextOverflow) or overflows == _MAX_OVERFLOWS:
                    raise
                if not await self._make_room(model, request, error):
                    raise
                overflows += 1
            except anyio.get_cancelled_exc_class():
                self._keep_partial_answer(pieces)
                raise
        if self._context_window is not None:
            turn.window.calibrate(request, reply.usage)
        self._accept(reply)
        if self._choice is not None and is_forced(self._choice) and self._problem is None:
            self._forced = self._choice
            if not (self._control.hosted_tools or reply.finish_reason == "length"):
                warn_if_ignored(self._choice, reply.tool_calls, agent.name)
        return reply

    async def _choose_tools(self) -> None:
        await self._toolbox.select(self._control.select_tools)
        choice = await resolve_option(self._control.tool_choice, self._ctx)
        if callable(self._control.tool_choice) and isinstance(choice, str | None):
            choice = self._ctx.record("tool-choice", lambda: choice, optional=True)
        self._choice = None if choice == self._forced else choice
        offered = (spec.name for spec in self._toolbox.specs)
        check_choice(self._choice, offered, bool(self._control.hosted_tools))
        if choice == "none":
            self._toolbox.withhold_all()

    def has_answer(self, reply: ModelResponse, *, last_step: bool) -> bool:
        """Tell whether `reply`, which ran no tools, is the answer or needs another step.

        Raises:
            ModelError: The reply cannot be used, and the model will not be asked again.
        """
        if (error := cut_off_error(self._agent.name, reply)) is not None:
            raise error
        if (problem := self._problem) is None:
            return True
        if problem.action == "continue":
            self._paused.append(reply.to_message())
            return False
        if problem.action == "fail" or last_step or self._repeated_asks == _MAX_REPEATED_ASKS:
            raise ModelError(f"Agent {self._agent.name!r} got no usable reply: {problem.reason}.")
        self._repeated_asks += 1
        self._paused = []
        self._advice = [ChatMessage("assistant", reply.text)] if reply.text.strip() else []
        self._advice.append(ChatMessage("user", problem.advice))
        return False

    def answer(self, reply: ModelResponse, output_spec: Task[Any] | None) -> Any:
        """Return the answer in `reply`: its text, or a value of the type that `output_spec` has.

        Raises:
            InvalidOutput: The answer does not fit the type.
        """
        if self._earlier_text:
            # The text before a pause may be the start of the answer, or only a remark.
            with suppress(InvalidOutput):
                return self._parse(self._earlier_text + reply.text, output_spec)
        return self._parse(reply.text, output_spec)

    async def run_tools(self, reply: ModelResponse) -> list[ChatMessage]:
        """Run the calls of the last reply, add their results to the history, and return those.

        Raises:
            OutcomeUnknown: An earlier call has an unknown outcome, so no more calls may run.
        """
        results: list[ChatMessage] = []
        try:
            if self._tool_in_doubt is not None:
                refusal = "Not run, because an earlier action has an unknown outcome."
                for call in self.calls:
                    results.append(
                        ChatMessage("tool", refusal, tool_call_id=call.id, is_error=True)
                    )
                raise OutcomeUnknown(
                    f"The outcome of tool {self._tool_in_doubt!r} is unknown, and the model asked "
                    "for more tools, which could repeat its effect. Check what happened first."
                )
            await self._toolbox.run(reply, self.calls, results, self._result_limit())
            records = self._ctx.calls
            for record in records[self._checked_calls :]:
                if record.in_doubt and self._tool_in_doubt is None:
                    self._tool_in_doubt = record.tool
                    if isinstance(content := results[-1].content, str):
                        results[-1].content = content + _IN_DOUBT
                    else:
                        results[-1].content = [*content, Text(_IN_DOUBT)]
            self._checked_calls = len(records)
        finally:
            self._turn.add(*results)
        return results

    def ending_call(self, handoffs: Handoffs | None, results: Sequence[ChatMessage]) -> int | None:
        """Return the position of the first call of the last reply that ends the turn.

        That is a successful call of a final tool or of a transfer. After a call whose outcome is
        unknown there is no transfer, since the target could repeat that call.
        """
        if handoffs is None and not self._toolbox.has_final_output:
            return None
        tools, ending = self._toolbox.tools, None
        for index, call in enumerate(self.calls):
            if call.id not in self._toolbox.outputs or call.name not in tools:
                continue
            if handoffs is not None and call.name in handoffs.tools:
                if ending is None and self._tool_in_doubt is None:
                    ending = index
                else:
                    note = "" if self._tool_in_doubt is None else _IN_DOUBT
                    results[index].content, results[index].is_error = _NOT_TRANSFERRED + note, True
            elif tools[call.name].final:
                ending = index if ending is None else ending
                if self._turn.is_guarded:
                    results[index].content = _WITHHELD
        return ending

    def final_output(self, call: ToolCall, output_spec: Task[Any] | None) -> Any:
        """Return what a final tool returned, or raise `InvalidOutput` if it has the wrong type."""
        output = self._toolbox.outputs[call.id]
        if output_spec is not None:
            return output_spec.parse(output)
        set_output_type(self._ctx, describe_output_type(self._toolbox.tools[call.name]))
        return output

    async def compact_for(self, holder: str) -> None:
        """Compact the history if it is due, in a turn that goes straight to another agent.

        This agent's model gets no request in such a turn, so nothing else would compact it.
        """
        model: Any = await resolve_option(self._agent.model, self._ctx)
        self._context_window = self._agent.context_window or self._context_window_of(model)
        window, limit = self._turn.window, self._history_limit() or _MAX_HANDED_TOKENS
        upcoming = peek_record(self._ctx)
        if upcoming[0] == "keep" if upcoming else window.tokens > limit:
            await self._compact(model, limit, count_since_last_handoff(holder, window.messages))

    async def transfer(
        self, handoffs: Handoffs, tool: str, call: ToolCall | None, result: ChatMessage | None
    ) -> Result[Any] | None:
        """Hand the turn over, and return the target's result, or None if it is handed back."""
        reason = ""
        if call is not None:
            reason = str(from_json(call.arguments).get("reason") or f"The model called {tool}.")
        if (outcome := await handoffs.transfer(tool, self._prompt, reason)) is None:
            note = _HANDED_BACK.format(handoffs.name_of(tool))
            if result is not None:
                result.content = note
            elif note not in self._instructions:
                self._instructions = f"{self._instructions}\n\n{note}".lstrip()
                self._system = self._system_prompt()
        elif outcome.ok:
            outcome.output = await self.conclude(outcome.output, is_stored=False)
        return outcome

    async def conclude(self, output: Any, *, is_stored: bool) -> Any:
        """Guard the turn's answer, see that the session has it, and return it.

        Args:
            output: The answer.
            is_stored: Whether the answer is the model's last reply, which the turn already has.
        """
        turn = self._turn
        if turn.is_guarded:
            output = await guard_output(self._ctx, output)
        if not turn.has_outer_guard:  # Otherwise the next handoff brings the guarded answer.
            if turn.is_guarded or not is_stored:
                text = "" if output is None else split_output(output)[0]
                turn.add(*[ChatMessage("assistant", text)] if text.strip() else ())
            if turn.position is not None:
                turn.position["answered"] = True
        return output

    def check_progress(self, reply: ModelResponse, results: Sequence[ChatMessage]) -> None:
        """Raise `NoProgress` after too many steps in a row with no new call and no new result."""
        known = len(self._seen_calls)
        for call, result in zip(reply.tool_calls, results, strict=True):
            content = result.content if type(result.content) is str else digest(result.to_data())
            self._seen_calls.add((call.name, call.arguments, content))
        self._repeats = self._repeats + 1 if len(self._seen_calls) == known else 0
        if self._repeats == self._agent.max_repeats:
            raise NoProgress(
                f"Agent {self._agent.name!r} makes no progress: for {self._repeats} steps it only "
                f"repeated calls, last to {self.calls[-1].name!r}, and got the same results. "
                "If it is meant to poll, raise max_repeats."
            )

    def _accept(self, reply: ModelResponse) -> None:
        """Add a usable reply to the history, or note its problem so that none of its calls run."""
        turn, paused = self._turn, self._paused
        self._earlier_text = "".join([part.text for part in paused]) if paused else ""
        text = self._earlier_text + reply.text
        if text:
            self.last_text = without_thinking(text) or self.last_text
        whole = dataclasses.replace(reply, text=text) if paused else reply
        problem = find_problem(whole, self._toolbox.tools, self._schema is not None)
        self._problem = problem if problem and self._rules.are_current() else None
        self.calls = calls = () if self._problem else reply.tool_calls
        if self._problem:
            return
        turn.has_usable_reply = True
        if paused or self._advice:
            if reply.finish_reason == "length" or not (calls or reply.text.strip()):
                # The parts may hold a hosted call whose result is lost, so keep only their text.
                paused = [ChatMessage("assistant", p.text) for p in paused if p.text.strip()]
            turn.add_unguarded(*paused)
            self._paused, self._advice, self._repeated_asks = [], [], 0
        if calls:
            self.calls = [normalize_call(call, turn.window.call_ids) for call in calls]
        if calls or reply.text.strip():  # Providers refuse an empty message.
            data = reply.provider_data
            if self._context_window is not None:
                data = turn.window.with_scale(data)
            turn.add_unguarded(
                ChatMessage("assistant", reply.text, tool_calls=self.calls, provider_data=data)
            )

    def _parse(self, text: str, output_spec: Task[Any] | None) -> Any:
        answer = without_thinking(text, typed=output_spec is not None)
        if output_spec is None:
            return answer if answer == text or self._rules.are_current() else text
        as_json = json_text(answer)
        if as_json != json_text_in_0_1(text) and not self._rules.are_current():
            answer, as_json = text, json_text_in_0_1(text)
        return parse_answer(output_spec, answer, as_json)

    def _keep_partial_answer(self, pieces: Sequence[str]) -> None:
        """Keep what the user has read of an answer that was stopped."""
        # A run that is only suspended will ask the model again.
        if (text := without_thinking("".join(pieces))).strip() and not self._ctx.suspending:
            self._turn.add_unguarded(ChatMessage("assistant", text + _INTERRUPTED))

    def _request(self) -> ModelRequest:
        agent = self._agent
        return ModelRequest(
            system=self._system,
            messages=[*self._turn.window.messages, *self._advice, *self._paused],
            tools=self._toolbox.specs,
            output_schema=self._schema,
            max_tokens=agent.max_tokens,
            temperature=agent.temperature,
            settings=agent.model_settings,
            tool_choice=self._choice,
            hosted_tools=self._control.hosted_tools,
        )

    def _system_prompt(self) -> str:
        skills = self._agent.skills if "load_skill" in self._toolbox.tools else ()
        if not (skills or self._turn.window.index):
            return self._instructions
        return build_system_prompt(self._instructions, skills=skills, facts=self._turn.facts)

    def _context_window_of(self, model: ModelChoice) -> int | None:
        first: Any = model[0] if isinstance(model, (list, tuple)) and model else model
        if isinstance(first, str):
            # A bad string is reported by the call itself, unless the run overrides the model.
            with suppress(AgentkitError):
                first = self._ctx.runtime.model(first)
        return getattr(first, "context_window", None)

    def _history_limit(self) -> int | None:
        """Return how large the estimate of the history may be, if the window is known."""
        if (window := self._context_window) is None:
            return None
        fixed = ModelRequest(system=self._system, tools=self._toolbox.specs).estimate_tokens()
        answer = min(self._agent.max_tokens or 0, window // 2)
        usable = min(window * _USABLE_SHARE, window - answer)
        return max(1, int(usable / self._turn.window.scale) - fixed)

    def _result_limit(self) -> int | None:
        """Return how many characters one result may have. Together they get half of the window."""
        limit, window = self._agent.max_tool_output, self._context_window
        if limit is None or window is None:
            return limit
        return min(limit, window * 2 // len(self.calls))

    async def _make_room(
        self, model: ModelChoice, request: ModelRequest, overflow: ContextOverflow
    ) -> bool:
        """Shrink the history after an overflow, and return whether that was possible."""
        window = self._turn.window
        if reported := getattr(overflow, "context_window", None):
            self._reported_window = min(reported, self._context_window or reported)
            self._context_window = self._reported_window
            window.rescale(request, getattr(overflow, "input_tokens", 0))
            return await self._fit_history(model)
        half = window.tokens // 2
        if await self._compact(model, half):
            return True
        return (
            self._agent.max_tool_output is not None
            and self._rules.are_current()
            and window.shorten_results(half)
        )

    async def _fit_history(self, model: ModelChoice) -> bool:
        """Make the history fit the known window, and return whether it had to be changed."""
        compacted = await self._compact(model, self._history_limit())
        limit = None if self._agent.max_tool_output is None else self._history_limit()
        return (limit is not None and self._turn.window.shorten_results(limit)) or compacted

    async def _compact(self, model: ModelChoice, limit: int | None, at_least: int = 0) -> bool:
        """Summarise the oldest messages if the history is past `limit`. Return whether it was.

        `at_least` is how many of the newest messages must stay as they are.
        """
        ctx, turn, window = self._ctx, self._turn, self._turn.window
        keep = ctx.record(
            "keep", lambda: window.messages_to_keep(limit, self._prompt, at_least) if limit else 0
        )
        if not keep:
            return False
        why = f"About {window.tokens:,} tokens of history are past the limit of {limit or 0:,}."
        with ctx.span("compact", {"agentkit.reason": why}):
            loaded = [skill for skill in self._agent.skills if skill.name in turn.skills]
            await window.compact(
                keep,
                limit=limit or window.tokens,
                # After an overflow, `limit` is only half of what was nearly small enough.
                max_input=self._history_limit() or window.tokens * 3 // 4,
                prompt=self._prompt,
                skills={skill.name: await self._toolbox.skill_text(skill) for skill in loaded},
                call=partial(self._ask_for_summary, model),
            )
            turn.was_compacted = True
            await turn.refresh_facts()
        self._system = self._system_prompt()
        return True

    async def _ask_for_summary(self, model: ModelChoice, request: ModelRequest) -> ModelResponse:
        """Send the request for a summary with the agent's settings, which the model may need."""
        agent = self._agent
        settings = {
            name: value
            for name, value in (agent.model_settings or {}).items()
            if name not in _NOT_FOR_SUMMARIES
        }
        request = dataclasses.replace(
            request,
            max_tokens=agent.max_tokens and max(agent.max_tokens, self._summary_tokens()),
            temperature=agent.temperature,
            settings=settings or None,
        )
        reply = await self._ctx.call_model(model, request, quiet=True)
        if (problem := find_problem(reply, (), typed=False)) is not None:
            raise ModelError(f"The summary cannot be used, because {problem.reason}.")
        return dataclasses.replace(reply, text=without_thinking(reply.text))

    def _summary_tokens(self) -> int:
        """Return the least output limit for a summary. It has to fit beside the summary's input."""
        if self._context_window is None:
            return MAX_SUMMARY_TOKENS
        return min(MAX_SUMMARY_TOKENS, self._context_window // 8)


def _unparsed_reply(error: ModelError) -> ModelResponse:
    """Stand in for a reply that the provider could not parse, and reported as an error."""
    detail = getattr(error, "finish_detail", str(error))
    return ModelResponse(finish_reason="malformed", provider_data={"finish_detail": detail})
