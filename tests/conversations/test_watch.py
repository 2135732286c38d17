"""Recorded events can be read in any process, from any point, and none is lost or repeated."""

import itertools
import signal

import anyio
import pytest

from agentkit import (
    MemoryBus,
    MemoryStore,
    ModelError,
    NotFound,
    Runtime,
    StoreError,
    UsageError,
    tool,
)
from agentkit.testing import FakeClock
from tests.conversations.helpers import (
    WORDS,
    SlowModel,
    shown,
    speaker,
    stored_text,
    streamed,
    types,
    watched,
)
from tests.crash.story import PROCESSES, Doomed, url_of
from tests.doubles import two_runtimes
from tests.outages import Unsteady, at_each_store_call
from tests.support import ASK, agent, bank, jumping_clock


async def test_a_watcher_gets_every_event_with_increasing_ids(runtime):
    handle = await runtime.submit(speaker(bank()[0]), "go", record_events=True)
    events = await watched(runtime, handle.run_id)
    assert types(events) == [
        *("run_started", "agent_started", "text", "tool_call", "tool_result", "text"),
        *("agent_finished", "result"),
    ]
    assert [event.id for event in events] == [*range(1, len(events) + 1)]
    assert shown(events) == events[-1].result.output == WORDS + "!"


async def test_a_watcher_can_begin_after_any_event(runtime):
    handle = await runtime.submit(speaker(bank()[0]), "go", record_events=True)
    events = await watched(runtime, handle.run_id)
    for after in range(len(events) + 1):
        again = await watched(runtime, handle.run_id, after)
        assert [(e.id, e.type) for e in again] == [(e.id, e.type) for e in events[after:]]


async def test_another_process_watches_through_a_pause_and_a_third_resumes(shared_store):
    pay, paid = bank(approval=True)
    async with Runtime(store=shared_store) as viewer:
        async with Runtime(store=shared_store) as first:
            await first.submit(speaker(pay), "go", run_id="r", record_events=True)
            before = await watched(viewer, "r", until="paused")
        async with Runtime(store=shared_store) as second:
            await second.start(speaker(pay))
            await second.approve(before[-1].pending[0].id)
            handle = await second.submit_resume("r")
            after = await watched(viewer, "r", before[-1].id)
            assert (await handle.result()).ok
    assert types(after) == ["tool_result", "text", "agent_finished", "result"]
    assert (shown(before + after), paid) == (WORDS + "!", [5])


async def test_watching_ends_when_a_paused_run_is_cancelled(runtime):
    await runtime.submit(speaker(bank(approval=True)[0]), "go", run_id="r", record_events=True)
    paused = (await watched(runtime, "r", until="paused"))[-1]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.cancel, "r")
        (last,) = await watched(runtime, "r", paused.id)
    assert (last.id, type(last.result.error).__name__) == (paused.id + 1, "RunCancelled")


@jumping_clock
async def test_leaving_a_watch_does_not_affect_the_run():
    async with Runtime() as runtime:
        handle = await runtime.submit(speaker(delay=1), "go", record_events=True)
        await watched(runtime, handle.run_id, until="text")
        assert (await handle.result()).output == WORDS


@jumping_clock
async def test_a_submitted_resume_outlives_its_caller():
    async with Runtime() as runtime:
        await runtime.start(worker := speaker(bank(approval=True)[0], delay=1))
        paused = await worker.run("go")
        await runtime.approve(paused.pending[0].id)
        with anyio.move_on_after(0.5) as caller:
            await (await runtime.submit_resume(paused.run_id)).result()
        assert caller.cancelled_caught
        assert (await runtime.wait(paused.run_id)).output == WORDS + "!"


async def test_the_events_of_a_slow_commit_reach_another_process():
    async def stall():
        await clock.advance(10, wait=False)
        await anyio.sleep(0.2)  # The watcher's process polls meanwhile.

    store = Unsteady(MemoryStore())
    with FakeClock() as clock:
        async with Runtime(store=store, lease=600) as runtime, Runtime(store=store.store) as viewer:
            store.before("commit", "events/", stall)
            worker = speaker(delay=600)
            await runtime.submit(worker, "go", run_id="r", record_events=True, timeout=None)
            assert (await watched(viewer, "r", until="run_started"))[0].id == 1
            await runtime.cancel("r")


@jumping_clock
async def test_a_thousand_deltas_take_five_commits_a_second():
    class Counting(Unsteady):
        async def commit(self, writes):
            commits.extend(any(write.key.startswith("events/") for write in writes) * [1])
            return await super().commit(writes)

    commits, text = [], " ".join(["word"] * 1000)
    async with Runtime(store=Counting(MemoryStore())) as runtime:
        await runtime.submit(speaker(text=text, delay=0.01), "go", run_id="r", record_events=True)
        assert shown(await watched(runtime, "r")) == text
    assert 40 <= len(commits) <= 5 * 10 + 2  # The last two store the reply and the result.


