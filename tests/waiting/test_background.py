"""`Runtime.wait`, `auto_recover` and `deps_factory`."""

from datetime import timedelta

import anyio
import pytest
from pydantic import BaseModel

from agentkit import MemoryStore, NotFound, Policy, Rejected, Runtime
from tests.support import ASK, agent, bank, jumping_clock, metered

DAY = timedelta(days=1)


class Answer(BaseModel):
    text: str


def clerk():
    pay, paid = bank(approval=True)

    @agent("clerk")
    async def worker(ctx) -> Answer:
        return Answer(text=await ctx.call_tool(pay, {"cents": 5}))

    return worker, paid


async def test_wait_returns_when_a_person_is_needed_and_resumes_after_the_answer(runtime):
    worker, paid = clerk()
    await runtime.start(worker)
    handle = await runtime.submit(worker, "go")
    paused = await runtime.wait(handle.run_id)
    assert [wait.name for wait in paused.waiting_for] == [paused.pending[0].id]
    await runtime.approve(paused.pending[0].id)
    await runtime.idle()
    assert paid == []
    assert (await runtime.wait(handle.run_id)).output == Answer(text="paid 5")


async def test_wait_times_out_without_affecting_the_run(runtime):
    await runtime.start(worker := agent()(lambda ctx: ctx.wait_for_signal("go")))
    await worker.run("go", run_id="r")
    with pytest.raises(TimeoutError, match="still paused"):
        await runtime.wait("r", timeout=0.01)
    with pytest.raises(NotFound):
        await runtime.wait("unknown")
    await runtime.signal("r", "go", 1)
    assert (await runtime.wait("r")).output == 1


async def test_wait_resumes_a_run_of_an_agent_that_was_never_started(clock):
    worker = agent()(lambda ctx: ctx.sleep(DAY))
    paused = await worker.run("go")
    await clock.advance(DAY)
    assert (await worker.runtime.wait(paused.run_id)).ok


@jumping_clock
@pytest.mark.parametrize("option", ["auto_recover", "auto_resume", None])
async def test_an_answer_from_a_third_process_resumes_only_where_that_was_asked_for(option):
    store, (worker, paid) = MemoryStore(), clerk()
    async with Runtime(store=store, auto_recover=option == "auto_recover") as server:
        await server.start(worker)
        async with Runtime(store=store) as client:
            handle = client.submit(clerk()[0], "go", auto_resume=option == "auto_resume")
            [item] = (await handle.result()).pending
        async with Runtime(store=store) as console:
            await console.approve(item.id)
        await anyio.sleep(1)
    assert paid == ([] if option is None else [5])


async def test_auto_recover_resumes_a_run_whose_approval_has_expired(shared_store, clock):
    async with Runtime(store=shared_store, auto_recover=True) as runtime:
        await runtime.start(worker := clerk()[0])
        await worker.run("go", run_id="r", policy=Policy(approval_timeout=3600))
        await clock.advance(DAY)
        assert isinstance((await runtime.inspect("r")).error, Rejected)


@jumping_clock
@pytest.mark.parametrize("how", ["auto_recover", "wait"])
async def test_a_run_is_taken_over_when_its_process_has_gone_and_not_before(how):
    store, attempts = MemoryStore(), []

    def make(process):
        async def work():
            attempts.append(process)
            await anyio.sleep(1000 if process == "first" else 0)

        async def handle(ctx):
            await ctx.step("work", work)

        return agent(timeout=None)(handle)

    async with Runtime(store=store, auto_recover=how == "auto_recover") as second:
        await second.start(make("second"))
        async with anyio.create_task_group() as tasks, Runtime(store=store) as first:
            await first.submit(make("first"), "go", run_id="r")
            if how == "wait":
                tasks.start_soon(second.wait, "r")
            await anyio.sleep(30)
            assert attempts == ["first"]
        await anyio.sleep(10)
        assert (attempts, (await second.inspect("r")).status) == (["first", "second"], "completed")


def user_of_deps():
    @agent()
    async def worker(ctx):
        await ctx.sleep(DAY)
        return ctx.deps

    return worker


async def test_a_run_keeps_its_deps_in_the_process_that_was_given_them(runtime, clock):
    await runtime.start(worker := user_of_deps())
    await worker.run("go", run_id="r", deps="mine")
    await clock.advance(DAY)
    assert (await runtime.inspect("r")).result.output == "mine"


@pytest.mark.parametrize("given", ["deps", "model"])
async def test_a_process_never_substitutes_its_own_objects(shared_store, clock, caplog, given):
    @agent()
    async def worker(ctx):
        await ctx.sleep(DAY)
        await ctx.call_model(metered(), ASK)

    options = {"deps": "mine"} if given == "deps" else {"model": metered()}
    async with Runtime(store=shared_store) as runtime:
        await runtime.submit(worker, "go", run_id="r", **options).result()
    async with Runtime(store=shared_store, deps="other", auto_recover=True) as runtime:
        await runtime.start(worker)
        await clock.advance(2 * DAY)
        assert (await runtime.inspect("r")).status == "paused"
        assert caplog.text.count(f"given {given} as an object") == 1
        assert (await runtime.resume("r", **options)).ok


async def test_the_deps_factory_builds_deps_from_the_run(shared_store, clock, caplog):
    async def build(info):
        if info.user_id == "broken":
            raise KeyError(info.user_id)
        return f"deps of {info.user_id}"

    async with Runtime(store=shared_store) as runtime:
        for user in ("broken", "sam"):
            await runtime.submit(user_of_deps(), "go", run_id=user, user_id=user, deps=1).result()
    async with Runtime(store=shared_store, deps_factory=build) as runtime:
        await runtime.start(user_of_deps())
        await clock.advance(DAY)
        assert (await runtime.inspect("sam")).result.output == "deps of sam"
        assert (await runtime.inspect("broken")).status == "paused"
        assert caplog.text.count("KeyError('broken')") == 1


@jumping_clock
async def test_an_idle_process_reads_no_more_when_more_runs_are_paused():
    class Counting(MemoryStore):
        entries = 0

        async def list(self, prefix, **options):
            self.entries += len(found := await super().list(prefix, **options))
            return found

        async def get(self, key):
            self.entries += 1
            return await super().get(key)

    async def cost_with(paused):
        store, worker = Counting(), clerk()[0]
        async with Runtime(store=store, auto_recover=True) as runtime:
            await runtime.start(worker, sleeper := user_of_deps())
            for _ in range(paused):
                await worker.run("go")
                await sleeper.run("go")
            await anyio.sleep(10.1)
            store.entries = 0
            await anyio.sleep(60)
            return store.entries

    assert await cost_with(100) <= await cost_with(10) + 4


@pytest.mark.parametrize("woken_by", ["timer", "signal"])
async def test_a_woken_run_that_loses_its_process_goes_on_without_auto_recover(
    shared_store, clock, woken_by
):
    woke = anyio.Event()

    @agent()
    async def worker(ctx):
        await (ctx.sleep(3600) if woken_by == "timer" else ctx.wait_for_signal("go"))
        if not woke.is_set():
            woke.set()
            await anyio.sleep_forever()

    async with Runtime(store=shared_store) as runtime:
        await runtime.start(worker)
        await worker.run("go", run_id="r")
        await runtime.signal("r", "go")
        await clock.advance(3600, wait=False)
        await woke.wait()
    async with Runtime(store=shared_store) as runtime:
        await runtime.start(worker)
        await runtime.idle()
        assert (await runtime.inspect("r")).status == "completed"
