import tempfile

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentkit import Runtime
from tests.entry_points import add_missing_entry_points
from tests.manual_runner import blocks_for
from tests.postgres_server import pgbouncer_url, postgres_url, shared_pgbouncer, shared_postgres

__all__ = ["pgbouncer_url", "postgres_url", "shared_pgbouncer", "shared_postgres"]


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    add_missing_entry_points(folder.name)


def pytest_collection_modifyitems(config, items):
    """Leave out the combinations of `store_url` on PostgreSQL with trio, which asyncpg lacks."""

    def is_possible(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        backend = parameters.get("anyio_backend", "asyncio")
        name = backend if isinstance(backend, str) else backend[0]
        return parameters.get("store_url") != "postgres" or name == "asyncio"

    config.hook.pytest_deselected(items=[item for item in items if not is_possible(item)])
    items[:] = filter(is_possible, items)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store_url(request, tmp_path):
    """The URL of an empty store, in memory, in SQLite and in PostgreSQL."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    if request.param == "memory":
        return "memory://"
    return f"sqlite:///{tmp_path}/agents.db?synchronous=normal"


@pytest.fixture
async def runtime(store_url):
    async with Runtime(store=store_url) as runtime:
        yield runtime


@pytest.fixture
def spans():
    """`spans.provider` goes to `Runtime(tracer_provider=)`; `spans()` lists the ended spans."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def finished():
        return list(exporter.get_finished_spans())

    finished.provider = provider
    return finished


@pytest.fixture
def blocks(request):
    """The manual's blocks that name this test. Unpack them, so that an extra one fails the test."""
    return blocks_for(request.node.originalname)


@pytest.fixture(autouse=True)
def no_threads_on_a_jumping_clock(request, monkeypatch):
    """The clock does not wait for a thread, so a test that used one would fail now and then."""

    async def refuse(*args, **options):
        pytest.fail("A test on a jumping clock used a thread. Make its functions async.")

    if "jumping" in request.node.name.partition("[")[2]:
        monkeypatch.setattr("anyio.to_thread.run_sync", refuse)
