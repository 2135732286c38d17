"""A store that release 0.1 wrote gets its indexes, even if the upgrade is killed halfway."""

import json
import signal
import sqlite3
from collections import Counter
from contextlib import aclosing, closing
from itertools import pairwise

import anyio
import pytest

from agentkit import Rejected, Runtime, ToolError
from tests.crash.shop1 import FINISHED, OPEN, shop
from tests.crash.story import PROCESSES, Doomed

RUNS = FINISHED + len(OPEN) + 3  # There is also a failed, a cancelled and a child run.


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", "redis"])
def new_copy(request, copy_of_release1):
    return lambda: copy_of_release1(request.param, "shop")


async def ids(runtime, **filters):
    return [run.run_id for run in await runtime.runs(limit=None, **filters)]


async def contents(url):
    """Return every stored value, without upgrading the store."""
    async with aclosing(Runtime().open_store(url)) as store:
        return {entry.key: entry.value for entry in await store.list("")}


async def upgrade(store):
    async with Runtime(store=store) as runtime:
        assert len(await ids(runtime)) == RUNS


def upgrade_until_killed(url, boundary):
    anyio.run(upgrade, Doomed(Runtime().open_store(url), boundary))


async def test_old_runs_appear_in_every_listing(new_copy):
    async with Runtime(store=new_copy()) as runtime:
        [wait] = (await runtime.inspect("waiting")).waiting_for
        runs = await runtime.runs(limit=None)
        statuses = {"completed": FINISHED, "paused": 5, "running": 1, "failed": 1, "cancelled": 1}
        assert Counter(run.status for run in runs) == statuses
        assert all(new.started_at > old.started_at for new, old in pairwise(runs))
        for name in ("status", "agent", "user_id", "tenant_id", "session_id"):
            for value in {getattr(run, name) for run in runs[:12]}:
                expected = [run.run_id for run in runs if getattr(run, name) == value]
                assert await ids(runtime, **{name: value}) == expected
        asking = await ids(runtime, waiting_for="person", roots_only=True)
        assert asking == ["parent", "expiring", "approved", "waiting"]
        page = await runtime.runs(tenant_id="zeta", user_id="bo", after="order-5")
        assert [run.run_id for run in page] == ["order-3", "order-1"]
        [failed] = await runtime.runs(status="failed")
        assert isinstance(failed.error, ToolError) and failed.version is None

        items = await runtime.pending(tenant_id="acme", kind="approval")
        assert [item.run_id for item in items] == ["waiting", "parent"]
        assert (wait.kind, wait.name) == ("person", items[0].id)
        assert (await runtime.usage()).total_tokens == RUNS * 100
        assert (await runtime.usage(user_id="bo")).total_tokens == FINISHED * 50


async def test_old_open_runs_go_on_by_themselves_and_repeat_nothing(new_copy):
    async with shop(new_copy(), auto_recover=True) as (runtime, _, paid):
        for item in await runtime.pending():
            await runtime.approve(item.id)
        with anyio.fail_after(50):
            while await ids(runtime, status="paused") or await ids(runtime, status="running"):
                await anyio.sleep(0.02)
        results = {run_id: await runtime.wait(run_id) for run_id in OPEN}
        assert isinstance(results.pop("expiring").error, Rejected)
        assert all(result.ok for result in results.values())
        assert sorted(paid) == ["approved", "child", "waiting"]
        assert (await runtime.usage()).total_tokens == RUNS * 100


async def test_erasing_and_pruning_leave_nothing_of_the_old_runs(new_copy):
    async with Runtime(store=(url := new_copy())) as runtime:
        assert await runtime.erase(tenant_id="acme") == RUNS - FINISHED // 2
        assert "acme" not in json.dumps(await contents(url))
        assert await runtime.store.read("run/waiting") == []
        assert await runtime.prune(older_than=0) == FINISHED // 2
    assert {key.partition("/")[0] for key in await contents(url)} == {"meta", "usage"}


def test_a_kill_before_or_after_any_commit_of_the_upgrade_changes_nothing_in_the_end(new_copy):
    anyio.run(upgrade, whole := new_copy())
    expected, sizes = anyio.run(contents, whole), set()
    for boundary in range(1, 6):
        process = PROCESSES.Process(target=upgrade_until_killed, args=(url := new_copy(), boundary))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        sizes.add(len(anyio.run(contents, url)))
        anyio.run(upgrade, url)
        assert anyio.run(contents, url) == expected
    assert len(sizes) == 3 and max(sizes) < len(expected)


async def test_several_runtimes_can_upgrade_a_store_at_once(new_copy):
    await upgrade(alone := new_copy())
    together = new_copy()
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(upgrade, together)
    assert await contents(together) == await contents(alone)


@pytest.mark.parametrize("table", ["entries", "items"], ids=["header", "journal"])
async def test_a_damaged_run_does_not_stop_the_upgrade(copy_of_release1, tmp_path, table):
    url = copy_of_release1("sqlite", "shop")
    with closing(sqlite3.connect(tmp_path / "copy-0/agents.db")) as database, database:
        database.execute(f"UPDATE {table} SET data = ? WHERE key = 'run/order-1'", [b'{"'])
    async with Runtime(store=url) as runtime:
        with pytest.warns(RuntimeWarning, match="run/order-1"):
            assert len(await ids(runtime)) == RUNS - (table == "entries")
