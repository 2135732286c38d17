"""Listings, usage and erasure of what the kernel stores."""

import json
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import product
from random import Random

import anyio
import pytest

from agentkit import MemoryStore, NotFound, Put, Queue, Runtime, StoreError, ToolError, UsageError
from tests.outages import at_each_store_call
from tests.support import ASK, agent, bank, metered

DAY = timedelta(days=1)


def actor(name):
    """An agent that does what its prompt says."""

    async def act(task, ctx):
        await ctx.call_model(metered(name="small"), ASK)
        match task.prompt:
            case "fail":
                raise ToolError("It failed.")
            case "person":
                await ctx.ask("Go on?")
            case "timer":
                await ctx.sleep(DAY)
            case "signal":
                await ctx.wait_for_signal("go")
            case "child":
                await ctx.delegate(ctx.runtime.remote("b"), "person")

    return agent(name, version="7")(act)


async def pages(list_page, id_of, **filters):
    found = []
    while page := await list_page(**filters, limit=3, after=id_of(found[-1]) if found else None):
        found += page
    return found


async def test_every_filter_and_pair_of_filters_lists_the_right_runs_in_pages(runtime):
    random, agents = Random(1), [actor("a"), actor("b")]
    await runtime.start(*agents)
    for number in range(24):
        await random.choice(agents).run(
            random.choice(["ok", "fail", "person", "timer", "signal", "child"]),
            run_id=f"r{number}",
            tenant_id=random.choice([None, "acme", "a/b"]),
            user_id=random.choice([None, "sam", "kim"]),
            session_id=random.choice([None, "chat"]),
        )
        if number == 12:  # A memory store begins to keep its indexes now.
            await runtime.cancel((await runtime.runs(status="paused", roots_only=True))[0].run_id)
    everything = await runtime.runs(limit=None)
    assert [run.run_id for run in everything if not run.parent_id] == [f"r{n}" for n in range(24)][
        ::-1
    ]

    def matches(run, name, value):
        if name == "waiting_for":
            return value in [wait.kind for wait in run.waiting_for]
        return run.parent_id is None if name == "roots_only" else getattr(run, name) == value

    filters = [
        *(("status", status) for status in ("paused", "completed", "failed", "cancelled")),
        *(("waiting_for", kind) for kind in ("person", "timer", "signal")),
        *[("agent", "b"), ("user_id", "sam"), ("session_id", "chat"), ("roots_only", True)],
    ]
    for first, second in product(filters, [None, ("tenant_id", "acme"), ("agent", "a")]):
        wanted = dict(filter(None, [first, second]))
        expected = [
            run.run_id for run in everything if all(matches(run, *x) for x in wanted.items())
        ]
        found = await pages(runtime.runs, lambda run: run.run_id, **wanted)
        assert [run.run_id for run in found] == expected, wanted
        assert expected or second

    items = await runtime.pending()
    for wanted in [
        {},
        {"user_id": "sam"},
        {"tenant_id": "acme"},
        {"kind": "escalation", "user_id": "kim"},
    ]:
        expected = [item for item in items if all(matches(item, *x) for x in wanted.items())]
        assert await pages(runtime.pending, lambda item: item.id, **wanted) == expected
    assert len(items) > 3 and await runtime.pending(kind="approval") == []
    failed = (await runtime.runs(status="failed"))[0]
    assert (str(failed.error), failed.version) == ("It failed.", "7")


async def test_a_page_reads_the_same_number_of_entries_however_many_runs_there_are():
    class Counting(MemoryStore):
        entries = 0

        async def list(self, prefix, **options):
            self.entries += len(found := await super().list(prefix, **options))
            return found

    store, worker, costs = Counting(), actor("a"), []
    async with Runtime(store=store) as runtime:
        await runtime.start(worker)
        for _ in range(5):
            await worker.run("person", tenant_id="acme", user_id="sam")
        for _ in range(2):
            for number in range(100):
                await worker.run(["ok", "person"][number % 2], tenant_id="other", user_id="sam")
            store.entries = 0
            for filters in [{}, {"tenant_id": "acme"}, {"tenant_id": "acme", "user_id": "sam"}]:
                assert len(await runtime.runs(limit=5, **filters)) == 5
                assert len(await runtime.pending(limit=5, **filters)) == 5
            costs.append(store.entries)
    assert costs == [30, 30]


@pytest.mark.parametrize(
    "call",
    [
        lambda runtime: runtime.runs(user_id=7),
        lambda runtime: runtime.pending(tenant_id=7),
        lambda runtime: runtime.usage(agent=object()),
        lambda runtime: runtime.signal(7, "go"),
        lambda runtime: runtime.wait(7),
        lambda runtime: runtime.schedule("job", "worker", "go", every=60),
        lambda runtime: runtime.unschedule(7),
        lambda runtime: runtime.prune(older_than="30d"),
    ],
)
async def test_an_argument_of_the_wrong_type_is_refused_and_not_taken_to_match_nothing(call):
    with pytest.raises(UsageError, match="but got"):
        await call(Runtime())


async def test_a_bad_filter_is_refused():
    runtime = Runtime()
    for options in [{"status": "done"}, {"waiting_for": "approval"}, {"limit": -1}]:
        with pytest.raises(UsageError, match="but got"):
            await runtime.runs(**options)
    with pytest.raises(NotFound, match="'gone'"):
        await runtime.runs(after="gone")
    with pytest.raises(NotFound, match="'gone'"):
        await runtime.pending(after="gone")
    with pytest.raises(UsageError, match="time zone"):
        await runtime.usage(since=datetime(2030, 1, 1))
    with pytest.raises(UsageError, match="tenant_id, user_id"):
        await runtime.erase()


