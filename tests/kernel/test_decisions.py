"""What a person decides is checked before it is stored, and reported as it was decided."""

import pytest

from agentkit import MemoryStore, Put, Runtime, UsageError, tool
from tests.doubles import two_runtimes
from tests.support import agent, bank, jumping_clock


@jumping_clock
@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("by", ["person", "approver"])
async def test_a_decision_is_true_only_if_it_approves(approved, by):
    pay, paid = bank()

    @agent(approver=(lambda item: approved) if by == "approver" else None)
    async def worker(ctx):
        if await ctx.ask("Pay anyway?"):
            await ctx.call_tool(pay, {"cents": 5})

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await worker.run("go")
        if by == "person":
            await (runtime.approve if approved else runtime.reject)(result.pending[0].id)
            result = await runtime.resume(result.run_id)
    assert (result.status, paid) == ("completed", [5] if approved else [])


@tool(approval=True)
async def transfer(cents: int, to: str, memo: str = "") -> str:
    return f"{cents} to {to}"


async def send_money(ctx):
    return await ctx.call_tool(transfer, {"cents": 50_000, "to": "ann"})


@jumping_clock
@pytest.mark.parametrize("where", ["local", "remote", "remote on another store"])
@pytest.mark.parametrize(
    "arguments",
    [{"cents": 4000}, {}, {"cents": "many", "to": "ann"}, {"cents": 1, "to": "ann", "too": "bob"}],
    ids=["missing", "empty", "wrong type", "unknown"],
)
async def test_approve_refuses_arguments_that_do_not_fit_and_the_item_stays_open(where, arguments):
    async with two_runtimes(same_store="another" not in where) as (near, far):
        await (near if where == "local" else far).start(worker := agent()(send_money))
        paused = await (worker if where == "local" else near.remote("worker")).run("go")
        with pytest.raises(UsageError, match="transfer"):
            await near.approve(paused.pending[0].id, arguments=arguments)
        [item] = await near.pending()
        assert item.schema["required"] == ["cents", "to"]
        await near.approve(item.id, arguments={"cents": 4000, "to": "ann"})
        assert (await near.resume(paused.run_id)).output == "4000 to ann"


@jumping_clock
async def test_an_item_that_was_stored_without_a_schema_can_be_approved_with_arguments():
    async with Runtime(store=(store := MemoryStore())) as runtime:
        await runtime.start(worker := agent()(send_money))
        paused = await worker.run("go")
        [entry] = await store.list("pending/")
        del entry.value["schema"]
        await store.commit([Put(entry.key, entry.value)])
        await runtime.approve(paused.pending[0].id, arguments={"cents": "7", "to": "bob"})
        assert (await runtime.resume(paused.run_id)).output == "7 to bob"


@jumping_clock
@pytest.mark.parametrize("where", ["local", "remote", "remote on another store"])
@pytest.mark.parametrize("cents", [500, None], ids=["edited", "unchanged"])
async def test_edited_arguments_are_in_the_event_and_the_record_also_on_replay(where, cents):
    edited, seen = cents and {"cents": cents, "to": "ann"}, []

    @agent("front")
    async def front(ctx):
        await ctx.delegate(worker if where == "local" else ctx.runtime.remote("worker"), "go")
        seen.append([call.edited_arguments for call in ctx.calls])
        await ctx.ask("Go on?")

    async with two_runtimes(same_store="another" not in where) as (near, far):
        await (near if where == "local" else far).start(worker := agent()(send_money))
        await near.start(front)
        paused = await front.run("go", run_id="run")
        await near.approve(paused.pending[0].id, arguments=edited)
        async with near.stream("run") as stream:
            [event] = [event async for event in stream if event.type == "tool_result"]
        await near.approve((await near.pending())[0].id)
        results = [await near.resume("run"), (await near.inspect("run")).result]
    assert (event.edited_arguments, event.output) == (edited, f"{cents or 50_000} to ann")
    assert seen == [[edited]] * 2
    for result in results:
        assert [call.edited_arguments for call in result.calls] == [edited]
