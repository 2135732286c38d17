"""A set of tools, by name."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from agentkit._tools._tool import Tool, tool
from agentkit._values._errors import NotFound, UsageError, suggest

ToolLike = Tool | Callable[..., Any]


class ToolRegistry:
    """Tools by name. Agents that are given the same registry share it."""

    __slots__ = ("_tools",)

    def __init__(self, tools: Iterable[ToolLike] = ()) -> None:
        self._tools: dict[str, Tool] = {}
        for item in tools:
            self.add(item)

    def add(self, item: ToolLike) -> Tool:
        """Register a tool or a bare function. It also works as a decorator."""
        made = item if isinstance(item, Tool) else tool(item)
        if self._tools.setdefault(made.name, made) is not made:
            raise UsageError(f"Two tools are named {made.name!r}. Rename one with name=.")
        return made

    def remove(self, name: str) -> None:
        del self._tools[self[name].name]

    def get(self, name: str) -> Tool | None:
        return self._tools.get(name)

    def names(self) -> list[str]:
        return list(self._tools)

    def __getitem__(self, name: str) -> Tool:
        if name not in self._tools:
            raise NotFound(f"Tool {name!r} is not registered. {suggest(name, self._tools)}")
        return self._tools[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __repr__(self) -> str:
        return f"ToolRegistry({self.names()})"
