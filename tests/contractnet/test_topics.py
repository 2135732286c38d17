"""Seeded and streamed tasks, and participants that speak the message keys by hand."""

import anyio
import pytest

from agentkit import Capability, FunctionAgent, Message, Policy, Runtime, Task
from agentkit_bdi import BDIAgent
from agentkit_contractnet import Coordinator, NoWorker, Worker
from tests.contractnet.crew import inform, worker
from tests.support import bank, jumping_clock

IDS = ["plain", "with.dots.", "claim.van.x", "δέμα/📦 1"]


async def test_seeds_and_streamed_tasks_complete_in_waves(store_url):
    waves, assigned = [], []
    pool = Coordinator(
        "pool",
        tasks={name: {"n": 1} for name in IDS},
        bid_window=0.01,
        on_task_assigned=lambda *award: assigned.append(award),
        on_all_complete=lambda results: waves.append({k: r.output for k, r in results.items()}),
    )
    async with Runtime(store=store_url) as runtime, runtime.bus.subscribe("pool.results") as inbox:
        await runtime.start(pool, worker("van.1"))
        await runtime.idle()
        await runtime.bus.publish("pool.tasks", inform("me", {"task.a": "text", "task.b": 7}))
        await runtime.idle()
        await runtime.bus.send("pool", inform("me", {"task.c": {"prompt": "words"}}))
        await runtime.idle()
        published = {}
        for _ in range(7):
            published |= (await inbox.receive()).content
    assert waves == [
        {name: f"van.1: {name}" for name in IDS},
        {"a": "van.1: text", "b": "van.1: b"},
        {"c": "van.1: words"},
    ]
    assert sorted(assigned) == sorted((name, "van.1") for name in [*IDS, *"abc"])
    assert published == {f"result.{k}": v for wave in waves for k, v in wave.items()}


async def test_a_task_that_is_announced_again_is_done_once():
    log = []
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van", log=log))
        for payload in ("go", "go", "something else"):
            await runtime.bus.publish("pool.tasks", inform("me", {"task.a": payload}))
            await runtime.idle()
    assert (log, pool.results["a"].output, pool.complete) == (["van"], "van: go", True)


@jumping_clock
async def test_a_seed_waits_for_a_worker_that_starts_late():
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", tasks={"a": "go"}), worker("no", None))
        await anyio.sleep(5)
        await runtime.start(worker("van"))
        await runtime.idle()
    assert pool.results["a"].output == "van: go"


async def test_nets_do_not_hear_each_other_and_names_can_be_changed():
    names = {"topics": {"tasks": "jobs", "results": "done"}, "prefixes": {"task": "job:"}}
    async with Runtime() as runtime, runtime.bus.subscribe("done") as inbox:
        north, south = Coordinator("north", **names), Coordinator("south")
        await runtime.start(
            north, south, worker("n", 9, net="north", **names), worker("s", net="south")
        )
        await runtime.bus.publish("jobs", inform("me", {"job:1": "go"}))
        assert (await inbox.receive()).content == {"result.1": "n: go"}
        assert (await south.run("go")).agent == "s" and list(north.results) == ["1"]


async def test_a_streamed_task_keeps_its_producers_policy_and_resumes_by_itself():
    pay, paid = bank(approval=True)

    async def work(ctx):
        return await ctx.call_tool("pay", {"cents": 1})

    async def produce(prompt, ctx):
        await ctx.publish("pool.tasks", inform("", {f"task.{prompt}": "go"}))

    async with Runtime() as runtime:
        pool, producer = Coordinator("pool"), FunctionAgent(produce)
        await runtime.start(pool, producer, Worker(FunctionAgent(work, tools=[pay]), net="pool"))
        await producer.run("no", policy=Policy(forbidden_tools={"pay"}))
        await producer.run("yes")
        await runtime.idle()
        [item] = await runtime.pending()
        await runtime.approve(item.id)
        await runtime.idle()
    assert (pool.results["no"].ok, pool.results["yes"].output, paid) == (False, "paid 1", [1])


