import anyio
import pytest

from agentkit import (
    Budget,
    BudgetExceeded,
    ChatMessage,
    ModelError,
    ModelRequest,
    ModelResponse,
    Price,
    Runtime,
    ToolCall,
    Usage,
    UsageError,
)
from agentkit.testing import FunctionModel, ScriptedModel
from tests.support import ASK, agent, bank, jumping_clock, metered


def asker(model, times=1, request=ASK, **options):
    @agent(**options)
    async def worker(ctx):
        return [(await ctx.call_model(model, request)).text for _ in range(times)]

    return worker


async def test_a_budget_clamps_each_call_and_then_refuses():
    model = metered(100)
    result = await asker(model, 9).run("go", budget=Budget(tokens=300))
    size = ASK.estimate_tokens()
    assert [request.max_tokens for request in model.requests] == [
        300 - size,
        200 - size,
        100 - size,
    ]
    assert (type(result.error), result.usage.total_tokens, result.steps) == (BudgetExceeded, 300, 3)


@pytest.mark.parametrize(
    ("text", "fits"), [("word" * 250, True), ("退款订单" * 250, False)], ids=["English", "Chinese"]
)
async def test_a_budget_allows_for_text_that_takes_more_tokens_per_character(text, fits):
    model, request = metered(100), ModelRequest(messages=[ChatMessage("user", text)])
    result = await asker(model, request=request).run("go", budget=Budget(tokens=500))
    assert (result.ok, bool(model.requests)) == (fits, fits)


@pytest.mark.parametrize(
    ("budget", "limits", "sent"),
    [
        (Budget(), {}, None),
        (Budget(tokens=10**6), {}, None),
        (Budget(tokens=10**6), {"max_tokens": 20_000}, 20_000),
        (Budget(tokens=10**6), {"settings": {"max_completion_tokens": 20_000}}, None),
        (Budget(tokens=10_000), {}, 10_000 - ASK.estimate_tokens()),
        (Budget(tokens=50_000), {}, 16_384),
        (Budget(step_tokens=50), {}, 50 - ASK.estimate_tokens()),
    ],
)
async def test_an_answer_is_limited_only_when_the_budget_lacks_room(budget, limits, sent):
    model, request = metered(), ModelRequest(messages=ASK.messages, **limits)
    fresh = Budget(tokens=budget.tokens, step_tokens=budget.step_tokens)
    await asker(model, request=request).run("go", budget=fresh)
    assert (model.requests[0].max_tokens, model.requests[0].settings) == (sent, request.settings)


async def test_a_limit_in_the_settings_is_lowered_too():
    model = metered()
    request = ModelRequest(messages=ASK.messages, settings={"max_output_tokens": 9000, "seed": 1})
    await asker(model, request=request).run("go", budget=Budget(tokens=500))
    room = 500 - ASK.estimate_tokens()
    assert model.requests[0].settings == {"max_output_tokens": room, "seed": 1}


async def test_a_limit_that_is_more_than_the_model_can_write_is_dropped():
    limits = []

    def reply(request):
        limits.append(request.max_tokens)
        if (request.max_tokens or 0) > 16_384:
            raise ModelError("max_tokens is too large. The most is 16384.", status=400)
        return "ok"

    result = await asker(FunctionModel(reply), 2).run("go", budget=Budget(tokens=100_000))
    assert (result.output, limits) == (["ok", "ok"], [24_998, None, None])


@jumping_clock
@pytest.mark.parametrize("key", [None, "team"])
@pytest.mark.parametrize("tokens", [50_000, 1_000_000])
async def test_concurrent_long_answers_stay_within_the_budget(key, tokens):
    async def as_long_as_allowed(request):
        await anyio.sleep(1)
        return ModelResponse("x", usage=Usage(1, request.max_tokens or 128_000))

    budget = Budget(tokens=tokens, key=key)
    async with Runtime() as runtime:
        for _ in range(30):
            runtime.submit(asker(FunctionModel(as_long_as_allowed), 3), "go", budget=budget)
        await runtime.idle()
    assert tokens - 100 < budget.spent_tokens <= tokens


async def test_money_is_priced_and_capped():
    model, budget = metered(1000, price=Price(10, 100)), Budget(usd=0.02)
    result = await asker(model, 9).run("go", budget=budget)
    assert isinstance(result.error, BudgetExceeded)
    assert result.usage.usd == budget.spent_usd == pytest.approx(2 * (990 * 10 + 10 * 100) / 1e6)


def test_cached_tokens_have_their_own_price():
    usage = Usage(1000, 0, cache_read_tokens=600, cache_write_tokens=100)
    assert Price(10, 0, cache_read=1, cache_write=20).cost(usage) == pytest.approx(
        (3000 + 600 + 2000) / 1e6
    )


def test_the_cost_is_not_negative_if_the_input_count_leaves_out_cached_tokens():
    usage = Usage(0, 0, cache_read_tokens=600)
    assert Price(10, 0, cache_read=1).cost(usage) == pytest.approx(600 / 1e6)


