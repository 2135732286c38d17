"""Registers the URL schemes `redis://` and `rediss://`."""

from collections.abc import Callable

from agentkit import Bus, Store
from agentkit.plugin import hookimpl
from agentkit_redis._bus import RedisBus
from agentkit_redis._store import RedisStore


@hookimpl
def register_stores() -> dict[str, Callable[[str], Store]]:
    return {"redis": RedisStore, "rediss": RedisStore}


@hookimpl
def register_buses() -> dict[str, Callable[[str], Bus]]:
    return {"redis": RedisBus, "rediss": RedisBus}