async def test_a_restarted_coordinator_picks_up_its_open_tasks(tmp_path):
    log, began, url = [], anyio.Event(), f"sqlite:///{tmp_path}/a.db"

    async def hang(prompt):
        if prompt == "second":
            began.set()
            await anyio.sleep_forever()
        return "done before"

    async with Runtime(store=url) as runtime:
        pool = Coordinator("pool", tasks={"1": "first"}, bid_window=0.01)
        await runtime.start(pool, Worker(FunctionAgent(hang, name="van"), net="pool"))
        await runtime.idle()
        await runtime.bus.send("pool", inform("me", {"task.2": "second"}))
        await began.wait()
    async with Runtime(store=url) as runtime:
        pool = Coordinator("pool", tasks={"1": "first"}, bid_window=0.01)
        await runtime.start(pool, worker("van", log=log))
        await runtime.idle()
    outputs = {key: result.output for key, result in pool.results.items()}
    assert (outputs, log) == ({"1": "done before", "2": "van: second"}, ["van"])


def by_hand(name, report):
    """A BDI agent in the part of a worker."""
    agent = BDIAgent(name)

    def ids(it, prefix):
        return [key.removeprefix(prefix) for key in it.message.content if key.startswith(prefix)]

    @agent.on(topic="pool.tasks")
    async def claim(it):
        for task_id in ids(it, "task."):
            await it.publish("pool.claims", {f"claim.{name}.{task_id}": {"bid": 0}})

    @agent.on(topic="pool.grants", when=lambda message: name in message.content.values())
    async def work(it):
        await report(it, f"result.{ids(it, 'grant.')[0]}")

    return agent


@jumping_clock
async def test_only_the_owners_first_result_counts():
    async def report(it, key):
        await it.ctx.publish("pool.results", inform("impostor", {key: "forged"}))
        for output in ("first", "second"):
            await it.publish("pool.results", {key: output})

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), by_hand("bob", report))
        result = await pool.run("go")
    assert (result.agent, result.output) == ("bob", "first")


@jumping_clock
async def test_a_hand_written_worker_that_fails_is_replaced_and_a_silent_one_is_in_doubt():
    async def fail(it, key):
        await it.publish("pool.results", {key: "flat tyre"}, performative="failure")

    async def vanish(it, key):
        pass

    async with Runtime() as runtime:
        pool = Coordinator("pool", workers=["a", "b", "van"], lease=5)
        await runtime.start(pool, by_hand("a", fail), by_hand("b", vanish), worker("van", 9))
        paused = await pool.run("go")
        assert "Worker 'b' gave no result" in paused.pending[0].reason
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).agent == "van"


async def test_workers_serve_a_hand_written_coordinator():
    async with (
        Runtime() as runtime,
        runtime.bus.subscribe("pool.claims") as claims,
        runtime.bus.subscribe("pool.results") as results,
    ):
        await runtime.start(van := worker("van", 3))
        await runtime.bus.publish("pool.tasks", inform("boss", {"task.a.b": "go"}))
        assert (await claims.receive()).content["claim.van.a.b"]["bid"] == 3
        assert van.claimed == ["a.b"]
        await runtime.bus.publish("pool.grants", inform("boss", {"grant.a.b": "van"}))
        report = await results.receive()
    assert (report.sender, report.content) == ("van", {"result.a.b": "van: go"})


async def test_malformed_messages_harm_nobody():
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van"))
        for topic in ("tasks", "claims", "grants", "results"):
            for content in (None, [1], {"task.": 1}, {"claim.x.y": []}, {"presence": "joining"}):
                for protocol in (None, "agentkit.contract-net"):
                    message = Message("inform", sender="x", content=content, protocol=protocol)
                    await runtime.bus.publish(f"pool.{topic}", message)
        refusal = await runtime.request("pool", Message("request", content={"goal": "x"}))
        assert "task.ID" in refusal.content["error"]
        assert (await pool.run("go")).ok


