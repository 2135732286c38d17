import pytest

from agentkit import MemoryStore, Runtime
from agentkit.testing import FakeClock
from tests.redis_server import redis_url, shared_redis

__all__ = ["redis_url", "shared_redis"]


@pytest.fixture
def anyio_backend():
    """The simulator covers trio."""
    return "asyncio"


@pytest.fixture(autouse=True)
def impatient_replay(monkeypatch):
    """No agent here has concurrent code that a diverging replay would have to wait for."""
    monkeypatch.setattr("agentkit._runs._run.CATCH_UP_TIME", 0.05)


@pytest.fixture
def store():
    """A store that outlives its runtimes, as it outlives the processes of a deploy."""
    return MemoryStore()


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def store_url(request, tmp_path):
    if request.param == "memory":
        return "memory://"
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["private", "shared"])
async def runtime(request, store):
    """A private store writes less than any other, so both kinds are tested."""
    async with Runtime(store=store if request.param == "shared" else "memory://") as runtime:
        yield runtime


@pytest.fixture
def clock():
    with FakeClock() as clock:
        yield clock
