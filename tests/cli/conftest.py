import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from io import FileIO
from pathlib import Path

import pytest

from tests.cli.forks import Forks


def wait_until(condition):
    deadline = time.monotonic() + 50
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Child:
    """A command that is running, whose output so far is in `out` and `err`."""

    def __init__(self, start, *, terminal=False):
        self.out = self.err = ""
        if terminal:
            keyboard, screen = pty.openpty()
            self._stdin, streams = FileIO(keyboard, "r+"), [screen] * 3
            sources = {"out": self._stdin}
        else:
            (reads, typed), (out, says), (err, notes) = os.pipe(), os.pipe(), os.pipe()
            self._stdin, streams = FileIO(typed, "w"), [reads, says, notes]
            sources = {"out": FileIO(out), "err": FileIO(err)}
        self.process = start(streams)
        for stream in set(streams):
            os.close(stream)
        self._readers = [threading.Thread(target=self._read, args=s) for s in sources.items()]
        for reader in self._readers:
            reader.start()

    def _read(self, name, source):
        seen = b""
        try:
            while chunk := source.read(65536):
                seen += chunk
                setattr(self, name, seen.decode(errors="replace"))
        except OSError:  # how a terminal says that the child has gone
            pass
        source.close()

    def type(self, text):
        self._stdin.write(text.encode())

    def expect(self, text, times=1):
        wait_until(lambda: (self.out + self.err).count(text) >= times or not self._alive())
        assert (self.out + self.err).count(text) >= times, self.out + self.err

    def _alive(self):
        return any(reader.is_alive() for reader in self._readers)

    def signal(self, number):
        self.process.send_signal(number)
        return self

    def wait(self):
        self.code = self.process.wait(50)
        for reader in self._readers:
            reader.join()
        self._stdin.close()
        return self

    def close_input(self):
        self._stdin.close()
        return self

    def __repr__(self):
        return f"Child(out={self.out!r}, err={self.err!r})"

    @property
    def records(self):
        return [json.loads(line, parse_constant=not_json) for line in self.out.splitlines()]


def not_json(word):
    pytest.fail(f"{word} is not valid JSON.")


def spawn(arguments, streams, **options):
    options |= zip(("stdin", "stdout", "stderr"), streams, strict=True)
    return subprocess.Popen([sys.executable, "-m", "agentkit", *arguments], **options)


class Shell:
    """The `agentkit` command, in a folder that holds `app.py`."""

    def __init__(self, folder, env, forks):
        self.folder, self.env = folder, env
        self.forks = forks
        """None gives each command a new interpreter."""
        self.children = []
        shutil.copy(Path(__file__).with_name("app.py"), folder)

    def __call__(self, *arguments, input=""):
        child = self.start(*arguments)
        if input:
            child.type(input)
        return child.close_input().wait()

    def start(self, *arguments, terminal=False):
        start = self.forks.start if self.forks else spawn
        start = partial(start, arguments, cwd=self.folder, env=self.env)
        self.children.append(Child(start, terminal=terminal))
        return self.children[-1]

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    def install_plugin(self, source):
        """Have every later command import a plugin with this source."""
        self.write("extra_plugin.py", source)
        self.write("extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
        self.write("extra-1.dist-info/entry_points.txt", "[agentkit]\nextra = extra_plugin\n")

    def tasks(self, *prompts):
        return self.write("tasks.jsonl", "".join(json.dumps({"prompt": p}) + "\n" for p in prompts))

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def wait_for(self, name, lines=1):
        wait_until(lambda: len(self.lines(name)) >= lines)


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    unwanted = ("AGENTKIT", "OTEL", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
    env = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
    # Compiling every import anew would take most of each child's time.
    bytecode = tmp_path_factory.getbasetemp() / "bytecode"
    env |= {"TERM": "xterm", "COLUMNS": "120", "PYTHONPYCACHEPREFIX": str(bytecode)}
    forks = Forks(env) if sys.platform == "linux" else None
    yield env, forks
    if forks:
        forks.close()


@pytest.fixture
def cli(tmp_path, launcher):
    shell = Shell(tmp_path, dict(launcher[0]), launcher[1])
    yield shell
    for child in shell.children:
        child.signal(signal.SIGKILL)
        child.wait()


@pytest.fixture
def stored(cli):
    """The same, with a store in the environment."""
    cli.env["AGENTKIT_STORE"] = f"sqlite:///{cli.folder}/agents.db?synchronous=normal"
    return cli