async def test_an_approval_rule_can_give_its_reason(runtime):
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] > 9 and "It is over 9.")

    @agent()
    async def worker(ctx):
        for cents in (5, 50):
            await ctx.call_tool(pay, {"cents": cents}, call_id=f"call-{cents}")

    await runtime.start(worker)
    await worker.run("go", session_id="chat")
    [item] = await runtime.pending()
    assert (item.reason, item.call_id, item.session_id) == ("It is over 9.", "call-50", "chat")
    assert paid == [5]


async def test_usage_counts_open_runs_children_and_charges_once_and_outlives_pruning(
    runtime, clock
):
    charger = agent("charger")(lambda ctx: ctx.charge(tokens=7, usd=0.5))
    await runtime.start(first := actor("a"), actor("b"), charger)
    await first.run("child", tenant_id="acme", user_id="sam", run_id="open")
    await runtime.resume("open")
    await clock.advance(DAY)
    noon = clock.now()
    await clock.advance(DAY)
    await first.run("fail", tenant_id="acme", user_id="kim")
    await charger.run("go", user_id="sam")
    for _ in range(2):
        for filters, tokens in [
            ({}, 307),
            ({"tenant_id": "acme"}, 300),
            ({"user_id": "sam"}, 207),
            ({"tenant_id": "acme", "user_id": "sam"}, 200),
            ({"agent": "b"}, 100),
            ({"model": "small"}, 300),
            ({"since": noon}, 107),
            ({"until": noon.timestamp()}, 200),
        ]:
            assert (await runtime.usage(**filters)).total_tokens == tokens, filters
        assert (await runtime.usage()).usd == 0.5
        await runtime.prune(older_than=0)


async def test_the_memory_store_keeps_its_totals_when_it_adds_up_old_usage():
    @agent()
    async def worker(ctx):
        for _ in range(10_050):
            ctx.charge(tokens=1)

    await worker.run("go")
    assert (await worker.runtime.usage(agent="worker")).total_tokens == 10_050


async def everything_in(store):
    entries = await store.list("")
    return json.dumps([[entry.key, entry.value, await store.read(entry.key)] for entry in entries])


async def add_data(runtime, worker, **owner):
    ids = [(await worker.run(prompt, **owner)).run_id for prompt in ("ok", "child", "signal")]
    await runtime.signal(ids[-1], "other", owner)
    await runtime.schedule(str(owner), worker, "go", every=DAY, **owner)
    await runtime.submit(actor("absent"), "go", queue=Queue("q", concurrency=1), **owner)


@pytest.mark.parametrize(
    ("erased", "gone"),
    [
        ({"tenant_id": "acme"}, ["acme", "kim"]),
        ({"tenant_id": "acme", "user_id": "kim"}, ["kim"]),
        ({"user_id": "sam"}, []),
    ],
)
async def test_erase_deletes_one_owner_s_data_and_nobody_else_s(runtime, erased, gone):
    owners = [("acme", "sam"), ("acme", "kim"), (None, "sam"), ("other", "sam")]
    await runtime.start(worker := actor("a"), actor("b"))
    for tenant_id, user_id in owners:
        await add_data(runtime, worker, tenant_id=tenant_id, user_id=user_id)
    left = {
        (tenant, user)
        for tenant, user in owners
        if tenant != erased.get("tenant_id") or erased.get("user_id") not in (None, user)
    }
    assert await runtime.erase(**erased) == 5 * (4 - len(left))
    for listing in (runtime.runs, runtime.pending, runtime.schedules):
        assert {(each.tenant_id, each.user_id) for each in await listing()} == left
    assert (await runtime.usage()).total_tokens == 400 * len(left)
    stored = await everything_in(runtime.store)
    assert [word for word in ("acme", "kim", "sam") if word not in stored] == gone


async def test_erase_stops_a_running_run(runtime):
    await runtime.start(worker := agent()(lambda ctx: ctx.step("hang", anyio.sleep_forever)))
    handle = await runtime.submit(worker, "secret", user_id="sam")
    assert await runtime.erase(user_id="sam") == 1
    assert not (await handle.result()).ok
    assert "secret" not in await everything_in(runtime.store)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_interrupted_erase_is_finished_by_the_next():
    async def story(store):
        async with Runtime(store=store) as runtime:
            await runtime.start(worker := actor("a"), actor("b"))
            await add_data(runtime, worker, user_id="sam")
        async with Runtime(store=store) as runtime:
            store.armed = True
            with suppress(StoreError):
                await runtime.erase(user_id="sam")
            store.armed = False
            await runtime.erase(user_id="sam")
        assert [entry.key for entry in await store.list("")] == ["meta/format"]

    await at_each_store_call(story, landing=False)


async def test_a_store_of_a_newer_format_is_refused():
    store = MemoryStore()
    await store.commit([Put("meta/format", {"version": 99})])
    with pytest.raises(StoreError, match="format 99"):
        async with Runtime(store=store):
            pass


async def test_the_memory_store_does_not_forget_a_new_run_that_has_the_id_of_an_erased_one():
    @agent()
    async def worker(prompt, ctx):
        return await ctx.wait_for_signal("go") if prompt == "wait" else prompt

    async with Runtime(keep_runs=1) as runtime:
        await runtime.start(worker)
        await worker.run("first", run_id="r", user_id="sam")
        await runtime.erase(user_id="sam")
        await worker.run("wait", run_id="r")
        await worker.run("another")
        assert (await runtime.inspect("r")).status == "paused"
