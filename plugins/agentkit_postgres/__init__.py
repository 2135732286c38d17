"""A store and a bus on PostgreSQL.

Use them with `Runtime(store="postgresql://host/database", bus="postgresql://host/database")`.
"""

from agentkit_postgres._bus import PostgresBus
from agentkit_postgres._store import PostgresStore

__all__ = ["PostgresBus", "PostgresStore"]
