import anyio
import pytest

from agentkit import (
    AgentStopped,
    Context,
    Delete,
    LeaseLost,
    MemoryStore,
    NotFound,
    OutcomeUnknown,
    Put,
    RunCancelled,
    Runtime,
    StoreError,
    tool,
)
from tests.support import ASK, agent, bank, jumping_clock, metered


class Link:
    """One process's way to a shared store, which can be cut."""

    def __init__(self, store):
        self.store, self.cut, self.frozen = store, False, None
        self.get, self.list, self.read = store.get, store.list, store.read

    async def commit(self, writes):
        if self.frozen:
            await self.frozen.wait()
        if self.cut:
            raise StoreError("The disk is full.")
        return await self.store.commit(writes)


def slow_payer(seconds, **options):
    paid = []

    @tool(**options)
    async def pay(ctx: Context) -> str:
        paid.append(ctx.idempotency_key)
        await anyio.sleep(seconds)
        return "paid"

    async def payer(ctx):
        return await ctx.call_tool("pay")

    return lambda: agent(tools=[pay], timeout=None)(payer), paid


@jumping_clock
@pytest.mark.parametrize("shared", [False, True])
async def test_of_two_callers_one_executes_and_both_get_the_result(shared):
    store, (build, paid) = MemoryStore() if shared else "memory://", slow_payer(100)
    async with Runtime(store=store) as one, Runtime(store=store) as two:
        handles = [
            runtime.submit(build(), "go", run_id="r") for runtime in (one, two if shared else one)
        ]
        assert [(await handle.result()).output for handle in handles] == ["paid"] * 2
    assert len(paid) == 1


@jumping_clock
async def test_a_silent_owner_is_taken_over_within_ten_seconds_and_can_write_no_more():
    link, (build, paid) = Link(MemoryStore()), slow_payer(5, idempotent=True)
    async with Runtime(store=link) as old, Runtime(store=link.store) as new:
        await new.start(build())
        handle = old.submit(build(), "go", run_id="r")
        await anyio.sleep(1)
        link.frozen, began = anyio.Event(), anyio.current_time()
        [result] = await new.recover()
        assert (result.output, anyio.current_time() - began < 10 + 5) == ("paid", True)
        journal = await link.store.read("run/r")
        link.frozen.set()
        assert (await handle.result()).output == "paid"
        assert await link.store.read("run/r") == journal
    assert paid[0] == paid[1]


@jumping_clock
async def test_an_owner_that_lost_its_lease_starts_no_tool():
    link, (pay, paid) = Link(MemoryStore()), bank()

    def build(delay):
        @agent(tools=[pay], timeout=None)
        async def worker(ctx):
            await anyio.sleep(delay)
            await ctx.call_tool("pay", {"cents": delay})

        return worker

    async with Runtime(store=link) as old, Runtime(store=link.store) as new:
        handle = await old.submit(build(3), "go", run_id="r")
        link.frozen = anyio.Event()
        taken = await new.submit(build(100), "go", run_id="r")
        await anyio.sleep(20)
        link.frozen.set()
        assert isinstance((await handle.result()).error, LeaseLost)
        assert ((await taken.result()).ok, paid) == (True, [100])


@jumping_clock
async def test_recover_leaves_a_live_owner_alone():
    store, (build, paid) = MemoryStore(), slow_payer(100)
    async with Runtime(store=store) as one, Runtime(store=store) as two:
        await two.start(build())
        handle = await one.submit(build(), "go")
        assert await two.recover() == []
        assert ((await handle.result()).ok, len(paid)) == (True, 1)


@jumping_clock
@pytest.mark.parametrize("answer", ["resolve", "approve", "reject"])
async def test_an_interrupted_call_is_in_doubt_and_no_approver_settles_it(answer):
    store, (build, paid) = MemoryStore(), slow_payer(100)
    async with Runtime(store=store) as runtime:
        handle = runtime.submit(build(), "go", run_id="r")
        await anyio.sleep(1)
    assert isinstance((await handle.result()).error, AgentStopped)
    async with Runtime(store=store) as runtime:
        await runtime.start(build())
        [item] = (await runtime.resume("r", approver=lambda item: True)).pending
        assert (item.kind, item.tool, len(paid), await runtime.recover()) == (
            "in_doubt",
            "pay",
            1,
            [],
        )
        await getattr(runtime, answer)(item.id, *(["found"] if answer == "resolve" else []))
        [result] = await runtime.recover()
    assert (result.output, type(result.error), len(paid)) == {
        "resolve": ("found", type(None), 1),
        "approve": ("paid", type(None), 2),
        "reject": (None, OutcomeUnknown, 1),
    }[answer]


