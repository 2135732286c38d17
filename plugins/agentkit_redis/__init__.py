"""A store and a bus on Redis or Valkey.

Use them with `Runtime(store="redis://host", bus="redis://host")`.
"""

from agentkit_redis._bus import RedisBus
from agentkit_redis._store import RedisStore

__all__ = ["RedisBus", "RedisStore"]
