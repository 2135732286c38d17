"""What a run carries into an agent in another process."""

import os
import uuid

import anyio
import pytest

from agentkit import (
    Budget,
    BudgetExceeded,
    FunctionAgent,
    Policy,
    PolicyDenied,
    Put,
    RunCancelled,
    Runtime,
    RunTimeout,
    TraceStore,
)
from tests.redis.conftest import Hosts, until


@pytest.fixture(scope="module")
def pair(shared_redis, tmp_path_factory):
    """Two processes that host `clerk`, for the tests that leave them alive."""
    with Hosts(tmp_path_factory.mktemp("pair")) as hosts:
        hosts.url = f"{shared_redis.url}?prefix=pair"
        hosts.pids = set(hosts.start(hosts.url, 2))
        yield hosts


class Caller:
    def __init__(self, runtime):
        self.runtime, self.user = runtime, uuid.uuid4().hex
        self.clerk = runtime.remote("clerk")

    def run(self, prompt, **options):
        return self.clerk.run(prompt, user_id=self.user, **options)

    def submit(self, prompt, **options):
        return self.runtime.submit(self.clerk, prompt, user_id=self.user, **options)

    async def effects(self):
        return [what for what, _ in await self.runtime.store.read(f"effects/{self.user}")]

    async def sees(self, what):
        """Wait for an effect, and return the id of the process that made it."""

        async def pids():
            log = await self.runtime.store.read(f"effects/{self.user}")
            return [pid for effect, pid in log if effect == what]

        return (await until(pids))[0]

    async def release(self):
        await self.runtime.store.commit([Put(f"go/{self.user}", True)])


@pytest.fixture
async def caller(pair):
    async with Runtime(store=pair.url, bus=pair.url) as runtime:
        yield Caller(runtime)


async def test_processes_of_one_name_share_the_tasks_and_each_runs_once(pair, caller):
    results = [await handle.result() for handle in [caller.submit("pay") for _ in range(40)]]
    assert {result.unwrap()["pid"] for result in results} == pair.pids
    assert await caller.effects() == ["paid"] * 40


async def test_one_trace_spans_the_processes(pair):
    traces = TraceStore(pair.traces)
    provider = traces.tracer_provider()
    async with Runtime(store=pair.url, bus=pair.url, tracer_provider=provider) as runtime:
        result = await Caller(runtime).run("pay")

    async def whole():
        spans = {span.span_id: span for span in traces.trace(result.trace_id)}
        paid = [span for span in spans.values() if span.name == "execute_tool pay"]
        return paid and all(s.parent_id in (None, *spans) for s in spans.values()) and spans

    provider.force_flush()
    spans = await until(whole)
    provider.shutdown()
    assert [span.name for span in spans.values() if not span.parent_id] == ["invoke_agent clerk"]
    assert result.unwrap()["pid"] != os.getpid()


async def test_the_user_and_the_deadline_cross(caller):
    output = (await caller.run("nothing", timeout=40)).unwrap()
    assert output["user"] == caller.user and 0 < output["left"] <= 40
    assert isinstance((await caller.run("hold", timeout=0.2)).error, RunTimeout)


async def test_a_tool_that_is_forbidden_here_is_refused_there(caller):
    result = await caller.run("pay", policy=Policy(forbidden_tools={"p*"}))
    assert isinstance(result.error, PolicyDenied) and await caller.effects() == []


async def test_trust_falls_on_the_way_back_and_stays_low_on_the_way_out(caller):
    async def errand(ctx):
        await ctx.delegate(caller.clerk, "browse")
        return await ctx.delegate(caller.clerk, "pay")

    await caller.runtime.start(agent := FunctionAgent(errand))
    result = await agent.run("go", user_id=caller.user)
    assert result.status == "paused" and "untrusted" in result.pending[0].reason
    assert await caller.effects() == []


@pytest.mark.parametrize("key", [None, "tenant"])
async def test_the_budget_stops_the_other_process_and_is_charged_here(caller, key):
    budget = Budget(tokens=300, key=key)
    result = await caller.run("think " * 10, budget=budget)
    await budget.refresh(caller.runtime.store)
    assert isinstance(result.error, BudgetExceeded)
    assert budget.spent_tokens == result.usage.total_tokens == 300


async def test_an_approval_pauses_the_caller_and_a_third_party_answers_it(pair, caller):
    paused = await caller.run("browse pay")
    async with Runtime(store=pair.url) as desk:
        [item] = await desk.pending(run_id=paused.run_id)
        assert item.tool == "pay" and await caller.effects() == []
        await desk.approve(item.id)
    assert (await caller.runtime.resume(paused.run_id)).ok
    assert await caller.effects() == ["paid"]


async def test_the_callers_approver_answers_the_other_process(caller):
    assert not (await caller.run("browse pay", approver=lambda item: False)).ok
    assert (await caller.run("browse pay", approver=lambda item: True)).ok
    assert await caller.effects() == ["paid"]


async def test_cancelling_stops_the_work_there(caller):
    handle = caller.submit("hold pay")
    await caller.sees("holding")
    handle.cancel()
    assert isinstance((await handle.result()).error, RunCancelled)
    await caller.sees("cancelled")
    assert "paid" not in await caller.effects()


async def test_a_killed_process_s_runs_go_on_in_another_or_are_in_doubt(hosts, redis_url):
    url = f"{redis_url}&lease=1"
    [first] = hosts.start(url).values()
    async with Runtime(store=url, bus=url, lease=2) as runtime:
        safe, risky = Caller(runtime), Caller(runtime)
        going_on, in_doubt = safe.submit("pay hold"), risky.submit("risky pay")
        assert await safe.sees("holding") == await risky.sees("holding") == first.pid
        [second] = await anyio.to_thread.run_sync(hosts.start, url)
        first.kill()
        first.wait()
        await safe.release()
        assert (await going_on.result()).unwrap()["pid"] == second
        assert (await safe.effects()).count("paid") == 1
        [item] = (await in_doubt.result()).pending
        assert (item.kind, item.tool, await risky.effects()) == ("in_doubt", "risky", ["holding"])


async def test_a_task_in_flight_outlasts_a_restart_of_redis(hosts, redis_server):
    hosts.start(url := redis_server.url)
    async with Runtime(store=url, bus=url) as runtime:
        caller = Caller(runtime)
        handle = caller.submit("pay hold")
        await caller.sees("holding")
        await anyio.to_thread.run_sync(redis_server.restart)
        await caller.release()
        (await handle.result()).unwrap()
        assert (await caller.effects()).count("paid") == 1
