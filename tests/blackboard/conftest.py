import pytest


@pytest.fixture
def anyio_backend():
    """Tests on the jumping clock, the crashes among them, cover trio."""
    return "asyncio"
