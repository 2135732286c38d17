"""A fork copies the beginning of a session."""

import pytest

from agentkit import NotFound, UsageError, tool
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent
from tests.doubles import approve_and_resume
from tests.loop.script import SAM, add, call, sent, started, stored
from tests.support import agent as function_agent


async def test_a_fork_keeps_the_turns_before_the_given_one_and_goes_its_own_way(runtime):
    agent = await started(runtime, "a1", "a2", "other")
    for prompt in ("q1", "q2"):
        await agent.run(prompt, **SAM)
    fork = await agent.sessions.fork("s", before_turn=2, user_id="sam")
    await agent.run("edited", user_id="sam", session_id=fork)
    assert sent(agent) == ["q1", "a1", "edited"]
    assert await stored(agent) == ["q1", "a1", "q2", "a2"]
    assert await stored(agent, await agent.sessions.fork("s", user_id="sam")) == await stored(agent)
    assert await stored(agent, await agent.sessions.fork("s", before_turn=1, user_id="sam")) == []


async def test_a_fork_has_the_trust_of_the_turns_that_it_keeps(runtime):
    read = tool(lambda: "a page", name="read", untrusted=True)
    agent = await started(runtime, "a1", call("read"), "a2", "a3", "a4", tools=[read])
    for prompt in ("q1", "q2"):
        await agent.run(prompt, **SAM)
    for before_turn, trust in [(2, "trusted"), (None, "untrusted")]:
        fork = await agent.sessions.fork("s", before_turn=before_turn, user_id="sam")
        assert (await agent.run("q", user_id="sam", session_id=fork)).trust == trust


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_fork_has_the_holder_and_the_tool_calls_of_that_time(runtime, is_remote):
    replies = [call("add", a=1, b=2), "b1", call("transfer_to_helper"), "b2"]
    billing = LoopAgent("billing", model=ScriptedModel(replies), tools=[add])
    await runtime.start(billing)
    target = runtime.remote("billing") if is_remote else billing
    agent = await started(runtime, call("transfer_to_billing"), "a1", handoffs=[target])
    for prompt in ("q1", "q2"):
        await agent.run(prompt, **SAM)
    fork = await agent.sessions.fork("s", before_turn=2, user_id="sam")
    assert (await agent.run("edited", user_id="sam", session_id=fork)).agent == "billing"
    assert sent(billing) == ["q1", "", "3", "b1", "edited"]


async def test_a_replay_makes_no_second_fork(runtime):
    agent = await started(runtime, "a1")
    await agent.run("q1", **SAM)

    @function_agent()
    async def worker(ctx):
        fork = await agent.sessions.fork("s", user_id="sam")
        await ctx.confirm("Go on?")
        return fork

    await runtime.start(worker)
    fork = (await approve_and_resume(runtime, await worker.run("go"))).output
    assert {each.id for each in await agent.sessions.list(user_id="sam")} == {"s", fork}


async def test_a_fork_at_a_turn_that_does_not_exist_is_refused(runtime):
    agent = await started(runtime, "a1")
    await agent.run("q1", **SAM)
    for before_turn in (0, 2, -1, "1", 1.0, True):
        with pytest.raises(UsageError, match="from 1 to 1"):
            await agent.sessions.fork("s", before_turn=before_turn, user_id="sam")
    with pytest.raises(NotFound):
        await agent.sessions.fork("s", user_id="kim")
    assert len(await agent.sessions.list(user_id="sam")) == 1
