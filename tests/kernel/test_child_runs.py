"""A caller learns all that its remote children did, and leaves none of them behind."""

from contextlib import AsyncExitStack, suppress

import anyio
import pytest

from agentkit import (
    AgentLost,
    AgentStopped,
    BaseAgent,
    DataError,
    LeaseLost,
    MemoryBus,
    MemoryStore,
    Message,
    RunCancelled,
    Runtime,
    RunTimeout,
    StoreError,
    tool,
)
from agentkit.plugin import had_effect
from tests.doubles import BusLink, approve_and_resume, at_once, two_runtimes
from tests.outages import Unsteady, at_each_store_call, revoke
from tests.support import agent, bank, jumping_clock


def relay(name, to, **options):
    @agent(name, **options)
    async def pass_on(ctx):
        return (await ctx.delegate(ctx.runtime.remote(to), "go")).unwrap()

    return pass_on


async def start_chain(stack, store, last, hops, **options):
    """Start `hops` relays that lead to `last`, each in a runtime of its own. Return the first."""
    bus, head = MemoryBus(), last
    for hop in range(hops + 1):
        runtime = await stack.enter_async_context(Runtime(store=store, bus=bus))
        if hop:
            head = relay(f"hop-{hop}", head.name, **(options if hop == hops else {}))
        await runtime.start(head)
    return runtime, head


async def assert_nothing_is_open(runtime):
    assert [run for run in await runtime.runs() if run.status in ("running", "paused")] == []
    assert await runtime.pending() == []


@jumping_clock
@pytest.mark.parametrize("same_store", [True, False], ids=["one store", "two stores"])
@pytest.mark.parametrize("large", ["calls", "output"])
async def test_a_result_too_large_for_a_message_never_hides_an_effect(same_store, large):
    pay, paid = bank()

    @tool(idempotent=True)
    async def read() -> str:
        return "x" * 9 * 2**20

    @agent()
    async def worker(ctx):
        await ctx.call_tool(pay, {"cents": 5})
        await ctx.call_tool(read)
        text = await ctx.call_tool(read) if large == "calls" else "y" * 9 * 2**20
        return text[:1] if large == "calls" else text

    async with two_runtimes(same_store=same_store) as (near, far):
        await far.start(worker)
        result = await near.remote("worker").run("go")
    effects = [call.status for call in result.calls if had_effect(call)]
    if same_store:
        assert (result.error, len(result.output)) == (None, 1 if large == "calls" else 9 * 2**20)
        assert (paid, effects) == ([5], ["completed"])
    else:
        assert [item.kind for item in result.pending] == ["in_doubt"]
        assert (paid, effects) == ([5], ["unknown"])


@jumping_clock
@pytest.mark.parametrize("hops", [1, 2, 3])
async def test_a_timeout_above_several_hops_reports_the_effect_and_the_usage(hops):
    @tool
    async def pay() -> None:
        await anyio.sleep(30)

    @agent()
    async def payer(ctx):
        ctx.charge(tokens=100)
        await ctx.call_tool(pay)

    async with AsyncExitStack() as stack:
        runtime, front = await start_chain(stack, MemoryStore(), payer, hops, timeout=5)
        result = await front.run("go")
        await assert_nothing_is_open(runtime)
    assert isinstance(result.error, RunTimeout)
    assert [(call.tool, call.in_doubt) for call in result.calls] == [("pay", True)]
    assert result.usage.total_tokens == 100


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
@pytest.mark.parametrize("finish", ["cancel", "recover"])
async def test_a_cancellation_that_the_store_interrupts_can_be_finished(landing, finish):
    async def story(store):
        pay, paid = bank(approval=True)

        @agent()
        async def payer(ctx):
            await ctx.call_tool(pay, {"cents": 5})

        async with AsyncExitStack() as stack:
            runtime, front = await start_chain(stack, store.store, payer, hops=2)
            admin = await stack.enter_async_context(Runtime(store=store))
            assert (await front.run("go", run_id="run")).status == "paused"
            store.armed = True
            with suppress(StoreError):
                await admin.cancel("run")
            store.armed = False
            if finish == "cancel" or (await admin.inspect("run")).status == "paused":
                await admin.cancel("run")
            else:
                await runtime.recover()
            assert [run.status for run in await runtime.runs()] == ["cancelled"] * 3
            assert (await runtime.pending(), paid) == ([], [])

    await at_each_store_call(story, landing=landing)


