import anyio
import pytest

from agentkit import (
    Budget,
    BudgetExceeded,
    Rejected,
    Runtime,
    RunTimeout,
    ToolError,
    UsageError,
    tool,
)
from agentkit_blackboard import Autonomy, Board, Metacognition, Metrics, TaskKilled, Verdict
from tests.blackboard.desk import billing, desk_of, entries
from tests.support import ASK, agent, bank, jumping_clock, metered

TRUSTING = Autonomy("auto", threshold=0)


@tool(idempotent=True)
async def flaky(n: int) -> None:
    raise ToolError("No.")


async def fail(ctx, times):
    for n in range(times):
        with pytest.raises(ToolError):
            await ctx.call_tool("flaky", {"n": n})


async def decisions(desk, result):
    return [entry.content["action"] for entry in await entries(desk, result, kind="decision")]


@pytest.mark.parametrize(
    ("metrics", "action"),
    [
        ({"budget_used": 0.74, "errors": 5, "idle": 29, "iterations": 9}, "continue"),
        ({"idle": 30}, "pause"),
        ({"budget_used": 1}, "kill"),
        ({"iterations": 10}, "kill"),
        ({"repeats": 8}, "kill"),
        ({"elapsed": 60}, "kill"),
        ({"errors": 6}, "kill"),
        ({"errors": 6, "kill_rate": 0.5}, "reset"),
        ({"errors": 6, "kill_rate": 0.5, "can_reset": False}, "kill"),
        ({"budget_used": 0.75}, "downgrade_model"),
        ({"budget_used": 0.75, "can_downgrade": False}, "continue"),
        ({"confidence": 0.29}, "escalate_human"),
    ],
)
def test_decide(metrics, action):
    assert Metacognition(deadline=60).decide(Metrics(**metrics)).action == action


def test_bad_limits_and_actions_are_refused():
    with pytest.raises(UsageError, match="max_idle"):
        Metacognition(max_idle=0)
    with pytest.raises(UsageError, match="'stop'"):
        Verdict("stop")


async def test_a_loop_is_killed_and_a_poll_that_progresses_is_not():
    pay, paid = bank()

    async def repeat(task, ctx):
        for n in range(30):
            await ctx.call_tool("pay", {"cents": n if "please" in task.prompt else 1})

    desk = desk_of(billing(repeat, tools=[pay]))
    result = await desk.run("refund my order")
    assert isinstance(result.error, TaskKilled) and paid == [1] * 8
    assert await decisions(desk, result) == ["kill"]
    assert (await desk.run("please refund the order")).ok


async def test_a_spent_budget_stops_the_next_tool_but_not_a_finished_answer():
    pay, paid = bank()

    async def spend(task, ctx):
        ctx.charge(tokens=100)
        if "please" in task.prompt:
            await ctx.call_tool("pay", {"cents": 1})

    desk = desk_of(billing(spend, tools=[pay]), budget=Budget(tokens=100))
    assert (await desk.run("refund my order")).ok
    assert isinstance((await desk.run("please refund the order")).error, BudgetExceeded)
    assert paid == []


@jumping_clock
async def test_the_deadline_cuts_a_call_short():
    async def slow() -> None:
        await anyio.sleep(50)

    async def handle(ctx):
        await ctx.call_tool("slow")

    desk = desk_of(billing(handle, tools=[slow]), observer=Metacognition(deadline=20))
    result = await desk.run("refund my order")
    assert isinstance(result.error, RunTimeout) and result.duration == 20


async def test_an_error_spike_kills_and_after_kills_it_resets_without_paying_twice():
    pay, paid = bank()
    tries = []

    async def handle(ctx):
        tries.append([entry.kind for entry in await Board(ctx).read()])
        await ctx.call_tool("pay", {"cents": 5})
        if len(tries) < 3:
            await Board(ctx).post("a bad idea")
            await fail(ctx, 20)
        return "done"

    desk = desk_of(billing(handle, tools=[pay, flaky]))
    killed = await desk.run("refund my order")
    assert isinstance(killed.error, TaskKilled) and len(killed.calls) == 7
    result = await desk.run("refund my order")
    assert (result.output, paid, tries[2]) == ("done", [5, 5], ["task", "reset"])
    assert await decisions(desk, result) == ["reset"]