async def test_under_a_money_cap_a_fallback_with_no_price_is_refused():
    unpriced, down = metered(), ScriptedModel([ModelError("down")] * 3, price=Price(1, 1))
    result = await asker([down, unpriced]).run("go", budget=Budget(usd=1))
    assert (unpriced.requests, "no price" in str(result.error)) == ([], True)
    assert (
        await asker([down, unpriced, metered(price=Price(1, 1))]).run("go", budget=Budget(usd=1))
    ).ok
    assert (await asker([down, unpriced]).run("go")).output == ["answer 1"]


async def test_missing_usage_is_a_flagged_estimate():
    usage = (await asker(ScriptedModel(["word " * 100])).run("go")).usage
    assert usage.estimated
    assert 100 < usage.output_tokens < 200


@jumping_clock
async def test_a_call_that_only_reservations_block_waits_for_them():
    async def reply(request):
        await anyio.sleep(1)
        return ModelResponse("ok", usage=Usage(5, 5))

    request = ModelRequest(messages=ASK.messages, max_tokens=400)

    @agent()
    async def fan(ctx):
        return await ctx.gather(*[lambda slot: slot.call_model(FunctionModel(reply), request)] * 6)

    result = await fan.run("go", budget=Budget(tokens=1000))
    assert (result.ok, result.duration, result.usage.total_tokens) == (True, 3, 60)


@jumping_clock
async def test_a_cancelled_call_gives_its_reservation_back():
    budget = Budget(tokens=100)
    await asker(FunctionModel(lambda request: anyio.sleep_forever())).run("go", budget=budget)
    assert (await asker(metered(50)).run("go", budget=budget)).ok


async def test_runs_share_an_object_and_an_agents_default_caps_each_run():
    shared, worker = Budget(tokens=200), asker(metered(100), budget=Budget(tokens=100))
    assert [(await worker.run("go", budget=shared)).ok for _ in range(3)] == [True, True, False]
    assert all([(await worker.run("go")).ok for _ in range(3)])


async def test_a_delegates_spend_is_counted_once_and_it_can_only_narrow():
    child = asker(metered(100), 9)

    @agent("top")
    async def top(ctx):
        narrow = await ctx.delegate(child, "a", budget=Budget(tokens=100))
        wide = await ctx.delegate(child, "b", budget=Budget(tokens=10**6))
        return [narrow.steps, wide.steps]

    budget = Budget(tokens=400)
    result = await top.run("go", budget=budget)
    assert (result.output, result.usage.total_tokens, budget.spent_tokens, budget.used) == (
        [1, 3],
        400,
        400,
        1,
    )


async def test_a_keyed_budget_holds_across_runtimes_and_restarts(tmp_path):
    url, model, results = f"sqlite:///{tmp_path}/a.db?synchronous=normal", metered(100), []

    async def process():
        async with Runtime(store=url) as runtime:
            await runtime.start(worker := asker(model, 4))
            results.append(await worker.run("go", budget=Budget(tokens=500, key="acme/12")))

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(process)
    await process()
    assert len(model.requests) == 5
    assert isinstance(results[-1].error, BudgetExceeded)


async def test_a_charge_counts_once_and_stops_later_calls(store_url):
    pay, paid = bank(approval=True)

    @agent(tools=[pay])
    async def worker(ctx):
        ctx.charge(tokens=60)
        await ctx.call_tool("pay", {"cents": 1})
        await ctx.charge(tokens=60, usd=0.5)
        await ctx.call_tool("pay", {"cents": 2})

    local, keyed = Budget(tokens=100), Budget(tokens=1000, key="k")
    async with Runtime(store=store_url) as runtime:
        await runtime.start(worker)
        paused = await worker.run("go", budget=[local, keyed])
        await runtime.approve(paused.pending[0].id)
        result = await runtime.resume(paused.run_id)
        await keyed.refresh(runtime.store)
    assert (type(result.error), paid) == (BudgetExceeded, [1])
    assert (local.spent_tokens, keyed.spent_tokens, result.usage.total_tokens, keyed.spent_usd) == (
        120,
        120,
        120,
        0.5,
    )


async def test_tool_calls_get_ids_of_their_own_and_json_text():
    calls = [ToolCall("", "a", ""), ToolCall("x", "b", None), ToolCall("x", "c", {"n": 1})]

    @agent()
    async def worker(ctx):
        return (
            await ctx.call_model(ScriptedModel([ModelResponse(tool_calls=calls)]), ASK)
        ).tool_calls

    seen = (await worker.run("go")).output
    assert len({call["id"] for call in seen} - {""}) == 3
    assert [call["arguments"] for call in seen] == ["{}", "{}", '{"n":1}']


async def test_a_model_override_reaches_delegates():
    own, cheap = metered(), metered()
    top = agent("top")(lambda ctx: ctx.delegate(asker(own), "go"))
    await top.run("go", model=cheap)
    await top.run("go", model=lambda wanted: cheap if wanted is own else None)
    assert (len(own.requests), len(cheap.requests)) == (0, 2)


@pytest.mark.parametrize("limit", [-1, float("nan"), "9"])
def test_a_limit_is_a_number_from_zero_up(limit):
    with pytest.raises(UsageError):
        Budget(usd=limit)
