"""The program makes its own `Runtime`, and the command line also names a store or a bus."""

import pytest

from tests.redis_server import redis_url, shared_redis

__all__ = ["redis_url", "shared_redis"]


def add_runtime(cli, arguments):
    app = (cli.folder / "app.py").read_text()
    runtime = f"from agentkit import Runtime, SQLiteStore\nruntime = Runtime({arguments})\n"
    cli.write("app.py", app + runtime)


@pytest.mark.parametrize("store", ["'sqlite:///agents.db'", "SQLiteStore('./agents.db')"])
def test_one_variable_serves_every_command_if_it_names_the_same_store(stored, store):
    add_runtime(stored, f"store={store}")
    assert stored("run", "app.py:refunds", "500", "--run-id", "r1").code == 3
    [item] = stored("runs", "pending", "--json").records
    stored("runs", "approve", item["id"])
    assert stored("runs", "resume", "app.py", "r1").out == "paid 500\n"


@pytest.mark.parametrize("exists", [False, True])
def test_a_different_store_is_refused_and_not_created(stored, exists):
    if exists:
        stored("run", "app.py:echo", "hello")
    add_runtime(stored, "store='sqlite:///other.db'")
    ran = stored("run", "app.py:depot", "a")
    assert ran.code == 2 and "AGENTKIT_STORE names a different store" in ran.err
    assert (stored.lines("began"), (stored.folder / "agents.db").exists()) == ([], exists)


@pytest.mark.parametrize("backend", ["store", "bus"])
def test_a_redis_url_may_differ_in_its_options_but_not_in_its_prefix(cli, redis_url, backend):
    base = redis_url.partition("?")[0]
    url = f"{base}?prefix={cli.folder.name}"
    add_runtime(cli, f"store={url!r}, bus={url!r}")
    command = ("run", "app.py:waiter", "quick", f"--{backend}")
    assert cli(*command, url + "&timeout=20").out == "waited for quick\n"
    assert f"names a different {backend}" in cli(*command, url + "-other").err


def test_a_check_refuses_a_different_store_without_writing_to_either(stored):
    stored("run", "app.py:refunds", "500")
    add_runtime(stored, "store='sqlite:///agents.db'")
    assert "Checked 1 open run" in stored("runs", "check", "app.py").err
    refused = stored("runs", "check", "app.py", "--store", "sqlite:///typo.db")
    assert (refused.code, "names a different store" in refused.err) == (2, True)
    assert not (stored.folder / "typo.db").exists()
