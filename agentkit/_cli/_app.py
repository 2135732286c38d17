"""Builds the command line from the built-in commands and those of the plugins."""

import sys
from typing import Annotated

import typer

from agentkit import Runtime
from agentkit._cli import _commands, _terminal
from agentkit._cli._plugins import hooks_of


def dispatch() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    _terminal.set_result_stream(sys.stdout)
    try:
        code = _assemble()(sys.argv[1:] or ["--help"], "agentkit", standalone_mode=False)
    except Exception as error:
        return _terminal.report_error(error)
    except KeyboardInterrupt:
        return _terminal.EXIT_INTERRUPTED
    return code if type(code) is int else 0


def _assemble() -> typer.Typer:
    """Return the application with all commands. A broken plugin causes only a warning."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_global_options)
    # The built-in commands come last, so that no plugin can replace one.
    for name, plugin in [*Runtime().plugins().items(), ("cli", _commands)]:
        if isinstance(plugin, str):  # The plugin could not be imported, and this is its error.
            continue
        try:
            hooks_of(plugin).register_commands(app=app)
        except Exception as error:
            _terminal.print_note(f"warning: Cannot load the commands of plugin {name!r}: {error}")
    return app


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        _terminal.print_result(f"agentkit {version('agentkit-platform')}")
        raise typer.Exit


def _global_options(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show tracebacks and debug messages.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run agents, talk to them, serve them, answer their questions and read their traces."""
    _terminal.configure_logging(verbose=verbose)
