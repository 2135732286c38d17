"""The tools that a model is offered in a turn, and the results that it is sent for its calls."""

import dataclasses
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from agentkit import (
    AgentkitError,
    ChatMessage,
    Context,
    File,
    Image,
    LimitExceeded,
    ModelResponse,
    Text,
    Tool,
    ToolCall,
    ToolSpec,
    UnknownTool,
)
from agentkit.plugin import forbidden_tools, from_json, suggest
from agentkit_loop._attachments import output_text, split_output
from agentkit_loop._builtins import CURRENT_STORES, memory_tools, skill_text, skill_tools
from agentkit_loop._history import interrupted_result, valid_tool_name
from agentkit_loop._prompt import skill_opening
from agentkit_loop._skill import Skill, SkillRegistry, source_of
from agentkit_loop._tool_control import SelectTools, selected
from agentkit_loop._turn import Turn

if TYPE_CHECKING:
    from agentkit_loop._agent import LoopAgent

_EDITED = "[A person changed the arguments before approving this call. It ran with: {}]"
_CUT_OFF = " The reply was cut off at the token limit, so the call was not run. Send less."


class BaseTools(NamedTuple):
    """The tools that a turn has before skills are added. Turns share it, and never change it."""

    by_name: Mapping[str, Tool]
    specs: Sequence[ToolSpec]


def base_tools(tools: Sequence[Tool], builtins: bool) -> BaseTools:
    """Combine an agent's tools with the memory tools. Its own tool wins if two have one name."""
    by_name = {tool.name: tool for tool in tools}
    if builtins:
        for name, tool in memory_tools().items():
            by_name.setdefault(name, tool)
    return BaseTools(by_name, [tool.spec for tool in by_name.values()])


def with_transfers(base: BaseTools, transfers: Mapping[str, Tool]) -> BaseTools:
    by_name = {**base.by_name, **transfers}
    return BaseTools(by_name, [tool.spec for tool in by_name.values()])


