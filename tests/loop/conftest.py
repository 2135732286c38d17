import pytest

from agentkit import Runtime


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def reopened(tmp_path):
    """`async with reopened() as runtime`: another life of one SQLite file."""
    return lambda: Runtime(store=f"sqlite:///{tmp_path}/agents.db?synchronous=normal")