@jumping_clock
@pytest.mark.parametrize("stream", [False, True])
async def test_a_fallback_model_resets_the_text_of_the_first(stream):
    @agent()
    async def worker(ctx):
        models = [SlowModel("half an", 1, ModelError("gone")), SlowModel(WORDS)]
        return (await ctx.call_model(models, ASK)).text

    async with Runtime() as runtime:
        await runtime.submit(worker, "go", run_id="r", record_events=True, stream=stream)
        events = await watched(runtime, "r")
    assert "text_reset" in types(events) and shown(events) == WORDS


@jumping_clock
async def test_the_events_of_a_remote_child_are_recorded_with_its_root():
    async with two_runtimes() as (near, far):
        await far.start(speaker(bank(approval=True)[0]))

        @agent()
        async def boss(ctx):
            return await ctx.delegate(near.remote("speaker"), "go")

        await near.start(boss)
        await near.submit(boss, "go", run_id="r", record_events=True, auto_resume=True)
        await near.approve((await watched(near, "r", until="paused"))[-1].pending[0].id)
        events = await watched(far, "r")
    assert shown(events) == WORDS + "!"
    tasks = [(e.type, e.agent, e.depth) for e in events if e.type.startswith("agent_")]
    assert tasks == [
        *[("agent_started", "worker", 0), ("agent_started", "speaker", 1)],
        *[("agent_finished", "speaker", 1), ("agent_finished", "worker", 0)],
    ]
    assert [e.type for e in events if e.type.startswith("tool_")] == ["tool_call", "tool_result"]


@jumping_clock
@pytest.mark.parametrize("landing", [False, True])
async def test_no_failure_of_the_store_loses_or_repeats_an_event(landing):
    async def story(store):
        async with Runtime(store=store, bus=MemoryBus()) as runtime:
            await runtime.start(worker := speaker(bank(idempotent=True)[0], delay=0.15))
            handle = await runtime.submit(worker, "go", run_id="r", record_events=True)
            store.armed = True
            result = await handle.result()
            store.armed = False
            if isinstance(result.error, StoreError):
                await runtime.resume("r")
            events = await watched(runtime, "r")
        assert shown(events) == WORDS + "!"
        assert [event.id for event in events] == [*range(1, len(events) + 1)]
        assert [e.type for e in events].count("tool_result") == 1

    await at_each_store_call(story, landing=landing)


def quiet_tool():
    return tool(lambda cents: "ok", name="look", idempotent=True)


async def submit_and_wait(store):
    async with Runtime(store=store, lease=0.2) as runtime:
        worker = speaker(quiet_tool(), delay=0.02)
        await runtime.submit(worker, "go", run_id="r", record_events=True).result()


def die_at(boundary, url):
    anyio.run(submit_and_wait, Doomed(Runtime().open_store(url), boundary))


async def test_a_kill_at_any_commit_leaves_the_text_whole(tmp_path):
    resets = 0
    for boundary in itertools.count(1):
        (folder := tmp_path / str(boundary)).mkdir()
        (process := PROCESSES.Process(target=die_at, args=(boundary, url_of(folder)))).start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        await submit_and_wait(url_of(folder))
        async with Runtime(store=url_of(folder)) as runtime:
            events = await watched(runtime, "r")
        assert shown(events) == WORDS + "!", boundary
        once = [e.type for e in events if not e.type.startswith("text")]
        assert len(once) == len(set(once)) == 6, (boundary, once)
        resets += "text_reset" in types(events)
        if process.exitcode == 0:
            break
    assert resets


async def test_a_stream_gets_the_new_types_only_if_it_asks():
    @agent()
    async def worker(ctx):
        ctx.report_decision("route", "left", "It is shorter.")
        return (await ctx.delegate(speaker(delay=0), "go")).output

    async with worker.stream("go") as events:
        assert types([event async for event in events]) == ["text", "result"]
    events = await streamed(worker)
    assert types(events) == [
        *("run_started", "agent_started", "decision", "agent_started", "text"),
        *("agent_finished", "result"),
    ]
    assert (events[2].kind, events[2].choice, events[2].reason) == (
        "route",
        "left",
        "It is shorter.",
    )


@pytest.mark.parametrize("how", ["prune", "erase"])
async def test_events_are_deleted_with_their_run(runtime, how):
    await runtime.submit(speaker(delay=0), "go", user_id="sam", record_events=True).result()
    assert "events/" in await stored_text(runtime.store)
    await (runtime.prune(older_than=0) if how == "prune" else runtime.erase(user_id="sam"))
    left = await stored_text(runtime.store)
    assert not any(word in left for word in ("three", "events/", "event-state/", "changed/"))


async def test_bad_watches_are_refused():
    async with Runtime() as runtime:
        await runtime.submit(speaker(delay=0), "go", run_id="plain").result()
        with pytest.raises(UsageError, match="record_events=True"):
            await watched(runtime, "plain")
        with pytest.raises(NotFound):
            await watched(runtime, "unknown")
        for after in (-1, "3", None, 10**30):
            with pytest.raises(UsageError, match="after must be"):
                runtime.watch("plain", after=after)
        with pytest.raises(UsageError, match="events must be"):
            speaker().stream("go", events="some")
