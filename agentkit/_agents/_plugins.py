"""Defines the hooks through which plugins register things, and loads the plugins."""

import inspect
import logging
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pluggy

from agentkit._calls._middleware import Middleware
from agentkit._ports._bus import Bus
from agentkit._ports._model import Embedder, Model
from agentkit._ports._store import Store
from agentkit._tools._registry import ToolLike
from agentkit._values._errors import NotFound, UsageError, suggest
from agentkit._values._events import Observer
from agentkit._values._owner import DataOwner
from agentkit._values._panels import Panel

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._agents._runtime import Runtime

log = logging.getLogger("agentkit")
GROUP = "agentkit"
hookimpl = pluggy.HookimplMarker(GROUP)
"""A decorator that marks a function as a plugin's implementation of one of the `Hooks`."""
_hookspec = pluggy.HookspecMarker(GROUP)


class Hooks:
    """The hooks that a plugin may implement. All of them are synchronous.

    `register_tools`, `register_middleware` and `register_observers` are called only by a runtime
    that lists the plugin in `plugins=`. The others are called for every installed plugin.
    """

    @_hookspec
    def register_agent_types(self) -> "Mapping[str, Callable[..., BaseAgent[Any]]] | None":
        """Return agent factories by kind. `runtime.create(kind, ...)` calls them."""

    @_hookspec
    def register_models(self) -> Mapping[str, Callable[[str], Model]] | None:
        """Return model factories by prefix.

        For the model `"ollama:qwen3"`, the factory of `"ollama"` is called with `"qwen3"`.
        """

    @_hookspec
    def register_embedders(self) -> Mapping[str, Callable[[str], Embedder]] | None:
        """Return embedder factories by prefix, which are called as those of models are.

        If a name is only a prefix, such as `"local"`, its factory is called with an empty string.
        """

    @_hookspec
    def register_stores(self) -> Mapping[str, Callable[[str], Store]] | None:
        """Return store factories by URL scheme. A factory is called with the whole URL."""

    @_hookspec
    def register_buses(self) -> Mapping[str, Callable[[str], Bus]] | None:
        """Return bus factories by URL scheme. A factory is called with the whole URL."""

    @_hookspec
    def register_servers(self) -> Mapping[str, Callable[..., Awaitable[None]]] | None:
        """Return servers by the name of their protocol.

        `await server(agents, address)` must serve the started agents until it is cancelled.
        `address` is `"host:port"`, or None for standard input and output.
        """

    @_hookspec
    def register_commands(self, app: Any) -> None:
        """Add commands to `app`, the `typer.Typer` of the `agentkit` command.

        Args:
            app: The application, whose `command` decorator adds a command.
        """

    @_hookspec
    def register_erasers(
        self,
    ) -> "Iterable[Callable[[Runtime, DataOwner], Awaitable[None]]] | None":
        """Return async functions that delete what the plugin has stored for a user or a tenant.

        `Runtime.erase` calls `await erase(runtime, owner)` after it has ended the owner's runs.
        The function must be safe to call again after an interruption.
        """

    @_hookspec
    def register_pruners(self) -> "Iterable[Callable[[Runtime, float], Awaitable[None]]] | None":
        """Return async functions that delete the plugin's idle sessions.

        `Runtime.prune(sessions=True)` calls `await prune(runtime, idle_since)`, with a time in
        seconds since the epoch. The function must keep every session that has an open run.
        """

    @_hookspec
    def register_panels(self, agent: "BaseAgent[Any]") -> Iterable[Panel] | None:
        """Return the tables that the web console shows on an agent's page.

        Args:
            agent: Any agent of the runtime. Return None if it is not of a type that you know.
        """

    @_hookspec
    def register_tools(self) -> Iterable[ToolLike] | None:
        """Return tools that every agent of the runtime can call."""

    @_hookspec
    def register_middleware(self) -> Iterable[Middleware] | None:
        """Return middleware that wraps the calls of every run of the runtime."""

    @_hookspec
    def register_observers(self) -> Iterable[Observer] | None:
        """Return sync functions that are called with every event of every run of the runtime."""


