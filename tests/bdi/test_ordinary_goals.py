"""A goal that makes no call does little work, and none of that shows in its behaviour."""

import gc
import weakref
from contextlib import suppress

import anyio
import pytest

from agentkit import Runtime, ToolError
from agentkit.plugin import current_context, read_recorded_values
from agentkit_bdi import ABSENT, BDIAgent


async def test_a_tree_that_only_uses_beliefs_stores_no_record_and_is_explained_in_full():
    counter = BDIAgent("counter", beliefs={"n": 0})

    @counter.plan("tick", when=lambda beliefs: "n" in beliefs)
    async def tick(it):
        await it.beliefs.set("n", it.beliefs["n"] + it.goal.params["by"])

    @counter.plan("part")
    async def part(it):
        await it.achieve("tick", by=2)

    @counter.plan("job")
    async def job(it):
        await it.achieve("part")

    async with Runtime() as runtime:
        await runtime.start(counter)
        result = await counter.run("job")
        assert await read_recorded_values(runtime.store, result.run_id) == ("completed", [])
        assert counter.beliefs["n"] == 2
    assert counter.explain(result).splitlines() == [
        "goal job: achieved",
        "  plan job: chosen as it has no condition; completed",
        "    goal part: achieved",
        "      plan part: chosen as it has no condition; completed",
        '        goal tick {"by":2}: achieved',
        "          plan tick: chosen as its condition holds; completed",
    ]


async def test_a_replay_sees_what_was_read_although_the_plan_has_changed_its_copies(runtime):
    reader, seen = BDIAgent("reader", beliefs={"k.list": [1], "k.dict": {"a": 1}}), []

    @reader.plan("look")
    async def look(it):
        values = [
            it.beliefs["k.list"],
            it.beliefs["k.dict"],
            it.beliefs.belief("k.list").value,
            it.beliefs.scan("k.")["k.dict"].value,
            (await it.beliefs.revise("k.list", lambda old: old)).old.value,
            await it.beliefs.update("k.more", lambda more: [*more, 2], default=[]),
        ]
        seen.append(repr(values))
        for value in values:
            value.clear()

    @reader.plan("job")
    async def job(it):
        await it.achieve("look")
        await it.ctx.ask("Go on?")

    await runtime.start(reader)
    paused = await reader.run("job")
    assert reader.beliefs.query() == {"k.list": [1], "k.dict": {"a": 1}, "k.more": [2]}
    await reader.beliefs.replace("k.", {})
    await runtime.approve(paused.pending[0].id)
    assert (await runtime.resume(paused.run_id)).ok
    assert seen == [repr([[1], {"a": 1}, [1], {"a": 1}, [1], [2]])] * 2
    assert reader.beliefs.query() == {}


async def test_the_current_context_in_a_sub_goal_is_that_of_its_plan():
    nester, keys = BDIAgent("nester"), []

    @nester.plan("inner")
    async def inner(it):
        keys.append((current_context().idempotency_key, it.ctx.idempotency_key))

    @nester.plan("outer")
    async def outer(it):
        await it.achieve("inner")
        await inner(it)

    assert (await nester.run("outer")).ok
    assert [first == second for first, second in keys] == [True, True]
    assert keys[0] != keys[1]


@pytest.mark.parametrize("kind", ["rule", "handler"])
async def test_a_reaction_hears_of_a_key_that_nothing_wanted_before(runtime, kind):
    watcher, fired = BDIAgent("watcher"), []

    @watcher.plan("count")
    async def count(it):
        await it.beliefs.update("n", lambda n: n + 1, default=0)

    await runtime.start(watcher)
    await watcher.run("count")
    declare = watcher.rule(lambda b: b["n"] == 2) if kind == "rule" else watcher.on_belief("n")
    declare(lambda it: fired.append(it.beliefs["n"]))
    await watcher.run("count")
    await runtime.idle()
    assert fired == [2]


async def test_a_failed_goal_is_explained_without_keeping_the_frames_of_its_plans(runtime):
    failer, references = BDIAgent("failer"), []

    @failer.plan("inner")
    async def inner(it):
        local = {"large"}
        references.append(weakref.ref(local))
        raise ToolError("no luck")

    @failer.plan("outer")
    async def outer(it):
        await it.achieve("inner")

    await runtime.start(failer)
    result = await failer.run("outer")
    assert result.error.__cause__.__cause__.__traceback__ is not None
    run_id = result.run_id
    del result
    gc.collect()
    assert references[0]() is None
    assert "failed: ToolError: no luck" in failer.explain(run_id)


async def test_an_error_that_cannot_be_printed_does_not_stop_the_next_plan():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    trier = BDIAgent("trier")

    @trier.plan("go")
    async def first(it):
        raise Unprintable

    trier.plan("go")(lambda it: "done")
    result = await trier.run("go")
    assert result.output == "done"
    assert "failed: Unprintable" in trier.explain(result)


@pytest.mark.parametrize("method", ["set", "compare_and_set"])
async def test_a_write_that_is_cancelled_has_not_been_made(method):
    claimer, claimed = BDIAgent("claimer"), set()
    arguments = [1] if method == "set" else [ABSENT, 1]

    @claimer.plan("claim")
    async def claim(it):
        for key in map(str, range(600)):
            with anyio.CancelScope() as scope:
                scope.cancel()
                await getattr(it.beliefs, method)(key, *arguments)
                claimed.add(key)

    assert (await claimer.run("claim")).ok
    assert len(claimed) < 600
    assert set(claimer.beliefs.query()) == claimed


async def test_a_plan_whose_writes_keep_failing_can_be_cancelled_by_another_task():
    divider = BDIAgent("divider")

    async def cancel(scope):
        scope.cancel()

    @divider.plan("divide")
    async def divide(it):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel, tasks.cancel_scope)
            for _ in range(2000):
                with suppress(ZeroDivisionError):
                    await it.beliefs.update("n", lambda n: 1 / n, default=0)
            return "finished"
        return "cancelled"

    assert (await divider.run("divide")).output == "cancelled"


async def test_a_series_of_short_runs_lets_other_tasks_run():
    writer, writes, seen = BDIAgent("writer"), [], set()

    @writer.plan("write")
    async def write(it):
        for n in range(200):
            await it.beliefs.set("n", n)
            writes.append(n)

    async def look():
        while True:
            seen.add(len(writes))
            await anyio.lowlevel.checkpoint()

    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(writer)
        tasks.start_soon(look)
        for _ in range(20):
            await writer.run("write")
        tasks.cancel_scope.cancel()
    assert len(seen) >= 7


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # Trio starts tasks in a random order.
async def test_a_replay_gives_each_of_many_concurrent_writes_its_own_outcome():
    writer, outcomes = BDIAgent("writer"), []

    @writer.plan("write")
    async def write(it):
        async def update(n):
            outcomes.append((n, await it.beliefs.update(str(n), lambda _: n)))

        async with anyio.create_task_group() as tasks:
            for n in range(300):
                tasks.start_soon(update, n)
        await it.ctx.ask("Go on?")

    async with Runtime() as runtime:
        await runtime.start(writer)
        paused = await writer.run("write")
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).ok
    assert sorted(outcomes) == sorted([(n, n) for n in range(300)] * 2)
