"""A real PostgreSQL server and a real PgBouncer on free loopback ports, for tests and benchmarks.

Every test can ask for the fixture `postgres_url`, which `tests/conftest.py` imports from here.
"""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.redis_server import free_port

USER, PASSWORD = "tester", "not-a-real-password"


def find_program(name, package):
    """Return a program's path. If it is missing, skip the test, or fail where skips are barred."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
    folders = [*map(str, reversed(debian)), os.environ["PATH"], "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    reason = f"{name} is not installed (on Debian: apt-get install {package})"
    if os.environ.get("AGENTKIT_NO_SKIPS") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


class _Daemon:
    """A server process in a temporary folder of its own. Its methods block."""

    ready_line = ""

    def __init__(self):
        self.port = free_port()
        self.process = None
        self.folder = None
        # Neither program agrees to run as root.
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def __enter__(self):
        # pytest's own folders are closed to other users, and too long for a socket's path.
        self.folder = Path(tempfile.mkdtemp(prefix="agentkit-pg-"))
        try:
            self._give_to_owner(self.folder)
            self._prepare()
            for _ in range(5):
                if self._launch():
                    return self
                self.port = free_port()  # Another process took it first.
            raise RuntimeError(f"The server did not start:\n{self.log}")
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self._stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def write(self, name, content):
        """Write a file that only the server's user can read, and return its path."""
        path = self.folder / name
        path.write_text(content)
        path.chmod(0o600)
        self._give_to_owner(path)
        return path

    def kill(self):
        """Send SIGKILL to the server and to all of its own processes."""
        if self.process is None:
            return
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)  # It must not fork while we list its children.
            for child in self.children():
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            self.process.kill()
        self.process.wait()
        self.process = None

    def children(self):
        """Return the ids of the server's child processes. This works on Linux only."""
        pid = self.process.pid
        return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

    def start(self):
        """Start again after `kill()`, on the same port and files, and return once it is ready."""
        for _ in range(100):
            if self._launch():
                return
            time.sleep(0.1)  # The port or the shared memory may be held for a moment longer.
        raise RuntimeError(f"The server did not start again:\n{self.log}")

    def _stop(self):
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)  # Unlike SIGKILL, this frees shared memory.
            self.process.wait()
            self.process = None

    def _give_to_owner(self, path):
        if self._owner:
            os.chown(path, self._owner.pw_uid, self._owner.pw_gid)

    def _spawn(self, command):
        owner = self._owner
        ids = {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []} if owner else {}
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **ids
            )

    def _launch(self):
        self.process = self._spawn(self._command())
        # Its own log is the proof. Whatever else answers on the port is not ours to talk to.
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.ready_line in self.log:
                return True
            time.sleep(0.01)
        self._stop()
        return False


class PostgresServer(_Daemon):
    """Use it as `with PostgresServer() as server`.

    Args:
        tls: The paths of a certificate and its key.
        **settings: The server's settings. `fsync` is off unless it is given. Acknowledged commits
            still survive `kill()`, since only the server dies and not the machine.
    """

    ready_line = "database system is ready to accept connections"

    def __init__(self, *, tls=None, **settings):
        super().__init__()
        self._tls = tls
        self._settings = {"fsync": "off", "max_connections": 200, "lc_messages": "C", **settings}

    @property
    def url(self):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def sql(self, script):
        """Run SQL as the administrator, with psql, and return what it prints."""
        command = [find_program("psql", "postgresql"), "-XAtq", "-v", "ON_ERROR_STOP=1", self.url]
        done = subprocess.run(command, input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @asynccontextmanager
    async def connect(self):
        """Open an asyncpg connection as the administrator."""
        import asyncpg

        connection = await asyncpg.connect(self.url)
        try:
            yield connection
        finally:
            connection.terminate()

    def _prepare(self):
        command = [find_program("initdb", "postgresql"), "-D", "data", "--no-sync", "-U", USER]
        # SCRAM is slow by design, and tests open thousands of connections.
        command += ["--auth=md5", "--pwfile", self.write("password", PASSWORD)]
        if self._spawn([*command, "--encoding=UTF8", "--no-locale"]).wait():
            raise RuntimeError(f"initdb failed:\n{self.log}")
        if self._tls:
            for name, source in zip(("ssl_cert_file", "ssl_key_file"), self._tls, strict=True):
                self._settings[name] = self.write(name, Path(source).read_text())
            self._settings["ssl"] = "on"

    def _command(self):
        command = [find_program("postgres", "postgresql"), "-D", "data", "-h", "127.0.0.1"]
        command += ["-p", str(self.port), "-k", self.folder]
        return command + [f"--{name}={value}" for name, value in self._settings.items()]


class PgBouncer(_Daemon):
    """A PgBouncer in transaction mode, which shares three connections to `server`."""

    ready_line = "process up"

    def __init__(self, server):
        super().__init__()
        self._server = server

    @property
    def url(self):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def _prepare(self):
        self.write("users", f'"{USER}" "{PASSWORD}"\n')

    def _command(self):
        settings = f"""
[databases]
postgres = host=127.0.0.1 port={self._server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = md5
auth_file = users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_login_retry = 0.2
"""
        return [find_program("pgbouncer", "pgbouncer"), self.write("pgbouncer.ini", settings)]

    def _stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None


def new_schema(server):
    """Return a URL for `store=` and `bus=`, with an unused schema. Add options with `&`."""
    return f"{server.url}?schema=test_{uuid.uuid4().hex[:16]}"


@pytest.fixture(scope="session")
def shared_postgres():
    """One server for all the tests of this process that leave it running."""
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_pgbouncer(shared_postgres):
    with PgBouncer(shared_postgres) as pooler:
        yield pooler


@pytest.fixture
def postgres_url(shared_postgres):
    """A URL for `store=` and `bus=`, with a schema of the test's own. It needs asyncio."""
    return new_schema(shared_postgres)


@pytest.fixture
def pgbouncer_url(shared_pgbouncer):
    """The same as `postgres_url`, but through PgBouncer."""
    return new_schema(shared_pgbouncer)
