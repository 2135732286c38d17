"""The tools that a model is offered in a turn, and what it is told of each call."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from agentkit import (
    AgentkitError,
    ChatMessage,
    Context,
    LimitExceeded,
    ModelResponse,
    Tool,
    ToolCall,
    ToolSpec,
    UnknownTool,
)
from agentkit.plugin import from_json, suggest, to_json
from agentkit_loop._builtins import memory_tools, skill_tools
from agentkit_loop._history import interrupted

if TYPE_CHECKING:
    from agentkit_loop._agent import LoopAgent

Offer = tuple[Mapping[str, Tool], Sequence[ToolSpec]]
_CUT_OFF = " The reply was cut off at the token limit, so the call was not run. Send less."


class Toolbox:
    """`loaded` is the session's list of loaded skills, which `load_skill` extends."""

    def __init__(self, agent: "LoopAgent[Any]", ctx: Context[Any], loaded: list[str]) -> None:
        self._agent = agent
        self._ctx = ctx
        self._loaded = loaded
        self._limit: LimitExceeded | None = None
        self.tools, specs = _offered(agent, ctx.tools)
        self.specs = list(specs)
        if agent.builtins and agent.skills:
            self._offer_skills()
        for name in loaded:
            self._unlock(name)

    async def run(
        self,
        reply: ModelResponse,
        calls: Sequence[ToolCall],
        results: list[ChatMessage],
        room: int | None,
    ) -> None:
        """Fill `results` with one message for each call, also when this is cancelled.

        `calls` are those of `reply` as the history holds them. `room` is in characters.
        """
        done: dict[str, ChatMessage] = {}
        try:
            if len(calls) == 1:
                await self._call(reply, calls, room, done, 0, self._ctx)
            else:
                call = partial(self._call, reply, calls, room, done)
                branches = [partial(call, at) for at in range(len(calls))]
                await self._ctx.gather(*branches, limit=self._agent.max_parallel_tools)
        finally:
            for made in calls:
                result = done.get(made.id) or interrupted(made.id)
                loads = made.name == "load_skill" and not result.is_error
                results.append(self._note_loaded(made, result) if loads else result)
        if self._limit is not None:  # only now, so that it cut no sibling short
            raise self._limit

    async def _call(
        self,
        reply: ModelResponse,
        calls: Sequence[ToolCall],
        room: int | None,
        done: dict[str, ChatMessage],
        at: int,
        ctx: Context[Any],
    ) -> None:
        asked, sent = reply.tool_calls[at], calls[at]
        arguments = asked.arguments
        if cut := reply.finish_reason == "length" and sent is calls[-1] and sent.arguments == "{}":
            arguments = "{"  # nothing at all may be left of them, and that would pass for none
        failed = True
        try:
            output = await ctx.call_tool(
                self.tools.get(asked.name) or asked.name, arguments, call_id=sent.id
            )
        except AgentkitError as error:
            if isinstance(error, LimitExceeded):
                self._limit = self._limit or error
            unknown = isinstance(error, UnknownTool) and asked.name not in self.tools
            text = self._no_such(asked.name) if unknown else error.safe_message
            text += _CUT_OFF if cut else ""
        else:
            text, failed = output if isinstance(output, str) else to_json(output).decode(), False
        if room is not None and len(text) > room and asked.name != "load_skill":
            text = _shortened(text, room)
        result = done[sent.id] = ChatMessage("tool", text)
        result.tool_call_id, result.is_error = sent.id, failed

    def _no_such(self, name: str) -> str:
        for skill in self._agent.skills:
            if name in skill.tools:
                return f"Tool {name!r} belongs to the skill {skill.name!r}. Load that first."
        return f"There is no tool {name!r:.100}. {suggest(name, self.tools)}"

    def _note_loaded(self, call: ToolCall, result: ChatMessage) -> ChatMessage:
        name = from_json(call.arguments).get("name")
        if name in self._loaded:
            return dataclasses.replace(result, content=f"Skill {name!r} is already loaded, above.")
        if isinstance(name, str):
            self._loaded.append(name)
            self._unlock(name)
        return result

    def _unlock(self, name: str) -> None:
        if (skill := self._agent.skills.get(name)) is not None:
            for tool in skill.tools:
                self._offer(tool)

    def _offer_skills(self) -> None:
        skills, load = self._agent.skills, skill_tools()["load_skill"]
        properties = {"name": {"type": "string", "enum": skills.names()}}
        parameters = {**load.parameters, "properties": properties}
        self._offer(load, ToolSpec(load.name, load.description, parameters))
        if any(skill.folder for skill in skills):
            self._offer(skill_tools()["read_skill_file"])

    def _offer(self, tool: Tool, spec: ToolSpec | None = None) -> None:
        if tool.name not in self.tools:
            self.tools = {**self.tools, tool.name: tool}
            self.specs = [*self.specs, spec or tool.spec]  # earlier requests hold the old list


def _offered(agent: "LoopAgent[Any]", tools: list[Tool]) -> Offer:
    """What a turn begins with. Turns share it for as long as the agent's tools stay the same."""
    known, builtins, offer = agent._offer
    if known != tools or builtins != agent.builtins:
        by_name = {tool.name: tool for tool in tools}
        for name, tool in memory_tools().items() if agent.builtins else ():
            by_name.setdefault(name, tool)
        offer = by_name, [tool.spec for tool in by_name.values()]
        agent._offer = tools, agent.builtins, offer
    return offer


def _shortened(text: str, room: int) -> str:
    """The end is kept too, since that is where logs and tracebacks say what happened."""
    tail = room // 5
    note = f"\n[... {len(text) - room:,} of {len(text):,} characters were cut here ...]\n"
    return text[: room - tail] + note + text[len(text) - tail :]
