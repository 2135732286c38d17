"""A store that fails leaves the run open, and costs no effect twice."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from agentkit import (
    Append,
    BaseAgent,
    Budget,
    Conflict,
    LeaseLost,
    MemoryBus,
    MemoryStore,
    Put,
    RunCancelled,
    Runtime,
    RunTimeout,
    SQLiteStore,
    StoreError,
    UsageError,
)
from agentkit.plugin import suspend_on_store_error
from tests.outages import Unsteady, at_each_store_call, revoke, see_through
from tests.support import ASK, agent, bank, jumping_clock, metered


@pytest.fixture
async def store(tmp_path):
    store = Unsteady(SQLiteStore(tmp_path / "agents.db", synchronous="normal"))
    yield store
    await store.aclose()


def payer(**options):
    pay, paid = bank(**options)

    @agent(tools=[pay])
    async def payer(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    return payer, paid


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
@pytest.mark.parametrize("where", ["local", "same runtime", "other runtime"])
async def test_whichever_store_call_fails_the_run_ends_with_each_effect_once(where, landing):
    async def story(store):
        (pay, paid), model, bus = bank(approval=True), metered(), MemoryBus()

        @agent("clerk", tools=[pay])
        async def clerk(ctx):
            await ctx.store.commit([Append("ledger", ["due"])])
            return await ctx.call_tool("pay", {"cents": 5})

        @agent("boss")
        async def boss(ctx):
            await ctx.call_model(model, ASK)
            await ctx.store.commit([Append("ledger", ["open"])])
            return await ctx.delegate(clerk if where == "local" else here.remote("clerk"), "go")

        async with Runtime(store=store, bus=bus) as here, Runtime(store=store, bus=bus) as there:
            await (there if where == "other runtime" else here).start(clerk)
            await here.start(boss)
            store.armed = True
            result = await see_through(here, lambda: boss.run("go", run_id="r"), paid)
            store.armed = False
            assert (result.error, result.output, paid) == (None, "paid 5", [5])
            assert await store.read("ledger") == ["open", "due"]
            await anyio.sleep(10)
            assert (await store.list("open/"), await here.pending()) == ([], [])

    await at_each_store_call(story, landing=landing)


async def test_a_run_that_cannot_be_recorded_does_nothing_and_can_be_tried_again(store):
    worker, paid = payer()
    async with Runtime(store=store) as runtime:
        await runtime.start(worker)
        store.fail("commit", "run/")
        assert type((await worker.run("go", run_id="r")).error) is StoreError
        assert (paid, await runtime.runs()) == ([], [])
        assert ((await worker.run("go", run_id="r")).output, paid) == ("paid 5", [5])


async def test_no_handler_can_work_around_a_question_that_was_not_stored(store):
    caught = []

    @agent()
    async def asker(ctx):
        try:
            await ctx.ask("Go on?")
        except Exception as error:
            caught.append(error)

    async with Runtime(store=store) as runtime:
        await runtime.start(asker)
        store.fail("commit", "pending/")
        assert type((await asker.run("go", run_id="r")).error) is StoreError
        assert (caught, await runtime.pending()) == ([], [])
        [again] = await runtime.recover()
        assert [item.reason for item in again.pending] == ["Go on?"]


@pytest.mark.parametrize(("method", "prefix"), [("commit", "lease/"), ("read", "run/")])
async def test_a_resume_that_the_store_fails_leaves_the_run_to_any_process(store, method, prefix):
    worker, paid = payer(approval=True)
    async with Runtime(store=store) as here, Runtime(store=store.store) as there:
        await here.start(worker)
        await here.approve((await worker.run("go", run_id="r")).pending[0].id)
        store.fail(method, prefix)
        assert type((await here.resume("r")).error) is StoreError
        assert (paid, await store.list("lease/")) == ([], [])
        await there.start(worker.clone())
        assert ((await there.resume("r")).output, paid) == ("paid 5", [5])


async def test_a_resume_that_loses_its_lease_at_once_makes_no_call(store):
    worker, paid = payer(approval=True)

    async def then_lose_it():
        store.before("get", "run/", lambda: revoke(store.store, "run/"))

    async with Runtime(store=store) as runtime:
        await runtime.start(worker)
        await runtime.approve((await worker.run("go", run_id="r")).pending[0].id)
        store.before("commit", "lease/", then_lose_it)
        assert (type((await runtime.resume("r")).error), paid) == (LeaseLost, [])
        assert ((await runtime.resume("r")).output, paid) == ("paid 5", [5])


async def test_of_two_answers_at_once_the_first_stands(store):
    worker, paid = payer(approval=True)
    async with Runtime(store=store) as here, Runtime(store=store.store) as there:
        await here.start(worker)
        [item] = (await worker.run("go", run_id="r")).pending
        store.before("commit", "answered/", lambda: there.reject(item.id, by="ann"))
        with pytest.raises(UsageError, match="already"):
            await here.approve(item.id, by="sam")
        assert ((await here.resume("r")).ok, paid) == (False, [])
        assert (await here.inspect("r")).questions[0].decision.by == "ann"


async def test_a_keyed_budget_that_a_rival_charges_meanwhile_counts_both(store):
    async with Runtime(store=store) as here, Runtime(store=store.store) as there:

        @agent()
        async def rival(ctx):
            await ctx.charge(tokens=7)

        def spend(runtime, spender):
            return runtime.submit(spender, "go", budget=Budget(tokens=9000, key="team")).result()

        @agent()
        async def spender(ctx):
            store.before("commit", "budget/", lambda: spend(there, rival))
            await ctx.charge(tokens=100)

        assert (await spend(here, spender)).ok
        await (budget := Budget(tokens=9000, key="team")).refresh(store)
        assert budget.spent_tokens == 107


@jumping_clock
async def test_a_transaction_that_never_wins_raises_conflict_and_does_so_again_on_replay():
    tries = []

    async def doomed():
        tries.append(1)
        return None, [Put("seat", "mine", expect=12345)]

    @agent()
    async def booker(ctx):
        with pytest.raises(Conflict) as raised:
            await ctx.transact("book", doomed)
        await ctx.ask("Go on?")
        return raised.value.key

    paused = await booker.run("go")
    await booker.runtime.approve(paused.pending[0].id)
    assert ((await booker.runtime.resume(paused.run_id)).output, len(tries)) == ("seat", 100)


@jumping_clock
async def test_a_background_run_goes_on_with_an_answer_that_was_given_during_an_outage():
    store, (worker, paid) = Unsteady(MemoryStore()), payer(approval=True)
    async with Runtime(store=store) as here, Runtime(store=store.store) as there:
        await here.start(worker)
        [item] = (await here.submit(worker, "go", auto_resume=True).result()).pending
        store.down = True
        await there.approve(item.id)
        await anyio.sleep(10)
        assert paid == []
        store.down = False
        await anyio.sleep(10)
        assert (paid, (await there.inspect(item.run_id)).status) == ([5], "completed")


@jumping_clock
async def test_a_standby_outlasts_an_outage_and_then_takes_over():
    class Keeper(BaseAgent):
        exclusive = True

    store = Unsteady(MemoryStore())
    async with Runtime(store=store.store) as first, Runtime(store=store) as second:
        await first.start(leader := Keeper("keeper"))
        await second.start(standby := Keeper("keeper"))
        store.down = True
        await first.stop(leader)
        await anyio.sleep(20)
        assert standby.state == "standby"
        store.down = False
        await anyio.sleep(6)
        assert standby.state == "running"


@jumping_clock
async def test_a_runtime_closes_in_an_outage_and_another_recovers_its_run():
    store, (pay, paid) = Unsteady(MemoryStore()), bank()

    async def slow(ctx):
        await ctx.call_tool("pay", {"cents": 5})
        await anyio.sleep(10)
        return "done"

    async with Runtime(store=store) as old:
        old.submit(agent(tools=[pay])(slow), "go")
        await anyio.sleep(3)
        store.down = True
    async with Runtime(store=store.store) as new:
        await new.start(agent(tools=[pay])(slow))
        assert ([result.output for result in await new.recover()], paid) == (["done"], [5])


@jumping_clock
async def test_a_run_stays_open_until_it_has_cancelled_its_child_and_counted_its_spend():
    store, bus, budget = Unsteady(MemoryStore()), MemoryBus(), Budget(tokens=500)

    @agent("far")
    async def far(ctx):
        await ctx.charge(tokens=20)
        await anyio.sleep(0.5)
        store.fail("commit", "lease/run/r")
        await anyio.sleep(50)

    async with Runtime(store=store, bus=bus) as here, Runtime(store=store.store, bus=bus) as there:
        await there.start(far)
        first = await here.remote("far").run("go", run_id="r", budget=budget, timeout=1)
        assert (type(first.error), (await here.inspect("r")).status) == (StoreError, "running")
        result = await here.resume("r")
        assert (type(result.error), await store.list("open/")) == (RunTimeout, [])
    assert (result.usage.total_tokens, budget.spent_tokens) == (20, 20)


@jumping_clock
async def test_a_child_on_another_store_that_never_reports_is_charged_its_whole_share():
    bus, budget = MemoryBus(), Budget(tokens=400)

    @agent("far")
    async def far():
        with anyio.CancelScope(shield=True):
            await anyio.sleep(50)

    async with Runtime(bus=bus) as here, Runtime(bus=bus) as there:
        await there.start(far)
        result = await here.remote("far").run("go", budget=budget, timeout=1)
    assert (type(result.error), result.calls[0].in_doubt) == (RunTimeout, True)
    assert budget.spent_tokens == 100


@jumping_clock
async def test_a_store_failure_in_taking_a_lease_leaves_the_run_open():
    @agent()
    async def holder(ctx):
        async with ctx.lease("desk"):
            return "held"

    async with Runtime(store=(store := Unsteady(MemoryStore()))) as runtime:
        await runtime.start(holder)
        store.fail("commit", "lease/desk")
        assert type((await holder.run("go", run_id="r")).error) is StoreError
        assert (await runtime.inspect("r")).status == "running"


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("taken", [False, True])
@jumping_clock
async def test_a_lease_ends_with_its_block_and_can_fail_nothing_after_it(goes_on, taken):
    store, seen = MemoryStore(), []

    async def leases():
        return [entry.value for entry in await store.list("lease/desk")]

    @agent()
    async def holder(ctx):
        async with ctx.lease("desk"):
            if taken:
                await store.commit([Put("lease/desk", "a rival's")])
        if goes_on:
            await anyio.sleep(0.001)
            seen.extend(await leases())
        return "held"

    async with Runtime(store=store) as runtime:
        await runtime.start(holder)
        assert (await holder.run("go", run_id="r")).output == "held"
        assert (await runtime.inspect("r")).status == "completed"
        assert await leases() == ["a rival's"] * taken
        assert seen == ["a rival's"] * (taken and goes_on)


@jumping_clock
async def test_a_lease_at_the_end_of_a_run_goes_with_its_last_commit_or_else_the_next_beat():
    @agent()
    async def holder(ctx):
        async with ctx.lease("desk"):
            store.fail("commit", "lease/desk")

    async with Runtime(store=(store := Unsteady(MemoryStore()))) as runtime:
        await runtime.start(holder)
        assert type((await holder.run("go", run_id="r")).error) is StoreError
        assert len(await store.list("lease/")) == 2
        await anyio.sleep(3)
        assert not await store.list("lease/")


@jumping_clock
async def test_a_run_that_was_cancelled_from_elsewhere_gives_up_its_lease_at_once():
    @agent()
    async def holder(ctx):
        async with ctx.lease("desk"):
            await Runtime(store=store).cancel("r")

    async with Runtime(store=(store := MemoryStore())) as runtime:
        await runtime.start(holder)
        assert type((await holder.run("go", run_id="r")).error) is RunCancelled
        assert not await store.list("lease/")


@pytest.mark.parametrize("whose", ["ours", "a rival's"])
@jumping_clock
async def test_a_claim_whose_reply_was_lost_is_given_up_if_it_landed(whose):
    class Forgetful(MemoryStore):
        async def commit(self, writes):
            claims = writes[0].key == "lease/desk" and isinstance(writes[0], Put)
            if claims and whose != "ours":
                writes = [Put("lease/desk", [whose, 0])]
            revision = await super().commit(writes)
            if claims:
                raise StoreError("The reply was lost.")
            return revision

    @agent()
    async def holder(ctx):
        async with ctx.lease("desk"):
            pass

    async with Runtime(store=(store := Forgetful())) as runtime:
        await runtime.start(holder)
        assert type((await holder.run("go")).error) is StoreError
        await anyio.sleep(3)
        assert len(await store.list("lease/")) == (whose != "ours")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_lease_can_be_held_from_another_event_loop(store):
    @agent()
    async def holder(ctx):
        async with ctx.lease("desk"):
            return "held"

    async with Runtime(store=store) as runtime:
        await runtime.start(holder)
        on_trio = partial(anyio.run, holder.run, "go", backend="trio")
        with ThreadPoolExecutor() as threads:
            assert (await asyncio.wrap_future(threads.submit(on_trio))).output == "held"
        assert not await store.list("lease/")


@agent("far")
async def far(ctx):
    raise StoreError("The agent's own store is away.")


@jumping_clock
async def test_a_remote_child_that_failed_for_good_with_a_store_error_ends_its_caller():
    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(far)
        for _ in range(3):
            await runtime.remote("far").run("go", run_id="r")
        assert sorted(run.status for run in await runtime.runs()) == ["failed", "failed"]


async def test_an_agent_can_catch_the_failure_of_a_store_of_its_own():
    (cache := Unsteady(MemoryStore())).down = True

    @agent()
    async def reader(ctx):
        try:
            return await ctx.step("cache", lambda: cache.get("k"))
        except StoreError:
            return "no cache"

    assert (await reader.run("go")).output == "no cache"


async def test_an_outage_in_the_replay_of_a_log_read_leaves_the_run_open(store):
    @agent()
    async def reader(ctx):
        orders = await ctx.store.read("orders")
        await ctx.ask("Go on?")
        return orders

    async with Runtime(store=store) as runtime:
        await runtime.start(reader)
        await store.commit([Append("orders", ["A7"])])
        await runtime.approve((await reader.run("go", run_id="r")).pending[0].id)
        store.fail("read", "orders")
        assert type((await runtime.resume("r")).error) is StoreError
        assert (await runtime.resume("r")).output == ["A7"]


@pytest.mark.parametrize("can_confirm", [True, False])
async def test_a_delegates_charge_is_not_lost_when_its_commit_fails(can_confirm):
    store, budget = Unsteady(MemoryStore()), Budget(tokens=1000, key="team")

    @agent()
    async def helper(ctx):
        ctx.charge(tokens=100)

    @agent()
    async def boss(ctx):
        await ctx.delegate(helper, "go")

    async with Runtime(store=store) as runtime:
        await runtime.start(boss, helper)
        store.fail("commit", "budget/team/charge/")
        if not can_confirm:
            store.fail("read", "run/")
        assert isinstance((await boss.run("go", run_id="r", budget=budget)).error, StoreError)
        result = await runtime.resume("r")
        await budget.refresh(store.store)
    assert (result.ok, result.usage.total_tokens, budget.spent_tokens) == (True, 100, 100)


async def test_a_conflict_is_no_outage_and_reaches_the_code_that_wrote(store):
    @agent()
    async def writer(ctx):
        with pytest.raises(Conflict):
            async with suspend_on_store_error():
                await store.commit([Put("stock", 1, expect=7)])
        return "handled"

    assert (await writer.run("go")).output == "handled"
