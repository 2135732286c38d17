"""The `agentkit` command. It uses the kernel as any program would, by its public names."""

import sys

from agentkit import MissingExtra
from agentkit.plugin import require


def main() -> None:
    try:
        for module in ("typer", "rich"):
            require(module, extra="cli")
    except MissingExtra as error:
        sys.exit(f"error: {error}")
    from agentkit._cli._app import dispatch

    sys.exit(dispatch())
