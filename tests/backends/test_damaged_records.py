"""Every store names a record that it cannot decode, and lets it be replaced or deleted."""

from contextlib import aclosing

import pytest

from agentkit import Append, Delete, MemoryStore, Put, SQLiteStore, StoreError
from agentkit_postgres import PostgresStore
from agentkit_redis import RedisStore

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
async def store(request, tmp_path, redis_url, postgres_url):
    stores = {
        "memory": MemoryStore,
        "sqlite": lambda: SQLiteStore(tmp_path / "agents.db", synchronous="normal"),
        "redis": lambda: RedisStore(redis_url),
        "postgres": lambda: PostgresStore(postgres_url),
    }
    async with aclosing(stores[request.param]()) as store:
        yield store


async def damaged_key(call):
    with pytest.raises(StoreError, match="is damaged") as raised:
        await call
    assert repr(raised.value.key) in str(raised.value)
    return raised.value.key


@pytest.mark.parametrize("data", [b'{"a":', b"", b"1,2", b"\xff\xfe", b"x is how zlib begins"])
async def test_a_damaged_record_is_named_and_can_be_replaced(store, data):
    writes = [Put("t/c", 1), Put("t/b", 1), Append("t/b", [1])]
    writes[0].data, writes[1].data, writes[2].data = data, data, [b"1", data]
    await store.commit([Put("t/a", 1), Put("t/d", 1), *writes])

    assert await damaged_key(store.get("t/c")) == "t/c"
    assert await damaged_key(store.read("t/b")) == "t/b"
    assert await damaged_key(store.list("t/")) == "t/b"
    assert await damaged_key(store.list("t/", after="t/b")) == "t/c"
    assert [entry.key for entry in await store.list("t/", limit=1)] == ["t/a"]

    await store.commit([Delete("t/b"), Put("t/c", 2)])
    assert [entry.value for entry in await store.list("t/")] == [1, 2, 1]
    assert await store.read("t/b") == []
