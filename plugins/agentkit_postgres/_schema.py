"""Creates the schema that holds the store and the bus, and checks its format."""

from importlib.resources import files
from typing import TYPE_CHECKING

from agentkit import UsageError
from agentkit_postgres._url import DEFAULT_SCHEMA, check_schema_name

if TYPE_CHECKING:
    from asyncpg import Connection

FORMAT = 1
"""The version of the tables and functions. A release that changes them must raise it."""

# Every query in a function goes through an index. Without these settings, a connection would keep
# the full scans that it planned while the tables were still small.
_FUNCTION_SETTINGS = (
    "SET search_path FROM CURRENT SET enable_seqscan = off SET enable_bitmapscan = off\n"
    "SET plan_cache_mode = force_generic_plan SET jit = off"
)
_FIND_SCHEMA = """
    SELECT EXISTS (
        SELECT FROM pg_catalog.pg_class WHERE relnamespace = n.oid AND relname = 'agentkit_format'
    ) FROM pg_catalog.pg_namespace n WHERE nspname = $1
"""


class UnusableSchema(Exception):
    """The schema cannot be created, or this release must not use it."""


def schema_sql(schema: str = DEFAULT_SCHEMA, *, user: str | None = None) -> str:
    """Return the SQL that creates the tables, for an administrator to run.

    You need this only if the application's database user may not create tables. Otherwise the
    first use of the store or the bus creates them. `agentkit postgres sql` prints the same text.

    Args:
        schema: The schema to create. It must match the URL's `schema` option.
        user: The application's database user, which is granted the right to use the tables.

    Returns:
        A script that runs as one transaction.

    Raises:
        UsageError: The name of the schema or the user is not valid.
    """
    check_schema_name(schema)
    statements = [f'CREATE SCHEMA IF NOT EXISTS "{schema}";', _definitions(schema)]
    if user is not None:
        if not user or not user.isprintable():
            raise UsageError(f"user must be the name of a database user, but got {user!r}.")
        role = '"' + user.replace('"', '""') + '"'
        everything = f'IN SCHEMA "{schema}" TO {role};'
        statements += [
            f'GRANT USAGE ON SCHEMA "{schema}" TO {role};',
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES {everything}",
            f"GRANT USAGE, SELECT, UPDATE ON ALL SEQUENCES {everything}",
            f"GRANT EXECUTE ON ALL FUNCTIONS {everything}",
        ]
    return "\n".join(["BEGIN;", *statements, "COMMIT;", ""])


async def ensure_schema(connection: "Connection", schema: str) -> None:
    """Create the schema if it is missing. Raise `UnusableSchema` if that fails or it is too new."""
    if not await connection.fetchval(_FIND_SCHEMA, schema):
        await _create(connection, schema)
    version = await connection.fetchval(f'SELECT max(version) FROM "{schema}".agentkit_format')
    if version is None:
        raise UnusableSchema(
            f"the schema {schema!r} does not record its format. If it is being restored from a "
            "backup, wait until that has finished."
        )
    if version > FORMAT:
        raise UnusableSchema(
            f"the schema {schema!r} has format {version}, but this release of agentkit only reads "
            f"formats up to {FORMAT}. Upgrade agentkit."
        )


async def _create(connection: "Connection", schema: str) -> None:
    import asyncpg

    try:
        async with connection.transaction(isolation="read_committed"):
            # Processes that start together take turns, and all but the first find the work done.
            await connection.execute(
                "SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", f"agentkit schema {schema}"
            )
            has_tables = await connection.fetchval(_FIND_SCHEMA, schema)
            if has_tables is None:
                await connection.execute(f'CREATE SCHEMA "{schema}"')
            if not has_tables:
                await connection.execute(_definitions(schema))
    except asyncpg.InsufficientPrivilegeError as error:
        raise UnusableSchema(
            f"this user may not create the tables in the schema {schema!r} ({error.args[0]}). "
            "Ask an administrator to run the SQL that this command prints: "
            f"agentkit postgres sql --schema {schema} --user USER"
        ) from None
    except (asyncpg.DuplicateTableError, asyncpg.DuplicateFunctionError) as error:
        raise UnusableSchema(
            f"another program uses the schema {schema!r} ({error.args[0]}). "
            "Name another one with the URL's schema option."
        ) from None


def _definitions(schema: str) -> str:
    """Return the statements that fill an empty schema. They must run inside a transaction."""
    package = files("agentkit_postgres")
    scripts = [(package / name).read_text() for name in ("_common.sql", "_store.sql", "_bus.sql")]
    return "\n".join(
        [
            f'SET LOCAL search_path = "{schema}", pg_temp;\n',
            *(script.replace("/* settings */", _FUNCTION_SETTINGS) for script in scripts),
            f"INSERT INTO agentkit_format VALUES ({FORMAT});",
        ]
    )
