import anyio
import pytest

from agentkit import Message, Policy, Runtime
from agentkit_bdi import BDIAgent
from tests.support import bank, jumping_clock


def inform(content, sender="sensor", **fields):
    return Message("inform", sender=sender, content=content, **fields)


async def test_temperature_fires_each_time_that_it_becomes_too_high(runtime):
    ops, alerts = BDIAgent("ops"), []

    @ops.rule(lambda beliefs: beliefs.get("msg.temperature", 0) > 30)
    async def alert(it):
        alerts.append((it.goal.params["msg.temperature"], it.message.sender))

    await runtime.start(ops)
    for number, degrees in enumerate([35, 36, 20, 40, 10]):
        await runtime.bus.send("ops", inform({"temperature": degrees}, f"s{number}"))
    await runtime.idle()
    assert alerts == [(35, "s0"), (40, "s3")]
    assert ops.beliefs.belief("msg.temperature").source == "s4"


async def test_a_change_wakes_only_the_rules_that_read_it():
    ops, looks, fired = BDIAgent("ops", beliefs={"on": True}), [], []
    ops.rule(lambda b: looks.append("a") or b.get("a"))(lambda it: fired.append("a"))
    ops.rule(lambda b: looks.append("x") or len(b.query("x.")) > 1)(lambda it: fired.append("x"))
    ops.rule(lambda b: b["on"])(lambda it: fired.append("from the start"))
    async with Runtime() as runtime:
        await runtime.start(ops)
        looks.clear()
        for key in ("b", "x.1", "x.2", "a"):
            await ops.beliefs.set(key, 1)
        await runtime.idle()
    assert (looks, fired) == (["x", "x", "a"], ["from the start", "x", "a"])


async def test_a_rule_is_under_the_policy_of_the_run_that_fired_it(runtime):
    pay, paid = bank()
    ops = BDIAgent("ops", tools=[pay])
    ops.rule(lambda beliefs: beliefs.get("due"))(lambda it: it.ctx.call_tool("pay", {"cents": 1}))
    ops.plan("set")(lambda it: it.beliefs.set("due", it.ctx.metadata["due"]))
    await runtime.start(ops)
    for due, policy in [(True, Policy(forbidden_tools={"pay"})), (False, None)]:
        await ops.run("set", metadata={"due": due}, policy=policy)
    await runtime.idle()
    assert paid == []
    await ops.run("set", metadata={"due": True})
    await runtime.idle()
    assert paid == [1]


async def test_an_untrusted_belief_taints_whoever_reads_it(runtime):
    pay, paid = bank(sensitive=True)
    ops = BDIAgent("ops", tools=[pay])
    ops.rule(lambda b: "msg.owed" in b)(lambda it: it.ctx.call_tool("pay", {"cents": 1}))
    ops.plan("read")(lambda it: it.beliefs.get("msg.owed"))
    ops.plan("test", when=lambda beliefs, goal: beliefs["msg.owed"])(lambda it: None)
    await runtime.start(ops)
    await runtime.bus.send("ops", inform({"owed": 5}, trust="untrusted"))
    await runtime.idle()
    assert [(await ops.run(goal)).trust for goal in ("read", "test")] == ["untrusted"] * 2
    [item] = await runtime.pending()
    assert paid == []
    await runtime.approve(item.id)
    await runtime.idle()
    assert paid == [1]


async def test_an_on_plan_gets_every_message_with_its_sender(runtime):
    ops, paged = BDIAgent("ops"), []

    @ops.on(topic="alerts", when=lambda message: message.content["level"] > 3)
    async def page(it):
        paged.append(it.message.sender)

    await runtime.start(ops)
    same = inform({"level": 4}, "again")
    for message in [*(inform({"level": 4}, n) for n in "abc"), same, same, inform({"level": 1})]:
        await runtime.bus.publish("alerts", message)
    await runtime.bus.publish("alerts", inform({}))
    await runtime.idle()
    assert paged == ["a", "b", "c", "again", "again"]


async def test_by_hand_five_informs_in_one_tick_all_count():
    ops, heard, fired = BDIAgent("ops", manual=True), [], []
    ops.on(performative="inform")(lambda it: heard.append(it.message.sender))
    ops.rule(lambda beliefs: beliefs.get("msg.n") == 3)(lambda it: fired.append(it.goal.params))
    async with Runtime() as runtime:
        await runtime.start(ops)
        for n in range(5):
            await runtime.bus.send("ops", inform({"n": n}, f"s{n}"))
        await ops.tick(timeout=None)
    assert (heard, fired) == ([f"s{n}" for n in range(5)], [{"msg.n": 3}])


