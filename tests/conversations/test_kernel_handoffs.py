"""`ctx.hand_off` lets any agent answer the user, and `ctx.hand_back` returns the conversation."""

from agentkit import ChatMessage, DepthExceeded, Runtime, Task, ToolSpec, UsageError
from tests.conversations.helpers import SlowModel, streamed
from tests.doubles import approve_and_resume, two_runtimes
from tests.support import ASK, agent, bank, jumping_clock


def front(target, name="front"):
    @agent(name)
    async def hand_over(task, ctx):
        return await ctx.hand_off(target, task, reason="It knows.") or f"{name} answers"

    return hand_over


async def test_the_target_answers_at_the_same_depth_and_the_result_names_it():
    @agent("billing")
    async def billing(ctx):
        return (await ctx.call_model(SlowModel(f"from {ctx.handed_by[0]}", 0), ASK)).text

    events = await streamed(front(billing))
    assert (events[-1].result.agent, events[-1].result.output) == ("billing", "from front")
    assert {event.depth for event in events if event.type == "text"} == {0}
    assert [(e.kind, e.choice) for e in events if e.type == "decision"] == [("handoff", "billing")]


@jumping_clock
async def test_a_remote_target_hands_back_past_the_agent_in_between_after_a_pause():
    pay, paid = bank(approval=True)

    @agent("refunds")
    async def refunds(ctx):
        await pay.call(ctx, cents=2)
        assert ctx.handed_by == ("front", "billing")
        ctx.hand_back("front")

    async with two_runtimes() as (near, far):
        await far.start(refunds)
        await near.start(first := front(front(near.remote("refunds"), "billing")))
        result = await approve_and_resume(near, await first.run("go"))
    assert (result.agent, result.output, paid) == ("front", "front answers", [2])


async def test_a_hand_back_is_replayed_in_another_process(shared_store):
    entered = []

    @agent("billing")
    async def billing(ctx):
        entered.append(True)
        ctx.hand_back()

    @agent()
    async def worker(task, ctx):
        assert await ctx.hand_off(billing, task) is None
        await ctx.confirm("Go on?")
        return "done"

    async with Runtime(store=shared_store) as first:
        await first.start(worker)
        paused = await worker.run("go")
    async with Runtime(store=shared_store) as second:
        await second.start(worker)
        assert (await approve_and_resume(second, paused)).output == "done"
    assert entered == [True]


async def test_agents_that_keep_handing_a_turn_to_each_other_are_stopped():
    @agent("ping")
    async def ping(task, ctx):
        while await ctx.hand_off(pong, task) is None:
            pass

    @agent("pong")
    async def pong(task, ctx):
        await ctx.hand_off(ping, task)

    error = (await ping.run("go")).error
    assert isinstance(error, DepthExceeded) and "keep handing" in str(error)


async def test_only_an_agent_that_was_handed_the_conversation_can_hand_it_back():
    @agent("helper")
    async def helper(ctx):
        ctx.hand_back()

    @agent("billing")
    async def billing(ctx):
        return await ctx.delegate(helper, "go")

    assert isinstance((await front(billing).run("go")).error, UsageError)


@jumping_clock
async def test_a_conversation_keeps_its_trust_and_the_callers_tools_in_another_process():
    @agent("billing")
    async def billing(task, ctx):
        return [task.conversation[0].text, ctx.trust, [each.name for each in ctx.tools]]

    task = Task("go", conversation=[ChatMessage("assistant", "a page", trust="untrusted")])
    async with two_runtimes() as (near, far):
        await far.start(billing)
        specs = [ToolSpec("locate", "", {"type": "object"})]
        handle = await near.submit(front(near.remote("billing")), task, external_tools=specs)
        assert (await handle.result()).output == ["a page", "untrusted", ["locate"]]
