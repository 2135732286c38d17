import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from tests.redis_server import redis_server, redis_url, shared_redis

__all__ = ["redis_server", "redis_url", "shared_redis"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def until(condition):
    """Wait for an async function to return something true, and return that."""
    with anyio.fail_after(50):
        while not (value := await condition()):
            await anyio.sleep(0.01)
    return value


class Hosts:
    """Child processes that each run host.py."""

    def __init__(self, folder):
        self.traces = folder / "traces.db"
        self.children = []

    def start(self, url, count=1):
        command = [sys.executable, Path(__file__).with_name("host.py"), url, self.traces]
        new = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
        self.children += new
        for child in new:
            assert child.stdout.readline() == b"ready\n"
        return {child.pid: child for child in new}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self.children:
            child.kill()
            child.communicate()


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path) as hosts:
        yield hosts
