import json
import random
from dataclasses import replace

import pytest

from agentkit import Context, FunctionAgent, Image, Policy, Rejected, Runtime, Task, ToolError, tool
from tests.blackboard.desk import Shop, call, clerk, desk_of, entries, this_turn


async def trained(shop=None, **run_options):
    shop = shop or Shop()
    desk = desk_of(shop.agent, procedures=True)
    for order in ("A1", "A2"):
        assert (await desk.run(f"refund order {order}", **run_options)).steps == 4
    shop.refunds.clear()
    shop.mails.clear()
    return shop, desk


async def status(desk):
    return [procedure.status for procedure in await desk.experience().procedures()]


async def test_a_refund_for_order_b_needs_no_model_and_uses_nothing_of_order_a():
    shop, desk = await trained()
    result = await desk.run("Refund order B7")
    assert (result.steps, result.agent) == (0, "billing")
    assert result.output == "Refunded 705 cents for B7."
    assert (shop.refunds, shop.mails) == ([("B7", 705)], [("B7@shop.test", "We refunded B7.")])
    assert (await desk.run("refund order B8", user_id="another")).steps == 4


async def test_a_repeated_workload_has_the_same_effects_for_fewer_model_calls():
    plain, compiled = Shop(), Shop()
    for shop in (plain, compiled):
        desk = desk_of(shop.agent, procedures=shop is compiled)
        for n in range(1, 51):
            await desk.run(f"refund order A{n}")
    assert (plain.refunds, plain.mails) == (compiled.refunds, compiled.mails)
    assert (plain.model_calls, compiled.model_calls) == (200, 8)


@pytest.mark.parametrize("seed", range(8))
async def test_coincidences_never_lead_to_a_wrong_refund(seed):
    chance, shop = random.Random(seed), Shop()
    orders = chance.sample(sorted(shop.totals), 15)
    shop.totals = {order: chance.choice([1, 500, 500, 900]) for order in orders}
    shop.status = {order: "lost" for order in orders if chance.random() < 0.2}
    desk = desk_of(shop.agent, procedures=True)
    for order in orders:
        assert order in (await desk.run(f"refund order {order}")).output
    assert shop.refunds == [(o, shop.totals[o]) for o in orders if o not in shop.status]


async def test_it_is_stable_after_three_successes_and_deprecated_after_two_failures():
    shop, desk = await trained()
    seen = []
    for n, outages in enumerate([0, 0, 0, 1, 1], 1):
        shop.outages = outages
        assert (await desk.run(f"refund order B{n}")).ok
        seen += await status(desk)
    assert seen == ["experimental", "experimental", "stable", "stable", "deprecated"]
    assert (await desk.run("refund order B9")).steps == 4


async def test_the_agent_takes_over_without_refunding_twice():
    shop, desk = await trained()
    shop.outages = 1
    result = await desk.run("refund order B7")
    assert (result.output, result.steps) == ("Refunded 705 cents for B7.", 2)
    assert shop.refunds == [("B7", 705)] and len(shop.mails) == 1


async def test_an_output_unlike_any_before_stops_it_ahead_of_the_effect():
    shop, desk = await trained()
    shop.status["B7"] = "refunded"
    assert (await desk.run("refund order B7")).output == "B7 cannot be refunded."
    assert shop.refunds == [] and (await desk.run("refund order B8")).steps == 0


@pytest.mark.parametrize("prompt", ["refund order B7 not", "never refund B7", "refund order B7 B8"])
async def test_another_wording_goes_to_the_agent(prompt):
    _, desk = await trained()
    assert (await desk.run(Task(prompt, capability="refund"))).steps == 4


async def test_it_passes_the_same_guards_and_survives_a_pause(store_url):
    shop = Shop(approval=True)
    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(shop.agent, procedures=True))
        for order in ("A1", "A2"):
            await desk.run(f"refund order {order}", approver=lambda item: True)
        refused = await desk.run("refund order B6", approver=lambda item: False)
        assert isinstance(refused.error, Rejected) and refused.steps == 0
        paused = await desk.run("refund order B7", policy=Policy(approval_tools=["mail"]))
        shop.outages = 1
        while paused.status == "paused":
            await runtime.approve(paused.pending[0].id)
            paused = await runtime.resume(paused.run_id)
        assert paused.ok and shop.refunds[2:] == [("B7", 705)]
        assert [(p.successes, p.failures) for p in await desk.experience().procedures()] == [(0, 1)]


