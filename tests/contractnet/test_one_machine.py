"""Processes that share a store but have no bus each hold their own auctions."""

import signal

import anyio

from agentkit import FunctionAgent, MemoryBus, MemoryStore, Runtime
from agentkit_contractnet import Coordinator, Worker
from tests.cli.conftest import cli, launcher, stored
from tests.contractnet.crew import inform, worker
from tests.support import jumping_clock

__all__ = ["cli", "launcher", "stored"]

PROGRAM = """
from agentkit import FunctionAgent, tool
from agentkit_contractnet import Coordinator, Worker

@tool(approval=lambda arguments, ctx: arguments["item"] == "gold")
async def ship(item: str) -> str:
    with open("shipped", "a") as file:
        file.write(item + "\\n")
    return f"shipped {item}"

async def drive(prompt, ctx):
    return await ctx.call_tool(ship, {"item": prompt})

pool = Coordinator("pool")
van = Worker(FunctionAgent(drive), net="pool")
"""


def test_a_job_runs_beside_a_daemon_which_then_resumes_its_paused_task(stored):
    stored.write("net.py", PROGRAM)
    daemon = stored.start("serve", "net.py")
    daemon.expect("Serving")
    single = stored("run", "net.py:pool", "tin")
    assert (single.code, single.out) == (0, "shipped tin\n"), single
    batch = stored("run", "net.py:pool", "--input", stored.tasks("lead", "gold"), "--json")
    [paused] = [record for record in batch.records if record["status"] == "paused"]
    stored("runs", "approve", paused["pending"][0]["id"])
    daemon.expect(f"Recovered run {paused['run_id']}: completed.")
    assert stored.lines("shipped") == ["tin", "lead", "gold"]
    assert daemon.signal(signal.SIGTERM).wait().code == 0


@jumping_clock
async def test_each_process_uses_its_own_workers_and_a_streamed_task_is_done_once():
    store, log = MemoryStore(), []
    async with Runtime(store=store) as daemon:
        await daemon.start(first := Coordinator("pool"), worker("van", log=log))
        async with Runtime(store=store, bus=MemoryBus()) as job:
            await job.start(second := Coordinator("pool"), worker("van", log=log))
            await job.start(spare := Coordinator("pool"))
            assert [each.state for each in (first, second, spare)] == ["running"] * 2 + ["standby"]
            for runtime in (job, daemon):
                await runtime.bus.send("pool", inform("me", {"task.a": "go"}))
            await anyio.sleep(10)
            assert first.results["a"].output == second.results["a"].output == "van: go"
            assert log == ["van"]
        assert (await first.run("after the job")).ok


@jumping_clock
async def test_a_job_does_not_wait_for_the_daemons_tasks_or_disturb_them():
    store, log = MemoryStore(), []
    async with Runtime(store=store) as daemon:
        await daemon.start(first := Coordinator("pool"), worker("van", takes=50, log=log))
        await (handle := daemon.submit(first, "long"))
        async with Runtime(store=store) as job:
            await job.start(second := Coordinator("pool"), worker("van"))
            assert (await second.run("short")).ok
        assert not first.complete
        assert ((await handle.result()).output, log) == ("van: long", ["van"])


@jumping_clock
async def test_one_process_notices_that_the_other_has_finished_its_paused_task():
    async def work(ctx):
        return bool(await ctx.ask("Go on?"))

    store, waves = MemoryStore(), []
    async with Runtime(store=store) as daemon, Runtime(store=store) as job:
        pool = Coordinator("pool", on_all_complete=waves.append)
        await daemon.start(pool, Worker(FunctionAgent(work), net="pool"))
        await job.start(Coordinator("pool"), Worker(FunctionAgent(work), net="pool"))
        paused = await pool.run("go", run_id="job")
        await anyio.sleep(100)
        await job.approve(paused.pending[0].id)
        assert ((await job.resume("job")).output, pool.complete) == (True, False)
        await anyio.sleep(31)
        assert (pool.complete, [wave["run/job"].output for wave in waves]) == (True, [True])
