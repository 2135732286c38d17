"""Nothing that an agent has accepted is lost in a restart."""

from contextlib import asynccontextmanager

import anyio
import pytest

from agentkit import (
    FunctionAgent,
    MemoryStore,
    Message,
    NotFound,
    Policy,
    Put,
    ReplayDiverged,
    Runtime,
    Task,
    ToolError,
)
from agentkit_bdi import BDIAgent, Goal
from tests.outages import Unsteady, at_each_store_call
from tests.support import bank, jumping_clock


class Shop:
    """Starts a new agent on the same store for each life of a process."""

    def __init__(self, store=None, **options):
        self.store, self.options = store or MemoryStore(), options
        self.pay, self.paid = bank(approval=lambda arguments, ctx: arguments["cents"] >= 100)
        self.is_stuck = True

    def build(self):
        ops = BDIAgent("ops", tools=[self.pay], **self.options)
        ops.plan("pay")(lambda it: it.ctx.call_tool("pay", it.goal.params))
        ops.plan("block")(lambda it: anyio.sleep_forever() if self.is_stuck else None)
        ops.plan("fail")(lambda it: it.achieve("block") if self.is_stuck else it.achieve("none"))
        ops.plan("delegate")(lambda it: it.spawn("pay", cents=1).id)
        ops.rule(lambda b: b.get("msg.due"), name="due")(lambda it: it.achieve("pay", cents=7))
        ops.on_belief("gold.*", name="gold")(lambda it: it.achieve("pay", cents=it.change.value))
        return ops

    @asynccontextmanager
    async def life(self):
        async with Runtime(store=self.store) as self.runtime:
            await self.runtime.start(ops := self.build())
            yield ops
            await anyio.sleep(30)
        self.is_stuck = False


def payment(cents, **options):
    return Goal("pay", params={"cents": cents}, **options)


@jumping_clock
async def test_goals_that_wait_for_a_place_go_on_in_their_order():
    shop = Shop(max_intentions=1)
    async with shop.life() as ops:
        ops.goals.add(Goal("block", priority=9), payment(2), payment(1, priority=8), payment(3))
        ops.goals.drop(await ops.goals.add(payment(4)))
    for _ in range(2):
        async with shop.life():
            pass
        assert shop.paid == [1, 2, 3]
    assert not await shop.store.list("bdi-")


@jumping_clock
@pytest.mark.parametrize(("first", "paid"), [("block", [1, 2]), ("fail", [])])
async def test_goals_that_wait_for_another_learn_how_it_ended(first, paid):
    shop = Shop()
    async with shop.life() as ops:
        ops.goals.add(payment(1, id="one", depends_on=[ops.goals.add(first)]))
        ops.goals.add(payment(2, id="two", depends_on=["one"]))
    async with shop.life() as ops:
        pass
    assert (shop.paid, ops.goals.get("two").status) == (paid, "achieved" if paid else "dropped")


@jumping_clock
async def test_a_goal_that_waits_for_a_callers_paused_task_goes_on_when_that_ends():
    shop = Shop()
    async with shop.life() as ops:
        paused = await ops.run(Task("pay", data={"cents": 100}))
        ops.goals.add(payment(1, depends_on=list(ops.goals)))
    async with shop.life():
        await anyio.sleep(5)
        await shop.runtime.approve(paused.pending[0].id)
        await shop.runtime.resume(paused.run_id)
    assert shop.paid == [100, 1]


@jumping_clock
async def test_a_goal_that_waits_for_a_callers_paused_task_outlasts_an_outage():
    shop = Shop(Unsteady(MemoryStore()))
    async with shop.life() as ops:
        paused = await ops.run(Task("pay", data={"cents": 100}))
        ops.goals.add(payment(1, depends_on=list(ops.goals)))
    async with shop.life():
        shop.store.down = True
        await anyio.sleep(5)
        shop.store.down = False
        await shop.runtime.approve(paused.pending[0].id)
        await shop.runtime.resume(paused.run_id)
    assert shop.paid == [100, 1]


