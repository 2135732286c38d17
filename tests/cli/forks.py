"""Commands as forks of a process that has done their imports, which take most of their time.

Each is still a process of its own, with its own streams, signals, exit handlers and exit code.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module

PLUGINS = "a2a bdi blackboard cloudflare contractnet http loop mcp models postgres redis"
IMPORTS = [
    *(
        "agentkit._cli._app",
        "agentkit_loop._command",
        "agentkit_postgres._command",
        "anyio._backends._asyncio",
    ),
    *("importlib.metadata", "jsonschema", "pydantic.main", "rich.console", "typer._adapters"),
    *(f"agentkit_{name}._hooks" for name in PLUGINS.split()),
]


class Forks:
    def __init__(self, env):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            self._parent = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=env
            )

    def start(self, arguments, streams, *, cwd, env):
        """`python -m agentkit ARGUMENTS`, on three file descriptors."""
        reports, reporter = os.pipe()
        order = json.dumps([arguments, str(cwd), env]).encode()
        socket.send_fds(self._socket, [order], [*streams, reporter])
        os.close(reporter)
        return Fork(open(reports, "rb", buffering=0))

    def close(self):
        self._socket.close()
        self._parent.wait()


class Fork:
    """What the tests use of a `Popen`. Its `reports` are its id, and then its exit code."""

    def __init__(self, reports):
        self._reports, self._code = reports, None
        self._pid = int(reports.readline())

    def poll(self):
        ended = self._code is not None or select.select([self._reports], [], [], 0)[0]
        return self.wait(0) if ended else None

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def wait(self, timeout):
        if self._code is None:
            assert select.select([self._reports], [], [], timeout)[0], "it did not exit"
            with self._reports:
                self._code = int(self._reports.readline())
        return self._code


def next_command(orders):
    """It returns only in a new process, whose parent waits for it and reports."""
    while True:
        order, descriptors, *_ = socket.recv_fds(orders, 1 << 20, 4)
        if not order:
            sys.exit()
        *streams, reporter = descriptors
        if os.fork() == 0:
            orders.close()
            if (pid := os.fork()) == 0:
                break
            for stream in streams:
                os.close(stream)
            os.write(reporter, b"%d\n" % pid)
            os.write(reporter, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in descriptors:
        os.close(descriptor)
    for number, name in enumerate(("stdin", "stdout", "stderr")):  # as an interpreter opens them
        buffering, errors = (1, "backslashreplace") if number == 2 else (-1, "surrogateescape")
        stream = os.fdopen(number, "w" if number else "r", buffering, errors=errors, closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return json.loads(order)


if __name__ == "__main__":
    for name in IMPORTS:
        with suppress(ImportError):
            import_module(name)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    gc.freeze()  # or else each exit would copy and sweep all that was imported
    sys.argv[1:], folder, env = next_command(socket.socket(fileno=int(sys.argv[1])))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, folder)
    runpy.run_module("agentkit", run_name="__main__")
