"""A watcher of the root run sees a child run's events as it sees those of a local delegate."""

import itertools
import os
import signal
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from agentkit import (
    DataError,
    MemoryBus,
    MemoryStore,
    Runtime,
    StoreError,
    UsageError,
    tool,
)
from tests.conversations import helpers
from tests.conversations.helpers import WORDS, shown, stored_text, types, watched
from tests.crash.story import PROCESSES, url_of
from tests.doubles import BusLink, two_runtimes
from tests.outages import Unsteady, at_each_store_call
from tests.support import agent, bank, jumping_clock

STORES = pytest.mark.parametrize("same_store", [True, False], ids=["one store", "two stores"])


speaker = partial(helpers.speaker, delay=0.15, timeout=None)


def caller(name, target, *, lease=30, timeout=None):
    """An agent that delegates to an agent, or to the remote agent of a name."""

    @agent(name, timeout=None)
    async def call(ctx):
        to = ctx.runtime.remote(target, lease=lease) if isinstance(target, str) else target
        result = await ctx.delegate(to, "go", timeout=timeout)
        return result.output if result.ok else type(result.error).__name__

    return call


def look(output="ok"):
    async def look(cents: int) -> str:
        return output

    return tool(look, idempotent=True)


def outline(events):
    """Return the events other than the text, which a crash may have to repeat."""
    return [(e.type, e.agent, e.depth) for e in events if not e.type.startswith("text")]


def outline_of(*callers):
    """Return the outline of a run in which `speaker` calls one tool."""
    agents = [(name, depth) for depth, name in enumerate([*callers, "speaker"])]
    return [
        ("run_started", *agents[0]),
        *(("agent_started", *each) for each in agents),
        ("tool_call", *agents[-1]),
        ("tool_result", *agents[-1]),
        *(("agent_finished", *each) for each in reversed(agents)),
        ("result", callers[0], None),
    ]


async def submit(runtime, root, **options):
    await runtime.start(root)
    return await runtime.submit(root, "go", run_id="r", record_events=True, **options)


@jumping_clock
@pytest.mark.parametrize("place", ["local", "same runtime", "same store", "another store"])
async def test_a_grandchild_that_pauses_is_seen_alike_wherever_it_runs(place):
    async with two_runtimes(same_store=place != "another store") as (near, far):
        worker = speaker(bank(approval=True)[0])
        middle = caller("middle", worker if place == "local" else "speaker")
        await near.start(worker)
        await (far if "store" in place else near).start(middle)
        await submit(
            near, caller("boss", middle if place == "local" else "middle"), auto_resume=True
        )
        before = await watched(near, "r", until="paused")
        assert shown(before) == WORDS
        await near.approve(before[-1].pending[0].id)
        events = before[:-1] + await watched(near, "r", before[-1].id)
    assert shown(events) == WORDS + "!" and "text_reset" not in types(events)
    assert outline(events) == outline_of("boss", "middle")


@jumping_clock
@STORES
async def test_the_text_of_a_child_is_seen_while_it_is_written(same_store):
    async with two_runtimes(same_store=same_store) as (near, far):
        await far.start(speaker(delay=10))
        await submit(near, caller("boss", "speaker"))
        assert shown(await watched(near, "r", until="text")) == "one"
        await near.cancel("r")


@jumping_clock
@STORES
@pytest.mark.parametrize("side", ["caller", "child"])
async def test_no_lost_message_loses_or_repeats_an_event(same_store, side):
    class Lossy(BusLink):
        async def send(self, receiver, message):
            self.down = self.sent == lost
            await super().send(receiver, message)

    for lost in itertools.count():
        store, bus = MemoryStore(), MemoryBus()
        link = Lossy(bus)
        async with (
            Runtime(store=store, bus=link if side == "caller" else bus) as near,
            Runtime(
                store=store if same_store else MemoryStore(), bus=link if side == "child" else bus
            ) as far,
        ):
            await far.start(speaker(look(), delay=0.07))
            await (await submit(near, caller("boss", "speaker", lease=2))).result()
            events = await watched(near, "r")
        assert (shown(events), outline(events)) == (WORDS + "!", outline_of("boss")), lost
        if link.sent <= lost:
            break
    assert lost > (0 if same_store else 3)


