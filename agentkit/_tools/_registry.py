"""A collection of tools, looked up by name."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

from agentkit._tools._source import ToolSource
from agentkit._tools._tool import Tool, tool
from agentkit._values._errors import NotFound, UsageError, suggest
from agentkit._values._names import former_name

P = ParamSpec("P")
T = TypeVar("T")
ToolLike = Tool | Callable[..., Any]
"""A `Tool`, or a typed function from which `tool` can make one."""


class ToolRegistry:
    """A collection of tools, looked up by name. Agents that get the same registry share it.

    Args:
        tools: The tools or plain functions to begin with. Sources of tools, such as MCP servers,
            may be among them.

    Attributes:
        sources: The sources of tools. Their tools are not in the registry, but in `Context.tools`.

    Raises:
        UsageError: Two tools have the same name, or a function cannot be a tool.
    """

    __slots__ = ("_by_former_name", "_tools", "sources")

    def __init__(self, tools: Iterable[ToolLike | ToolSource] = ()) -> None:
        self._tools: dict[str, Tool] = {}
        # A replay may ask for an alias, or for a name that release 0.1 derived differently.
        self._by_former_name: dict[str, set[str]] = {}
        self.sources: tuple[ToolSource, ...] = (
            tools.sources if isinstance(tools, ToolRegistry) else ()
        )
        try:
            items = iter([tools] if isinstance(tools, ToolSource) else tools)
        except TypeError:
            raise UsageError(
                f"tools must be a list, but got {tools!r:.60}. For a single tool, write [tool]."
            ) from None
        for item in items:
            if isinstance(item, ToolSource):
                self.sources += (item,)
            else:
                self.add(item)

    @overload
    def add(self, item: Tool[T]) -> Tool[T]: ...  # type: ignore[overload-overlap]
    @overload
    def add(self, item: Callable[P, T]) -> Tool[Callable[P, T]]: ...
    def add(self, item: ToolLike) -> Tool:
        """Register a tool. This method also works as a decorator.

        Args:
            item: A tool, or a plain function to make one from.

        Returns:
            The registered tool.

        Raises:
            UsageError: Another tool has the same name or alias, or the function cannot be a tool.
        """
        added = item if isinstance(item, Tool) else tool(item)
        if added.aliases or self._by_former_name:
            self._check_aliases(added)
        if self._tools.setdefault(added.name, added) is not added:
            raise UsageError(
                f"Two tools are named {added.name!r}. Rename one with tool(function, name=...)."
            )
        if (former := former_name(added.name)) != added.name:
            self._by_former_name.setdefault(former, set()).add(added.name)
        for alias in added.aliases:
            self._by_former_name.setdefault(alias, set()).add(added.name)
        return added

    def _check_aliases(self, added: Tool) -> None:
        for name in (added.name, *added.aliases):
            other = self.get(name)
            if (
                other is not None
                and other is not added
                and name in (*added.aliases, *other.aliases)
            ):
                raise UsageError(
                    f"Tools {other.name!r} and {added.name!r} both go by the name {name!r}, so a "
                    "recorded call could mean either. Remove the alias, or rename the tool."
                )

    def remove(self, name: str) -> None:
        """Remove a tool.

        Args:
            name: The tool's name.

        Raises:
            NotFound: No tool has this name.
        """
        del self._tools[self[name].name]

    def get(self, name: str) -> Tool | None:
        """Look up a tool.

        Args:
            name: The tool's name.

        Returns:
            The tool, or None if no tool has this name.
        """
        if (found := self._tools.get(name)) is not None:
            return found
        if name not in self._by_former_name:
            return None
        renamed = self._by_former_name[name] & self._tools.keys()
        return self._tools[renamed.pop()] if len(renamed) == 1 else None

    def names(self) -> list[str]:
        """Return the names of the tools, in the order in which they were added."""
        return list(self._tools)

    def __getitem__(self, name: str) -> Tool:
        """Return the tool with this name, or raise `NotFound`."""
        if (found := self.get(name)) is None:
            raise NotFound(f"Tool {name!r} is not registered. {suggest(name, self._tools)}")
        return found

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name) is not None

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __repr__(self) -> str:
        return f"ToolRegistry({self.names()})"
