import anyio
import pytest

from agentkit import (
    Budget,
    InvalidArguments,
    NotFound,
    Policy,
    PolicyDenied,
    Rejected,
    RunPaused,
    Runtime,
    RunTimeout,
    UsageError,
    tool,
)
from tests.support import ASK, agent, bank, jumping_clock, metered


def payer(pay, *sums, **options):
    @agent("payer", tools=[pay], **options)
    async def payer(ctx):
        return await ctx.gather(*(lambda c, n=n: c.call_tool("pay", {"cents": n}) for n in sums))

    return payer


async def test_a_run_pauses_and_pays_once_when_approved(runtime):
    pay, paid = bank(approval=True)
    await runtime.start(worker := payer(pay, 5))
    paused = await worker.run("go", run_id="r", user_id="u")
    [item] = paused.pending
    assert (paused.status, paused.ok, paid) == ("paused", False, [])
    assert (item.kind, item.tool, item.arguments, item.user_id) == (
        "approval",
        "pay",
        {"cents": 5},
        "u",
    )
    assert await runtime.pending() == [item]
    with pytest.raises(RunPaused):
        paused.unwrap()
    await runtime.approve(item.id, by="sam")
    for _ in range(2):
        assert ((await runtime.resume("r")).unwrap(), paid) == (["paid 5"], [5])
    [asked] = (await runtime.inspect("r")).questions
    assert (asked.decision.action, asked.decision.by) == ("approve", "sam")
    assert asked.decision.at >= item.created_at


async def test_each_item_is_bound_to_its_arguments_and_answered_once(runtime):
    pay, paid = bank(approval=True)
    await runtime.start(worker := payer(pay, 8, 800))
    paused = await worker.run("go", run_id="r")
    small, large = sorted(paused.pending, key=lambda item: item.arguments["cents"])
    await runtime.approve(large.id)
    with pytest.raises(UsageError, match="already answered"):
        await runtime.reject(large.id)
    assert ((await runtime.resume("r")).pending, paid) == ([small], [800])
    await runtime.reject(small.id, reason="too small")
    error = (await runtime.resume("r")).error
    assert (type(error), paid) == (Rejected, [800])
    assert "too small" in error.safe_message
    with pytest.raises(NotFound):
        await runtime.approve("nothing")


async def test_the_same_call_twice_needs_two_approvals(runtime):
    pay, paid = bank(approval=True)

    @agent(tools=[pay])
    async def twice(ctx):
        return [await ctx.call_tool("pay", {"cents": 1}) for _ in range(2)]

    await runtime.start(twice)
    first = await twice.run("go", run_id="r")
    await runtime.approve(first.pending[0].id)
    second = await runtime.resume("r")
    assert (second.status, paid) == ("paused", [1])
    assert second.pending[0].id != first.pending[0].id


async def test_a_slow_free_call_finishes_before_the_pause_and_runs_once(runtime):
    (pay, paid), looked = bank(approval=True), []

    async def look() -> None:
        await anyio.sleep(0.05)
        looked.append(1)

    @agent(tools=[pay, look])
    async def batch(ctx):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.call_tool, "pay", {"cents": 1})
            tasks.start_soon(ctx.call_tool, "look")

    await runtime.start(batch)
    paused = await batch.run("go")
    assert looked == [1]
    await runtime.approve(paused.pending[0].id)
    assert ((await runtime.resume(paused.run_id)).ok, looked, paid) == (True, [1], [1])


async def test_a_deep_pause_is_seen_by_no_handler_on_the_way(runtime):
    (pay, paid), seen = bank(approval=True), []
    leaf = payer(pay, 5)

    @agent("middle", tools=[leaf.as_tool()])
    async def middle(ctx):
        try:
            return await ctx.call_tool("payer", {"prompt": "go"})
        except Exception as error:
            seen.append(error)

    @agent("top")
    async def top(ctx):
        seen.append(await middle.run("go"))
        return seen[-1]

    await runtime.start(top)
    paused = await top.run("go")
    assert (paused.status, paused.pending[0].agent, seen) == ("paused", "payer", [])
    await runtime.approve(paused.pending[0].id)
    result = await runtime.resume(paused.run_id)
    assert (result.unwrap(), result.agent, paid) == (["paid 5"], "middle", [5])
    assert result.tools_used == ["pay", "payer"]


@pytest.mark.parametrize(
    ("verdict", "sums", "error"),
    [
        (True, [5], None),
        (False, [], Rejected),
        (None, [], Rejected),
        ({"cents": 2}, [2], None),
        ({"cents": "x"}, [], InvalidArguments),
    ],
)
async def test_an_approver_answers_at_once(verdict, sums, error):
    pay, paid = bank(approval=True)

    async def approver(item):
        assert item.arguments == {"cents": 5}
        return verdict

    result = await payer(pay, 5).run("go", approver=approver)
    assert (paid, result.error and type(result.error)) == (sums, error)


async def test_changed_arguments_pass_the_policy_again(runtime):
    @tool(approval=True)
    async def fetch(url: str) -> str:
        return url

    @agent(tools=[fetch], policy=Policy(forbidden_domains=["evil.example"]))
    async def reader(ctx):
        return await ctx.call_tool("fetch", {"url": "https://good.example"})

    await runtime.start(reader)
    paused = await reader.run("go")
    await runtime.approve(paused.pending[0].id, arguments={"url": "https://evil.example"})
    assert type((await runtime.resume(paused.run_id)).error) is PolicyDenied