@jumping_clock
@STORES
@pytest.mark.parametrize("side", ["caller", "child"])
@pytest.mark.parametrize("landing", [False, True])
async def test_no_failure_of_a_store_loses_or_repeats_an_event(same_store, side, landing):
    async def story(failing):
        other, bus = failing.store if same_store else MemoryStore(), MemoryBus()
        async with (
            Runtime(store=failing if side == "caller" else other, bus=bus, lease=1) as near,
            Runtime(store=failing if side == "child" else other, bus=bus, lease=1) as far,
        ):
            await far.start(speaker(look(), delay=0.04))
            handle = await submit(near, caller("boss", "speaker"))
            failing.armed = True
            result = await handle.result()
            failing.armed = False
            if isinstance(result.error, StoreError):
                await near.resume("r")
            events = await watched(near, "r")
        assert (shown(events), outline(events)) == (WORDS + "!", outline_of("boss"))

    await at_each_store_call(story, landing=landing)


@jumping_clock
@STORES
async def test_a_reply_goes_on_where_it_was_when_its_caller_comes_back(same_store):
    store, bus = MemoryStore(), MemoryBus()
    async with Runtime(store=store if same_store else MemoryStore(), bus=bus) as far:
        await far.start(speaker(look(), delay=1))
        async with Runtime(store=store, bus=bus) as first:
            await submit(first, caller("boss", "speaker"))
            await watched(first, "r", until="text")
        await anyio.sleep(2)
        async with Runtime(store=store, bus=bus) as second:
            await second.start(caller("boss", "speaker"))
            await second.resume("r")
            events = await watched(second, "r")
    assert "text_reset" not in types(events)
    assert (shown(events), outline(events)) == (WORDS + "!", outline_of("boss"))


@jumping_clock
@STORES
async def test_half_a_reply_is_reset_when_another_process_takes_the_child_over(same_store):
    store, bus = MemoryStore(), MemoryBus()
    async with (
        Runtime(store=store, bus=bus) as near,
        Runtime(store=store if same_store else MemoryStore(), bus=bus) as second,
    ):
        async with Runtime(store=store if same_store else MemoryStore(), bus=bus) as first:
            await first.start(speaker(delay=1))
            await submit(near, caller("boss", "speaker"))
            await watched(near, "r", until="text")
            await second.start(speaker(delay=1))
        events = await watched(near, "r")
    texts = [each for each in types(events) if each.startswith("text")]
    assert (texts, shown(events)) == (["text", "text_reset", "text"], WORDS)


@asynccontextmanager
async def process_that_can_die(store, bus, *agents):
    """Yield a function that cuts a runtime off from its store and its bus."""

    def die():
        own_store.down = link.down = True

    own_store, link = Unsteady(store), BusLink(bus)
    async with Runtime(store=own_store, bus=link, lease=100) as runtime:
        await runtime.start(*agents)
        yield die


@jumping_clock
async def test_half_a_reply_is_reset_at_once_when_the_child_begins_afresh_on_the_callers_store():
    store, bus = MemoryStore(), MemoryBus()
    async with Runtime(store=store, bus=bus) as near, Runtime(store=store, bus=bus) as second:
        async with process_that_can_die(MemoryStore(), bus, speaker(delay=1)) as die:
            await submit(near, caller("boss", "speaker"))
            await watched(near, "r", until="text")
            die()
        await second.start(speaker(delay=1))
        events = await watched(near, "r")
    texts = [each for each in types(events) if each.startswith("text")]
    assert (texts, shown(events)) == (["text", "text_reset", "text"], WORDS)


