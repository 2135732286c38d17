"""An orchestrated task when its store fails."""

import pytest

from agentkit import Budget, Capability, Runtime, tool
from agentkit_blackboard import Board, Orchestrator, board_tools
from tests.outages import at_each_store_call, see_through
from tests.support import agent, bank, jumping_clock


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_the_task_pays_and_posts_once(landing):
    async def story(store):
        pay, paid = bank(approval=True)

        @agent(tools=[pay], capabilities=[Capability("refund", examples=["refund order A7"])])
        async def refunds(ctx):
            return await ctx.call_tool("pay", {"cents": 5})

        desk = Orchestrator("desk", agents=[refunds], embedder="lexical")
        options = {"run_id": "r", "session_id": "s", "budget": Budget(tokens=900, key="team")}
        async with Runtime(store=store) as runtime:
            await runtime.start(desk)
            store.armed = True
            result = await see_through(
                runtime, lambda: desk.run("refund order A7", **options), paid
            )
            store.armed = False
            assert (result.error, result.output, paid) == (None, "paid 5", [5])
            assert len(await desk.board("s").read(kind="result")) == 1

    await at_each_store_call(story, landing=landing)


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_every_way_to_read_the_board_goes_on(landing):
    async def story(store):
        @tool(idempotent=True)
        async def look_around() -> int:
            """Use the methods that are meant for code outside a run."""
            other = desk.board("other")
            await other.post("hello")
            await other.view()
            await desk.experience().notes("refund")
            await desk.audit("r")
            return (await other.get(0)).position

        @agent("clerk", description="refunds", tools=[*board_tools(), look_around])
        async def clerk(ctx):
            await ctx.call_tool("post_to_board", {"text": "seen it"})
            await ctx.call_tool("keep_note", {"fact": "refunds take a day"})
            await ctx.call_tool("look_around")
            board = Board(ctx)
            return [
                "seen it" in await ctx.call_tool("read_board"),
                (await board.get(0)).kind,
                (await board.read(kind="observation"))[0].content,
                (await anext(board.subscribe())).kind,
            ]

        @agent("auditor")
        async def auditor(ctx):
            return "checked"

        desk = Orchestrator("desk", agents=[clerk], embedder="lexical", threshold=0)
        desk.add(auditor, on="result")
        async with Runtime(store=store) as runtime:
            await runtime.start(desk)
            store.armed = True
            result = await see_through(
                runtime, lambda: desk.run("refunds", run_id="r", session_id="s"), []
            )
            store.armed = False
            assert (result.error, result.output) == (None, [True, "task", "seen it", "task"])
            kinds = [entry.kind for entry in await desk.board("s").read()]
            assert kinds == ["task", "observation", "result", "observation"]

    await at_each_store_call(story, landing=landing)