@jumping_clock
async def test_a_goal_that_waits_for_a_run_that_was_pruned_is_dropped():
    shop = Shop()
    async with shop.life() as ops:
        paused = await ops.run(Task("pay", data={"cents": 100}))
        ops.goals.add(payment(1, id="one", depends_on=list(ops.goals)))
    async with Runtime(store=shop.store) as runtime:
        await runtime.cancel(paused.run_id)
        assert await runtime.prune(older_than=-1) == 1
    async with shop.life() as ops:
        pass
    assert (shop.paid, ops.goals.get("one").status) == ([], "dropped")
    assert not await shop.store.list("bdi-")


@jumping_clock
@pytest.mark.parametrize(
    "damage",
    [
        lambda goal: None,
        lambda goal: {},
        lambda goal: goal | {"accepted": "today"},
        lambda goal: goal | {"task": {}},
        lambda goal: goal | {"trust": "some"},
    ],
    ids=["null", "empty", "time", "task", "trust"],
)
async def test_a_damaged_goal_is_skipped_and_the_others_go_on(damage, caplog):
    shop = Shop(max_intentions=1)
    async with shop.life() as ops:
        ops.goals.add(Goal("block", priority=9), payment(1, id="one"), payment(2, id="two"))
    entry = await shop.store.get("bdi-goal/ops/one")
    await shop.store.commit([Put(entry.key, damage(entry.value))])
    async with shop.life():
        pass
    assert shop.paid == [2]
    assert "The stored goal 'bdi-goal/ops/one' is damaged" in caplog.text


@jumping_clock
async def test_a_paused_reaction_is_blocked_for_as_long_as_its_handler_is_gone():
    shop = Shop()
    async with shop.life() as ops:
        await ops.beliefs.set("gold.a", 100)
    async with Runtime(store=shop.store) as runtime:
        await runtime.start(BDIAgent("ops", tools=[shop.pay]))
        [item] = await runtime.pending()
        await runtime.approve(item.id)
        await runtime.idle()
        run = await runtime.inspect(item.run_id)
    assert (run.status, type(run.error), shop.paid) == ("blocked", ReplayDiverged, [])
    assert "the plan 'gold', which is gone" in str(run.error)
    async with shop.life():
        assert (await shop.runtime.resume(item.run_id)).ok
    assert shop.paid == [100]


@jumping_clock
async def test_a_restored_goal_keeps_the_user_and_the_policy_of_its_cause():
    shop = Shop(manual=True)
    async with shop.life() as ops:
        policy = Policy(forbidden_tools={"pay"})
        goal_id = (await ops.run("delegate", user_id="sam", policy=policy)).unwrap()
    async with shop.life() as ops:
        await ops.tick()
        goal = ops.goals.get(goal_id)
        assert (await shop.runtime.inspect(goal.run_id)).user_id == "sam"
    assert (shop.paid, "Policy forbids" in goal.reason) == ([], True)


@jumping_clock
async def test_what_a_write_fires_is_stored_in_the_same_commit():
    class DiesAfterABelief(Unsteady):
        async def commit(self, writes):
            revision = await super().commit(writes)
            self.down = any(write.key.startswith("belief/") for write in writes)
            return revision

    shop = Shop(DiesAfterABelief(MemoryStore()))
    for write in (
        lambda ops: shop.runtime.bus.send("ops", Message("inform", content={"due": True})),
        lambda ops: ops.beliefs.replace("gold.", {"a": 1, "b": 2}),
    ):
        async with shop.life() as ops:
            await anyio.sleep(30)
            before = [*shop.paid]
            await write(ops)
        assert shop.paid == before
        shop.store.down = False
    async with shop.life():
        pass
    assert sorted(shop.paid) == [1, 2, 7]


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_waiting_goals_run_once(landing):
    async def story(store):
        shop = Shop(store, max_intentions=1)
        shop.pay, shop.paid = bank(idempotent=True)
        async with shop.life() as ops:
            store.armed = True
            ops.goals.add(payment(1, id="one"), payment(2, depends_on=["one"]))
        store.armed = False
        async with shop.life() as ops:
            await shop.runtime.recover()
        assert [*dict.fromkeys(shop.paid)] == [1, 2]
        assert [run.status for run in await Runtime(store=store).runs()] == ["completed"] * 2
        assert not await store.list("bdi-")

    await at_each_store_call(story, landing=landing)


