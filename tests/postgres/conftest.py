import pytest

from agentkit import FunctionAgent, Message, Runtime
from tests.postgres_server import PostgresServer


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package")
def own_server():
    """A server that these tests may kill, restart and reconfigure, as long as they restore it."""
    with PostgresServer(shared_preload_libraries="pg_stat_statements") as server:
        server.sql("CREATE EXTENSION pg_stat_statements")
        yield server


def schema_of(url):
    return url.partition("schema=")[2].partition("&")[0]


def note(content):
    return Message("inform", content=content)


async def round_trip(url):
    """Use the URL as a store and as a bus, and return "hello"."""
    async with Runtime(store=url, bus=url) as runtime:
        await runtime.start(FunctionAgent(lambda prompt: prompt, name="echo"))
        return (await runtime.remote("echo").run("hello")).unwrap()
