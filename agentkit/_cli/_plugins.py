"""The `agentkit plugins` command."""

from typing import Any

import pluggy
import typer

from agentkit import Runtime
from agentkit._cli import _options as option
from agentkit._cli._terminal import format_error, print_json, print_table
from agentkit.plugin import Hooks

_NAMED_KINDS = ("agent_types", "models", "embedders", "stores", "buses", "servers")
# These hooks create objects, which may be slow or have side effects, so a listing never calls them.
_ON_REQUEST_KINDS = ("tools", "middleware", "observers")


def plugins(as_json: option.Json = False) -> None:
    """List the installed plugins, and what each one registers."""
    found = [_describe(name, plugin) for name, plugin in sorted(Runtime().plugins().items())]
    if as_json:
        for plugin in found:
            print_json(plugin)
        return
    print_table(("PLUGIN", "REGISTERS"), ((plugin["name"], _summary(plugin)) for plugin in found))


def hooks_of(plugin: object) -> pluggy.HookRelay:
    """Return the hooks of one plugin alone, so that its errors do not affect the others."""
    manager = pluggy.PluginManager("agentkit")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    return manager.hook


def _describe(name: str, plugin: object) -> dict[str, Any]:
    if isinstance(plugin, str):
        return {"name": name, "registers": {}, "error": plugin}
    try:
        return {"name": name, "registers": _registered(hooks_of(plugin)), "error": None}
    except Exception as error:
        return {"name": name, "registers": {}, "error": format_error(error)}


def _registered(hooks: pluggy.HookRelay) -> dict[str, list[str]]:
    """Return the names that a plugin registers, by kind."""
    found = {
        kind: sorted(name for names in getattr(hooks, f"register_{kind}")() for name in names)
        for kind in _NAMED_KINDS
    }
    app = typer.Typer()
    hooks.register_commands(app=app)
    found["commands"] = sorted(typer.main.get_group(app).commands)
    found["on_request"] = [
        kind for kind in _ON_REQUEST_KINDS if getattr(hooks, f"register_{kind}").get_hookimpls()
    ]
    return {kind: names for kind, names in found.items() if names}


def _summary(plugin: dict[str, Any]) -> str:
    if plugin["error"] is not None:
        return f"broken: {plugin['error']}"
    kinds = plugin["registers"].items()
    return "; ".join(f"{kind.replace('_', ' ')}: {', '.join(names)}" for kind, names in kinds)