@jumping_clock
@STORES
async def test_half_a_reply_is_reset_when_the_child_is_lost(same_store):
    store, bus = MemoryStore(), MemoryBus()
    childs_store = store if same_store else MemoryStore()
    async with (
        Runtime(store=store, bus=bus) as near,
        process_that_can_die(childs_store, bus, speaker(delay=1)) as die,
    ):
        await submit(near, caller("boss", "speaker", lease=2))
        await watched(near, "r", until="text")
        die()
        events = await watched(near, "r", until="text_reset")
        await near.cancel("r")
    assert (events[-1].type, shown(events)) == ("text_reset", "")


@jumping_clock
async def test_what_a_grandchild_said_is_seen_although_the_child_between_was_lost():
    store, bus = MemoryStore(), MemoryBus()
    async with (
        Runtime(store=store, bus=bus) as near,
        process_that_can_die(store, bus, caller("middle", "speaker")) as die,
    ):
        await near.start(speaker(delay=0.3))
        await submit(near, caller("boss", "middle", lease=4))
        assert shown(await watched(near, "r", until="text")) == "one"
        die()
        events = await watched(near, "r")
    assert (shown(events), events[-1].result.output) == (WORDS, "AgentLost")


@jumping_clock
@pytest.mark.parametrize("place", ["local", "same runtime", "same store", "another store"])
async def test_the_text_of_a_child_that_runs_out_of_time_stays(place):
    async with two_runtimes(same_store=place != "another store") as (near, far):
        await (far if "store" in place else near).start(worker := speaker(delay=1))
        await submit(near, caller("boss", worker if place == "local" else "speaker", timeout=2.1))
        events = await watched(near, "r")
    assert (shown(events), events[-1].result.output) == ("one two", "RunTimeout")


@jumping_clock
@STORES
async def test_only_an_event_too_large_for_the_bus_needs_a_shared_store(same_store):
    class Narrow(BusLink):
        async def send(self, receiver, message):
            if "result" not in message.content and "x" * 100 in str(message.content):
                raise DataError("The message is too large.")
            await super().send(receiver, message)

    store, bus = MemoryStore(), MemoryBus()
    async with (
        Runtime(store=store, bus=bus) as near,
        Runtime(store=store if same_store else MemoryStore(), bus=Narrow(bus)) as far,
    ):
        await far.start(speaker(look("x" * 100), delay=0))
        await submit(near, caller("boss", "speaker"))
        events = await watched(near, "r")
    expected = [each for each in outline_of("boss") if same_store or each[0] != "tool_result"]
    assert (shown(events), outline(events)) == (WORDS + "!", expected)


def counter(count):
    """An agent that waits a second, and then reports that many numbers."""

    @agent("counter")
    async def report(ctx):
        await anyio.sleep(1)
        for number in range(count):
            ctx.report_decision("number", str(number))

    return report


def numbers_in(events):
    return [int(event.choice) for event in events if event.type == "decision"]


async def let_the_counter_finish_without_its_caller(store, bus):
    async with Runtime(store=store, bus=bus) as runtime:
        await submit(runtime, caller("boss", "counter"))
        await anyio.sleep(0.5)
    await anyio.sleep(10)


async def resume_and_watch(store, bus):
    async with Runtime(store=store, bus=bus) as runtime:
        await runtime.start(caller("boss", "counter"))
        await runtime.submit_resume("r")
        return await watched(runtime, "r")


@jumping_clock
@STORES
async def test_a_child_may_have_more_events_than_one_read_returns(same_store):
    async with two_runtimes(same_store=same_store) as (near, far):
        await far.start(counter(450))
        await submit(near, caller("boss", "counter"))
        events = await watched(near, "r")
    assert numbers_in(events) == [*range(450)]


@jumping_clock
async def test_a_caller_that_is_far_behind_its_child_catches_up_in_small_commits():
    class Measured(Unsteady):
        async def commit(self, writes):
            sizes.append(sum(write.key.startswith("events/r/") for write in writes))
            return await super().commit(writes)

    store, bus, sizes = MemoryStore(), MemoryBus(), []
    async with Runtime(store=store, bus=bus) as far:
        await far.start(counter(900))
        await let_the_counter_finish_without_its_caller(store, bus)
        events = await resume_and_watch(Measured(store), bus)
    assert numbers_in(events) == [*range(900)]
    assert max(sizes) < 300


