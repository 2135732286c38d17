"""The command `agentkit postgres sql`."""

from typing import Annotated

import typer

from agentkit_postgres._schema import schema_sql
from agentkit_postgres._url import DEFAULT_SCHEMA

postgres = typer.Typer(help="Set up a PostgreSQL database.", no_args_is_help=True)


@postgres.command()
def sql(
    schema: Annotated[
        str, typer.Option(metavar="NAME", help="The schema to create, as in the URL's ?schema=.")
    ] = DEFAULT_SCHEMA,
    user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Grant this database user the right to use the tables."),
    ] = None,
) -> None:
    """Print the SQL that creates the tables, for an administrator to run.

    You need this only if the application's database user may not create tables.
    """
    typer.echo(schema_sql(schema, user=user), nl=False)
