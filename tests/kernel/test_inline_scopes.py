"""An inline scope records what an ordinary scope would, and only once that is needed."""

from itertools import count

import pytest

from agentkit import DataError, Runtime, ToolError
from agentkit.plugin import InlineScope, current_context, read_recorded_values
from tests.support import agent, bank


def note_inline(ctx, numbers):
    inner = InlineScope(InlineScope(InlineScope(ctx), "a/b"), "c")
    inner.enter()
    seen = [inner.note("n", next(numbers)), inner.note("n", next(numbers))]
    seen += [current_context().record("n", lambda: next(numbers)), inner.note("x/y", next(numbers))]
    inner.leave()
    return seen, inner.ctx.idempotency_key


def note_plainly(ctx, numbers):
    with ctx.scope("a/b") as outer, outer.scope("c") as inner:
        seen = [inner.record(name, lambda: next(numbers)) for name in ("n", "n", "n", "x/y")]
        return seen, inner.idempotency_key


@pytest.mark.parametrize("first", [note_inline, note_plainly])
@pytest.mark.parametrize("second", [note_inline, note_plainly])
async def test_either_kind_of_scope_replays_the_records_of_the_other(store_url, first, second):
    numbers, versions, seen = count(), [first, second], []

    @agent()
    async def noter(ctx):
        seen.append(versions.pop(0)(ctx, numbers))
        await ctx.ask("Go on?")

    async with Runtime(store=store_url) as runtime:
        await runtime.start(noter)
        paused = await noter.run("go")
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).ok
    assert seen[0] == seen[1]
    assert seen[0][0] == [0, 1, 2, 3]


@pytest.mark.parametrize(("fails", "kept"), [(False, ["early"]), (True, ["early", "late"])])
async def test_only_a_run_that_completes_drops_the_notes_after_its_last_call(
    store_url, fails, kept
):
    pay, _ = bank()

    @agent(tools=[pay])
    async def noter(ctx):
        scope = InlineScope(InlineScope(ctx), "work")
        scope.note("early", 1)
        await ctx.call_tool("pay", {"cents": 1})
        scope.note("late", 2)
        if fails:
            raise ToolError("no")

    async with Runtime(store=store_url) as runtime:
        await runtime.start(noter)
        result = await noter.run("go")
        status, values = await read_recorded_values(runtime.store, result.run_id)
        assert await read_recorded_values(runtime.store, "unknown") is None
    assert (status, [name for _, name, _ in values]) == (result.status, kept)


async def test_a_note_is_stored_before_a_call_that_follows_it(tmp_path):
    stored = []

    async def look() -> None:
        stored.extend((await read_recorded_values(runtime.store, "r"))[1])

    @agent(tools=[look])
    async def noter(ctx):
        InlineScope(InlineScope(ctx), "work").note("seen", {"a": 1})
        await ctx.call_tool("look")

    async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
        await runtime.start(noter)
        assert (await noter.run("go", run_id="r")).ok
    assert [(name, value) for _, name, value in stored] == [("seen", {"a": 1})]


async def test_notes_count_towards_the_limit_of_a_journal(monkeypatch):
    monkeypatch.setattr("agentkit._storage._journal.MAX_RECORDS", 10)
    noted = []

    @agent()
    async def noter(ctx):
        scope = InlineScope(ctx)
        for number in range(20):
            noted.append(scope.note("n", number))
            if number == 3:
                ctx.record("between", lambda: None)

    assert isinstance((await noter.run("go")).error, DataError)
    assert len(noted) == 9


async def test_the_innermost_of_very_many_scopes_can_be_opened_first():
    @agent()
    async def nester(ctx):
        scope = InlineScope(ctx)
        for _ in range(2000):
            scope = InlineScope(scope, "a")
        return scope.ctx.record("depth", lambda: 2000)

    assert (await nester.run("go")).output == 2000


async def test_a_change_is_admitted_at_once_only_if_nothing_has_to_be_stored_or_replayed(store_url):
    answers = []

    @agent()
    async def asker(ctx):
        answers.append(InlineScope(ctx).admit_now())
        await ctx.ask("Go on?")

    async with Runtime(store=store_url) as runtime:
        await runtime.start(asker)
        paused = await asker.run("go")
        await runtime.approve(paused.pending[0].id)
        await runtime.resume(paused.run_id)
        assert answers == [not runtime.durable, False]
