"""The `agentkit serve` command."""

import os
import secrets
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

from agentkit import MemoryBus, Result, TraceStore, UsageError
from agentkit._agents._runtime import resumer_of
from agentkit._cli import _options as option
from agentkit._cli._process import CommandProcess
from agentkit._cli._program import Program, load_program
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import print_note
from agentkit.plugin import require


def serve(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py[:AGENT,...]", help="The agents to serve. The default is all of them."
        ),
    ],
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Offer the agents over HTTP, to clients that have the token in AGENTKIT_TOKEN.",
        ),
    ] = None,
    mcp: Annotated[bool, typer.Option("--mcp", help="Offer the agents as MCP tools.")] = False,
    protocol: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Offer the agents over this protocol, which a plugin provides."
        ),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Listen on this address instead of standard input and output."
        ),
    ] = None,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
    grace: option.Grace = 2,
) -> None:
    """Host agents on a bus, or offer them over HTTP or MCP, until the command is stopped."""
    if mcp and protocol:
        raise UsageError("Give either --mcp or --protocol, but not both.")
    if http is not None and (mcp or protocol or address):
        raise UsageError("--http cannot be combined with --mcp, --protocol or --address.")
    protocol = "mcp" if mcp else protocol
    if protocol == "mcp":
        require("mcp", extra="mcp")
    if address and not protocol:
        raise UsageError("--address is for --mcp or --protocol. For a bus, give --bus URL.")
    uses_stdio = bool(protocol) and not address

    with CommandProcess(is_server=True, stdout_is_protocol=uses_stdio) as process:
        # Standard output may belong to the protocol, so redirect it until the agents have started.
        redirection = ExitStack()
        redirection.enter_context(redirect_stdout(sys.stderr))
        program = load_program(target, store=store, bus=bus, traces=traces)
        if program.runtime.durable:
            # This is `auto_recover=True`, also for a runtime that the program has made itself.
            resumer_of(program.runtime).recover_automatically(on_result=_report_resumed)

        async def work(shutdown: GracefulShutdown) -> int:
            with redirection:
                await program.start()
            if http is not None:
                await _serve_http(program, http, shutdown, traces)
            else:
                await _serve_program(program, protocol, address)
            return 0

        process.run(program.runtime, work, grace=grace)


async def _serve_http(
    program: Program, address: str, shutdown: GracefulShutdown, traces: Path | None
) -> None:
    """Serve until a shutdown is requested, so that no work arrives while tools are finishing."""
    given = os.environ.get("AGENTKIT_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(32)

    def announce(url: str) -> None:
        print_note(f"Serving {', '.join(agent.name for agent in program.chosen)} on {url}")
        if not given:
            print_note(f"Token: {token}")
        print_note(f"Console: {url}/console" + ("" if given else f"#token={token}"))

    with shutdown.until_requested():
        await program.runtime.serve(
            "http",
            address=address,
            agents=program.chosen,
            token=token,
            on_listening=announce,
            traces=TraceStore(traces) if traces else None,
        )


async def _serve_program(program: Program, protocol: str | None, address: str | None) -> None:
    runtime, names = program.runtime, ", ".join(agent.name for agent in program.chosen)
    if protocol:
        print_note(f"Serving {names} over {protocol} on {address or 'standard input and output'}.")
    elif isinstance(runtime.bus, MemoryBus):
        print_note(
            f"Serving {names}. No other process can reach them without --bus, --http or --mcp."
        )
    else:
        print_note(f"Serving {names} on the bus.")
    if protocol:
        await runtime.serve(protocol, address=address, agents=program.chosen)
    else:
        await anyio.sleep_forever()


def _report_resumed(result: Result[Any]) -> None:
    print_note(f"Recovered run {result.run_id}: {result.status}.")
