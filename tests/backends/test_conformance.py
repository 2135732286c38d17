from contextlib import aclosing

import pytest

from agentkit import MemoryBus, MemoryStore, SQLiteStore
from agentkit.testing import BusConformance, StoreConformance
from agentkit_postgres import PostgresBus, PostgresStore
from agentkit_redis import RedisBus, RedisStore

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class TestMemoryStore(StoreConformance):
    @pytest.fixture
    def store(self):
        return MemoryStore()


class TestSQLiteStore(StoreConformance):
    @pytest.fixture
    async def store(self, tmp_path):
        async with aclosing(SQLiteStore(tmp_path / "agents.db", synchronous="normal")) as store:
            yield store


@on_asyncio
class TestRedisStore(StoreConformance):
    @pytest.fixture
    async def store(self, redis_url):
        async with aclosing(RedisStore(redis_url)) as store:
            yield store


@pytest.fixture(params=["postgres_url", "pgbouncer_url"])
def direct_or_pooled_url(request):
    return request.getfixturevalue(request.param)


@on_asyncio
class TestPostgresStore(StoreConformance):
    @pytest.fixture
    async def store(self, direct_or_pooled_url):
        async with aclosing(PostgresStore(direct_or_pooled_url)) as store:
            yield store


def patience(request):
    """Short only where the reader never reads, so that a slow machine fails nothing."""
    return 0.1 if "stalled" in request.node.name else 30


class TestMemoryBus(BusConformance):
    @pytest.fixture
    def bus(self, request):
        return MemoryBus(patience=patience(request))


@on_asyncio
class TestRedisBus(BusConformance):
    @pytest.fixture
    async def bus(self, request, redis_url):
        async with aclosing(RedisBus(f"{redis_url}&patience={patience(request)}")) as bus:
            yield bus


@on_asyncio
class TestPostgresBus(BusConformance):
    @pytest.fixture
    async def bus(self, request, direct_or_pooled_url):
        url = f"{direct_or_pooled_url}&patience={patience(request)}"
        async with aclosing(PostgresBus(url)) as bus:
            yield bus
