"""`on_belief`, `maintain`, `replace`, and handlers that wake each other."""

import anyio
import pytest

from agentkit import MemoryStore, Message, Policy, Runtime, ToolError
from agentkit_bdi import BDIAgent, BeliefBase, BeliefChange, Goal, MemoryBeliefs, StoreBeliefs
from tests.doubles import approve_and_resume
from tests.outages import Unsteady
from tests.support import bank, jumping_clock


class PlainBeliefs(BeliefBase):
    """A belief base as a user writes one, which can change only one belief at a time."""

    def __init__(self):
        self.held, self.listeners = {}, []

    def belief(self, key):
        return self.held.get(key)

    def scan(self, prefix=""):
        return {key: self.held[key] for key in sorted(self.held) if key.startswith(prefix)}

    def watch(self, listener):
        self.listeners.append(listener)
        return lambda: self.listeners.remove(listener)

    async def revise(self, key, decide):
        await anyio.lowlevel.checkpoint()
        old = self.held.pop(key, None)
        change = BeliefChange(key, old, decide(old))
        self.held |= {key: change.new} if change.new else {}
        for listener in self.listeners if change.new is not old else ():
            listener(change)
        return change


def describe(change):
    return change.kind, change.key, change.value, change.source


async def test_a_handler_runs_once_for_each_change_that_fits(runtime):
    miner, seen, added = BDIAgent("miner", beliefs={"gold.0": 1}, max_intentions=1), [], []
    miner.on_belief("gold.*")(lambda it: seen.append(describe(it.change)))
    miner.on_belief("gold.?", change="added")(lambda it: added.append(it.change.key))
    await runtime.start(miner)
    for key, value in [("gold.1", 5), ("gold.1", 5), ("gold.1", 6), ("golden", 1), ("gold.22", 0)]:
        await miner.beliefs.set(key, value, source="scout")
    await miner.beliefs.remove("gold.1")
    await runtime.idle()
    assert added == ["gold.1"]
    assert seen == [
        ("added", "gold.1", 5, "scout"),
        ("updated", "gold.1", 6, "scout"),
        ("added", "gold.22", 0, "scout"),
        ("removed", "gold.1", 6, "scout"),
    ]
    assert "chosen as a belief changed; completed" in miner.explain(list(miner.goals)[-1])


async def test_a_replay_wakes_no_handler_again_and_a_resumed_handler_keeps_its_change(runtime):
    pay, paid = bank(approval=True)
    miner = BDIAgent("miner", tools=[pay])
    miner.on_belief("gold.*")(lambda it: it.ctx.call_tool("pay", {"cents": it.change.value}))

    @miner.plan("look")
    async def look(it):
        await it.beliefs.replace("gold.", {"a": 7})
        await it.ctx.ask("Go on?")

    await runtime.start(miner)
    paused = await miner.run("look")
    await miner.beliefs.refresh()
    assert (await approve_and_resume(runtime, paused)).ok
    await runtime.idle()
    [item] = await runtime.pending()
    await runtime.approve(item.id)
    await runtime.idle()
    assert paid == [7]
    assert "(replaced beliefs: gold.a added)" in miner.explain(paused)


async def test_a_handler_has_the_policy_of_the_writer_and_the_trust_of_the_belief(runtime):
    (pay, paid), trust = bank(), []
    ops = BDIAgent("ops", tools=[pay])
    ops.on_belief("due")(lambda it: it.ctx.call_tool("pay", {"cents": 1}))
    ops.on_belief("rumour")(lambda it: trust.append(it.ctx.trust))
    ops.plan("bill")(lambda it: it.beliefs.set("due", True))
    await runtime.start(ops)
    await ops.run("bill", policy=Policy(forbidden_tools={"pay"}))
    await ops.beliefs.set("rumour", 1, trust="untrusted")
    await runtime.idle()
    assert (paid, trust) == ([], ["untrusted"])


@pytest.mark.parametrize("base", [dict, MemoryBeliefs, PlainBeliefs])
@pytest.mark.parametrize("way", ["message", "replace", "plan"])
async def test_a_rule_never_sees_half_of_a_change(runtime, base, way):
    ops, alerts = BDIAgent("ops", beliefs=base()), []
    ops.plan("sense")(lambda it: it.beliefs.replace("msg.", it.goal.params))

    @ops.rule(lambda b: b.get("msg.room") == "server" and b.get("msg.degrees", 0) > 30)
    async def alert(it):
        alerts.append(it.goal.params["msg.degrees"])

    await runtime.start(ops)
    for degrees, room in [(20, "server"), (42, "sauna"), (35, "server")]:
        reading = {"degrees": degrees, "room": room}
        if way == "message":
            await runtime.bus.send("ops", Message("inform", content=reading))
        elif way == "replace":
            await ops.beliefs.replace("msg.", reading)
        else:
            await ops.goals.wait(ops.goals.add(Goal("sense", params=reading)))
        await runtime.idle()
    assert alerts == [35]


@pytest.mark.parametrize("stored", [False, True])
async def test_replace_removes_the_rest_and_leaves_what_is_unchanged(stored):
    initial, heard = {"see.old": 1, "seen": 1}, []
    beliefs = StoreBeliefs(MemoryStore(), "a", initial) if stored else MemoryBeliefs(initial)
    await beliefs.replace("see.", {"a": 1, "b": 1})
    beliefs.watch(lambda change: heard.append((change.kind, change.key)))
    await beliefs.replace("see.", {"a": 1, "b": True, "c": 3})
    assert heard == [("updated", "see.b"), ("added", "see.c")]
    await beliefs.replace("see.", {})
    assert beliefs.query() == {"seen": 1}