@jumping_clock
@pytest.mark.parametrize("count", [998, 1300], ids=["all deleted", "some deleted"])
async def test_a_child_whose_pruning_was_interrupted_sends_the_events_that_are_left(count):
    store, childs_store, bus = MemoryStore(), Unsteady(MemoryStore()), MemoryBus()
    async with Runtime(store=childs_store, bus=bus) as far:
        await far.start(counter(count))
        await let_the_counter_finish_without_its_caller(store, bus)
        childs_store.fail("commit", "event-state/")
        with pytest.raises(StoreError):
            await far.prune(older_than=0)
        events = await resume_and_watch(store, bus)
    # The first commit deleted `agent_started` and the 999 events after it.
    assert numbers_in(events) == [*range(999, count)]
    assert events[-1].result.ok


@jumping_clock
async def test_a_silent_child_sends_again_what_its_caller_took_and_failed_to_store():
    @agent("counter", timeout=None)
    async def report_and_wait(ctx):
        await anyio.sleep(1)
        ctx.report_decision("number", "7")
        await anyio.sleep_forever()

    store, bus = Unsteady(MemoryStore()), MemoryBus()
    async with Runtime(store=store, bus=bus) as near, Runtime(store=MemoryStore(), bus=bus) as far:
        await far.start(report_and_wait)
        handle = await submit(near, caller("boss", "counter"))
        await anyio.sleep(0.9)
        store.down = True
        assert isinstance((await handle.result()).error, StoreError)
        store.down = False
        await near.submit_resume("r")
        assert numbers_in(await watched(near, "r", until="decision")) == [7]
        await near.cancel("r")


@jumping_clock
@pytest.mark.parametrize("approval", [False, True])
async def test_parallel_calls_with_the_same_id_are_each_seen_once(approval):
    @tool(approval=approval)
    async def pay(cents: int) -> None:
        await anyio.sleep(1)

    async def branch(cents, ctx):  # some models give the first call of every reply the same id
        await ctx.call_tool(pay, {"cents": cents}, call_id="call_0")

    @agent("boss")
    async def boss(ctx):
        await ctx.gather(partial(branch, 1), partial(branch, 2))

    async with Runtime() as runtime:
        result = await (await submit(runtime, boss)).result()
        assert len(result.pending) == 2 * approval
        for item in result.pending:  # the second call goes through two pauses
            await runtime.approve(item.id)
            await runtime.resume("r")
        events = await watched(runtime, "r")
    assert sorted(e.arguments["cents"] for e in events if e.type == "tool_call") == [1, 2]
    assert sum(e.type == "tool_result" for e in events) == 2


@jumping_clock
@pytest.mark.parametrize("is_here", [False, True])
async def test_a_listener_of_a_recorded_run_gets_the_text_once_too(is_here):
    async with two_runtimes() as (near, far):
        await (near if is_here else far).start(speaker())
        handle = await submit(near, caller("boss", "speaker"), stream=True)
        heard = "".join([event.text async for event in handle.events() if event.type == "text"])
        assert heard == shown(await watched(near, "r")) == WORDS


@pytest.mark.parametrize("how", ["prune", "erase"])
async def test_the_events_of_a_child_are_deleted_with_it(runtime, how):
    await runtime.start(speaker(delay=0))
    await (await submit(runtime, caller("boss", "speaker"), user_id="sam")).result()
    assert "events/child-" in await stored_text(runtime.store)
    await (runtime.prune(older_than=0) if how == "prune" else runtime.erase(user_id="sam"))
    left = await stored_text(runtime.store)
    assert not any(word in left for word in ("three", "events/", "event-state/", "changed/"))


