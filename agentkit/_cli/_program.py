"""Loads the user's program: the agents in a file or module, and the runtime that they run on."""

import ast
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from agentkit import BaseAgent, MemoryBus, Runtime, TraceStore, UsageError
from agentkit._cli._backends import has_same_runs, is_same_bus, is_same_store
from agentkit._cli._terminal import format_error
from agentkit._runs._agent import agent_state
from agentkit.plugin import digest, suggest


@dataclass(slots=True, kw_only=True)
class Program:
    """The agents that a command works with, and their runtime."""

    runtime: Runtime
    agents: list[BaseAgent[Any]]
    """Every agent that was found."""
    chosen: list[BaseAgent[Any]]
    """The agents that the command line names, or all of them if it names none."""
    source: str = ""
    """The file or module, as the command line names it."""
    code_digest: str | None = None
    """A digest of the source code, which ignores comments and layout."""
    expected_store: str | None = None
    """The URL from the command line, if the program makes its own runtime."""
    expected_bus: str | None = None
    """The same for the bus."""

    @property
    def agent(self) -> BaseAgent[Any]:
        """The agent that gets the tasks: the first one that was named, or the only one."""
        return self.chosen[0]

    def fingerprint(self) -> str:
        """Return a digest that changes with the program's code or any agent's configuration."""
        return digest([self.code_digest, sorted(agent.snapshot_id for agent in self.agents)])

    async def start(self) -> None:
        """Start the agents on the runtime, which must be open.

        Raises:
            UsageError: The command line names another store or bus than the program's own.
        """
        if self.expected_store and not await is_same_store(self.runtime, self.expected_store):
            raise self._mismatch("store")
        if self.expected_bus and not await is_same_bus(self.runtime, self.expected_bus):
            raise self._mismatch("bus")
        # On the memory bus no other process can host a coordinator's workers, so all agents start.
        wanted = self.agents if isinstance(self.runtime.bus, MemoryBus) else self.chosen
        await self.runtime.start(*(agent for agent in wanted if not agent_state(agent).is_remote))

    async def check_store_by_reading(self) -> None:
        """Raise `UsageError` if the command line names another store. This writes nothing."""
        if self.expected_store and not await has_same_runs(self.runtime, self.expected_store):
            raise self._mismatch("store")

    def _mismatch(self, backend: str) -> UsageError:
        # The URL is not shown, because it may hold a password.
        return UsageError(
            f"{self.source} makes its own Runtime, and --{backend} or AGENTKIT_{backend.upper()} "
            f"names a different {backend}. Name the same {backend} in both places, or leave out "
            "the option and the variable."
        )


def load_program(
    target: str,
    *,
    store: str | None,
    bus: str | None,
    traces: Path | None,
    single_agent: bool = False,
) -> Program:
    """Import the user's program, and find its agents and its runtime.

    Args:
        target: `FILE.py[:NAME,...]` or `MODULE[:NAME,...]`.
        store: The URL of the store, if one was given.
        bus: The URL of the bus, if one was given.
        traces: The file in which to record traces, if any.
        single_agent: Require the target to name an agent if the program has several.

    Raises:
        UsageError: The program cannot be imported, or the target does not identify an agent.
    """
    source, colon, names = target.rpartition(":")
    if not colon or names.endswith(".py"):  # The colon may follow a Windows drive letter.
        source, names = target, ""
    module = _import_source(source)
    variables = vars(module)
    public_values = [value for name, value in variables.items() if not name.startswith("_")]
    found = [agent for value in public_values for agent in _agents_in(value)]
    chosen = [
        agent
        for name in filter(None, names.split(","))
        for agent in _agents_named(name, variables, found, source)
    ]
    agents = list({id(agent): agent for agent in (*found, *chosen)}.values())
    if not agents:
        raise UsageError(f"{source} has no agent. Assign one to a variable at its top level.")
    if single_agent and not chosen and len(agents) > 1:
        known = ", ".join(_agent_variables(variables))
        raise UsageError(f"{source} has several agents ({known}). Name one as {source}:AGENT.")
    own_runtime = next((value for value in variables.values() if isinstance(value, Runtime)), None)
    record_traces(traces)
    return Program(
        runtime=own_runtime or new_runtime(store, bus),
        agents=agents,
        chosen=chosen or agents,
        source=source,
        code_digest=_code_digest(module),
        expected_store=store if own_runtime else None,
        expected_bus=bus if own_runtime else None,
    )


def new_runtime(store: str | None, bus: str | None = None) -> Runtime:
    """Return a runtime on the given URLs. Each defaults to memory."""
    return Runtime(store=store or "memory://", bus=bus or "memory://")


def record_traces(path: Path | None) -> None:
    """Record traces in a file. If the program has set a tracer provider, it keeps working."""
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


def _agent_variables(variables: dict[str, Any]) -> list[str]:
    return [name for name, value in variables.items() if _agents_in(value)]


def _agents_named(
    name: str, variables: dict[str, Any], found: list[BaseAgent[Any]], source: str
) -> list[BaseAgent[Any]]:
    """Return the agents in the variable `name`, or else those that have this name."""
    if agents := _agents_in(variables.get(name)) or [a for a in found if a.name == name]:
        return agents
    if name in variables:
        kind = type(variables[name]).__name__
        raise UsageError(
            f"{name!r} in {source} is a {kind}, not an agent. "
            "Name an instance of an agent, such as FunctionAgent(function)."
        )
    hint = suggest(name, _agent_variables(variables))
    raise UsageError(f"{source} has no agent {name!r}. {hint}")


def _code_digest(module: ModuleType) -> str | None:
    try:
        return digest(ast.unparse(ast.parse(inspect.getsource(module))))
    except (OSError, RecursionError, SyntaxError, TypeError):  # The source is not available.
        return None


def _import_source(source: str) -> ModuleType:
    path = Path(source).resolve()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise UsageError(
            f"There is no file {source}. Check the path, which is relative to {Path.cwd()}."
        )
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is neither a .py file nor a module. Write FILE.py:AGENT.")
    sys.path.insert(0, str(path.parent) if is_file else os.getcwd())
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f" at line {line_numbers[-1]}" if line_numbers else ""
        raise UsageError(f"Cannot load {source}{place}: {format_error(error)}") from error


def _import_file(path: Path) -> ModuleType:
    # A stored error names the module of its class, so use the name that `import` would give.
    name = f"{path.stem}_" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
