"""The user's program: the agents in a file or module, and the runtime that they run on."""

import importlib
import importlib.util
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from agentkit import BaseAgent, MemoryBus, Runtime, TraceStore, UsageError
from agentkit._cli._terminal import explain
from agentkit.plugin import suggest


@dataclass(slots=True)
class Program:
    runtime: Runtime
    chosen: list[BaseAgent[Any]]
    """The agents that the command line names, or else all."""
    agents: list[BaseAgent[Any]]

    @property
    def agent(self) -> BaseAgent[Any]:
        """The one that gets the tasks: the first that was named, or the only one."""
        return self.chosen[0]

    async def start(self) -> None:
        """On a private bus nobody else can host a coordinator's workers, so every agent starts."""
        wanted = self.agents if isinstance(self.runtime.bus, MemoryBus) else self.chosen
        stand_in = type(self.runtime.remote("any"))
        await self.runtime.start(*(a for a in wanted if not isinstance(a, stand_in)))


def load(
    target: str, *, store: str | None, bus: str | None, traces: Path | None, one: bool = False
) -> Program:
    """`target` is `FILE.py[:NAME,...]` or `MODULE[:NAME,...]`. With `one`, it must say which."""
    source, colon, names = target.rpartition(":")
    if not colon or names.endswith(".py"):  # the colon may be a drive letter's
        source, names = target, ""
    variables = vars(_import(source))
    found = [a for name, value in variables.items() if name[:1] != "_" for a in _agents_in(value)]
    chosen = [a for name in names.split(",") if name for a in _pick(name, variables, found, source)]
    agents = list({id(agent): agent for agent in (*found, *chosen)}.values())
    if not agents:
        raise UsageError(f"{source} has no agent. Assign one to a variable at its top level.")
    if one and not chosen and len(agents) > 1:
        known = ", ".join(_names(variables))
        raise UsageError(f"{source} has several agents ({known}). Name one: {source}:AGENT")
    runtime = next((value for value in variables.values() if isinstance(value, Runtime)), None)
    if runtime is not None and (store or bus):
        raise UsageError(
            f"{source} makes its own Runtime, so it takes no --store or --bus (nor AGENTKIT_STORE "
            "or AGENTKIT_BUS). Set them there."
        )
    record_traces(traces)
    return Program(runtime or new_runtime(store, bus), chosen or agents, agents)


def new_runtime(store: str | None, bus: str | None) -> Runtime:
    return Runtime(store=store or "memory://", bus=bus or "memory://")


def record_traces(path: Path | None) -> None:
    """Join the provider that the user's program set, if it set one."""
    if path is None:
        return
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(TraceStore(path))
    else:
        trace.set_tracer_provider(TraceStore(path).tracer_provider())


def _agents_in(value: object) -> list[BaseAgent[Any]]:
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, BaseAgent)]


def _names(variables: dict[str, Any]) -> list[str]:
    return [name for name, value in variables.items() if _agents_in(value)]


def _pick(
    name: str, variables: dict[str, Any], found: list[BaseAgent[Any]], source: str
) -> list[BaseAgent[Any]]:
    if agents := _agents_in(variables.get(name)) or [a for a in found if a.name == name]:
        return agents
    if name in variables:
        kind = type(variables[name]).__name__
        raise UsageError(
            f"{name!r} in {source} is a {kind}, not an agent. "
            "Name an instance of an agent, such as FunctionAgent(function)."
        )
    raise UsageError(f"{source} has no agent {name!r}. {suggest(name, _names(variables))}")


def _import(source: str) -> ModuleType:
    path = Path(source).resolve()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise UsageError(f"There is no file {source}.")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is neither a .py file nor a module. Write FILE.py:AGENT.")
    sys.path.insert(0, str(path.parent) if is_file else os.getcwd())
    try:
        return _execute(path) if is_file else importlib.import_module(source)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UsageError(f"Cannot load {source}{''.join(own[-1:])}: {explain(error)}") from error


def _execute(path: Path) -> ModuleType:
    # Stored errors name their class's module, so the name is the one that an import would give.
    name = path.stem + "_" * (path.stem in sys.modules)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
