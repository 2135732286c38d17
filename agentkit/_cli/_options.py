"""The arguments and options that several commands share."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from agentkit import DataError, UsageError
from agentkit._cli._terminal import shorten
from agentkit.plugin import from_json

_AGE = re.compile(r"(\d+(?:\.\d+)?)([smhd])")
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
UserFilter = Annotated[
    str | None, typer.Option("--user", metavar="ID", help="Include only this user.")
]
TenantFilter = Annotated[
    str | None, typer.Option("--tenant", metavar="ID", help="Include only this tenant.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on each line.")]
Agent = Annotated[
    str | None, typer.Option(metavar="NAME", help="List only the runs of this agent.")
]
Limit = Annotated[
    int, typer.Option(min=0, metavar="N", help="List at most this many runs. Use 0 for all.")
]


def parse_json(text: str, argument: str) -> Any:
    """Parse the value of `argument` as JSON, or raise `UsageError`."""
    try:
        return from_json(text)
    except DataError as error:
        raise UsageError(
            f"Cannot read {argument} {shorten(text)!r}. {error}. "
            "A JSON string needs double quotes inside the shell's quotes, as in '\"paid\"'."
        ) from None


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
    if (found := _AGE.fullmatch(text)) is None:
        raise UsageError(f"{text!r} is not an age. Write one such as 90s, 15m, 12h or 30d.")
    return float(found[1]) * _SECONDS_PER_UNIT[found[2]]


def format_age(seconds: float) -> str:
    """Write a duration as `parse_age` reads it, in the largest unit that divides it."""
    for unit, size in reversed(_SECONDS_PER_UNIT.items()):
        if seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds}s"


def parse_moment(text: str | None, option: str) -> float | None:
    """Return an age, a date in UTC or a time with an offset, in seconds since the epoch."""
    if text is None:
        return None
    if _AGE.fullmatch(text):
        return time.time() - parse_age(text)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            moment = moment.replace(tzinfo=UTC)
        if moment.tzinfo is not None:
            return moment.timestamp()
    raise UsageError(
        f"{option} takes an age such as 30d, a date such as 2026-03-01, or a time with its offset "
        f"such as 2026-03-01T09:00+01:00, but got {shorten(text)!r}."
    )
