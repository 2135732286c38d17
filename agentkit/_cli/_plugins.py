"""`agentkit plugins`."""

from typing import Any

import pluggy
import typer

from agentkit import Runtime
from agentkit._cli import _options as option
from agentkit._cli._terminal import explain, say_json, table
from agentkit.plugin import Hooks

_NAMED = ("agent_types", "models", "embedders", "stores", "buses", "servers")
# These make objects, which may be slow or have effects, so they are not called just for a list.
_ON_REQUEST = ("tools", "middleware", "observers")


def plugins(as_json: option.Json = False) -> None:
    """List the installed plugins, and what each one registers."""
    found = [_describe(name, plugin) for name, plugin in sorted(Runtime().plugins().items())]
    if as_json:
        for plugin in found:
            say_json(plugin)
        return
    table(("PLUGIN", "REGISTERS"), ((plugin["name"], _summary(plugin)) for plugin in found))


def hooks_of(plugin: object) -> pluggy.HookRelay:
    """One plugin's hooks alone, so that its failure is no other's."""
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
        return {"name": name, "registers": {}, "error": explain(error)}


def _registered(hooks: pluggy.HookRelay) -> dict[str, list[str]]:
    found = {kind: sorted(*getattr(hooks, f"register_{kind}")() or [()]) for kind in _NAMED}
    hooks.register_commands(app=(app := typer.Typer()))
    found["commands"] = sorted(typer.main.get_group(app).commands)
    found["on_request"] = [
        k for k in _ON_REQUEST if getattr(hooks, f"register_{k}").get_hookimpls()
    ]
    return {kind: names for kind, names in found.items() if names}


def _summary(plugin: dict[str, Any]) -> str:
    if plugin["error"] is not None:
        return f"broken: {plugin['error']}"
    kinds = plugin["registers"].items()
    return "; ".join(f"{kind.replace('_', ' ')}: {', '.join(names)}" for kind, names in kinds)