@jumping_clock
@pytest.mark.parametrize("how", ["owner", "elsewhere", "timeout", "timeout in a stall"])
async def test_a_child_whose_task_is_still_in_a_mailbox_never_starts(how):
    (pay, paid), store, bus = bank(), MemoryStore(), MemoryBus()
    link = Unsteady(store)

    class Busy(BaseAgent):
        async def on_message(self, message):
            await anyio.sleep(20)

        async def handle(self, task, ctx):
            await ctx.call_tool(pay, {"cents": 5})
            await ctx.ask("Go on?")

    async with Runtime(store=link, bus=bus) as near, Runtime(store=store, bus=bus) as far:
        await far.start(Busy("busy"))
        await near.start(front := relay("front", "busy", timeout=5))
        await bus.send("busy", Message("inform"))
        handle = near.submit(front, "go", run_id="run")
        await anyio.sleep(1)
        if how == "timeout in a stall":
            link.before("commit", "run/child", lambda: anyio.sleep(8))
        elif how != "timeout":
            assert await (near if how == "owner" else far).cancel("run")
        assert (await handle.result()).status == "failed"
        await anyio.sleep(60)
        await assert_nothing_is_open(far)
    assert paid == []


async def burst(count, seconds):
    """Send tasks that each take `seconds`, and return how many messages that took."""
    store, bus, done = MemoryStore(), BusLink(MemoryBus()), []

    @agent(timeout=None)
    async def worker():
        await anyio.sleep(seconds)
        done.append(1)

    async with Runtime(store=store, bus=bus) as near, Runtime(store=store, bus=bus) as far:
        await far.start(worker)
        results = await at_once(count, lambda: near.remote("worker").run("go"))
    assert ({result.error for result in results}, len(done)) == ({None}, count)
    return bus.sent


@jumping_clock
async def test_a_burst_larger_than_a_mailbox_takes_three_messages_for_each_task():
    assert await burst(2000, seconds=0) <= 3 * 2000


@jumping_clock
async def test_slow_tasks_share_their_heartbeats():
    assert await burst(150, seconds=45) <= 3 * 150 + 45


@jumping_clock
async def test_all_tasks_of_a_dead_receiver_fail_within_one_lease():
    store, bus = MemoryStore(), MemoryBus()
    async with Runtime(store=store, bus=bus) as near, bus.mailbox("dead"):
        began = anyio.current_time()
        results = await at_once(400, lambda: near.remote("dead", lease=10).run("go"))
        assert anyio.current_time() - began < 11
        await assert_nothing_is_open(near)
    assert {type(result.error) for result in results} == {AgentLost}


@jumping_clock
async def test_all_tasks_of_a_receiver_that_dies_at_work_fail_within_one_lease():
    store, bus = MemoryStore(), MemoryBus()
    link = BusLink(bus)

    @agent(timeout=None)
    async def worker():
        await anyio.sleep(1)
        link.down = True
        await anyio.sleep_forever()

    async with Runtime(store=store, bus=bus) as near, Runtime(store=store, bus=link) as far:
        await far.start(worker)
        began = anyio.current_time()
        results = await at_once(200, lambda: near.remote("worker", lease=10).run("go"))
        assert anyio.current_time() - began < 12
    assert {type(result.error) for result in results} == {AgentLost}


@jumping_clock
@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_child_on_another_store_is_stopped_and_its_effect_is_not_denied(how):
    pay, paid = bank()

    @agent()
    async def worker(ctx):
        await ctx.call_tool(pay, {"cents": 1})
        await anyio.sleep(20)
        await ctx.call_tool(pay, {"cents": 2})

    async with two_runtimes(same_store=False) as (near, far):
        await far.start(worker)
        handle = near.submit(relay("front", "worker", timeout=5), "go")
        await anyio.sleep(1)
        if how == "cancel":
            await near.cancel(handle.run_id)
        result = await handle.result()
        await anyio.sleep(60)
        await assert_nothing_is_open(far)
    assert (paid, [had_effect(call) for call in result.calls]) == ([1], [True])


@jumping_clock
@pytest.mark.parametrize("same_store", [True], ids=["one store"])
async def test_cancelling_a_paused_run_withdraws_the_question_of_its_child(same_store):
    @agent()
    async def worker(ctx):
        await ctx.ask("Go on?")

    async with two_runtimes(same_store=same_store) as (near, far):
        await far.start(worker)
        paused = await near.remote("worker").run("go")
        assert await near.cancel(paused.run_id)
        await anyio.sleep(60)
        await assert_nothing_is_open(near)
        await assert_nothing_is_open(far)


def slow_worker(pay, seconds):
    @agent("far", timeout=None)
    async def far(ctx):
        receipt = await ctx.call_tool(pay, {"cents": 5})
        await anyio.sleep(seconds)
        return receipt

    return far