async def test_a_child_is_watched_through_its_root():
    async with Runtime() as runtime:
        await runtime.start(speaker(delay=0))
        await (await submit(runtime, caller("boss", "speaker"))).result()
        (child,) = [run for run in await runtime.runs() if run.parent_id]
        assert not child.records_events
        with pytest.raises(UsageError, match="Watch the root run"):
            await watched(runtime, child.run_id)


async def play(side, store, bus, on_ready=lambda: None):
    """Be the process of the caller until the run ends, or that of the child for good."""
    async with Runtime(store=store, bus=bus, lease=1) as runtime:
        if side == "caller":
            on_ready()
            await (await submit(runtime, caller("boss", "speaker"))).result()
        else:
            await runtime.start(speaker(look(), delay=0.05))
            on_ready()
            await anyio.sleep_forever()


class DiesAfterStoring(Unsteady):
    """A real store, whose process is killed as soon as it has stored an event of some type."""

    def __init__(self, url, event_type):
        super().__init__(Runtime().open_store(url))
        self.mark = f'"type":"{event_type}"'.encode()

    async def commit(self, writes):
        revision = await super().commit(writes)
        if any(write.key.startswith("events/") and self.mark in write.data for write in writes):
            os.kill(os.getpid(), signal.SIGKILL)
        return revision


def die_after(event_type, side, url, bus, ready):
    anyio.run(play, side, DiesAfterStoring(url, event_type), bus, ready.set)


@pytest.mark.parametrize("side", ["caller", "child"])
@pytest.mark.parametrize("moment", ["text", "tool_result"])
async def test_a_killed_process_leaves_the_events_whole(side, moment, redis_url, tmp_path):
    url, bus, ready = url_of(tmp_path), f"{redis_url}&lease=1", PROCESSES.Event()
    victim = PROCESSES.Process(target=die_after, args=(moment, side, url, bus, ready), daemon=True)
    async with Runtime(store=url) as viewer, anyio.create_task_group() as tasks:
        if side == "caller":
            tasks.start_soon(play, "child", url, bus, (is_serving := anyio.Event()).set)
            await is_serving.wait()
        victim.start()
        assert await anyio.to_thread.run_sync(ready.wait, 60)
        if side == "child":
            tasks.start_soon(play, "caller", url, bus)
        await anyio.to_thread.run_sync(victim.join, 60)
        assert victim.exitcode == -signal.SIGKILL
        tasks.start_soon(play, side, url, bus)
        events = await watched(viewer, "r")
        tasks.cancel_scope.cancel()
    assert (shown(events), outline(events)) == (WORDS + "!", outline_of("boss"))


@jumping_clock
async def test_a_result_that_overtakes_the_childs_events_waits_for_them():
    class Lossy(BusLink):
        has_sent_result = False

        async def send(self, receiver, message):
            self.has_sent_result |= "result" in message.content
            if self.has_sent_result or "recorded" not in message.content:
                await super().send(receiver, message)

    bus = MemoryBus()
    async with (
        Runtime(store=MemoryStore(), bus=bus) as near,
        Runtime(store=MemoryStore(), bus=Lossy(bus)) as far,
    ):
        await far.start(speaker(look(), delay=0))
        await submit(near, caller("boss", "speaker"))
        events = await watched(near, "r")
    assert (shown(events), outline(events)) == (WORDS + "!", outline_of("boss"))


@jumping_clock
async def test_a_bus_that_refuses_every_batch_of_events_lets_the_child_finish_and_asks_a_person():
    class Narrow(BusLink):
        async def send(self, receiver, message):
            if "recorded" in message.content:
                raise DataError("The message is too large.")
            await super().send(receiver, message)

    store, bus = MemoryStore(), MemoryBus()
    async with (
        Runtime(store=MemoryStore(), bus=bus) as near,
        Runtime(store=store, bus=Narrow(bus)) as far,
    ):
        await far.start(speaker(look()))
        await submit(near, caller("boss", "speaker"))
        await anyio.sleep(5)
        assert [item.kind for item in await near.pending()] == ["in_doubt"]
        assert [run.status for run in await far.runs()] == ["completed"]
