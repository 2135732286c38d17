"""Registers the URL schemes `postgresql://` and `postgres://`, and the `postgres` command."""

from collections.abc import Callable
from typing import Any

from agentkit import Bus, Store
from agentkit.plugin import hookimpl
from agentkit_postgres._bus import PostgresBus
from agentkit_postgres._store import PostgresStore


@hookimpl
def register_stores() -> dict[str, Callable[[str], Store]]:
    return {"postgresql": PostgresStore, "postgres": PostgresStore}


@hookimpl
def register_buses() -> dict[str, Callable[[str], Bus]]:
    return {"postgresql": PostgresBus, "postgres": PostgresBus}


@hookimpl
def register_commands(app: Any) -> None:
    from agentkit_postgres._command import postgres

    app.add_typer(postgres, name="postgres")
