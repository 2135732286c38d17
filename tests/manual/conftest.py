"""Fixtures for the manual's blocks that `tests/manual_runner.py` cannot run by itself."""

import pytest

from tests.manual.reader import Reader


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn, Playwright and the database clients run on nothing else.


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    reader.close()