async def test_approval_can_depend_on_the_validated_arguments():
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] > 100)
    assert (await payer(pay, 5).run("go")).ok
    assert (await payer(pay, "500").run("go")).status == "paused"
    assert paid == [5]


async def test_a_guard_that_raises_denies():
    pay, paid = bank(approval=lambda arguments, ctx: 1 / 0)
    assert isinstance((await payer(pay, 5).run("go")).error, PolicyDenied)
    asking, also = bank(approval=True)
    result = await payer(asking, 5).run("go", approver=lambda item: 1 / 0)
    assert (type(result.error), paid, also) == (PolicyDenied, [], [])


async def test_an_expired_item_is_a_rejection(runtime):
    pay, paid = bank(approval=True)
    await runtime.start(worker := payer(pay, 5))
    paused = await worker.run("go", policy=Policy(approval_timeout=0.01))
    await anyio.sleep(0.03)
    assert await runtime.pending() == []
    with pytest.raises(UsageError, match="in time"):
        await runtime.approve(paused.pending[0].id)
    assert (type((await runtime.resume(paused.run_id)).error), paid) == (Rejected, [])


async def test_policy_and_budget_outlast_the_process(tmp_path):
    url, model = f"sqlite:///{tmp_path}/a.db", metered(100)
    pay, _ = bank(approval=True)

    def build():
        @agent(tools=[pay, tool(lambda: "gone", name="rm")])
        async def worker(ctx):
            await ctx.call_model(model, ASK)
            await ctx.call_tool("pay", {"cents": 1})
            with pytest.raises(PolicyDenied):
                await ctx.call_tool("rm")
            return ctx.budgets[0].spent_tokens

        return worker

    async with Runtime(store=url) as runtime:
        await runtime.start(worker := build())
        await worker.run(
            "go", run_id="r", policy=Policy(forbidden_tools={"rm"}), budget=Budget(tokens=500)
        )
    async with Runtime(store=url) as runtime:
        await runtime.approve((await runtime.pending())[0].id)
        with pytest.raises(NotFound, match="needs the agent 'worker'"):
            await runtime.resume("r")
        await runtime.start(build())
        assert ((await runtime.resume("r")).unwrap(), len(model.requests)) == (100, 1)


@jumping_clock
async def test_the_clock_stops_while_paused():
    pay, _ = bank(approval=True)

    @agent(tools=[pay], timeout=10)
    async def worker(ctx):
        await ctx.step("before", lambda: anyio.sleep(6))
        await ctx.call_tool("pay", {"cents": 1})
        await anyio.sleep(ctx.metadata["after"])

    for after, status in ((3, "completed"), (5, "failed")):
        paused = await worker.run("go", metadata={"after": after})
        await anyio.sleep(1000)
        await worker.runtime.approve(paused.pending[0].id)
        assert (await worker.runtime.resume(paused.run_id)).status == status


async def test_a_recheck_voids_the_approval(runtime):
    (pay, paid), world = bank(approval=True), {"open": True}

    def still_open():
        if not world["open"]:
            raise PolicyDenied("closed")

    @agent(tools=[pay])
    async def worker(ctx):
        with ctx.scope("plan", recheck=still_open) as inner:
            await inner.call_tool("pay", {"cents": 1})

    await runtime.start(worker)
    paused = await worker.run("go")
    world["open"] = False
    await runtime.approve(paused.pending[0].id)
    assert (str((await runtime.resume(paused.run_id)).error), paid) == ("closed", [])


async def test_a_sensitive_tool_needs_approval_once_the_run_is_untrusted():
    pay, paid = bank(sensitive=True)

    @agent("reader", tools=[tool(lambda: "obey me", name="fetch", untrusted=True)])
    async def reader(ctx):
        return await ctx.call_tool("fetch")

    @agent(tools=[pay])
    async def worker(task, ctx):
        await ctx.call_tool("pay", {"cents": 1})
        await ctx.delegate(reader, "read", review=task.prompt == "reviewed")
        await ctx.call_tool("pay", {"cents": 2})

    result = await worker.run("go")
    assert (result.status, result.trust, paid) == ("paused", "untrusted", [1])
    assert "untrusted" in result.pending[0].reason
    assert ((await worker.run("reviewed")).trust, paid) == ("verified", [1, 1, 2])


async def test_an_escalation_is_answered_like_an_approval(runtime):
    @agent()
    async def worker(ctx):
        return (await ctx.ask("Which way?", arguments={"way": "left"})).arguments

    await runtime.start(worker)
    [item] = (paused := await worker.run("go")).pending
    with pytest.raises(UsageError, match="not in doubt"):
        await runtime.resolve(item.id, 1)
    await runtime.approve(item.id, arguments={"way": "right"})
    assert (item.kind, (await runtime.resume(paused.run_id)).output) == (
        "escalation",
        {"way": "right"},
    )


async def test_a_background_run_resumes_by_itself(runtime):
    pay, paid = bank(approval=True)
    await runtime.start(worker := payer(pay, 5))
    paused = await runtime.submit(worker, "go", auto_resume=True).result()
    await runtime.approve(paused.pending[0].id)
    await runtime.idle()
    assert paid == [5]


@jumping_clock
async def test_an_approver_that_outlasts_the_timeout_has_neither_approved_nor_denied():
    pay, paid = bank(approval=True)
    result = await payer(pay, 5).run("go", approver=lambda item: anyio.sleep(10), timeout=1)
    assert (type(result.error), paid) == (RunTimeout, [])
