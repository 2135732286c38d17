"""Tools that somebody else runs, and `ctx.confirm`."""

import pytest

from agentkit import Context, Rejected, Retry, Runtime, ToolSpec, UnknownTool, UsageError, tool
from tests.doubles import approve_and_resume
from tests.support import agent, bank

LOCATE = ToolSpec("locate", "Ask the browser.", {"type": "object", "properties": {}})


@tool(external=True)
def pick_date(month: str) -> str:
    """Show a calendar."""
    raise AssertionError("An external tool's body is never called.")


@agent(tools=[pick_date])
async def booker(ctx):
    return await pick_date.call(ctx, month="May")


async def test_an_external_tool_pauses_until_another_process_resolves_it(shared_store):
    async with Runtime(store=shared_store) as first:
        await first.start(worker := booker.clone())
        (item,) = (await worker.run("go", run_id="r")).pending
    assert (item.kind, item.tool, item.arguments) == ("external", "pick_date", {"month": "May"})
    async with Runtime(store=shared_store) as second:
        await second.start(booker.clone())
        with pytest.raises(UsageError):
            await second.approve(item.id)
        await second.resolve(item.id, "May 4")
        result = await second.resume("r")
    assert (result.output, [call.status for call in result.calls]) == ("May 4", ["completed"])


async def test_a_rejected_external_call_raises():
    async with Runtime() as runtime:
        await runtime.start(worker := booker.clone())
        paused = await worker.run("go")
        await runtime.reject(paused.pending[0].id, reason="The user closed it.")
        error = (await runtime.resume(paused.run_id)).error
    assert isinstance(error, Rejected) and "closed it" in str(error)


async def test_an_approver_is_not_asked_for_an_external_output():
    async with Runtime() as runtime:
        await runtime.start(worker := booker.clone())
        assert (await worker.run("go", approver=lambda item: True)).status == "paused"


async def test_a_callers_tool_is_untrusted_and_lasts_across_processes(shared_store):
    @agent()
    async def worker(ctx):
        return await ctx.call_tool("locate")

    async with Runtime(store=shared_store) as first:
        paused = await first.submit(worker, "go", external_tools=[LOCATE]).result()
    async with Runtime(store=shared_store) as second:
        await second.start(worker)
        await second.resolve(paused.pending[0].id, {"city": "Oslo"})
        result = await second.resume(paused.run_id)
    assert (result.output, result.trust) == ({"city": "Oslo"}, "untrusted")


async def test_a_callers_tool_replaces_none_of_ours_and_reaches_no_delegate():
    pay, paid = bank()

    @agent("helper")
    async def helper(ctx):
        return await ctx.call_tool("locate")

    @agent(tools=[pay])
    async def worker(ctx):
        await ctx.call_tool("pay", {"cents": 3})
        return await ctx.delegate(helper, "go")

    async with Runtime() as runtime:
        specs = [LOCATE, ToolSpec("pay", "", {"type": "object"})]
        result = await runtime.submit(worker, "go", external_tools=specs).result()
    assert paid == [3] and isinstance(result.error, UnknownTool)


@pytest.mark.parametrize(
    "specs", [[LOCATE, LOCATE], [ToolSpec("a b", "", {})], ["locate"], [{"name": "locate"}]]
)
async def test_bad_tools_of_a_caller_are_refused(specs):
    async with Runtime() as runtime:
        with pytest.raises(UsageError):
            await runtime.submit(booker.clone(), "go", external_tools=specs)
        assert await runtime.runs() == []


async def test_confirm_goes_on_after_a_yes_and_raises_after_a_no(runtime):
    @agent()
    async def worker(ctx):
        await ctx.confirm("Send 1,000,000?")
        return "sent"

    await runtime.start(worker)
    assert (await approve_and_resume(runtime, await worker.run("go"))).output == "sent"
    paused = await worker.run("go")
    await runtime.reject(paused.pending[0].id, reason="Too much.")
    error = (await runtime.resume(paused.run_id)).error
    assert isinstance(error, Rejected) and "Too much." in str(error)


async def test_confirm_is_refused_inside_a_tool_that_cannot_run_again():
    @tool
    async def send(ctx: Context) -> None:
        await ctx.confirm("Sure?")

    @agent()
    async def worker(ctx):
        await send.call(ctx)

    assert isinstance((await worker.run("go")).error, UsageError)


async def test_an_external_tool_of_a_run_cannot_be_invoked_here():
    @agent()
    async def wrapper(ctx):
        [locate] = ctx.tools
        await locate.invoke({}, ctx)

    async with Runtime() as runtime:
        error = (await runtime.submit(wrapper, "go", external_tools=[LOCATE]).result()).error
    assert (type(error), str(error)) == (UsageError, "An external tool has no function to call.")


@pytest.mark.parametrize("options", [{"once": True}, {"retry": Retry(on=ConnectionError)}])
def test_an_external_tool_takes_no_option_that_needs_its_function(options):
    with pytest.raises(UsageError, match="takes no retry, reconcile, undo or once"):
        bank(external=True, **options)