async def test_requests_are_told_their_outcome_and_queries_are_answered(runtime):
    ops = BDIAgent("ops", beliefs={"room.a": 20, "room.b": 25})
    ops.plan("echo")(lambda it: [it.goal.params, it.goal.priority])
    await runtime.start(ops)

    async def ask(performative, content):
        reply = await runtime.request("ops", Message(performative, content=content))
        return reply.performative, reply.content

    assert await ask("request", {"goal": "echo", "params": {"n": 1}}) == (
        "confirm",
        {"goal": "echo", "output": [{"n": 1}, 5]},
    )
    assert (await ask("achieve", {"goal": "echo", "n": 2}))[1]["output"] == [{"n": 2}, 8]
    kind, content = await ask("request", {"goal": "fly"})
    assert kind == "failure" and "No plan is for the goal 'fly'" in content["error"]
    assert await ask("query", {"key": "room.a"}) == ("inform", {"room.a": 20})
    assert await ask("query", {"key": "attic"}) == ("inform", {})
    assert await ask("query", {"prefix": "room."}) == ("inform", {"room.a": 20, "room.b": 25})


@pytest.mark.parametrize(
    ("performative", "content"),
    [
        ("inform", [1]),
        ("inform", {"fine": 1, "bad\n": 2}),
        ("request", "deploy"),
        ("request", {"goal": ""}),
        ("achieve", {"goal": "x", "params": 3}),
        ("query", {"key": 5}),
    ],
)
async def test_a_malformed_message_gets_a_failure_and_changes_nothing(performative, content):
    async with Runtime() as runtime, runtime.bus.mailbox("me") as inbox:
        await runtime.start(ops := BDIAgent("ops"))
        await runtime.bus.send("ops", Message(performative, sender="me", content=content))
        assert (await inbox.receive()).performative == "failure"
        await runtime.bus.send("ops", inform({"n": 1}))
        await runtime.idle()
    assert ops.beliefs.query() == {"msg.n": 1}


async def test_two_agents_converse(runtime):
    buyer, seller = BDIAgent("buyer"), BDIAgent("seller", beliefs={"price": 7})

    @seller.plan("sell", when=lambda beliefs, goal: goal.params["offer"] >= beliefs["price"])
    async def sell(it):
        await it.publish("sales", {"sold": it.goal.params["offer"]})
        return "sold"

    @buyer.plan("buy")
    async def buy(it):
        asked = [
            await it.send("seller", {"goal": "sell", "offer": offer}, performative="request")
            for offer in (5, 8)
        ]
        await it.wait_until(lambda beliefs: "msg.sold" in beliefs)
        return [(await it.wait_for_reply(each)).performative for each in reversed(asked)]

    await buyer.subscribe("sales")
    await runtime.start(buyer, seller)
    assert (await buyer.run("buy")).unwrap() == ["confirm", "failure"]


async def test_halt_is_heard_between_the_steps_of_a_long_plan():
    ops, taken = BDIAgent("ops"), []

    async def step(it):
        taken.append(it.step)
        if it.step == 3:
            await runtime.bus.send("ops", inform({"halt": True}))

    ops.plan("march", steps=[step] * 500)
    ops.rule(lambda beliefs: beliefs.get("msg.halt"))(lambda it: ops.goals.drop(march))
    async with Runtime() as runtime:
        await runtime.start(ops)
        march = ops.goals.add("march")
        await runtime.idle()
    assert march.status == "dropped" and len(taken) < 15


@jumping_clock
async def test_timers_and_subscriptions_survive_a_restart():
    ops, beats, heard = BDIAgent("ops"), [], []

    @ops.every(10)
    async def beat(it):
        beats.append(anyio.current_time() - start)
        await anyio.sleep(15 if len(beats) == 2 else 0)

    async with Runtime() as runtime:
        start = anyio.current_time()
        await runtime.start(ops)
        ops.on(topic="news")(lambda it: heard.append(it.message.content))
        await anyio.sleep(45)
        await runtime.stop(ops)
        await anyio.sleep(55)
        await runtime.start(ops)
        await runtime.bus.publish("news", inform({"n": 1}))
        await anyio.sleep(15)
    assert (beats, heard) == ([10, 20, 40, 110], [{"n": 1}])


async def test_a_tick_takes_in_every_message_that_has_arrived(store_url):
    ops, seen = BDIAgent("ops", manual=True), []
    ops.on(performative="inform")(lambda it: seen.append(it.message.content["n"]))
    async with Runtime(store=store_url) as runtime:
        await runtime.start(ops)
        for n in range(30):
            await runtime.bus.send("ops", Message("inform", content={"n": n}))
        await ops.tick(timeout=None)
    assert sorted(seen) == list(range(30))
