"""`Runtime.retry`, `once` and `undo` with an orchestrator."""

import pytest

from agentkit import FunctionAgent, ToolError, tool
from agentkit_blackboard import Contract
from tests.blackboard.desk import billing, desk_of, shipping
from tests.support import bank

KEY = "k" * 16


def mailer():
    """Return a tool that fails the first time."""
    outages = [ToolError("The mail server is down.")]

    async def mail() -> str:
        if outages:
            raise outages.pop()
        return "sent"

    return mail


async def pay_and_mail(ctx):
    await ctx.call_tool("pay", {"cents": 5})
    return await ctx.call_tool("mail")


async def test_a_retry_pays_once_replaces_the_turn_and_leaves_a_trail_of_its_own(runtime):
    pay, paid = bank()
    desk = desk_of(
        billing(pay_and_mail, tools=[pay, mailer()]),
        shipping(lambda task: [message.text for message in task.conversation]),
        contracts=Contract(),
        signing_keys=KEY,
    )
    await runtime.start(desk)
    failed = await desk.run("refund my order", session_id="s")
    retried = await runtime.retry(failed.run_id)
    assert (retried.output, paid) == ("sent", [5])
    for result in (failed, retried):
        [trail] = await desk.audit(result.run_id)
        assert trail.verify(KEY) == [] and trail.records[-1]["body"]["outcome"] == result.status
    later = await desk.run("where is my parcel", session_id="s")
    assert later.output == ["refund my order", "sent"]


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_retry_goes_on_with_the_woken_agent_that_failed(runtime, parallel):
    pay, paid = bank()

    async def charge(ctx):
        return await ctx.call_tool("pay", {"cents": 7})

    desk = desk_of(parallel=parallel, contracts=Contract(), signing_keys=KEY)
    desk.add(FunctionAgent(charge, tools=[pay]), on="task")
    desk.add(FunctionAgent(pay_and_mail, tools=[pay, mailer()]), on="task", posts="result")
    await runtime.start(desk)
    failed = await desk.run("go")
    retried = await runtime.retry(failed.run_id)
    assert (failed.ok, retried.error, retried.output, sorted(paid)) == (False, None, "sent", [5, 7])


async def test_a_handler_does_not_repeat_a_call_that_runs_once():
    pay, paid = bank(once=True)
    tools = [pay, mailer()]
    desk = desk_of(billing(pay_and_mail, tools=tools))
    desk.add(FunctionAgent(pay_and_mail, tools=tools), on="error", posts="result")
    assert ((await desk.run("refund my order")).output, paid) == ("sent", [5])


async def test_a_failed_task_is_undone():
    undone = []

    async def give_back(arguments, output, ctx):
        undone.append(arguments["cents"])

    @tool(undo=give_back)
    async def pay(cents: int) -> str:
        return "paid"

    desk = desk_of(billing(pay_and_mail, tools=[pay, mailer()]), undo_on_failure=True)
    assert ((await desk.run("refund my order")).status, undone) == ("failed", [5])
