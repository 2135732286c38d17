"""A procedure must never do what its agent would not have done."""

import itertools
import json
import os
import random
import re
from datetime import date, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentkit import BudgetExceeded, FunctionAgent, Runtime, ToolError, UsageError
from tests.blackboard.desk import Shop, billing, call, clerk, desk_of, this_turn
from tests.support import ASK, metered

EXAMPLES = int(os.environ.get("AGENTKIT_PROCEDURE_EXAMPLES", 4))
MODES = [(True, "user"), (True, "tenant"), ("assisted", "user"), ("assisted", "tenant")]
WORDINGS = [
    "refund order {}",
    "please refund the order {} for me",
    "I want a refund of {}",
    "{} arrived broken, refund it",
    "could I have my money back for order {}?",
]


class Returns:
    """An agent that looks an order up, and then does what `rule` says about it."""

    def __init__(self, orders, rule=lambda order: "refund"):
        self.rule, self.effects, self.requests, self.broken = rule, [], [], {}
        self.wordings = itertools.cycle(["Done with {}."])

        async def look_up(order: str) -> dict:
            if order not in orders:
                raise ToolError("There is no such order.")
            return orders[order]

        async def refund(order: str, cents: int, method: str) -> dict:
            self.effects.append((method, order, cents))
            if order in self.broken:
                raise self.broken[order]
            return {"internal_ref": f"gw{len(self.effects)}"}

        async def escalate(order: str) -> str:
            self.effects.append(("escalate", order))
            return "queued"

        async def mail(order: str) -> str:
            self.effects.append(("mail", order))
            return "sent"

        self.agent = clerk(self.think, tools=[look_up, refund, escalate, mail])

    def desk(self, procedures=True, scope="user"):
        options = {"procedures": procedures, "procedure_scope": scope}
        return desk_of(self.agent, threshold=0, examples=0, **options)

    def think(self, request):
        self.requests.append(request)
        prompt, results = this_turn(request)
        order = re.search(r"A\d+", prompt)[0]
        offered = [t.name for t in request.tools if t.name.startswith("procedure_mail")]
        if offered and not results:
            return call(offered[0], order=order)
        if offered:
            report = json.loads(results[0])["calls"]
            results[:1] = [each.get("error") or json.dumps(each["output"]) for each in report]
        if not results:
            return call("look_up", order=order)
        if not results[0].startswith("{") or "Tool 'refund'" in results[-1] or "No." in results:
            return "Something went wrong."
        found = json.loads(results[0])
        steps = {
            "refuse": [],
            "escalate": [call("escalate", order=order)],
            "refund": [call("refund", order=order, cents=found["cents"], method="card")],
            "voucher": [call("refund", order=order, cents=found["cents"], method="voucher")],
        }[action := self.rule(found)]
        steps += [call("mail", order=order)] if action in ("refund", "voucher") else []
        if len(results) <= len(steps):
            return steps[len(results) - 1]
        return next(self.wordings).format(order) if steps else "That cannot be refunded."


def random_order(chance):
    tier = chance.choice(["gold", "plain", "plain"])
    return {"cents": chance.randint(1, 999), "days": chance.randint(1, 99), "tier": tier}


CONDITIONS = st.one_of(
    st.builds(lambda n: lambda o: o["days"] > n, st.integers(40, 90)),
    st.builds(lambda n: lambda o: o["days"] < n, st.integers(10, 30)),
    st.builds(lambda n: lambda o: o["cents"] > n, st.integers(400, 900)),
    st.just(lambda o: o["tier"] == "gold"),
    st.just(lambda o: o["cents"] > 15 * o["days"]),
)
RULES = st.tuples(
    st.sampled_from([any, all]),
    st.lists(CONDITIONS, min_size=1, max_size=2),
    st.sampled_from(["refuse", "escalate", "voucher"]),
)


