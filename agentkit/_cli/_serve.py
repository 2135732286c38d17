"""`agentkit serve`."""

import sys
from contextlib import ExitStack, redirect_stdout
from typing import Annotated

import anyio
import typer

from agentkit import AgentkitError, MemoryBus, Runtime, UsageError
from agentkit._cli import _options as option
from agentkit._cli._process import Brake, execute
from agentkit._cli._program import load
from agentkit._cli._terminal import explain, note

_RECOVER_EVERY = 3.0


def serve(
    target: Annotated[
        str, typer.Argument(metavar="FILE.py[:AGENT,...]", help="The agents; by default, all.")
    ],
    mcp: Annotated[bool, typer.Option("--mcp", help="Offer them as MCP tools.")] = False,
    protocol: Annotated[
        str | None, typer.Option(metavar="NAME", help="Offer them by a plugin's protocol.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Listen here, not on standard input and output."),
    ] = None,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
    grace: option.Grace = 2,
) -> None:
    """Host agents on a bus, or offer them over MCP, until stopped."""
    if mcp and protocol:
        raise UsageError("Give either --mcp or --protocol.")
    protocol = "mcp" if mcp else protocol
    if address and not protocol:
        raise UsageError("--address is for --mcp or --protocol. For a bus, give --bus URL.")
    # Standard output may belong to the protocol, so what agents print as they start goes aside.
    aside = ExitStack()
    aside.enter_context(redirect_stdout(sys.stderr))
    program = load(target, store=store, bus=bus, traces=traces)
    runtime = program.runtime

    async def work(_: Brake) -> int:
        with aside:
            await program.start()
        names = ", ".join(agent.name for agent in program.chosen)
        if protocol:
            note(f"Serving {names} over {protocol} on {address or 'standard input and output'}.")
        elif isinstance(runtime.bus, MemoryBus):
            note(f"Serving {names}. No other process can reach them without --bus or --mcp.")
        else:
            note(f"Serving {names} on the bus.")
        async with anyio.create_task_group() as tasks:
            if runtime.durable:
                tasks.start_soon(_keep_recovering, runtime)
            if protocol:
                await runtime.serve(protocol, address=address, agents=program.chosen)
            else:
                await anyio.sleep_forever()
            tasks.cancel_scope.cancel()
        return 0

    execute(runtime, work, grace=grace, stopped=lambda: 0)


async def _keep_recovering(runtime: Runtime) -> None:
    """Other processes die, and people answer, at any time. A long run holds up no later one."""

    async def recover() -> None:
        try:
            for result in await runtime.recover():
                note(f"Recovered run {result.run_id}: {result.status}.")
        except AgentkitError as error:
            note(f"warning: Runs were not recovered: {explain(error)}")

    async with anyio.create_task_group() as tasks:
        while True:
            tasks.start_soon(recover)
            await anyio.sleep(_RECOVER_EVERY)
