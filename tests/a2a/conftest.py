import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"  # neither uvicorn nor the SDK runs on anything else
