"""The `agentkit` command."""

import sys

from agentkit import MissingExtra
from agentkit.plugin import require


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    try:
        for module in ("typer", "rich"):
            require(module, extra="cli")
    except MissingExtra as error:
        sys.exit(f"error: {error}")
    from agentkit._cli._app import dispatch

    sys.exit(dispatch())
