"""The command line, put together from every plugin's commands and the built-in ones."""

import sys
from typing import Annotated

import typer

from agentkit import Runtime
from agentkit._cli import _commands, _terminal
from agentkit._cli._plugins import hooks_of


def dispatch() -> int:
    """Carry out the command in `sys.argv`, and return its exit code."""
    _terminal.prepare()
    try:
        code = _assemble()(sys.argv[1:] or ["--help"], "agentkit", standalone_mode=False)
    except Exception as error:
        return _terminal.report(error)
    except KeyboardInterrupt:
        return _terminal.INTERRUPTED
    return code if type(code) is int else 0


def _assemble() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_common)
    # The built-in commands come last, so that no plugin can replace one.
    for name, plugin in [*Runtime().plugins().items(), ("cli", _commands)]:
        if isinstance(plugin, str):
            continue
        try:
            hooks_of(plugin).register_commands(app=app)
        except Exception as error:
            _terminal.note(f"warning: The commands of plugin {name!r} were not loaded: {error}")
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        _terminal.say(f"agentkit {version('agentkit-platform')}")
        raise typer.Exit


def _common(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show tracebacks and the whole log.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run agents, talk to them, serve them, answer their questions and read their traces."""
    _terminal.show_log(verbose=verbose)
