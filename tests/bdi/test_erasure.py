"""Erasing a user reaches the goals and the waits that an agent keeps for them."""

import anyio
import pytest

from agentkit import MemoryStore, NotFound, Runtime, Task
from agentkit.plugin import to_json
from agentkit_bdi import BDIAgent, Goal
from tests.support import jumping_clock


def clerk(done, **options):
    ops = BDIAgent("ops", timeout=None, **options)
    ops.plan("block")(lambda it: anyio.sleep(100))
    ops.plan("note")(lambda it: done.append(it.goal.params["text"]))
    ops.plan("wait")(lambda it: it.wait_until(lambda b: it.goal.params["text"] in b, durable=True))
    ops.plan("later")(lambda it: it.spawn(Goal("note", depends_on=["gate"]), **it.goal.params).id)

    @ops.plan("queue")
    async def queue(it):
        for name in "block", "block", "note":
            it.spawn(name, **it.goal.params)

    return ops


async def ask(ops, goal, user):
    task = Task("please", capability=goal, data={"text": f"secret of {user}"})
    return await ops.run(task, tenant_id="acme", user_id=user)


async def everything_in(store):
    return to_json([[entry.key, entry.value] for entry in await store.list("")]).decode()


@jumping_clock
@pytest.mark.parametrize("is_here", [True, False])
async def test_the_goals_of_an_erased_user_never_run_and_leave_no_trace(is_here):
    store, done = MemoryStore(), []
    async with Runtime(store=store) as runtime, Runtime(store=store) as elsewhere:
        await runtime.start(ops := clerk(done))
        ops.goals.add(Goal("block", id="gate"))
        results = [await ask(ops, goal, u) for u in ("sam", "kim") for goal in ("wait", "later")]
        assert "secret of sam" in await everything_in(store)
        await (runtime if is_here else elsewhere).erase(tenant_id="acme", user_id="sam")
        assert "secret of sam" not in await everything_in(store)
        await anyio.sleep(200)
        await ops.beliefs.set("secret of kim", True)
        assert (await runtime.wait(results[2].run_id, timeout=20)).ok
        assert done == ["secret of kim"]
        assert "secret of sam" not in await everything_in(store)
        if is_here:
            assert "secret of sam" not in str(ops.snapshot())
            with pytest.raises(NotFound):
                ops.explain(results[1])


@jumping_clock
@pytest.mark.parametrize("store", ["memory://", MemoryStore])
async def test_a_goal_that_gets_its_turn_during_the_erasure_is_erased_too(store):
    done = []
    async with Runtime(store=store if isinstance(store, str) else store()) as runtime:
        await runtime.start(ops := clerk(done, max_intentions=1))
        await ask(ops, "queue", "sam")
        await anyio.sleep(1)
        await runtime.erase(tenant_id="acme")
        await anyio.sleep(500)
        assert not await runtime.runs()
        assert "secret of sam" not in await everything_in(runtime.store)
        assert not list(ops.goals)
        assert (await ask(ops, "note", "kim")).ok
    assert done[-1:] == ["secret of kim"]
