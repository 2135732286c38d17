"""A run is resumed from the store as it stood after each of its commits."""

from contextlib import suppress
from copy import deepcopy

from agentkit import Context, MemoryStore, Runtime, Task, ToolError
from agentkit_blackboard import Board, Contract, Experience, Sandbox
from tests.blackboard.desk import Shop, billing, desk_of
from tests.support import bank, jumping_clock

KEY = "a secret for the tests"


async def crash_everywhere(desk, task, effects, check, *, before=()):
    frames = []

    class Filmed(MemoryStore):
        async def commit(self, writes):
            revision = await super().commit(writes)
            frames.append(deepcopy((vars(self), effects)))
            return revision

    await desk.router.route(task)  # its first use takes a thread, which the clock would outrun
    async with Runtime(store=Filmed()) as runtime:
        await runtime.start(desk)
        for earlier in before:
            await desk.run(earlier)
        frames.clear()
        await check(await desk.run(task, run_id="r", session_id="s"))
    assert len(frames) > 15
    for state, so_far in frames:
        effects[:] = so_far
        vars(store := MemoryStore()).update(state)
        async with Runtime(store=store) as runtime:
            await runtime.start(desk)
            result = await desk.run(task, run_id="r", session_id="s")
            if result.status == "paused":  # it died between a tool's intent and its effect
                [item] = result.pending
                assert item.kind == "in_doubt"
                await runtime.approve(item.id)
                result = await runtime.resume("r")
            await check(result)


@jumping_clock
async def test_a_pipeline_with_a_critic_a_contract_and_a_retry():
    pay, paid = bank()

    async def page() -> int:
        return 5

    async def fetch(ctx):
        await ctx.call_tool("page")
        await Experience(ctx).note("the page was read")

    async def review(task):
        return task.data["output"]

    async def settle(task, ctx):
        await ctx.call_tool("pay", {"cents": task.data["entries"][0]["content"]})
        return 1 if await Board(ctx).read(kind="verification") else "not a number"

    critic = billing(review, name="critic")
    desk = desk_of(critic=critic, contracts=Contract(max_tokens=10), signing_keys=KEY)
    desk.add(billing(fetch, tools=[Sandbox().wrap(page, idempotent=True)]), posts="notes")
    desk.add(billing(settle, name="payer", tools=[pay]), on="finding", posts="result")

    async def check(result):
        assert (result.unwrap(), result.trust, paid) == (1, "verified", [5])
        kinds = [entry.kind for entry in await desk.board("s").read()]
        assert kinds == ["task", "tool_output", "finding", "verification", "result"]
        assert [trail.verify(KEY) for trail in await desk.audit("r")] == [[]] * 4
        assert len(await desk.experience().episodes("refund")) == 1

    await crash_everywhere(desk, Task("refund my order", output_type=int), paid, check)


@jumping_clock
async def test_a_procedure_that_fails_midway_and_the_agent_that_takes_over():
    shop = Shop()
    desk = desk_of(shop.agent, procedures=True)

    async def mail(to: str, text: str, ctx: Context) -> str:
        if "B7" in to and not await Board(ctx).read(kind="procedure"):
            raise ToolError("The mail server is down.")
        return "sent"

    shop.agent.tools.remove("mail")
    shop.agent.tools.add(mail)

    async def check(result):
        assert result.unwrap() == "Refunded 705 cents for B7."
        assert shop.refunds[2:] == [("B7", 705)]
        assert [each.failures for each in await desk.experience().procedures()] == [1]

    before = ["refund order A1", "refund order A2"]
    await crash_everywhere(desk, "refund order B7", shop.refunds, check, before=before)


@jumping_clock
async def test_a_turn_that_the_observer_resets():
    pay, paid = bank()

    async def broken(n: int) -> None:
        raise ToolError("No.")

    async def handle(ctx):
        await ctx.call_tool("pay", {"cents": 5})
        for n in range(0 if await Board(ctx).read(kind="reset") else 20):
            with suppress(ToolError):
                await ctx.call_tool("broken", {"n": n})
        return "done"

    desk = desk_of(billing(handle, tools=[pay, broken]))

    async def check(result):
        assert (result.unwrap(), paid, len(result.calls)) == ("done", [5, 5], 8)

    await crash_everywhere(desk, "refund my order", paid, check, before=["refund my order"])
