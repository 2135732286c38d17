import os

import pytest

from agentkit import tool
from agentkit_loop import LoopAgent
from tests.models.server import Provider
from tests.models.wires import WIRES


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """No test may pick up a real key, address or proxy."""
    for name in list(os.environ):
        if (
            name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY", "_ENDPOINT"))
            or "OLLAMA" in name
        ):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with Provider() as provider:
        yield provider


@pytest.fixture(params=WIRES)
def wire(request):
    return WIRES[request.param]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def model(wire, server):
    return wire.model("m", base_url=server.url, api_key="sk-not-a-real-key")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def loop(ran):
    """Makes an agent with one tool, whose calls are noted in `ran`."""

    @tool
    async def count(bins: list[int] | None = None, note: str = "") -> str:
        """Count stock."""
        ran.append((bins, note))
        return f"counted {note}"

    def make(model, **options):
        return LoopAgent("clerk", model=model, tools=[count], builtins=False, **options)

    return make


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which are noted and skipped."""
    import anyio

    noted, sleep = [], anyio.sleep

    async def skip(seconds):
        noted.append(seconds)
        await sleep(0)

    monkeypatch.setattr(anyio, "sleep", skip)
    return noted
