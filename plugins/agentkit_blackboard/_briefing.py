"""What the orchestrator adds to the requests that an agent sends to its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from agentkit import BaseAgent, CallRecord, ChatMessage, Context, ModelRequest, ToolCall
from agentkit.plugin import compaction_point, has_guard, summarise, to_json
from agentkit_blackboard._board import Board
from agentkit_blackboard._config import OrchestratorConfig
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._memory._episodes import load_episode
from agentkit_blackboard._text import CHARS_PER_TOKEN, as_text, cut_short

_NOTES = "Facts that may bear on the task:"
_EPISODES = "Earlier tasks like this one, as examples. Their values are not this task's:"
_BOARD = "The board that the agents on this task share:"
_CALLS = "These calls have already been made for this task. Go on from there:"


@dataclass(frozen=True, slots=True)
class Briefing:
    """Everything that an agent's model is told besides its task.

    Attributes:
        paragraphs: Text that is added to the system prompt.
        calls: The calls that a procedure made before it handed the task over.
    """

    paragraphs: Sequence[str] = ()
    calls: Sequence[CallRecord] = ()

    def with_paragraph(self, text: str) -> "Briefing":
        return replace(self, paragraphs=[*self.paragraphs, text])

    def can_show_calls(self, request: ModelRequest) -> bool:
        """Return whether the procedure's calls can go in this request as the model's own."""
        offered = {spec.name for spec in request.tools}
        has_prompt = any(message.role == "user" for message in request.messages)
        return bool(self.calls) and has_prompt and all(c.tool in offered for c in self.calls)

    def apply(self, request: ModelRequest, prompt: str, *, show_calls: bool) -> ModelRequest:
        """Return the request with the briefing in it. `prompt` is that of the agent's task."""
        paragraphs, messages = list(self.paragraphs), request.messages
        if show_calls:
            prompts = [n for n, message in enumerate(messages) if message.role == "user"]
            after = next((n for n in reversed(prompts) if prompt in messages[n].text), prompts[-1])
            messages = [*messages[: after + 1], *self._call_messages(), *messages[after + 1 :]]
        elif self.calls:
            lines = [f"{c.tool}({as_text(c.arguments)}): {_outcome(c)}" for c in self.calls]
            paragraphs.append("\n".join([_CALLS, *lines]))
        if not paragraphs and messages is request.messages:
            return request
        system = "\n\n".join([request.system, *paragraphs]).lstrip()
        return replace(request, system=system, messages=messages)

    def _call_messages(self) -> list[ChatMessage]:
        messages = []
        for number, call in enumerate(self.calls):
            call_id, failed = f"step{number:05d}", call.status != "completed"
            made = ToolCall(call_id, call.tool, as_text(call.arguments))
            messages += [
                ChatMessage("assistant", tool_calls=[made]),
                ChatMessage("tool", _outcome(call), tool_call_id=call_id, is_error=failed),
            ]
        return messages


def recall_briefing(recalled: Mapping[str, Any]) -> Briefing:
    """Make a routed agent's briefing from the record of what was recalled for it."""
    paragraphs = []
    if recalled["facts"]:
        paragraphs += [_NOTES, *(note["text"] for note in recalled["facts"])]
    if recalled["episodes"]:
        paragraphs += [_EPISODES, *(str(load_episode(each)) for each in recalled["episodes"])]
    return Briefing(paragraphs)


async def brief_woken_agent(
    config: OrchestratorConfig,
    ctx: Context[Any],
    agent: BaseAgent[Any],
    entries: Sequence[BoardEntry],
    *,
    begun_by_0_1: bool,
) -> tuple[list[dict[str, Any]], Briefing]:
    """Return the entries for a woken agent's task, and a view of the board for its model."""
    for entry in entries:
        ctx.lower_trust(entry.trust)
    shown = [{"kind": e.kind, "author": e.author, "content": e.content} for e in entries]
    view_tokens = config.context_tokens
    # Code gets every entry, since a sum over a summary would silently be wrong.
    has_model = getattr(agent, "model", None) is not None and not agent.workflow
    if has_model and not begun_by_0_1:
        shown = await _fit_entries(config, ctx, shown)
        used = len(to_json(shown).decode()) // CHARS_PER_TOKEN
        view_tokens = max(view_tokens - used, view_tokens // 4)
    if has_guard(agent, "input"):  # The guard sees the entries in the task, but could not see this.
        return shown, Briefing()
    view = await Board(ctx).view(max_tokens=view_tokens, model=config.model)
    return shown, Briefing([_BOARD, view] if view else [])


async def _fit_entries(
    config: OrchestratorConfig, ctx: Context[Any], entries: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Keep the newest entries that fit `context_tokens`, and put a summary in place of the rest."""
    room = config.context_tokens * CHARS_PER_TOKEN
    lines = [as_text(entry) for entry in entries]
    if sum(map(len, lines)) <= room:
        return entries
    point = compaction_point([len(line) for line in lines], limit=room)
    kept, room_for_one = entries[point:], room * 3 // 4 if point else room
    if len(lines[-1]) > room_for_one:
        kept = [entries[-1] | {"content": cut_short(as_text(entries[-1]["content"]), room_for_one)}]
    if not point:
        return kept
    call = None if config.model is None else partial(ctx.call_model, config.model, quiet=True)
    summary = await summarise(lines[:point], max_tokens=config.context_tokens // 4, call=call)
    return [{"kind": "summary", "author": config.name, "content": summary}, *kept]


def _outcome(call: CallRecord) -> str:
    return as_text(call.output) if call.status == "completed" else call.error or "The call failed."
