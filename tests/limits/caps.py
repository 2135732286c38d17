"""A pytest plugin that caps the memory and the CPU time of each test. See `test_limits.py`."""

import resource
import time
from pathlib import Path

import pytest

EXTRA_MEMORY = 768 * 2**20
CPU_SECONDS = 30


def pytest_configure(config):
    config.addinivalue_line("markers", "limit(*rows): the rows of the table that a test covers")


@pytest.fixture(autouse=True)
def capped():
    """Allow a test this much more than the process has used so far. Past the time, it is killed."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    caps = {
        resource.RLIMIT_AS: in_use + EXTRA_MEMORY,
        resource.RLIMIT_CPU: int(time.process_time()) + CPU_SECONDS,
        resource.RLIMIT_CORE: 0,
    }
    before = {kind: resource.getrlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        resource.setrlimit(kind, (cap, before[kind][1]))
    yield
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)
