"""The arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from agentkit import DataError, UsageError
from agentkit._cli._terminal import shorten
from agentkit.plugin import from_json

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}

Store = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="AGENTKIT_STORE",
        help="Use this store for runs, such as sqlite:///agents.db.",
    ),
]
Bus = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="AGENTKIT_BUS",
        help="Connect agents through this bus, such as redis://localhost:6379.",
    ),
]
Traces = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="AGENTKIT_TRACES", help="Record traces in this file."),
]
Grace = Annotated[
    float,
    typer.Option(
        min=0,
        metavar="SECONDS",
        help="When the command is stopped, give running tools this long to finish.",
    ),
]
User = Annotated[
    str | None, typer.Option(metavar="ID", help="Run on behalf of the user with this id.")
]
Tenant = Annotated[
    str | None, typer.Option(metavar="ID", help="Run on behalf of the tenant with this id.")
]
Session = Annotated[
    str | None, typer.Option(metavar="ID", help="Start or continue the conversation with this id.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on each line.")]
Agent = Annotated[
    str | None, typer.Option(metavar="NAME", help="List only the runs of this agent.")
]
Limit = Annotated[
    int, typer.Option(min=0, metavar="N", help="List at most this many runs. Use 0 for all.")
]


def parse_json_object(text: str | None, option: str) -> dict[str, Any] | None:
    """Parse the value of `option` as a JSON object, or raise `UsageError`."""
    if text is None:
        return None
    try:
        value = from_json(text)
    except DataError as error:
        raise UsageError(f"{option}: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(
            f'{option} takes a JSON object, such as \'{{"order": "A7"}}\', but got {shorten(text)}.'
        )
    return value


def parse_age(text: str) -> float:
    """Return an age such as `30d` in seconds.

    The unit is required, because a wrong guess could erase too much.
    """
    if (found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text)) is None:
        raise UsageError(f"{text!r} is not an age. Write one such as 90s, 15m, 12h or 30d.")
    return float(found[1]) * _SECONDS_PER_UNIT[found[2]]
