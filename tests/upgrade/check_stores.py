"""What release 0.1 stores opens whole. `nox -s upgrade` runs this, and the usual suite does not."""

from contextlib import aclosing

import anyio
import pytest

from agentkit import Budget, BudgetExceeded, Runtime
from tests.crash import shop1
from tests.crash.test_paused1 import SCENARIOS, World, finish
from tests.crash.test_upgrade import RUNS, contents
from tests.upgrade.business import FAILED_RUNS, MONTH, OWNER, Business, describe

pytestmark = pytest.mark.timeout(900)  # The first test also installs the release.
each_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: each.__name__)


@each_scenario
async def test_a_paused_run_goes_on_and_repeats_nothing(scenario, old_store):
    await finish(scenario, old_store("paused")[0])


@each_scenario
async def test_a_paused_run_passes_its_check_and_the_store_is_not_upgraded(scenario, old_store):
    async with Runtime(store=old_store("paused")[0]) as runtime:  # Building the agents may write.
        world = World(runtime, scenario.__name__, filling=False)
        async with aclosing(scenario(world)) as story:
            agents = await anext(story)
    before = await contents(url := old_store("paused")[0])
    async with Runtime(store=url) as runtime:
        checks = await runtime.check_runs(*agents)
    assert scenario.__name__ in [check.run_id for check in checks]
    assert [check for check in checks if not check.ok] == []
    assert (world.did, await contents(url)) == ([], before)


async def test_open_runs_are_listed_and_go_on_by_themselves(old_store):
    async with shop1.shop(old_store("shop")[0], auto_recover=True) as (runtime, _, paid):
        assert len(await runtime.runs(limit=None)) == RUNS
        for item in await runtime.pending():
            if item.run_id == "expiring":
                await runtime.reject(item.id)
            else:
                await runtime.approve(item.id)
        with anyio.fail_after(60):
            while await runtime.runs(status="paused") or await runtime.runs(status="running"):
                await anyio.sleep(0.05)
        assert sorted(paid) == ["approved", "child", "waiting"]
        assert (await runtime.usage()).total_tokens == RUNS * 100


async def test_everything_reads_as_it_did_in_the_old_release(old_store):
    url, told = old_store("business")
    async with (business := Business()).open(url) as runtime:
        assert all(told["description"].values())
        assert await describe(business, runtime) == told["description"]


async def test_sessions_procedures_and_budgets_go_on_from_where_they_were(old_store):
    async with (business := Business()).open(old_store("business")[0]) as runtime:
        refund = await business.desk.run("refund order 18", **OWNER)
        assert (refund.unwrap(), business.did) == ("did did 18", ["18", "did 18"])
        budget = Budget(usd=1, key=MONTH)
        turn = await business.chat.run("again", session_id="s", budget=budget, **OWNER)
        await budget.refresh(runtime.store)
        assert (turn.unwrap(), budget.spent_tokens) == ("answer 3", 300)
        refused = await business.chat.run("more", budget=Budget(tokens=300, key=MONTH))
        assert isinstance(refused.error, BudgetExceeded)


@pytest.mark.parametrize("run_id", FAILED_RUNS)
async def test_a_failed_run_is_retried_from_its_failure(run_id, old_store):
    (url, told), (design, failure) = old_store("business"), run_id.split("-")
    business, asked = Business(), []
    async with Runtime(store=url) as runtime:
        await runtime.start(*business.agents_of(run_id))
        result = await runtime.retry(run_id, budget=Budget(tokens=100_000))
        for item in result.pending:
            asked.append(item.kind)
            await runtime.approve(item.id)
            result = await runtime.resume(result.run_id)
    again = {"model": ["answer"], "budget": ["answer"], "code": []}.get(failure, [failure])
    last_answer = ["answer"] * (design == "loop")
    assert (result.unwrap(), business.did) == ("shipped", [*again, "ship", *last_answer])
    assert asked == ["in_doubt"] * (failure == "unknown")
    if again == [failure]:
        assert business.keys[0] == told["keys"][run_id][-1]
