"""The steps of one turn: ask the model, run its tools, and see that the turn is getting on."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

from agentkit import (
    AgentkitError,
    ChatMessage,
    Context,
    ContextOverflow,
    ModelChoice,
    ModelRequest,
    ModelResponse,
    OutcomeUnknown,
    Task,
    ToolCall,
    UsageError,
)
from agentkit_loop._builtins import skill_text
from agentkit_loop._errors import NoProgress
from agentkit_loop._history import HISTORY, brought_in, opening_message, paired, sendable
from agentkit_loop._prompt import build_system_prompt
from agentkit_loop._toolbox import Toolbox
from agentkit_loop._turn import Turn

if TYPE_CHECKING:
    from agentkit_loop._agent import LoopAgent

_FULL = 0.75  # of the context window: sizes are estimates, and the answer needs room too
_OVERFLOWS = 3
_IN_DOUBT = "\n[An action has an unknown outcome. Call no more tools, and tell the user so.]"


async def resolved(value: Any, ctx: Context[Any]) -> Any:
    """An option that may be a function of the context, sync or async."""
    if not callable(value) or hasattr(value, "complete"):
        return value
    value = value(ctx)
    return await value if inspect.isawaitable(value) else value


class Conversation:
    def __init__(
        self,
        agent: "LoopAgent[Any]",
        ctx: Context[Any],
        turn: Turn,
        task: Task[Any],
        instructions: str,
        schema: Mapping[str, Any] | None,
    ) -> None:
        self._agent = agent
        self._ctx = ctx
        self._turn = turn
        self._instructions = instructions
        self._schema = schema
        self._toolbox = Toolbox(agent, ctx, turn.skills)
        self._system = self._system_prompt()
        self._context_window: int | None = None
        self._seen: set[tuple[str, str, str]] = set()
        self._repeats = self._checked_calls = 0
        self._in_doubt: str | None = None
        self.last_text: str | None = None
        self.calls: Sequence[ToolCall] = ()
        """Those of the last reply, as the history holds them."""
        if HISTORY in task.data:
            if turn.base is not None:
                raise UsageError(
                    f"history= begins a session, and {ctx.session_id!r} has begun. Leave one out."
                )
            turn.add(*paired(brought_in(task.data[HISTORY]), turn.window.call_ids))
        self._prompt = opening_message(task)
        turn.add(self._prompt)

    async def ask(self) -> ModelResponse:
        """The model's next reply, which joins the history."""
        turn, agent = self._turn, self._agent
        model: Any = (
            await resolved(agent.model, self._ctx) if callable(agent.model) else agent.model
        )
        self._context_window = agent.context_window or self._window_of(model)
        if self._context_window is not None:
            await self._fit(model, self._limit())
        overflows = 0
        while True:
            try:
                reply = await self._ctx.call_model(model, self._request())
                break
            except ContextOverflow:
                if overflows == _OVERFLOWS or not await self._fit(model, turn.window.tokens // 2):
                    raise
                overflows += 1
        turn.answered = True
        self.last_text = reply.text or self.last_text
        self.calls = asked = reply.tool_calls
        if asked:
            self.calls = [*map(sendable, asked, repeat(turn.window.call_ids))]
        if asked or reply.text.strip():  # providers refuse an empty message
            message = ChatMessage("assistant", reply.text)
            message.tool_calls, message.provider_data = self.calls, reply.provider_data
            turn.add(message)
        return reply

    async def run_tools(self, reply: ModelResponse) -> list[ChatMessage]:
        results: list[ChatMessage] = []
        try:
            if self._in_doubt is not None:
                refusal = "Not run, because an earlier action has an unknown outcome."
                for call in self.calls:
                    results.append(
                        ChatMessage("tool", refusal, tool_call_id=call.id, is_error=True)
                    )
                raise OutcomeUnknown(
                    f"The outcome of tool {self._in_doubt!r} is unknown, and the model asked for "
                    "more tools, which could repeat its effect. Check what happened first."
                )
            await self._toolbox.run(reply, self.calls, results, self._room())
            made = self._ctx.calls
            for record in made[self._checked_calls :]:
                if record.in_doubt and self._in_doubt is None:
                    self._in_doubt = record.tool
                    last = results[-1]
                    results[-1] = dataclasses.replace(last, content=last.text + _IN_DOUBT)
            self._checked_calls = len(made)
        finally:
            self._turn.add(*results)
        return results

    def check_progress(self, reply: ModelResponse, results: Sequence[ChatMessage]) -> None:
        """A step gets on if one of its calls, or one of its results, is new in this turn."""
        known = len(self._seen)
        for call, result in zip(reply.tool_calls, results, strict=True):
            self._seen.add((call.name, call.arguments, result.text))
        self._repeats = self._repeats + 1 if len(self._seen) == known else 0
        if self._repeats == self._agent.max_repeats:
            raise NoProgress(
                f"Agent {self._agent.name!r} makes no progress: for {self._repeats} steps it only "
                f"repeated calls, last to {self.calls[-1].name!r}, and got the same results. "
                "If it is meant to poll, raise max_repeats."
            )

    def _request(self) -> ModelRequest:
        agent, request = self._agent, ModelRequest()  # keywords would double what it costs
        request.system, request.messages = self._system, self._turn.window.messages.copy()
        request.tools, request.output_schema = self._toolbox.specs, self._schema
        request.max_tokens, request.temperature = agent.max_tokens, agent.temperature
        request.settings = agent.model_settings
        return request

    def _system_prompt(self) -> str:
        skills = self._agent.skills if "load_skill" in self._toolbox.tools else ()
        if not (skills or self._turn.window.index):
            return self._instructions
        return build_system_prompt(self._instructions, skills=skills, facts=self._turn.facts)

    def _window_of(self, model: ModelChoice) -> int | None:
        first: Any = model[0] if isinstance(model, (list, tuple)) and model else model
        if isinstance(first, str):
            with suppress(AgentkitError):  # the call reports it, unless the run has another model
                first = self._ctx.runtime.model(first)
        return getattr(first, "context_window", None)

    def _limit(self) -> int | None:
        """How many tokens the messages may take."""
        if (window := self._context_window) is None:
            return None
        fixed = ModelRequest(system=self._system, tools=self._toolbox.specs).estimate_tokens()
        answer = min(self._agent.max_tokens or 0, window // 2)
        return max(1, min(int(window * _FULL), window - answer) - fixed)

    def _room(self) -> int | None:
        """Characters for one result. A step's results take at most half of the context window."""
        room, window = self._agent.max_tool_output, self._context_window
        return room if room is None or window is None else min(room, window * 2 // len(self.calls))

    async def _fit(self, model: ModelChoice, limit: int | None) -> bool:
        """Compact the history if it is past `limit`, and say whether that was done."""
        ctx, turn, window = self._ctx, self._turn, self._turn.window
        keep = ctx.record("keep", lambda: window.keepable(limit, self._prompt) if limit else 0)
        if not keep:
            return False
        why = f"About {window.tokens:,} tokens of history are past the limit of {limit or 0:,}."
        with ctx.span("compact", {"agentkit.reason": why}):
            loaded = [skill for skill in self._agent.skills if skill.name in turn.skills]
            await window.fold(
                keep,
                limit=limit or window.tokens,
                # After an overflow, `limit` is only half of what was nearly small enough.
                readable=self._limit() or window.tokens * 3 // 4,
                prompt=self._prompt,
                skills={skill.name: await skill_text(skill) for skill in loaded},
                call=partial(ctx.call_model, model, quiet=True),
            )
            turn.folded = True
            await turn.reindex()
        self._system = self._system_prompt()
        return True