@pytest.mark.parametrize(("procedures", "scope"), MODES)
@settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)
@given(rule=RULES, seed=st.integers(0, 2**32))
async def test_once_each_branch_was_seen_the_effects_are_the_agents(procedures, scope, rule, seed):
    (join, conditions, other), chance = rule, random.Random(seed)

    def decide(order):
        return other if join(holds(order) for holds in conditions) else "refund"

    orders = {f"A{n}": random_order(chance) for n in chance.sample(range(1000), 40)}
    rare = [name for name, order in orders.items() if decide(order) == other][:1]
    workload = [*rare, *(name for name in orders if name not in rare)]
    plain, learning = Returns(orders, decide), Returns(orders, decide)
    desks = plain.desk(False), learning.desk(procedures, scope)
    for name in workload:
        prompt = chance.choice(WORDINGS[:2]).format(name)
        user = f"u{chance.randrange(5)}" if scope == "tenant" else "u0"
        answers = [(await desk.run(prompt, user_id=user)).unwrap() for desk in desks]
        assert answers[0] == answers[1]
    assert learning.effects == plain.effects


async def calls_saved(procedures, scope, field, count=100):
    """Return the share of model calls that is saved for 25 users who use five wordings.

    About one order in ten is refused because of that field, as is the first in each scope.
    """
    chance, users = random.Random(0), set()
    orders, workload = {}, []
    for n in range(count):
        user = f"u{chance.randrange(25)}"
        is_refused = chance.random() < 0.1 or (user if scope == "user" else scope) not in users
        users |= {user, scope}
        refused = {"status": "lost", "cents": chance.randint(9001, 9999)}
        orders[f"A{n}"] = {"cents": chance.randint(100, 9000), "status": "ok"}
        orders[f"A{n}"] |= {field: refused[field]} if is_refused else {}
        workload.append((chance.choice(WORDINGS).format(f"A{n}"), user))

    def rule(order):
        return "refund" if order["status"] == "ok" and order["cents"] <= 9000 else "refuse"

    plain, learning = Returns(orders, rule), Returns(orders, rule)
    for desk in (plain.desk(False), learning.desk(procedures, scope)):
        for prompt, user in workload:
            await desk.run(prompt, user_id=user, tenant_id="acme")
    assert learning.effects == plain.effects
    return 1 - len(learning.requests) / len(plain.requests)


async def test_a_repeated_workload_of_many_users_and_wordings_saves_two_fifths_of_model_calls():
    assert await calls_saved("assisted", "tenant", "status") >= 0.4


async def trained(procedures=True, scope="user"):
    orders = {f"A{n}": {"cents": 100 * n} for n in range(1, 99)}
    desk = (shop := Returns(orders)).desk(procedures, scope)
    for n in (1, 2):
        await desk.run(f"refund order A{n}")
    shop.effects.clear()
    return shop, desk


@pytest.mark.parametrize("procedures", [True, "assisted"])
@pytest.mark.parametrize("error", [ToolError("No."), ConnectionError("The key is hunter2.")])
async def test_the_agent_sees_a_call_that_went_through_and_then_raised(procedures, error):
    shop, desk = await trained(procedures)
    shop.broken["A7"] = error
    assert (await desk.run("refund order A7")).output == "Something went wrong."
    assert shop.effects == [("card", "A7", 700)] and "hunter2" not in str(shop.requests[-1])


@pytest.mark.parametrize("procedures", [True, "assisted"])
async def test_the_agent_takes_over_if_a_value_that_a_call_needs_has_changed_its_shape(procedures):
    orders = {"A1": {"cents": 100}, "A2": {"cents": 200}, "A7": {"cents": [300, 400]}}
    shop = Returns(orders, lambda order: "refund" if type(order["cents"]) is int else "escalate")
    desk = shop.desk(procedures)
    for name in orders:
        shop.effects.clear()
        assert (await desk.run(f"refund order {name}")).output == f"Done with {name}."
    assert shop.effects == [("escalate", "A7")]