@jumping_clock
async def test_leave_to_run_again_is_single_use():
    store, (build, paid) = MemoryStore(), slow_payer(100)
    for attempt in range(3):
        async with Runtime(store=store) as runtime:
            if attempt:
                [item] = (await runtime.submit(build(), "go", run_id="r").result()).pending
                await runtime.approve(item.id)
            runtime.submit(build(), "go", run_id="r")
            await anyio.sleep(1)
        assert len(paid) == attempt + 1


@jumping_clock
async def test_a_store_failure_stops_the_run_before_the_effect_and_leaves_it_open():
    link, (pay, paid), model = Link(MemoryStore()), bank(), metered()
    cuts = [False, True]

    @agent(tools=[pay])
    async def worker(ctx):
        await ctx.call_model(model, ASK)
        link.cut = cuts.pop()
        try:
            return await ctx.call_tool("pay", {"cents": 1})
        except Exception:
            return "worked around"

    async with Runtime(store=link) as runtime:
        await runtime.start(worker)
        result = await worker.run("go", run_id="r")
        assert (str(result.error), paid) == ("The disk is full.", [])
        link.cut = False
        assert [result.output for result in await runtime.recover()] == ["paid 1"]
    assert len(model.requests) == 1


@jumping_clock
@pytest.mark.parametrize("where", ["caller", "same runtime", "another runtime"])
async def test_a_cancelled_run_stops_and_is_final(where):
    store, (build, paid) = MemoryStore(), slow_payer(1000)
    async with Runtime(store=store) as one, Runtime(store=store) as two:
        await one.start(worker := build())
        if where == "caller":
            with anyio.move_on_after(1):
                await worker.run("go", run_id="r")
        else:
            handle = one.submit(worker, "go", run_id="r")
            await anyio.sleep(1)
            assert await (one if where == "same runtime" else two).cancel("r")
            with anyio.fail_after(5):
                assert isinstance((await handle.result()).error, RunCancelled)
        again = await worker.run("go", run_id="r")
        assert (type(again.error), again.calls[0].in_doubt, len(paid)) == (RunCancelled, True, 1)
        assert not await two.cancel("r")


async def test_runs_can_be_listed_inspected_cancelled_and_pruned(store_url):
    (pay, _), began = bank(approval=True), anyio.Event()

    @agent(tools=[pay])
    async def worker(prompt, ctx):
        if prompt == "wait":
            began.set()
            await anyio.sleep_forever()
        return prompt if prompt == "done" else await ctx.call_tool("pay", {"cents": 1})

    async with Runtime(store=store_url) as runtime:
        await runtime.start(worker)
        await worker.run("done", run_id="a é/1", user_id="u")
        await worker.run("pause", run_id="b")
        live = runtime.submit(worker, "wait")
        await began.wait()
        listed = [(run.run_id, run.status) for run in await runtime.runs()]
        assert listed == [(live.run_id, "running"), ("b", "paused"), ("a é/1", "completed")]
        assert [run.run_id for run in await runtime.runs(status="paused")] == ["b"]
        done = await runtime.inspect("a é/1")
        assert (done.task.prompt, done.user_id, done.result.output) == ("done", "u", "done")
        assert (await runtime.prune(older_than=3600), await runtime.prune(older_than=0)) == (0, 1)
        assert await runtime.cancel("b")
        assert await runtime.cancel(live.run_id)
        assert (await runtime.pending(), await runtime.prune(older_than=0)) == ([], 2)
        with pytest.raises(NotFound):
            await runtime.inspect("b")
        keys = [entry.key for entry in await runtime.store.list("")]
        assert [key for key in keys if not key.startswith(("alive/", "meta/"))] == []


async def test_memory_forgets_old_finished_runs_but_never_a_paused_one():
    pay, paid = bank(approval=True)

    @agent(tools=[pay])
    async def worker(prompt, ctx):
        if prompt == "pause":
            return await ctx.call_tool("pay", {"cents": 1})
        await ctx.store.commit([Put(f"note/{ctx.run_id}", 1)])
        ctx.drop_with_run([Delete(f"note/{ctx.run_id}")])

    async with Runtime(keep_runs=5) as runtime:
        await runtime.start(worker)
        paused = await worker.run("pause")
        for _ in range(50):
            await worker.run("go")
        assert (len(await runtime.runs()), len(await runtime.store.list("note/"))) == (6, 5)
        await runtime.approve(paused.pending[0].id)
        assert ((await runtime.resume(paused.run_id)).ok, paid) == (True, [1])


@jumping_clock
async def test_runs_queue_for_a_lease_across_runtimes():
    store, inside, overlaps = MemoryStore(), [], []

    @agent(timeout=None)
    async def worker(ctx):
        async with ctx.lease("account/7"):
            overlaps.append(len(inside))
            inside.append(1)
            await anyio.sleep(20)
            inside.pop()

    async with Runtime(store=store) as one, Runtime(store=store) as two:
        for handle in [runtime.submit(worker, "go") for runtime in (one, two) * 3]:
            (await handle.result()).unwrap()
    assert overlaps == [0] * 6