@jumping_clock
@pytest.mark.parametrize("ending", ["resume", "drop"])
async def test_a_suspended_goal_stays_suspended_and_does_not_hold_up_recovery(ending):
    shop = Shop()
    async with shop.life() as ops:
        ops.goals.add(Goal("block", id="b"), payment(1, depends_on=["b"]))
        await anyio.sleep(1)
        await ops.goals.suspend("b", "lunch")
    async with shop.life() as ops:
        await shop.runtime.recover()
        await shop.runtime.idle()
        assert (ops.goals.get("b").status, shop.paid) == ("suspended", [])
        await ops.goals.resume("b") if ending == "resume" else ops.goals.drop("b")
    assert shop.paid == ([1] if ending == "resume" else [])
    assert "(suspended: lunch)" in ops.explain("b")
    assert not await shop.store.list("open/")


@jumping_clock
async def test_a_paused_maintainer_is_not_started_a_second_time():
    (pay, paid), store = bank(approval=True), MemoryStore()
    for life in range(2):
        ops = BDIAgent("ops", beliefs={"stock": 0}, tools=[pay])

        @ops.maintain(lambda beliefs: beliefs["stock"] > 0)
        async def restock(it):
            await it.ctx.call_tool("pay", {"cents": 1})
            await it.beliefs.set("stock", 5)

        async with Runtime(store=store) as runtime:
            await runtime.start(ops)
            await anyio.sleep(30)
            [item] = await runtime.pending()
            if life:
                await runtime.approve(item.id)
                await anyio.sleep(30)
    assert (paid, ops.beliefs["stock"]) == ([1], 5)


async def test_a_run_is_explained_after_a_restart_as_it_was_before(tmp_path):
    def build():
        ops = BDIAgent("ops", beliefs={"limit": 5}, tools=[bank(approval=True)[0]])
        ops.plan("refund", name="small", when=lambda beliefs: beliefs["limit"] > 9)(print)
        ops.plan("refund", name="by card")(decline)
        ops.plan("refund", name="by hand")(lambda it: it.achieve("pay"))
        ops.plan("pay", name="pay")(lambda it: it.ctx.call_tool("pay", {"cents": 1}))
        return ops

    def decline(it):
        raise ToolError("declined")

    async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
        await runtime.start(ops := build())
        done, paused = await ops.run("refund"), await ops.run("refund")
        await runtime.approve(done.pending[0].id)
        await runtime.resume(done.run_id)
        told = [ops.explain(result.run_id) for result in (done, paused)]
    async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
        await runtime.start(ops := BDIAgent("ops"))
        assert [ops.explain(result.run_id) for result in (done, paused)] == told
        await runtime.cancel(paused.run_id)
        assert ops.explain(paused).endswith("(the run was cancelled)")
        with pytest.raises(NotFound, match="no goal or run 'other'"):
            ops.explain("other")
    assert "small: skipped: its condition is false (limit=5)" in told[0]
    assert ("achieved" in told[0], "its run is paused" in told[1]) == (True, True)


async def test_a_run_of_another_agent_has_no_explanation():
    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(ops := BDIAgent("ops"), other := FunctionAgent(lambda: 1, name="other"))
        result = await other.run("go")
        with pytest.raises(NotFound, match="is completed, and has no explanation from agent 'ops'"):
            ops.explain(result)
