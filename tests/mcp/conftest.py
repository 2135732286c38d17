import pytest

from tests.cli.conftest import cli, launcher, stored

__all__ = ["cli", "launcher", "stored"]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"
