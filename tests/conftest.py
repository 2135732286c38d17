import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentkit import Runtime


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["memory", "sqlite"])
def store_url(request, tmp_path):
    """A store of each kind that needs no server."""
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
