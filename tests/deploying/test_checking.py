"""`check_runs` replays open runs, and touches nothing."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agentkit import FunctionAgent, MemoryBus, Queue, ReplayDiverged, Runtime, UsageError
from tests.deploying.shop import DESIGNS, TASK, Shop, deployed
from tests.support import ASK, metered


class Watched:
    """Passes reads on to a store, and fails the test at any write."""

    def __init__(self, store):
        self.get, self.list, self.read, self.aclose = (
            store.get,
            store.list,
            store.read,
            store.aclose,
        )
        self.writes = []

    async def commit(self, writes):
        self.writes += writes
        return 0


class SilentBus(MemoryBus):
    async def send(self, *arguments):
        pytest.fail("A check sent a message.")

    publish = send


@pytest.mark.parametrize("design", DESIGNS)
async def test_a_check_finds_what_would_block_and_calls_sends_and_writes_nothing(design, store):
    shop, model = Shop(), metered()
    steps = ["charge", "wait", lambda ctx: ctx.call_model(model, ASK), "ship"]
    async with deployed(store, *(agents := design(shop.script(*steps)))):
        await agents[0].run(TASK, run_id="r", session_id="s")
    async with deployed(store) as runtime:
        await runtime.signal("r", "go")  # so that a resume would go on
    watched = Watched(store)
    runtime = Runtime(store=watched, bus=SilentBus())
    same = await runtime.check_runs(*design(shop.script(*steps)))
    changed = await runtime.check_runs(*design(shop.script("check", *steps)))
    assert "r" in [check.run_id for check in same]
    assert all(check.ok for check in same)
    assert [type(check.error) for check in changed if not check.ok] == [ReplayDiverged]
    assert (watched.writes, model.requests, shop.effects) == ([], [], ["charge"])


async def test_a_check_asks_no_approver_and_leaves_a_started_agents_runs_alone(runtime):
    shop, asked = Shop(approval=True), []
    await runtime.start(agent := shop.agent("charge"))
    await agent.run(TASK, run_id="r")
    agent.approver = asked.append
    assert [check.ok for check in await runtime.check_runs(agent)] == [True]
    assert (asked, (await runtime.inspect("r")).status) == ([], "paused")


async def test_runs_of_a_queue_are_checked_without_a_place(store):
    shop, queue = Shop(), Queue("orders", concurrency=1)
    async with deployed(store, agent := shop.agent("charge", "wait")) as runtime:
        await runtime.submit(agent, TASK, run_id="paused", queue=queue).result()
    async with deployed(store) as runtime:
        await runtime.submit(agent, TASK, run_id="queued", queue=queue)
        same = await runtime.check_runs(agent)
        changed = await runtime.check_runs(shop.agent("check", "charge", "wait"))
    assert {check.run_id: check.error for check in same} == {"paused": None, "queued": None}
    assert {check.run_id: check.ok for check in changed} == {"paused": False, "queued": True}


async def test_on_check_gets_every_result_and_only_problems_are_kept(store):
    shop, seen = Shop(), []
    async with deployed(store, agent := shop.agent("charge", "wait", version="1")) as runtime:
        await agent.run("done", run_id="done") and await runtime.cancel("done")
        for run_id in ("a", "b"):
            await agent.run(run_id, run_id=run_id)

        async def orders(prompt, ctx):
            await shop.script(*["check"] * (prompt == "b"), "charge", "wait")(ctx)

        [problem] = await runtime.check_runs(FunctionAgent(orders), on_check=seen.append)
    assert (problem.run_id, problem.agent, problem.version) == ("b", "orders", "1")
    assert sorted(check.run_id for check in seen) == ["a", "b"]
    with pytest.raises(UsageError, match="one or more agents"):
        await runtime.check_runs()


async def test_a_store_of_format_1_is_read_and_not_upgraded(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "crash/paused1.db", tmp_path)

    def contents():
        with closing(sqlite3.connect(path)) as database:
            return [*database.iterdump()]

    before = contents()
    async with Runtime(store=f"sqlite:///{path}") as runtime:
        names = {entry.value["agent"] for entry in await runtime.store.list("run/")}
        checks = await runtime.check_runs(*(FunctionAgent(lambda: 1, name=n) for n in names))
    assert checks
    assert all(isinstance(check.error, ReplayDiverged) for check in checks)
    assert contents() == before