async def test_of_two_processes_that_replace_at_once_one_wins_whole():
    store = Unsteady(MemoryStore())
    first, second = StoreBeliefs(store, "a"), StoreBeliefs(store.store, "a")
    store.before("commit", "belief", lambda: second.replace("see.", {"theirs": 1}))
    await first.replace("see.", {"ours": 1})
    await second.refresh()
    assert first.query() == second.query() == {"see.ours": 1}


@jumping_clock
async def test_a_maintained_condition_is_worked_on_until_it_holds():
    robot, times = BDIAgent("robot", beliefs={"charge": 50}), []

    @robot.maintain(lambda beliefs: beliefs["charge"] > 20, retry_after=3)
    async def recharge(it):
        times.append(anyio.current_time() - start)
        if len(times) == 1:
            raise ToolError("The dock is taken.")
        await it.beliefs.update("charge", lambda charge: charge + 10)
        await anyio.sleep(1)

    async with Runtime() as runtime:
        await runtime.start(robot)
        start = anyio.current_time()
        await anyio.sleep(10)
        for charge in (10, 5):
            await robot.beliefs.set("charge", charge)
        await anyio.sleep(90)
        await robot.beliefs.set("charge", 15)
        await anyio.sleep(90)
    assert (times, robot.beliefs["charge"]) == ([10, 13, 17, 100], 25)
    assert "the condition that it maintains is false" in robot.explain("recharge")


@jumping_clock
async def test_maintaining_goes_on_after_a_stop_and_skips_what_is_no_longer_needed():
    robot, tries = BDIAgent("robot", beliefs={"ok": False}, max_intentions=1), []
    robot.maintain(lambda beliefs: beliefs["ok"], retry_after=5)(tries.append)
    robot.plan("busy")(lambda it: anyio.sleep(10))
    async with Runtime() as runtime:
        for _ in range(2):
            await runtime.start(robot)
            await anyio.sleep(1)
            await runtime.stop(robot)
        robot.goals.add(Goal("busy", priority=9))
        await runtime.start(robot)
        await robot.beliefs.set("ok", True)
        await anyio.sleep(30)
    assert len(tries) == 2


@jumping_clock
@pytest.mark.parametrize("width", [1, 2], ids=["a chain", "a tree"])
async def test_handlers_that_keep_waking_each_other_are_stopped_and_named(width, caplog):
    ops, turns = BDIAgent("ops"), []

    @ops.on_belief("a.*")
    async def ping(it):
        for n in range(width):
            await it.beliefs.update(f"b.{n}", lambda count: count + 1, default=0)

    @ops.on_belief("b.*")
    async def pong(it):
        it.spawn("answer")

    ops.plan("answer")(lambda it: it.beliefs.update("a.0", lambda count: count + 1))
    ops.plan("other work")(lambda it: turns.append(ops.beliefs["a.0"]))
    async with Runtime() as runtime:
        await runtime.start(ops)
        await ops.beliefs.set("a.0", 0)
        ops.goals.add("other work")
        await runtime.idle()
    assert turns[0] < 5 and 300 < ops.beliefs["a.0"] < 1100
    assert "ping -> pong -> ping" in caplog.text or "pong -> ping -> pong" in caplog.text


@jumping_clock
async def test_handlers_that_take_their_time_may_wake_each_other_for_ever(monkeypatch):
    monkeypatch.setattr("agentkit_bdi._cascade.MAX_REPEATS", 10)
    ops = BDIAgent("ops")

    @ops.on_belief("n")
    async def count(it):
        await anyio.sleep(0.1)
        await it.beliefs.set("n", min(50, it.change.value + 1))

    async with Runtime() as runtime:
        await runtime.start(ops)
        await ops.beliefs.set("n", 0)
        await runtime.idle()
    assert ops.beliefs["n"] == 50


async def test_each_reply_to_a_published_query_is_returned_in_turn(runtime):
    asker, others = BDIAgent("asker"), [BDIAgent(f"a{n}", beliefs={"n": n}) for n in range(3)]

    @asker.plan("poll")
    async def poll(it):
        conversation = await it.publish("polls", {"key": "n"}, performative="query")
        return sorted([(await it.wait_for_reply(conversation)).content["n"] for _ in others])

    for other in others:
        await other.subscribe("polls")
    await runtime.start(asker, *others)
    assert (await asker.run("poll")).unwrap() == [0, 1, 2]


@jumping_clock
async def test_the_error_names_the_whole_cycle_whichever_handler_is_stopped(monkeypatch):
    for limit in (10, 11, 12):
        monkeypatch.setattr("agentkit_bdi._cascade.MAX_REPEATS", limit)
        ops = BDIAgent("ops")
        for key, next_key in "ab", "bc", "ca":
            ops.on_belief(key, name=key)(
                lambda it, key=next_key: it.beliefs.set(key, it.change.value + 1)
            )
        async with Runtime() as runtime:
            await runtime.start(ops)
            await ops.beliefs.set("a", 0)
            await runtime.idle()
        [stopped] = [goal for goal in ops.goals if goal.status == "failed"]
        cycle = "abcabc"["abc".index(stopped.name) :][:4]
        assert " -> ".join(cycle) in stopped.reason


@jumping_clock
async def test_one_handler_may_hand_out_more_work_than_the_limit_of_repeats(monkeypatch):
    monkeypatch.setattr("agentkit_bdi._cascade.MAX_REPEATS", 10)
    crawler, visited = BDIAgent("crawler"), []

    @crawler.on_belief("page.*", change="added")
    async def visit(it):
        visited.append(it.change.key)
        for number in range(it.change.value):
            await it.beliefs.set(f"page.{number}", 0)

    async with Runtime() as runtime:
        await runtime.start(crawler)
        await crawler.beliefs.set("page.index", 50)
        await runtime.idle()
    assert len(visited) == 51
