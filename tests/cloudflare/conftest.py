import os

import anyio
import pytest

from agentkit_cloudflare import KVStore, _limits
from tests.cloudflare.server import KV, TOKEN


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def kv(monkeypatch):
    """The server, which is also the environment's. Stores wait on its clock, and break no limit."""

    async def sleep(seconds):
        server.now += seconds
        await anyio.sleep(0)

    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    with KV() as server:
        monkeypatch.setenv("CLOUDFLARE_BASE_URL", server.url)
        monkeypatch.setenv("CLOUDFLARE_API_TOKEN", TOKEN)
        monkeypatch.setattr(_limits, "monotonic", lambda: server.now)
        monkeypatch.setattr(_limits, "sleep", sleep)
        yield server
    assert server.breaches == []


@pytest.fixture
async def connect(kv):
    """Each store that it makes stands for another process."""
    stores = []

    def connect(namespace="ns", **options):
        stores.append(KVStore("acc", namespace, base_url=kv.url, **{"api_token": TOKEN, **options}))
        return stores[-1]

    yield connect
    for store in stores:
        await store.aclose()


@pytest.fixture
def store(connect):
    return connect()
