"""Stores and buses that were in use before a fork work in both processes after it."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")

PRELUDE = """
import asyncio, os, signal, sys, threading
from agentkit import Append, Message, SQLiteStore
from agentkit_postgres import PostgresBus, PostgresStore
from agentkit_redis import RedisBus, RedisStore

address = sys.argv[1]
scheme = address.partition(":")[0]
store = {"redis": RedisStore, "postgresql": PostgresStore}.get(scheme, SQLiteStore)(address)

def fork(work):
    if pid := os.fork():
        return pid
    signal.alarm(60)  # A child that hangs must not outlive the test.
    work()
    os._exit(0)

def join(pid):
    assert os.waitpid(pid, 0)[1] == 0

def append(item, run=asyncio.run):
    run(store.commit([Append("log", [item])]))
"""


def run(program, address):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + program, address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def address(request, tmp_path):
    if request.param != "sqlite":
        return request.getfixturevalue(f"{request.param}_url")
    return str(tmp_path / "agents.db")


@pytest.mark.parametrize("runner", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
def test_both_processes_write_after_a_fork(address, runner):
    program = f"""
run = {runner}
append("before", run)
join(fork(lambda: append("child", run)))
append("parent", run)
print(*run(store.read("log")))
"""
    assert run(program, address) == "before child parent"


def test_a_child_loses_no_write_when_its_parent_closes_the_store(address):
    program = """
def child():
    append("first")
    os.write(to_parent, b".")
    os.read(from_parent, 1)
    append("second")

(from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
append("before")
pid = fork(child)
os.read(from_child, 1)
append("parent")
asyncio.run(store.aclose())
os.write(to_child, b".")
join(pid)
print(*asyncio.run(store.read("log")))
"""
    assert run(program, address) == "before first parent second"


def test_a_fork_while_another_thread_writes_repeats_and_loses_nothing(address):
    program = """
async def write():
    for n in range(300):
        await store.commit([Append("log", [n])])

append(-1)
writer = threading.Thread(target=lambda: asyncio.run(write()))
writer.start()
for n in range(300, 310):
    join(fork(lambda: append(n)))
writer.join()
print(sorted(asyncio.run(store.read("log"))) == list(range(-1, 310)))
"""
    assert run(program, address) == "True"


@pytest.mark.parametrize("address", ["redis", "postgres"], indirect=True)
def test_a_bus_works_on_an_event_loop_that_the_child_inherited(address):
    program = """
bus = RedisBus(address) if scheme == "redis" else PostgresBus(address)
run = asyncio.new_event_loop().run_until_complete

async def echo(text):
    async with bus.mailbox("jobs") as inbox:
        await bus.send("jobs", Message("inform", content=text))
        print((await inbox.receive()).content, end=" ", flush=True)

run(echo("before"))
join(fork(lambda: run(echo("child"))))
run(echo("parent"))
"""
    assert run(program, address) == "before child parent"
