import pytest

from tests.cli.conftest import cli, stored

__all__ = ["cli", "stored"]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"
