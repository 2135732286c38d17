"""What is settled, refused and forgotten when a run ends."""

import anyio
import pytest

from agentkit import (
    Budget,
    DataError,
    Delete,
    MemoryStore,
    NotFound,
    Put,
    Runtime,
    RunTimeout,
    UsageError,
)
from tests.support import ASK, agent, jumping_clock


async def test_a_charge_that_nobody_awaited_is_stored_as_the_run_ends():
    @agent()
    async def spender(ctx):
        ctx.charge(tokens=7)

    async with Runtime(store=(store := MemoryStore())) as runtime:
        await runtime.start(spender)
        await spender.run("go", budget=Budget(tokens=100, key="team"))
    await (budget := Budget(tokens=100, key="team")).refresh(store)
    assert budget.spent_tokens == 7


async def test_a_charge_cannot_be_stored_once_its_run_is_over():
    charges = []

    @agent()
    async def spender(ctx):
        charges.append(ctx.charge(tokens=7))

    await spender.run("go")
    with pytest.raises(UsageError, match="has ended"):
        await charges[0]


async def test_an_empty_list_of_models_is_misuse():
    @agent()
    async def asker(ctx):
        await ctx.call_model([], ASK)

    assert "list of models is empty" in str((await asker.run("go")).error)


async def test_a_call_past_the_journal_s_limit_ends_the_run_and_cannot_be_caught(monkeypatch):
    monkeypatch.setattr("agentkit._storage._journal.MAX_RECORDS", 2500)
    reached = []

    @agent(timeout=None)
    async def spender(ctx):
        for _ in range(2501):
            ctx.charge()
        try:
            await ctx.step("more", lambda: reached.append("step"))
        except Exception:
            reached.append("handler")

    assert (type((await spender.run("go")).error), reached) == (DataError, [])


@jumping_clock
async def test_what_a_delegate_returns_as_the_run_times_out_is_not_its_result():
    results = []

    @agent("stubborn", timeout=None)
    async def stubborn(ctx):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(5)
        return "late"

    @agent()
    async def boss(ctx):
        results.append(await ctx.delegate(stubborn, "go"))

    assert (type((await boss.run("go", timeout=1)).error), results) == (RunTimeout, [])


async def test_a_forgotten_run_takes_its_answers_along_but_not_what_was_used_since():
    @agent()
    async def keeper(prompt, ctx):
        if prompt == "first":
            await ctx.ask("Go on?")
            version = await ctx.store.commit([Put("note/used", 1), Put("note/left", 1)])
            for key in "note/used", "note/left":
                ctx.drop_with_run([Delete(key, expect=version)])

    async with Runtime(keep_runs=1) as runtime:
        await runtime.start(keeper)
        await runtime.approve(question := (await keeper.run("first", run_id="r")).pending[0].id)
        assert (await runtime.resume("r")).ok
        await runtime.store.commit([Put("note/used", 2)])
        await keeper.run("second")
        assert [entry.key for entry in await runtime.store.list("note/")] == ["note/used"]
        with pytest.raises(NotFound):
            await runtime.approve(question)
