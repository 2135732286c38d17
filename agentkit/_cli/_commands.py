"""Registers the built-in commands, through the same hook that plugins use."""

import typer

from agentkit._cli._chat import chat
from agentkit._cli._erase import erase
from agentkit._cli._plugins import plugins
from agentkit._cli._run import run
from agentkit._cli._runs import runs
from agentkit._cli._schedules import schedules
from agentkit._cli._serve import serve
from agentkit._cli._store import store
from agentkit._cli._trace import trace
from agentkit._cli._usage import usage
from agentkit.plugin import hookimpl


@hookimpl
def register_commands(app: typer.Typer) -> None:
    for command in (run, chat, serve, trace, usage, erase, plugins):
        app.command()(command)
    app.add_typer(runs, name="runs")
    app.add_typer(schedules, name="schedules")
    app.add_typer(store, name="store")