@jumping_clock
@pytest.mark.parametrize("drain", [False, True])
async def test_streamed_tasks_outlast_the_restart_of_the_only_worker(drain):
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), van := worker("van", takes=10))
        await anyio.sleep(100)
        await runtime.bus.publish("pool.tasks", inform("me", {f"task.{n}": "go" for n in "abc"}))
        await anyio.sleep(1)
        await runtime.stop(van, drain=drain)
        await anyio.sleep(5)
        await runtime.start(worker("van"))
        await runtime.idle()
    assert {key: result.ok for key, result in pool.results.items()} == dict.fromkeys("abc", True)


@jumping_clock
async def test_a_seed_waits_for_a_worker_with_its_capability():
    pool = Coordinator("pool", tasks={"seam": Task("this", capability="weld")})
    async with Runtime() as runtime:
        await runtime.start(pool, worker("painter", offers=[Capability("paint")]))
        await anyio.sleep(5)
        await runtime.start(worker("welder", offers=[Capability("weld")]))
        await runtime.idle()
    assert pool.results["seam"].agent == "welder"


@jumping_clock
async def test_a_runs_id_does_not_clash_with_a_streamed_tasks():
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van", takes=10, concurrency=2))
        direct = runtime.submit(pool, "direct", run_id="17")
        await anyio.sleep(1)
        await runtime.bus.publish("pool.tasks", inform("me", {"task.17": "streamed"}))
        await runtime.idle()
    assert (await direct.result()).output == "van: direct"
    assert pool.results["17"].output == "van: streamed"


@jumping_clock
async def test_a_wave_is_reported_once_and_outside_any_timeout():
    waves = []

    async def report(results):
        await anyio.sleep(60)
        waves.append(list(results))

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", on_all_complete=report), worker("van"))
        assert (await pool.run("go", run_id="quick", timeout=5)).ok
        for _ in range(2):
            await runtime.idle()
            await runtime.bus.publish("pool.tasks", inform("me", {"task.a": "go"}))
        await runtime.idle()
    assert waves == [["run/quick"], ["a"]]


async def test_one_bad_task_is_named_and_the_rest_of_its_message_is_done():
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van"))
        batch = inform("me", {"task.a": "go", "task.b": "", "task.c": "go"})
        reply = await runtime.request("pool", batch, timeout=30)
        await runtime.idle()
    assert "task.b is refused. The task is empty." in reply.content["error"]
    assert sorted(pool.results) == ["a", "c"]


@jumping_clock
async def test_a_hand_written_worker_keeps_a_long_task_by_bidding_again():
    async def report(it, key):
        for _ in range(4):
            await anyio.sleep(3)
            await it.publish("pool.claims", {key.replace("result.", "claim.bob."): {"bid": 0}})
        await it.publish("pool.results", {key: "done"})

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", lease=5), by_hand("bob", report))
        assert (await pool.run("go")).output == "done"


@jumping_clock
async def test_a_task_stops_waiting_for_a_busy_worker_that_leaves():
    busy = worker("busy", takes=100)
    picky = worker("picky", can_claim=lambda task: False)
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", max_bidders=2), busy, picky)
        runtime.submit(pool, "first")
        await anyio.sleep(1)
        second = runtime.submit(pool, "second")
        await anyio.sleep(1)
        await runtime.stop(busy)
        with anyio.fail_after(50):
            assert isinstance((await second.result()).error, NoWorker)


@jumping_clock
async def test_an_erased_users_results_are_not_given_to_on_all_complete():
    waves = []
    async with Runtime() as runtime:
        pool = Coordinator("pool", on_all_complete=waves.append)
        await runtime.start(pool, worker("van", takes=10, concurrency=2))
        runtime.submit(pool, "secret", user_id="sam")
        await anyio.sleep(5)
        other = runtime.submit(pool, "parcel", user_id="kim")
        await anyio.sleep(6)
        await runtime.erase(user_id="sam")
        await other.result()
    assert [[result.output for result in wave.values()] for wave in waves] == [["van: parcel"]]