class Toolbox:
    """The tools of one turn, by the names that the model calls them.

    A skill's tool is offered under another name if a different tool already has its own. Only the
    model sees that name: policies, approvals and records use the tool's real one.
    """

    def __init__(
        self, agent: "LoopAgent[Any]", ctx: Context[Any], turn: Turn, base: BaseTools
    ) -> None:
        self._agent = agent
        self._ctx = ctx
        self._turn = turn
        self._limit_error: LimitExceeded | None = None
        self._aliases: dict[str, dict[str, str]] = {}
        """For each loaded skill, the names under which its clashing tools are offered."""
        self._base = base
        self.tools = base.by_name
        self._allowed_specs = self.specs = self._without_forbidden(base.specs)
        self._withheld: Container[str] = ()
        """The tools that may not be called at this step, although no policy forbids them."""
        self.outputs: dict[str, Any] = {}
        """What the last reply's calls returned, by their ids. A call that failed is left out."""
        self.has_final_output = False
        if agent.skills:
            self._offer_skills()

    def _without_forbidden(self, specs: Sequence[ToolSpec]) -> list[ToolSpec]:
        """Leave out the tools that a policy forbids. A call to one is left to that policy."""
        if not (forbidden := forbidden_tools(self._ctx, self.tools.values())):
            return list(specs)
        return [spec for spec in specs if self.tools[spec.name] not in forbidden]

    async def select(self, select_tools: SelectTools | None) -> None:
        """Set `specs` for the next step to the allowed tools that `select_tools` chooses."""
        self.specs, self._withheld = self._allowed_specs, ()
        if select_tools is not None:
            allowed = {spec.name: self.tools[spec.name] for spec in self.specs}
            names = await selected(select_tools, allowed, self._ctx)
            self.specs = [spec for spec in self.specs if spec.name in names]
            self._withheld = allowed.keys() - names

    def withhold_all(self) -> None:
        self._withheld = self.tools

    async def skill_text(self, skill: Skill) -> str:
        """Return the text of a loaded skill, as the model should see it in this session."""
        return await skill_text(skill) + self._alias_note(skill.name)

    async def run(
        self,
        reply: ModelResponse,
        calls: Sequence[ToolCall],
        results: list[ChatMessage],
        max_length: int | None,
    ) -> None:
        """Run the tool calls of a reply.

        Args:
            reply: The reply, with its calls as the model wrote them.
            calls: The same calls, as the history holds them.
            results: Gets one message for each call, even if this method raises or is cancelled.
            max_length: The most characters of each result that the model may see.

        Raises:
            LimitExceeded: A call reached a limit of the run.
        """
        done: dict[str, ChatMessage] = {}
        self.outputs = {}
        token = CURRENT_STORES.set(self._turn.stores)
        try:
            if len(calls) == 1:
                await self._call(reply, calls, max_length, done, 0, self._ctx)
            else:
                call = partial(self._call, reply, calls, max_length, done)
                branches = [partial(call, index) for index in range(len(calls))]
                await self._ctx.gather(*branches, limit=self._agent.max_parallel_tools)
        finally:
            CURRENT_STORES.reset(token)
            for sent in calls:
                result = done.get(sent.id) or interrupted_result(sent.id)
                loads = sent.name == "load_skill" and not result.is_error
                results.append(self._note_loaded(sent, result, results) if loads else result)
        if self._limit_error is not None:  # It is raised last, so that the other calls finish.
            raise self._limit_error

    async def _call(
        self,
        reply: ModelResponse,
        calls: Sequence[ToolCall],
        max_length: int | None,
        done: dict[str, ChatMessage],
        index: int,
        ctx: Context[Any],
    ) -> None:
        requested, sent = reply.tool_calls[index], calls[index]
        if requested.name in self._withheld:
            text = f"Tool {requested.name!r} is not available at this step, so it was not run."
            done[sent.id] = ChatMessage("tool", text, tool_call_id=sent.id, is_error=True)
            return
        arguments = requested.arguments
        cut_off = reply.finish_reason == "length" and sent is calls[-1] and sent.arguments == "{}"
        if cut_off:
            # If all of the arguments were lost, the call would look valid. Make it fail to parse.
            arguments = "{"
        records = ctx.calls
        failed, earlier_calls = True, len(records)
        tool = self.tools.get(requested.name)
        try:
            output = await ctx.call_tool(tool or requested.name, arguments, call_id=sent.id)
        except AgentkitError as error:
            if isinstance(error, LimitExceeded):
                self._limit_error = self._limit_error or error
            unknown = isinstance(error, UnknownTool) and requested.name not in self.tools
            text = self._unknown_tool_message(requested.name) if unknown else error.safe_message
            text += _CUT_OFF if cut_off else ""
            attachments = None
        else:
            (text, attachments), failed = split_output(output), False
            self.outputs[sent.id] = output
            self.has_final_output |= tool is not None and tool.final
        if max_length is not None and len(text) > max_length and requested.name != "load_skill":
            text = _shortened(text, max_length)
        # The call that has just ended is the last one in the list.
        if len(records) > earlier_calls and (edited := records[-1].edited_arguments) is not None:
            text = f"{_EDITED.format(output_text(edited))}\n{text}"
        content: str | list[Text | Image | File] = text
        if attachments:
            content, self._turn.may_have_files = [Text(text), *attachments], True
        done[sent.id] = ChatMessage("tool", content, tool_call_id=sent.id, is_error=failed)

    def _unknown_tool_message(self, name: str) -> str:
        for skill in self._agent.skills:
            if name in skill.tools:
                return f"Tool {name!r} belongs to the skill {skill.name!r}. Load that first."
        return (
            f"There is no tool {name!r:.100}. {suggest(name, [spec.name for spec in self.specs])}"
        )

    def _note_loaded(
        self, call: ToolCall, result: ChatMessage, earlier_results: Sequence[ChatMessage]
    ) -> ChatMessage:
        """Offer the tools of a skill that was just loaded, and return what to tell the model."""
        if not isinstance(name := from_json(call.arguments).get("name"), str):
            return result
        was_loaded = name in self._turn.skills
        if not was_loaded:
            self._turn.skills.append(name)
        self._offer_skills()
        text = result.text + self._alias_note(name)
        if was_loaded:
            messages = [*self._turn.window.messages, *earlier_results]
            versions = [m.text for m in messages if skill_opening(name) in m.text]
            if versions and text in versions[-1]:
                text = f"Skill {name!r} is already loaded, above."
            elif versions:
                text += "\nThe skill has changed. Follow this version, and not the one above."
        return dataclasses.replace(result, content=text)

    def _alias_note(self, skill_name: str) -> str:
        return "".join(
            f"\nAnother tool is named {name}, so call this skill's {name} as {alias}."
            for name, alias in self._aliases.get(skill_name, {}).items()
        )

    def _offer_skills(self) -> None:
        """Offer the tools that load skills, and those of the loaded skills in order of loading."""
        skills = self._agent.skills
        # These are copies, since other turns and earlier requests hold the originals.
        tools, specs = dict(self._base.by_name), list(self._base.specs)
        if self._agent.builtins:
            for tool, spec in _skill_loaders(skills):
                if tool.name not in tools:
                    tools[tool.name] = tool
                    specs.append(spec)
        sources: dict[str, object] = dict(tools)
        self._aliases = {}
        for skill in filter(None, map(skills.get, self._turn.skills)):
            for tool in skill.tools:
                source = source_of(skill, tool)
                name = next((name for name in sources if sources[name] == source), None)
                if name is None:
                    spec = _spec_with_free_name(skill, tool, tools)
                    name = spec.name
                    tools[name], sources[name] = tool, source
                    specs.append(spec)
                if name != tool.name:
                    self._aliases.setdefault(skill.name, {})[tool.name] = name
        self.tools = tools
        self._allowed_specs = self.specs = self._without_forbidden(specs)


def _skill_loaders(skills: SkillRegistry) -> Iterator[tuple[Tool, ToolSpec]]:
    """Yield the built-in tools that these skills need, each with the spec to offer."""
    load, read = skill_tools()["load_skill"], skill_tools()["read_skill_file"]
    properties = {"name": {"type": "string", "enum": skills.names()}}
    yield load, ToolSpec(load.name, load.description, {**load.parameters, "properties": properties})
    if any(skill.folder for skill in skills):
        yield read, read.spec


def _spec_with_free_name(skill: Skill, tool: Tool, taken: Container[str]) -> ToolSpec:
    """Return the tool's spec. If its name is taken, the skill's name is put in front of it."""
    if tool.name not in taken:
        return tool.spec
    alias = qualified = valid_tool_name(f"{skill.name[:24]}_{tool.name}")
    number = 1
    while alias in taken:
        number += 1
        alias = f"{qualified[:60]}_{number}"
    description = f"The {tool.name} tool of the skill {skill.name}. {tool.description}".strip()
    return ToolSpec(alias, description, tool.parameters)


def _shortened(text: str, max_length: int) -> str:
    """Cut out the middle of a text. The end is kept, since logs and tracebacks end in the cause."""
    tail = max_length // 5
    note = f"\n[... {len(text) - max_length:,} of {len(text):,} characters were cut here ...]\n"
    return text[: max_length - tail] + note + text[len(text) - tail :]
