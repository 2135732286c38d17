import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn runs on nothing else
