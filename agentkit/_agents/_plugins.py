"""Plugins: synchronous pluggy hooks that register things."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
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

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent

log = logging.getLogger("agentkit")
GROUP = "agentkit"
hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


class Hooks:
    """What a plugin may implement. The last three act only in a runtime that names the plugin."""

    @_hookspec
    def register_agent_types(self) -> "Mapping[str, Callable[..., BaseAgent[Any]]] | None":
        """Factories for `runtime.create(kind, ...)`."""

    @_hookspec
    def register_models(self) -> Mapping[str, Callable[[str], Model]] | None:
        """By prefix: `"ollama:qwen3"` calls the factory of `"ollama"` with `"qwen3"`."""

    @_hookspec
    def register_embedders(self) -> Mapping[str, Callable[[str], Embedder]] | None:
        """By prefix, as for models. A bare prefix calls its factory with `""`."""

    @_hookspec
    def register_stores(self) -> Mapping[str, Callable[[str], Store]] | None:
        """By URL scheme. The factory gets the whole URL."""

    @_hookspec
    def register_buses(self) -> Mapping[str, Callable[[str], Bus]] | None:
        """By URL scheme. The factory gets the whole URL."""

    @_hookspec
    def register_servers(self) -> Mapping[str, Callable[..., Awaitable[None]]] | None:
        """By protocol: `await server(agents, address)` serves started agents until cancelled.

        `address` is `"host:port"`, or None for standard input and output.
        """

    @_hookspec
    def register_commands(self, app: Any) -> None:
        """Add commands to `app`, the `typer.Typer` of the `agentkit` command."""

    @_hookspec
    def register_tools(self) -> Iterable[ToolLike] | None:
        """Tools for every agent of the runtime."""

    @_hookspec
    def register_middleware(self) -> Iterable[Middleware] | None:
        """Middleware for every run of the runtime."""

    @_hookspec
    def register_observers(self) -> Iterable[Observer] | None:
        """Sync functions that get every event of every run of the runtime."""


class Plugins:
    """The plugins of one runtime. Installed ones are imported only when a name is looked up."""

    def __init__(self, chosen: Iterable[object]) -> None:
        self._chosen = [self._installed(item) if isinstance(item, str) else item for item in chosen]
        self._registries: dict[str, dict[str, Any]] = {}
        self.broken: dict[str, str] = {}

    @cached_property
    def manager(self) -> pluggy.PluginManager:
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
        """What the plugins that were asked for add to every run."""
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
        """Where two plugins register one name, the one that was asked for wins."""
        if hook not in self._registries:
            answers = getattr(self.manager.hook, hook)()[::-1]
            self._registries[hook] = {k: v for answer in answers for k, v in answer.items()}
        return self._registries[hook]

    def find(self, hook: str, name: str, what: str) -> Any:
        known = self.registry(hook)
        if name not in known:
            raise NotFound(f"No plugin registers the {what} {name!r}. {suggest(name, known)}")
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
    if manager.is_registered(plugin):
        return
    for attribute in dir(plugin):
        if (options := manager.parse_hookimpl_opts(plugin, attribute)) is None:
            continue
        function, hook = getattr(plugin, attribute), options.get("specname") or attribute
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"The hook {attribute} is async. Hooks only register things, so are sync."
            )
        if not hasattr(Hooks, hook) and not options.get("optionalhook"):
            known = [known for known in vars(Hooks) if known.startswith("register_")]
            raise UsageError(f"There is no hook {hook!r}. {suggest(hook, known)}")
    manager.register(plugin, name)
