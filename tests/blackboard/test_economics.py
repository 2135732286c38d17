import pytest

from agentkit import Budget, BudgetExceeded, ModelError, Runtime, Task, tool
from agentkit.testing import FunctionModel, ScriptedModel
from tests.blackboard.desk import OFF_TOPIC, billing, call, clerk, desk_of, shipping, this_turn
from tests.blackboard.test_unrouted import BOTH
from tests.support import ASK, bank, metered

TIERS = ("cheap", "balanced", "premium")
LONG = Task("refund my order", data={"complaint": "It broke. " * 40})


def named(tiers=TIERS):
    return [FunctionModel(lambda request, tier=tier: tier, tier=tier) for tier in tiers]


async def test_each_task_has_its_own_budget_which_its_sub_tasks_share():
    async def think(ctx):
        for _ in range(2):
            await ctx.call_model(metered(100), ASK)

    planner = ScriptedModel([BOTH])
    desk = desk_of(billing(think), shipping(think), model=planner, budget=Budget(tokens=400))
    assert [(await desk.run("refund my order")).ok for _ in range(3)] == [True] * 3
    assert isinstance((await desk.run(OFF_TOPIC)).error, BudgetExceeded)


async def test_the_step_budget_clamps_an_answer_and_refuses_a_long_request():
    desk = desk_of(clerk(model := metered(20)), budget=Budget(step_tokens=80), examples=0)
    assert (await desk.run("refund my order")).ok and model.requests[0].max_tokens < 80
    assert isinstance((await desk.run(LONG)).error, BudgetExceeded)


async def test_the_agent_answers_with_the_tier_that_the_task_calls_for():
    desk = desk_of(clerk(lambda request: "its own"), shipping(), models=named(), autonomy="auto")
    options = {"approver": lambda item: {"agent": "billing"}}
    answers = [(await desk.run(t, **options)).output for t in ("refund my order", LONG, OFF_TOPIC)]
    assert tuple(answers) == TIERS


@pytest.mark.parametrize(
    ("tiers", "used"), [(["cheap", "premium"], "premium"), (["cheap"], "cheap")]
)
async def test_a_missing_tier_is_served_by_the_next_up_or_the_highest(tiers, used):
    assert (await desk_of(clerk(metered()), models=named(tiers)).run(LONG)).output == used


async def test_a_model_that_the_caller_fixes_outranks_the_tiers():
    desk = desk_of(clerk(metered()), models=named())
    assert (await desk.run(LONG, model=ScriptedModel(["fixed"]))).output == "fixed"


async def test_an_answer_that_fails_verification_is_retried_a_tier_up():
    models = {"cheap": ScriptedModel(["many"]), "balanced": ScriptedModel(["5"])}
    desk = desk_of(clerk(metered(), output_retries=0), models=models)
    assert (await desk.run(Task("refund my order", output_type=int))).output == 5


async def test_at_three_quarters_of_the_budget_a_running_task_goes_down_a_tier(store_url):
    models = {tier: metered(100) for tier in TIERS}

    async def think(ctx):
        for n in range(10):
            await ctx.call_model("unused:model", ASK)
            if n == 8:
                await ctx.ask("Go on?")

    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(billing(think), models=models))
        paused = await desk.run(LONG, budget=Budget(tokens=1050))
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).ok
    assert [len(models[tier].requests) for tier in TIERS] == [2, 8, 0]


async def test_when_a_model_is_down_the_next_tier_answers_and_no_effect_is_repeated():
    pay, paid = bank()
    down = ScriptedModel([call("pay", cents=5), ModelError("down"), "unused"])
    models = {"cheap": down, "premium": ScriptedModel([call("pay", cents=6), "Paid."])}
    result = await desk_of(clerk(metered(), tools=[pay]), models=models).run("refund my order")
    assert (result.output, paid, len(down.requests)) == ("Paid.", [5, 6], 2)


@pytest.mark.parametrize("limits", [{}, {"max_repeats": None, "max_steps": 50}, {"max_steps": 3}])
async def test_when_a_model_goes_in_circles_the_next_tier_tries_and_pays_nothing_again(limits):
    pay, paid = bank()

    @tool(idempotent=True)
    async def look() -> str:
        return "nothing"

    def model(then):
        return FunctionModel(lambda r: then if this_turn(r)[1] else call("pay", cents=5))

    models = {"cheap": model(call("look")), "premium": model("Paid.")}
    desk = desk_of(clerk(metered(), tools=[pay, look], **limits), models=models)
    assert ((await desk.run("refund my order")).output, paid) == ("Paid.", [5])


async def test_a_tier_whose_window_is_too_small_for_the_session_is_passed_over():
    cheap = FunctionModel(lambda request: "cheap " * 500, context_window=1000)
    desk = desk_of(clerk(metered()), models={"cheap": cheap, "premium": named()[2]}, examples=0)
    answers = [(await desk.run("refund my order", session_id="s")).output[:5] for _ in range(3)]
    assert answers == ["cheap", "cheap", "premi"]
