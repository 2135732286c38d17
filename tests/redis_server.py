"""A real redis-server on a free loopback port, for tests and benchmarks.

In a conftest.py: `from tests.redis_server import redis_server, redis_url, shared_redis`.
"""

import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def require_redis():
    """Skip the test if redis-server is missing, or fail it where skips are not allowed."""
    if shutil.which("redis-server") is None:
        reason = "redis-server is not installed (on Debian: apt-get install redis-server)"
        if os.environ.get("AGENTKIT_NO_SKIPS") == "1":
            pytest.fail(reason)
        pytest.skip(reason)


class RedisServer:
    """`with RedisServer(folder) as server`. Its methods block, so they suit any event loop.

    With `append_only`, every acknowledged write outlives `kill()`. `tls` is the paths of a
    certificate and its key. `options` are more arguments for redis-server.
    """

    def __init__(self, folder, *, append_only=False, tls=None, options=()):
        self.port = free_port()
        self.process = None
        self._folder = Path(folder)
        self._log = self._folder / "redis.log"
        self._tls = tls
        self._options = ["--appendonly", "yes", "--appendfsync", "always"] if append_only else []
        self._options += options

    @property
    def url(self):
        return f"{'rediss' if self._tls else 'redis'}://127.0.0.1:{self.port}/0"

    def __enter__(self):
        require_redis()
        self._folder.mkdir(parents=True, exist_ok=True)
        for _ in range(5):
            if self._launch():
                return self
            self.port = free_port()  # another process took it first
        raise RuntimeError(f"redis-server did not start:\n{self._log.read_text()}")

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        """SIGKILL."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    def start(self):
        """Start again after `kill()`, on the same port and files. It returns once ready."""
        for _ in range(50):
            if self._launch():
                return
            time.sleep(0.1)  # an outgoing connection may hold the port for a moment
        raise RuntimeError(f"redis-server did not start again:\n{self._log.read_text()}")

    def restart(self):
        self.kill()
        self.start()

    def _launch(self):
        listen = ["--port", str(self.port)]
        if self._tls:
            listen = ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            listen += ["--tls-cert-file", str(self._tls[0]), "--tls-key-file", str(self._tls[1])]
        command = ["redis-server", "--bind", "127.0.0.1", *listen, "--save", "", *self._options]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        # Its own log is the proof: whatever else answers on the port is not ours to talk to.
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            if "Ready to accept connections" in self._log.read_text():
                return True
            time.sleep(0.005)
        self.kill()
        return False


@pytest.fixture
def redis_server(tmp_path):
    """An append-only server of the test's own, which it may kill and restart."""
    with RedisServer(tmp_path / "redis", append_only=True) as server:
        yield server


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    """One server for the tests that leave it running."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    """A URL for `store=` and `bus=`, with a prefix of the test's own. Add options with `&`."""
    return f"{shared_redis.url}?prefix=test-{uuid.uuid4().hex}"
