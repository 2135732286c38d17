"""The options that decide which tools a model is offered at a step, and whether it must use one."""

import inspect
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentkit import BaseAgent, Context, Tool, ToolCall, UsageError
from agentkit.plugin import peek_record, suggest

Selection = Iterable[Tool | str]
SelectTools = Callable[[list[Tool], Context[Any]], Selection | Awaitable[Selection]]
ToolChoice = str | Callable[[Context[Any]], str | Awaitable[str | None] | None]
_UNFORCED = (None, "auto", "none")


@dataclass(frozen=True, slots=True)
class ToolControl:
    """The options of `LoopAgent` that have the same names.

    Raises:
        UsageError: One of them has the wrong type.
    """

    handoffs: Sequence[BaseAgent[Any]]
    select_tools: SelectTools | None
    tool_choice: ToolChoice | None
    hosted_tools: Sequence[Mapping[str, Any]]

    def __post_init__(self) -> None:
        choice, hosted = self.tool_choice, self.hosted_tools
        if not isinstance(self.handoffs, list | tuple):
            raise UsageError(f"handoffs must be a list of agents, but got {self.handoffs!r:.60}.")
        if not (self.select_tools is None or callable(self.select_tools)):
            raise UsageError(f"select_tools must be a function, but got {self.select_tools!r:.60}.")
        if isinstance(choice, Tool) or not (isinstance(choice, str | None) or callable(choice)):
            raise _bad_choice(choice)
        if not (isinstance(hosted, list | tuple) and all(isinstance(t, Mapping) for t in hosted)):
            raise UsageError(
                "hosted_tools must be a list of dicts in the provider's format, such as "
                f"[{{'type': 'web_search'}}], but got {hosted!r:.60}."
            )


async def selected(select: SelectTools, tools: Mapping[str, Tool], ctx: Context[Any]) -> list[str]:
    """Call `select_tools`, and return the names under which the chosen tools are offered."""
    chosen: Any = select([*tools.values()], ctx)
    chosen = await chosen if inspect.isawaitable(chosen) else chosen
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        raise UsageError(f"select_tools must return a list of tools, but returned {chosen!r:.60}.")
    by_identity, names = {id(tool): name for name, tool in tools.items()}, set()
    for item in chosen:
        name = by_identity.get(id(item)) or getattr(item, "name", item)
        if not (isinstance(name, str) and name in tools):
            raise UsageError(
                f"select_tools returned {name!r:.60}, which is not among the tools that it was "
                "given. Add the tool to the agent."
            )
        names.add(name)
    if peek_record(ctx) is not None:  # If this step has no record of a choice, it offered all.
        names = {*tools}
    # A replay must refuse the same calls, even if the function now chooses otherwise.
    return ctx.record("offered", lambda: [name for name in tools if name in names], optional=True)


def check_choice(choice: object, offered: Iterable[str], has_hosted_tools: bool) -> None:
    """Raise `UsageError` unless a model can follow this value of `tool_choice`."""
    names = [*offered]
    if choice in _UNFORCED or choice in names:
        return
    if not isinstance(choice, str):
        raise _bad_choice(choice)
    if choice != "required":
        raise UsageError(
            f"tool_choice is {choice!r:.80}, but no tool of that name is offered at this step. "
            f"{suggest(choice, names)}"
        )
    if not (names or has_hosted_tools):
        raise UsageError("tool_choice is 'required', but no tool is offered at this step.")


def is_forced(choice: str | None) -> bool:
    return choice not in _UNFORCED


def warn_if_ignored(choice: str, calls: Sequence[ToolCall], agent: str) -> None:
    if not any(choice in ("required", call.name) for call in calls):
        warnings.warn(
            f"The model of agent {agent!r} did not follow tool_choice={choice!r}. Its server may "
            "not support that.",
            stacklevel=2,
        )


def _bad_choice(choice: object) -> UsageError:
    return UsageError(
        "tool_choice must be 'auto', 'required', 'none', the name of a tool, or a function of the "
        f"context that returns one of those, but got {choice!r:.60}."
    )