async def test_a_reset_repeats_no_effect_of_any_earlier_turn():
    pay, paid = bank()

    @agent("payer", tools=[pay, flaky])
    async def payer(task, ctx):
        await ctx.call_tool("pay", {"cents": (cents := task.data["entries"][0]["content"])})
        if cents == 2 and not await Board(ctx).read(kind="reset"):
            await fail(ctx, 20)
        return cents

    desk = desk_of()
    desk.add(billing(lambda: 1), posts="bill")
    desk.add(payer, on="bill", posts="paid")
    desk.add(agent()(lambda: 2), on="paid", when=lambda entry: entry.content == 1, posts="bill")
    assert [(await desk.run("refund my order")).ok for _ in range(2)] == [False, True]
    assert paid == [1, 2, 1, 2]


async def test_a_kill_and_a_reset_are_replayed_not_decided_again(store_url):
    (pay, paid), tries = bank(approval=True), []

    async def handle(ctx):
        tries.append(fresh := not await Board(ctx).read(kind="reset"))
        await (fail(ctx, 20) if fresh else ctx.call_tool("pay", {"cents": 5}))

    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(billing(handle, tools=[pay, flaky])))
        await desk.run("refund my order")
        paused = await desk.run("refund my order")
        await runtime.approve(paused.pending[0].id)
        result = await runtime.resume(paused.run_id)
    assert result.ok and len(result.calls) == 7
    assert (tries, paid) == ([True, True, False, False], [5])


@jumping_clock
@pytest.mark.parametrize("approve", [True, False])
async def test_idleness_pauses_the_run_until_a_person_decides(approve):
    pay, paid = bank()

    async def dawdle(ctx):
        await ctx.call_tool("pay", {"cents": 1})
        await anyio.sleep(45)
        return await ctx.call_tool("pay", {"cents": 2})

    desk = desk_of(billing(dawdle, tools=[pay]), autonomy=TRUSTING)
    paused = await desk.run("refund my order")
    [item] = paused.pending
    assert "Nothing has happened for 30 s" in item.reason and paid == [1]
    await (desk.runtime.approve if approve else desk.runtime.reject)(item.id)
    result = await desk.runtime.resume(paused.run_id)
    assert paid == ([1, 2] if approve else [1]) and len(result.calls) == len(paid)
    assert result.ok if approve else isinstance(result.error, Rejected)


@jumping_clock
async def test_a_call_in_flight_or_a_wait_for_a_person_is_not_idleness():
    asked = []

    @tool(approval=True)
    async def slow() -> None:
        await anyio.sleep(100)

    async def person(item):
        asked.append(item.kind)
        await anyio.sleep(100)
        return True

    async def handle(ctx):
        await ctx.call_tool("slow")

    desk = desk_of(billing(handle, tools=[slow], timeout=None), autonomy=TRUSTING)
    result = await desk.run("refund my order", approver=person)
    assert (result.ok, result.duration, asked) == (True, 200, ["approval"])


@jumping_clock
async def test_by_default_nobody_is_asked():
    async def dawdle():
        await anyio.sleep(45)

    assert (await desk_of(billing(dawdle)).run("refund my order")).ok


@pytest.mark.parametrize("approve", [True, False])
async def test_falling_confidence_holds_the_next_tool_for_a_person(approve, store_url):
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] == 2)

    async def handle(ctx):
        await fail(ctx, 5)
        for cents in (1, 2, 3):
            await ctx.call_tool("pay", {"cents": cents})

    options = {"autonomy": TRUSTING, "observer": Metacognition(min_confidence=0.4)}
    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(billing(handle, tools=[pay, flaky]), **options))
        result, asked = await desk.run("refund my order"), []
        assert "Confidence has fallen" in result.pending[0].reason and paid == []
        while result.status == "paused":
            asked.append(result.pending[0].kind)
            await (runtime.approve if approve else runtime.reject)(result.pending[0].id)
            result = await runtime.resume(result.run_id)
    if approve:
        assert (result.ok, paid, asked) == (True, [1, 2, 3], ["escalation", "approval"])
    else:
        assert isinstance(result.error, Rejected) and paid == []


async def test_a_caller_goes_on_after_a_held_task_is_rejected():
    class Wary(Metacognition):
        def decide(self, metrics):
            return Verdict("escalate_human" if metrics.steps else "continue", "It used a model.")

    async def think(ctx):
        for _ in range(2):
            await ctx.call_model(metered(), ASK)

    desk = desk_of(billing(think), observer=Wary(), autonomy=TRUSTING)

    @agent()
    async def caller(ctx):
        return type((await ctx.delegate(desk, "refund my order")).error).__name__

    paused = await caller.run("go")
    await caller.runtime.reject(paused.pending[0].id)
    result = await caller.runtime.resume(paused.run_id)
    assert (result.unwrap(), result.steps) == ("Rejected", 2)
