"""The arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from agentkit import DataError, UsageError
from agentkit.plugin import from_json

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

Store = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="AGENTKIT_STORE", help="Where runs are kept: sqlite:///agents.db."
    ),
]
Bus = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="AGENTKIT_BUS", help="Where agents meet: redis://localhost:6379."
    ),
]
Traces = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="AGENTKIT_TRACES", help="Record traces in this file."),
]
Grace = Annotated[
    float,
    typer.Option(
        min=0, metavar="SECONDS", help="After Ctrl-C, how long tools that have begun may go on."
    ),
]
User = Annotated[str | None, typer.Option(metavar="ID", help="The user for whom the agent acts.")]
Tenant = Annotated[str | None, typer.Option(metavar="ID", help="That user's tenant.")]
Session = Annotated[str | None, typer.Option(metavar="ID", help="The session to go on with.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, an object on each line.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs of this agent.")]
Limit = Annotated[int, typer.Option(min=0, metavar="N", help="How many runs to list; 0 for all.")]


def json_object(text: str | None, option: str) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = from_json(text)
    except DataError as error:
        raise UsageError(f"{option}: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(f'{option} takes a JSON object, such as \'{{"order": "A7"}}\'.')
    return value


def age(text: str) -> float:
    """Seconds. The unit is required, since a wrong guess would erase too much."""
    if (found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text)) is None:
        raise UsageError(f"{text!r} is not an age. Write one such as 90s, 15m, 12h or 30d.")
    return float(found[1]) * _SECONDS[found[2]]
