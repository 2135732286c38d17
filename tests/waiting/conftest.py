import pytest

from agentkit import MemoryStore
from agentkit.testing import FakeClock
from tests.redis_server import redis_url, shared_redis

__all__ = ["redis_url", "shared_redis"]


@pytest.fixture
def anyio_backend():
    """The simulator, and the tests that have a jumping clock, cover trio."""
    return "asyncio"


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def store_url(request, tmp_path):
    """The URL of an empty store of each kind."""
    if request.param == "memory":
        return "memory://"
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def shared_store(store_url):
    """A value for `store=` that several runtimes can share."""
    return MemoryStore() if store_url == "memory://" else store_url


@pytest.fixture
def clock():
    with FakeClock() as clock:
        yield clock