async def test_a_procedure_as_a_tool_gives_no_answer_if_the_value_that_it_quotes_is_missing():
    receipts = {"A1": {"id": "r17"}, "A2": {"id": "r28"}, "A3": {"error": "closed"}}

    async def check(order: str) -> str:
        return order

    async def charge(order: str) -> dict:
        return receipts[order]

    async def handle(prompt, ctx):
        await ctx.call_model(metered(), ASK)
        await ctx.call_tool("check", {"order": prompt[-2:]})
        receipt = await ctx.call_tool("charge", {"order": prompt[-2:]})
        return f"Your receipt is {receipt['id']}."

    desk = desk_of(billing(handle, tools=[check, charge]), procedures=True)
    for name in "A1", "A2":
        await desk.run(f"refund order {name}")
    [procedure] = await desk.experience().procedures()

    async def use(prompt, ctx):
        return await ctx.call_tool(procedure.as_tool(), {"order": prompt})

    user = FunctionAgent(use, tools=[check, charge])
    assert (await user.run("A1")).output == "Your receipt is r17."
    assert "has not seen a case like this" in str((await user.run("A3")).error)


async def test_code_that_takes_over_gets_the_error_instead_of_charging_again():
    charged = []

    async def check(order: str) -> str:
        return order

    async def charge(order: str) -> str:
        charged.append(order)
        if order == "A2":
            raise ConnectionError
        return order

    async def handle(prompt, ctx):
        await ctx.call_model(metered(), ASK)
        await ctx.call_tool("check", {"order": prompt[-2:]})
        return await ctx.call_tool("charge", {"order": prompt[-2:]})

    desk = desk_of(billing(handle, tools=[check, charge]), procedures=True)
    assert [(await desk.run(f"refund order A{n}")).ok for n in (1, 2)] == [True, False]
    assert charged == ["A1", "A2"] and await desk.experience().procedures()


@pytest.mark.parametrize("procedures", [True, "assisted"])
async def test_an_error_that_the_agent_meets_too_does_not_count(procedures):
    _, desk = await trained(procedures)
    for order in ("A777", "A888", "A999", "A5"):
        await desk.run(f"refund order {order}")
    [procedure] = await desk.experience().procedures()
    assert (procedure.successes, procedure.failures) == (1, 0)


async def test_a_deprecated_procedure_is_learnt_again():
    desk = desk_of((shop := Shop()).agent, procedures=True)
    steps = []
    for n, outages in enumerate([0, 0, 1, 1, 0, 0, 0], 1):
        shop.outages = outages
        steps.append((await desk.run(f"refund order A{n}")).steps)
    assert steps[-3:] == [4, 4, 0]


async def test_if_the_agents_wording_varies_it_words_the_answer_in_one_call():
    shop = Returns({f"A{n}": {"cents": 100 * n} for n in range(9)})
    shop.wordings = itertools.cycle(["Done with {}.", "I refunded {}.", "{} is settled."])
    desk = shop.desk()
    results = [await desk.run(f"refund order A{n}") for n in (1, 2, 3)]
    assert (results[-1].output, results[-1].steps, len(shop.effects)) == ("A3 is settled.", 1, 6)


async def test_a_later_turn_knows_of_the_turn_that_a_procedure_took():
    shop, desk = await trained()
    assert (await desk.run("refund order A7", session_id="s")).steps == 0
    await desk.run("and what about A8?", session_id="s")
    assert [m.text for m in shop.requests[-1].messages[:2]] == ["refund order A7", "Done with A7."]


def two_calls(argument):
    """An orchestrator whose agent passes a value from the prompt to two tools."""
    used = []

    async def check(value: str | float) -> str:
        return "fine"

    async def use(value: str | float) -> str:
        used.append(value)
        return "used"

    def think(request):
        prompt, results = this_turn(request)
        if (value := argument(prompt)) is None:
            return "No."
        return [call("check", value=value), call("use", value=value), "Done."][len(results)]

    desk = desk_of(clerk(think, tools=[check, use]), procedures=True, threshold=0)

    async def steps(*prompts):
        return [(await desk.run(prompt)).steps for prompt in prompts]

    return steps, used


async def test_a_slot_takes_only_words_and_forms_that_it_has_seen():
    known = ["alice", "bob", "A1", "B2", "C3"]
    steps, used = two_calls(lambda p: word if (word := p.split()[-1]) in known else None)
    words = ["alice", "bob", "me", "nobody", "bob", "A1", "B2", "2nd", "C3"]
    assert await steps(*(f"share it with {word}" for word in words)) == [3, 3, 1, 1, 0, 3, 3, 1, 0]
    assert used == ["alice", "bob", "bob", "A1", "B2", "C3"]