async def test_a_procedure_is_a_tool_with_parameters():
    shop, desk = await trained()
    [procedure] = await desk.experience().procedures()
    chain = procedure.as_tool()
    assert (procedure.steps, chain.parameters["required"]) == (
        ["look_up", "refund", "mail"],
        ["order"],
    )

    async def use(ctx):
        return await ctx.call_tool(chain, {"order": "B3"})

    assert (await FunctionAgent(use, tools=shop.tools).run("go")).ok
    assert shop.refunds == [("B3", 305)]


def two_step_desk(second, *, first_options=None):
    """An agent that prices the task's order, then does what `second` says with that price."""
    paid = []

    @tool(**first_options or {})
    async def price(order: str) -> int:
        return int(order[1:]) * 100

    async def pay(cents: int) -> str:
        paid.append(cents)
        return f"paid {cents}"

    def think(request):
        prompt, results = this_turn(request)
        if not results:
            return call("price", order=next(w for w in prompt.split('"') if w[1:].isdigit()))
        return second(int(results[0])) if len(results) == 1 else results[-1]

    desk = desk_of(clerk(think, tools=[price, pay]), procedures=True)
    task = Task("refund it", capability="refund")

    async def steps(*orders):
        return [(await desk.run(replace(task, data={"order": o}))).steps for o in orders]

    return desk, steps, paid


async def test_one_run_is_enough_when_every_argument_is_traced():
    _, steps, paid = two_step_desk(lambda price: call("pay", cents=price))
    assert (await steps("A1", "B2"), paid) == ([3, 0], [100, 200])


