"""Installs release 0.1 from the repository's history, and has it write stores."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import redis
from uv import find_uv_bin

from tests.redis_server import RedisServer

ROOT = Path(__file__).parents[2]
RELEASE_1 = "8bffec785cfab08a0a0d1c7b231d4bc6bf48b3c1"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def old_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release1")
    archive = subprocess.check_output(["git", "archive", RELEASE_1], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="session")
def old_python(old_source, tmp_path_factory):
    """Run a Python that has release 0.1 installed. It can import today's tests, but no more."""
    folder, uv = tmp_path_factory.mktemp("old-python"), find_uv_bin()
    python = folder / "venv/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder / "venv"], check=True)
    packages = [f"{old_source}[blackboard,loop,redis]", "pytest", "trio"]
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *packages], check=True)
    (folder / "tests").symlink_to(ROOT / "tests")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*arguments):
        return subprocess.check_output([python, *arguments], cwd=folder, env=environment, text=True)

    assert run("-c", "import agentkit; print(agentkit.__file__)").startswith(str(folder))
    return run


@pytest.fixture(scope="session")
def written(old_python, tmp_path_factory):
    """Have 0.1 write a store, once. Return the store's folder, and what the writer printed."""

    @cache
    def write(kind, name):
        folder = tmp_path_factory.mktemp(f"{name}-{kind}")
        command = ["-m", "tests.upgrade.write", name]
        if kind == "sqlite":
            return folder, old_python(*command, f"sqlite:///{folder}/agents.db")
        with RedisServer(folder) as server, redis.from_url(server.url) as client:
            output = old_python(*command, server.url)
            client.save()
        return folder, output

    return write


@pytest.fixture(params=["sqlite", "redis"])
def old_store(request, written, tmp_path_factory):
    """Return the URL of a copy of a store that 0.1 wrote, and what 0.1 told about it."""

    def copy(name):
        original, output = written(request.param, name)
        folder = shutil.copytree(original, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
        if request.param == "sqlite":
            return f"sqlite:///{folder}/agents.db", json.loads(output)
        return servers.enter_context(RedisServer(folder)).url, json.loads(output)

    with ExitStack() as servers:
        yield copy