@pytest.mark.parametrize(
    ("template", "values", "convert"),
    [
        ("send {} dollars", ["12.50", "7.10", "30.00"], float),
        ("请退款订单{}。", ["A1", "A2", "B3"], str),
    ],
)
async def test_decimals_and_prompts_without_spaces_are_compiled(template, values, convert):
    steps, used = two_calls(lambda prompt: convert(re.search(r"[A-Z]?\d[\d.]*", prompt)[0]))
    assert await steps(*map(template.format, values)) == [3, 3, 0]
    assert used == [*map(convert, values)]


async def test_a_refusal_of_an_amount_in_the_prompt_holds_in_every_wording():
    steps, used = two_calls(lambda p: n if (n := int(p.split()[-1])) <= 100 else None)
    prompts = ["kindly send 500", "send 10", "send 90", "send 50", "send 101"]
    assert (await steps(*prompts), used) == ([1, 3, 3, 0, 1], [10, 90, 50])


def days_ago(days):
    return str(date.today() - timedelta(days))


@pytest.mark.parametrize(
    ("seen", "unusual"),
    [
        ([5, 20, 9], 400),
        ([True] * 3, False),
        (["fine", "late", "fine"], "fraud"),
        (["5 days ago", "20 days ago", "9 days ago"], "400 days ago"),
        ([days_ago(5), days_ago(20), days_ago(9)], days_ago(400)),
        ([[], [1], []], [1, 2]),
    ],
)
async def test_it_hands_over_at_an_unfamiliar_value_even_if_no_branch_was_seen(seen, unusual):
    orders = {f"A{n}": {"cents": 50 + n, "about": v} for n, v in enumerate([*seen, unusual])}
    shop = Returns(orders, lambda order: "refuse" if order["about"] == unusual else "refund")
    desk = shop.desk()
    results = [await desk.run(f"refund order {name}") for name in orders]
    assert (results[2].steps, results[3].output) == (0, "That cannot be refunded.")


async def test_a_rule_that_no_value_explains_keeps_the_procedure_from_running():
    orders = {f"A{n}": {"cents": cents} for n, cents in enumerate([51, 10, 90, 33, 77])}
    shop = Returns(orders, lambda order: "refuse" if order["cents"] % 2 else "refund")
    desk = shop.desk()
    for name in orders:
        await desk.run(f"refund order {name}")
    assert [effect[2] for effect in shop.effects if effect[0] == "card"] == [10, 90]


async def test_it_follows_each_branch_that_it_has_learnt():
    cents = [800, 900, 100, 200, 850, 150]
    orders = {f"A{n}": {"cents": each} for n, each in enumerate(cents)}
    shop = Returns(orders, lambda order: "escalate" if order["cents"] > 500 else "refund")
    desk = shop.desk()
    steps = [(await desk.run(f"refund order {name}")).steps for name in orders]
    assert steps[-2:] == [0, 0]
    assert shop.effects[-3:] == [("escalate", "A4"), ("card", "A5", 150), ("mail", "A5")]


async def test_an_assisted_procedure_is_a_tool_that_takes_the_tasks_values(store_url):
    shop = Returns({f"A{n}": {"cents": 100 * n} for n in range(9)})
    mail = shop.agent.tools.get("mail")
    shop.agent.tools.remove("mail")
    shop.agent.tools.add(mail.replace(approval=True))
    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := shop.desk("assisted"))
        for n in (1, 2):
            await desk.run(WORDINGS[n].format(f"A{n}"), approver=lambda item: True)
        paused = await desk.run(WORDINGS[3].format("A3"))
        await runtime.approve(paused.pending[0].id)
        result = await runtime.resume(paused.run_id)
    offered = shop.requests[-1].tools[-1]
    assert offered.name.startswith("procedure_") and offered.parameters["required"] == ["order"]
    assert (result.steps, shop.effects[4:]) == (2, [("card", "A3", 300), ("mail", "A3")])
    assert shop.agent.stats.runs == 3 and len(shop.agent.tools) == 4