@jumping_clock
async def test_approving_the_question_about_a_lost_child_raises_its_loss_in_the_caller():
    store, bus, (pay, paid) = MemoryStore(), MemoryBus(), bank()
    async with Runtime(store=store, bus=bus) as near:
        async with Runtime(store=store, bus=bus) as far:
            await far.start(slow_worker(pay, 10))
            handle = near.submit(relay("boss", "far", timeout=None), "go")
            await anyio.sleep(1)
        paused = await handle.result()
        assert [item.kind for item in paused.pending] == ["in_doubt"]
        assert (type((await approve_and_resume(near, paused)).error), paid) == (AgentLost, [5])
        await assert_nothing_is_open(near)


async def test_a_childs_question_that_is_too_large_for_the_bus_is_read_from_the_store():
    class Narrow(BusLink):
        async def send(self, receiver, message):
            if "x" * 100 in str(message.content):
                raise DataError("The message is too large.")
            await super().send(receiver, message)

    @agent("far")
    async def asker(ctx):
        return (await ctx.ask("x" * 100)).action

    store, bus = MemoryStore(), MemoryBus()
    async with Runtime(store=store, bus=bus) as near, Runtime(store=store, bus=Narrow(bus)) as far:
        await far.start(asker)
        paused = await near.submit(relay("boss", "far"), "go").result()
        assert [item.reason for item in paused.pending] == ["x" * 100]
        assert (await approve_and_resume(near, paused)).output == "approve"


@jumping_clock
async def test_a_task_whose_mailbox_closes_before_it_is_read_fails_at_once():
    async with Runtime() as runtime:
        async with runtime.bus.mailbox("far"):
            handle = runtime.submit(relay("boss", "far"), "go")
            await anyio.sleep(1)
        with anyio.fail_after(1):
            error = (await handle.result()).error
        assert (type(error), str(error)) == (AgentStopped, "'far' stopped before reading this.")
        await assert_nothing_is_open(runtime)


@jumping_clock
async def test_a_task_that_has_begun_outlives_an_instance_that_stops_without_reading_it():
    store, bus, (pay, paid) = MemoryStore(), MemoryBus(), bank()
    async with Runtime(store=store, bus=(link := BusLink(bus))) as near:
        async with Runtime(store=store, bus=(first_link := BusLink(bus))) as first:
            await first.start(slow_worker(pay, 100))
            handle = near.submit(relay("boss", "far", timeout=None), "go")
            await anyio.sleep(1)
            first_link.down = True
        async with bus.mailbox("far"):
            while link.sent < 2:
                await anyio.sleep(0.1)
        async with Runtime(store=store, bus=bus) as third:
            await third.start(slow_worker(pay, 0))
            assert ((await handle.result()).output, paid) == ("paid 5", [5])


@jumping_clock
async def test_a_caller_stops_waiting_for_a_cancelled_child_whose_runtime_closes():
    store, bus, (pay, _) = MemoryStore(), MemoryBus(), bank()
    async with Runtime(store=store, bus=(link := BusLink(bus))) as near:
        async with Runtime(store=store, bus=bus) as far:
            await far.start(slow_worker(pay, 100))
            handle = near.submit(relay("boss", "far"), "go")
            await anyio.sleep(1)
            link.down = True
            handle.cancel()
            await anyio.sleep(0.1)
        with anyio.fail_after(0.1):
            result = await handle.result()
        assert (type(result.error), [call.tool for call in result.calls]) == (RunCancelled, ["pay"])
        await assert_nothing_is_open(near)


@jumping_clock
async def test_a_caller_that_has_lost_its_lease_does_not_cancel_its_successors_child():
    store = Unsteady(MemoryStore())
    async with Runtime(store=store) as runtime, runtime.bus.mailbox("far"):
        store.before("commit", "cancelling/", lambda: revoke(store.store, "run/r"))
        result = await runtime.submit(relay("boss", "far", timeout=1), "go", run_id="r").result()
        assert type(result.error) is LeaseLost
        assert [(run.run_id, run.status) for run in await runtime.runs()] == [("r", "running")]


@jumping_clock
async def test_a_run_stays_open_if_an_outage_keeps_it_from_cancelling_a_child_it_did_not_replay():
    store, delay = Unsteady(MemoryStore()), 0

    @agent("boss")
    async def boss(ctx):
        await anyio.sleep(delay)
        await ctx.delegate(ctx.runtime.remote("far"), "go")

    async with Runtime(store=store) as runtime:
        await runtime.start(boss, slow_worker(bank(approval=True)[0], 0))
        await runtime.approve((await boss.run("go", run_id="r")).pending[0].id)
        delay = 10
        handle = await runtime.submit_resume("r")
        await anyio.sleep(1)
        store.fail("commit", "cancelling/")
        handle.cancel()
        assert type((await handle.result()).error) is StoreError
        assert await runtime.cancel("r")
        assert [run.status for run in await runtime.runs()] == ["cancelled"] * 2
