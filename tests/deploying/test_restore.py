"""After a restore, a run doubts each new call that is not idempotent."""

import anyio
import pytest

from agentkit import NotExecuted, Put, UsageError
from agentkit._agents._base import manager_of
from agentkit._storage._restoring import clear_mark, mark_restored, marked_runs
from tests.deploying.shop import DESIGNS, TASK, Shop, deployed


def headers_of(runtime):
    return manager_of(runtime).services.repository.headers


@pytest.mark.parametrize("design", DESIGNS)
async def test_new_calls_at_any_depth_are_in_doubt_until_the_run_is_cleared(design, store):
    shop = Shop()
    agents = design(shop.script("charge", "wait", "pack", "ship"))
    async with deployed(store, *agents) as runtime:
        await agents[0].run(TASK, run_id="r")
        assert await mark_restored(store, headers_of(runtime)) == 1
        await runtime.signal("r", "go")
        [item] = (await runtime.wait("r")).pending
        assert (item.kind, item.arguments) == ("in_doubt", {"what": "pack"})
        await runtime.resolve(item.id, "PACK")
        await clear_mark(store, headers_of(runtime), "r")
        assert (await runtime.resume("r")).ok
        assert await marked_runs(store) == []
    assert shop.effects == ["charge", "ship"]


async def test_reconcile_answers_instead_of_a_person_on_every_store(store_url):
    def find(arguments, ctx):
        if arguments["what"] == "ship":
            raise NotExecuted
        return "PACK"

    shop = Shop(reconcile=find)
    async with deployed(store_url, agent := shop.agent("wait", "pack", "ship")) as runtime:
        await agent.run(TASK, run_id="r")
        await mark_restored(runtime.store, headers_of(runtime))
        await runtime.signal("r", "go")
        assert (await runtime.wait("r")).ok
    assert shop.effects == ["ship"]


async def test_a_retry_and_an_undo_may_have_been_made_too(store):
    shop = Shop("ship")
    undone = shop.agent("charge", "wait", name="undone", undo_on_failure=True)
    async with deployed(store, failing := shop.agent("ship"), undone) as runtime:
        await failing.run(TASK, run_id="failed")
        await undone.run(TASK, run_id="paused")
        await mark_restored(store, headers_of(runtime))
        shop.broken.clear()
        await runtime.cancel("paused")
        assert (await runtime.retry("failed")).pending
        assert (await runtime.wait("paused")).pending
    assert shop.effects == ["charge"]


async def test_a_run_that_a_marked_run_submits_is_marked_too(store):
    shop = Shop()
    payer = shop.agent("pay", name="payer")

    async def submit(ctx):
        await ctx.runtime.submit(payer, TASK, cause=ctx, run_id="caused")

    async with deployed(store, agent := shop.agent("wait", submit)):
        await agent.run(TASK, run_id="r")
    async with deployed(store) as runtime:
        await mark_restored(store, headers_of(runtime))
        await runtime.signal("r", "go")
    async with deployed(store, agent, payer) as runtime:
        await runtime.wait("r")
        [item] = (await runtime.wait("caused")).pending
    assert (item.kind, shop.effects) == ("in_doubt", [])


async def test_a_damaged_run_does_not_keep_the_later_ones_from_being_marked(store):
    async with deployed(store, agent := Shop().agent("wait")) as runtime:
        await agent.run(TASK, run_id="z")
        await store.commit([Put("run/bad", {"agent": "orders"})])
        with pytest.warns(RuntimeWarning, match="run/bad"):
            assert await mark_restored(store, headers_of(runtime)) == 1
        assert await marked_runs(store) == ["z"]


async def test_the_mark_of_a_running_run_cannot_be_cleared(store):
    began = anyio.Event()

    async def work(ctx):
        began.set()
        await anyio.sleep_forever()

    async with deployed(store, agent := Shop().agent("wait", work)) as runtime:
        await agent.run(TASK, run_id="r")
        await mark_restored(store, headers_of(runtime))
        await runtime.signal("r", "go")
        await began.wait()
        with pytest.raises(UsageError, match="Clear it once it has paused"):
            await clear_mark(store, headers_of(runtime), "r")