async def test_nothing_is_compiled_when_the_model_works_an_argument_out():
    desk, steps, paid = two_step_desk(lambda price: call("pay", cents=price // 2))
    assert await steps("A1", "A1", "B1", "B2", "B3") == [3, 3, 3, 2, 3]
    assert paid == [50, 50, 50, 100, 150] and await status(desk) == []


async def test_an_agent_that_is_seen_to_branch_is_not_replaced():
    _, steps, paid = two_step_desk(lambda price: call("pay", cents=5) if price < 500 else "no")
    assert await steps("A1", "A9", "A2", "A8") == [3, 2, 3, 1]
    assert paid == [5, 5]


async def test_nothing_is_learnt_from_an_untrusted_run():
    _, steps, _ = two_step_desk(lambda p: call("pay", cents=p), first_options={"untrusted": True})
    assert await steps("A1", "B2", "B3") == [3, 3, 3]


async def test_a_tool_that_calls_another_is_not_unrolled():
    paid = []

    async def pay(order: str) -> str:
        paid.append(order)
        return order

    async def settle(order: str, ctx: Context) -> str:
        return await ctx.call_tool("pay", {"order": order})

    def think(request):
        prompt, results = this_turn(request)
        return results[0] if results else call("settle", order=prompt[-2:])

    desk = desk_of(clerk(think, tools=[pay, settle]), procedures=True)
    for order in ("A1", "A2", "A3"):
        await desk.run(f"refund order {order}")
    assert paid == ["A1", "A2", "A3"]


async def test_a_value_from_earlier_in_a_conversation_does_not_pass_for_a_constant():
    refunds = []

    async def check(order: str) -> str:
        return "refundable"

    async def refund(order: str, cents: int) -> str:
        refunds.append((order, cents))
        return "paid"

    def think(request):
        prompt, results = this_turn(request)
        order = request.messages[0].text.split()[-1]
        if "cents" not in prompt:
            return "How much?"
        paying = call("refund", order=order, cents=int(prompt.split()[1]))
        return [call("check", order=order), paying, "Done."][len(results)]

    desk = desk_of(clerk(think, tools=[check, refund]), procedures=True, threshold=0)
    for order, sums in [("A7", [500, 200]), ("B8", [300])]:
        for prompt in [f"about order {order}", *(f"refund {cents} cents" for cents in sums)]:
            await desk.run(prompt, session_id=order)
    assert refunds == [("A7", 500), ("A7", 200), ("B8", 300)]


async def test_a_constant_in_the_task_that_opened_a_conversation_counts():
    desk = desk_of((shop := Shop()).agent, procedures=True)
    steps = [(await desk.run(f"refund order A{n}", session_id="s")).steps for n in (1, 2, 3)]
    assert steps == [4, 4, 0] and shop.refunds[-1] == ("A3", 305)


async def test_a_task_too_large_to_learn_from_is_left_to_the_agent():
    desk = desk_of((shop := Shop()).agent, procedures=True)
    for n in (1, 2, 3):
        task = Task(f"refund order A{n}" + " " * 2000 + "now", capability="refund")
        assert (await desk.run(task)).steps == 4
    assert await status(desk) == [] and len(shop.refunds) == 3


async def test_a_procedure_does_not_take_a_task_whose_image_it_could_not_see():
    _, desk = await trained()
    photo = Image.from_bytes(b"photo", "image/png")
    assert (await desk.run(Task("refund order B7", images=[photo]))).steps == 4


async def test_it_follows_arguments_in_lists_and_stops_when_a_field_that_it_needs_is_gone():
    found, sent = {"A1": {"to": "a1"}, "B2": {"to": "b2"}, "C3": {"via": "c3"}}, []

    @tool(idempotent=True)
    async def address(order: str) -> dict:
        return found[order]

    async def send(to: list[str]) -> str:
        sent.append(to)
        return to[0]

    def think(request):
        prompt, results = this_turn(request)
        if not results:
            return call("address", order=prompt[-2:])
        to = list(json.loads(results[0]).values())
        return results[1] if results[1:] else call("send", to=to)

    desk = desk_of(clerk(think, tools=[address, send]), procedures=True)
    steps = [(await desk.run(f"refund order {order}")).steps for order in found]
    assert (steps, sent) == ([3, 0, 2], [["a1"], ["b2"], ["c3"]])


async def test_a_call_whose_arguments_vary_in_shape_is_not_compiled():
    sent = []

    async def check(order: str) -> str:
        return "fine"

    async def send(order: str, urgent: bool = False) -> str:
        sent.append(urgent)
        return "sent"

    def think(request):
        prompt, results = this_turn(request)
        order = prompt[-2:]
        extra = {"urgent": True} if order[0] == "B" else {}
        return [call("check", order=order), call("send", order=order, **extra), "Done."][
            len(results)
        ]

    desk = desk_of(clerk(think, tools=[check, send]), procedures=True)
    for order in ("A1", "B2", "A3", "B4"):
        assert (await desk.run(f"refund order {order}")).steps == 3
    assert sent == [False, True] * 2 and await status(desk) == []


async def test_a_crowd_of_wordings_does_not_push_out_a_procedure_in_use():
    _, desk = await trained()
    assert (await desk.run("refund order B1")).steps == 0
    for letter in "abcdefghijklmnopq":
        await desk.run(Task(f"refund {letter} A1", capability="refund"))
    assert (await desk.run("refund order B2")).steps == 0


async def test_it_stops_where_two_explanations_of_an_argument_disagree():
    desk, _, paid = two_step_desk(lambda price: call("pay", cents=price))
    tasks = [{"order": "A1", "replaces": "A1"}, {"order": "B2", "replaces": "A9"}]
    results = [await desk.run(Task("refund it", capability="refund", data=d)) for d in tasks]
    assert ([result.steps for result in results], paid) == ([3, 3], [100, 200])
    [entry] = await entries(desk, results[1], kind="procedure")
    assert entry.content["outcome"] == "Unfamiliar"


async def test_an_agent_that_undoes_its_calls_does_so_after_a_procedure_was_learnt():
    undone = []
    shop = Shop(undo=lambda arguments, output, ctx: undone.append(arguments["order"]))

    def think(request):
        if "The mail server is down." in request.messages[-1].text:
            raise ToolError("I give up.")
        return shop.think(request)

    desk = desk_of(clerk(think, tools=shop.tools, undo_on_failure=True), procedures=True)
    for order in ("A1", "A9", "A5"):
        assert (await desk.run(f"refund order {order}")).ok
    shop.outages = 1
    assert not (await desk.run("refund order A7")).ok
    assert (shop.refunds[-1], undone) == (("A7", 705), ["A7"])