class Plugins:
    """Holds the plugins of one runtime.

    Installed plugins are imported only when a name is first looked up.

    Args:
        chosen: The plugins that the runtime lists in `plugins=`.
    """

    def __init__(self, chosen: Iterable[object]) -> None:
        self._chosen = [self._installed(item) if isinstance(item, str) else item for item in chosen]
        self._registries: dict[str, dict[str, Any]] = {}
        self.broken: dict[str, str] = {}
        """Maps the name of each plugin that failed to load to the text of its error."""

    @cached_property
    def manager(self) -> pluggy.PluginManager:
        """Load the installed and the chosen plugins. One that fails to load is logged."""
        from importlib.metadata import entry_points

        manager = _new_manager()
        for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
            try:
                _register(manager, point.load(), point.name)
            except Exception as error:
                self.broken[point.name] = str(error)
                log.warning("The plugin %r was not loaded: %s", point.name, error)
        for plugin in self._chosen:
            _register(manager, plugin, None)
        return manager

    def active(self) -> tuple[list[ToolLike], list[Middleware], list[Observer]]:
        """Return the tools, middleware and observers that the chosen plugins add to every run."""
        if not self._chosen:
            return [], [], []
        manager = _new_manager()
        for plugin in self._chosen:
            _register(manager, plugin, None)
        hooks = (
            manager.hook.register_tools,
            manager.hook.register_middleware,
            manager.hook.register_observers,
        )
        tools, middleware, observers = (
            [x for items in hook()[::-1] for x in items] for hook in hooks
        )
        if any(map(inspect.iscoroutinefunction, observers)):
            raise UsageError("An observer must be a sync function. For async work, use middleware.")
        return tools, middleware, observers

    def registry(self, hook: str) -> dict[str, Any]:
        """Return what a hook registers, by name. A chosen plugin overrides an installed one."""
        if hook not in self._registries:
            answers = getattr(self.manager.hook, hook)()[::-1]
            self._registries[hook] = {k: v for answer in answers for k, v in answer.items()}
        return self._registries[hook]

    def functions(self, hook: str) -> list[Callable[..., Awaitable[None]]]:
        """Return the functions that all plugins register, and warn of any plugin that is broken."""
        found = [function for answer in getattr(self.manager.hook, hook)() for function in answer]
        for name, error in self.broken.items():
            message = (
                f"The data of the plugin {name!r} is left alone, since it did not load: {error}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return found

    def find(self, hook: str, name: str, what: str, built_in: Sequence[str] = ()) -> Any:
        """Return what a hook registers under a name.

        Args:
            hook: The hook's name.
            name: The name to look up.
            what: Describes the name in the error, such as "store scheme".
            built_in: Names that work without a plugin, which the error lists too.

        Raises:
            NotFound: No plugin registers the name.
        """
        known = self.registry(hook)
        if name not in known:
            hint = suggest(name, {*known, *built_in})
            raise NotFound(f"No plugin registers the {what} {name!r}. {hint}")
        return known[name]

    @staticmethod
    def _installed(name: str) -> object:
        from importlib.metadata import entry_points

        points = entry_points(group=GROUP)
        if name not in points.names:
            raise NotFound(f"No plugin {name!r} is installed. {suggest(name, points.names)}")
        return points[name].load()


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    return manager


def _register(manager: pluggy.PluginManager, plugin: object, name: str | None) -> None:
    """Register a plugin, or raise `UsageError` if one of its hooks is async or unknown."""
    if manager.is_registered(plugin):
        return
    for attribute in dir(plugin):
        if (options := manager.parse_hookimpl_opts(plugin, attribute)) is None:
            continue
        function, hook = getattr(plugin, attribute), options.get("specname") or attribute
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"The hook {attribute} is async, but hooks must be sync. Remove its `async`."
            )
        if not hasattr(Hooks, hook) and not options.get("optionalhook"):
            known = [known for known in vars(Hooks) if known.startswith("register_")]
            raise UsageError(f"There is no hook {hook!r}. {suggest(hook, known)}")
    manager.register(plugin, name)