@pytest.mark.parametrize("procedures", [True, "assisted"])
async def test_a_shared_procedure_holds_a_constant_only_after_three_users(procedures, runtime):
    orders = {f"A7{n}": {"cents": 73_519 + n, "by": {"kim@x.test": "Sesame"}} for n in range(9)}
    await runtime.start(desk := (shop := Returns(orders)).desk(procedures, "tenant"))

    async def run(order, user, tenant="acme"):
        prompt = f"Zebra wants order {order} refunded"
        return (await desk.run(prompt, user_id=user, tenant_id=tenant)).steps

    async def shared():
        return json.dumps([entry.value for entry in await runtime.store.list("shared-")])

    assert [await run("A70", "u1"), await run("A71", "u1"), await run("A72", "u2")] == [4] * 3
    assert "card" not in await shared() and "Done" not in await shared()
    assert await run("A73", "u3") == 4 and "card" in await shared()
    assert not re.search(r'(?i)zebra|sesame|kim@|"A7\d|\b735\d\d\b', await shared())
    assert await run("A74", "u4") == (0 if procedures is True else 2)
    assert await run("A75", "u4", "another") == 4 and shop.effects[-4][:2] == ("card", "A74")


@pytest.mark.parametrize("options", [{"procedures": "yes"}, {"procedure_scope": "everybody"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(UsageError, match="but got"):
        desk_of(**options)


async def test_a_rare_branch_is_remembered_when_common_cases_have_to_make_room(monkeypatch):
    monkeypatch.setattr("agentkit_blackboard._memory._cases._MAX_CASES", 3)
    cents = [51, *range(10, 200, 20), 52]
    orders = {f"A{n}": {"cents": each} for n, each in enumerate(cents)}
    shop = Returns(orders, lambda order: "refuse" if order["cents"] % 10 else "refund")
    desk = shop.desk()
    results = [await desk.run(f"refund order {name}") for name in orders]
    assert results[-1].output == "That cannot be refunded."
    assert [effect[2] for effect in shop.effects if effect[0] == "card"] == cents[1:-1]


async def test_orders_too_large_to_remember_are_still_refunded_once(monkeypatch):
    monkeypatch.setattr("agentkit_blackboard._memory._cases._MAX_FEATURES", 1)
    shop, desk = await trained()
    assert (await desk.run("refund order A3")).ok
    assert shop.effects == [("card", "A3", 300), ("mail", "A3")]


async def test_a_procedure_hands_over_after_a_call_that_an_approver_edited(runtime):
    shop = Returns({f"A{n}": {"cents": 100 * n} for n in range(9)})
    refund = shop.agent.tools.get("refund")
    shop.agent.tools.remove("refund")
    shop.agent.tools.add(refund.replace(approval=True))
    await runtime.start(desk := shop.desk())
    for n in (1, 4):
        await desk.run(f"refund order A{n}", approver=lambda item: True)
    paused = await desk.run("refund order A3")
    [item] = paused.pending
    await runtime.approve(item.id, arguments={**item.arguments, "cents": 250})
    result = await runtime.resume(paused.run_id)
    assert (paused.steps, result.status, result.steps > 0) == (0, "completed", True)
    assert shop.effects[4:] == [("card", "A3", 250), ("mail", "A3")]


async def test_a_limit_inside_an_assisted_procedure_ends_the_run():
    shop, desk = await trained("assisted")
    shop.broken["A7"] = BudgetExceeded("The budget is spent.")
    assert isinstance((await desk.run("refund order A7")).error, BudgetExceeded)
    assert shop.effects == [("card", "A7", 700)]


async def test_a_later_turn_that_names_its_own_order_teaches_an_assisted_procedure():
    shop = Returns({f"A{n}": {"cents": 100 * n} for n in range(9)})
    desk = shop.desk("assisted")
    steps = [(await desk.run(f"refund order A{n}", session_id="s")).steps for n in (1, 2, 3)]
    assert steps == [4, 4, 2]
