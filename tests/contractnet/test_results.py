"""The results that a net publishes and keeps."""

import gc
import tracemalloc

import anyio
import pytest
from pydantic import BaseModel

from agentkit import DataError, File, FunctionAgent, MemoryStore, Runtime
from agentkit_contractnet import Coordinator, Worker
from tests.contractnet.crew import inform, worker
from tests.support import jumping_clock

MIB = 2**20


def assert_in_use(message):
    assert message.performative == "failure"
    assert "The id 'a' is in use" in message.content["result.a"]


@jumping_clock
@pytest.mark.parametrize("state", ["running", "paused", "finished"])
@pytest.mark.parametrize("restart", [False, True])
async def test_an_id_that_comes_with_another_payload_gets_a_failure(state, restart):
    store, done = MemoryStore(), []

    async def work(prompt, ctx):
        await anyio.sleep(20 if state == "running" else 0)
        if state == "paused":
            await ctx.ask("Go on?")
        done.append(prompt)
        return prompt

    async def begin(runtime):
        await runtime.start(Worker(FunctionAgent(work), net="pool"), pool := Coordinator("pool"))
        await runtime.bus.send("pool", inform("shop", {"task.a": "first"}))
        await anyio.sleep(1)
        return pool

    if restart:
        async with Runtime(store=store) as runtime:
            await begin(runtime)
    async with Runtime(store=store) as runtime:
        pool = await begin(runtime)
        async with runtime.bus.subscribe("pool.results") as results:
            reply = await runtime.request("pool", inform("shop", {"task.a": "second"}), timeout=5)
            assert "task.a is refused. The id 'a' is in use" in reply.content["error"]
            assert_in_use(await results.receive())
            for item in await runtime.pending():
                await runtime.approve(item.id)
            await runtime.bus.send("pool", inform("shop", {"task.a": "first"}))
            assert (await results.receive()).content == {"result.a": "first"}
        await runtime.idle()
    assert (done, pool.results["a"].output, pool.complete) == (["first"], "first", True)


@jumping_clock
@pytest.mark.parametrize("takes", [0, 20])
async def test_another_tenant_does_not_get_the_result_of_an_id(takes):
    async def produce(ctx):
        await ctx.send("pool", inform("shop", {"task.a": "go"}))

    async with Runtime() as runtime:
        producer = FunctionAgent(produce)
        await runtime.start(Coordinator("pool"), worker("van", takes=takes), producer)
        await producer.run("go", tenant_id="acme")
        await anyio.sleep(1)
        async with runtime.bus.subscribe("pool.results") as results:
            await producer.run("go", tenant_id="globex")
            assert_in_use(await results.receive())


@jumping_clock
async def test_a_seed_whose_payload_has_changed_fails():
    store = MemoryStore()
    for payload in ("first", "second"):
        async with Runtime(store=store) as runtime:
            await runtime.start(pool := Coordinator("pool", tasks={"a": payload}), worker("van"))
            await runtime.idle()
    assert "is in use" in str(pool.results["a"].error) and pool.complete


class Report(BaseModel):
    text: str


@jumping_clock
async def test_large_results_are_not_all_kept_in_memory_and_a_wave_still_has_them():
    waves = []

    async def write(prompt) -> Report:
        return Report(text=prompt.ljust(MIB))

    pool = Coordinator(
        "pool", tasks={str(n): str(n) for n in range(80)}, on_all_complete=waves.append
    )
    async with Runtime(keep_runs=1) as runtime:
        tracemalloc.start()
        try:
            await runtime.start(pool, Worker(FunctionAgent(write), net="pool"))
            await runtime.idle()
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 40 * MIB
    assert (len(pool.results), len(pool.owners), pool.complete) == (31, 80, True)
    [wave] = waves
    assert {key: result.output.text.strip() for key, result in wave.items()} == {
        str(n): str(n) for n in range(80)
    }


@jumping_clock
@pytest.mark.parametrize("where", ["call", "error"])
async def test_a_results_calls_and_error_count_towards_the_limit(where):
    async def read() -> str:
        return "x" * 4 * MIB

    async def work(ctx):
        if where == "call":
            return len(await ctx.call_tool("read"))
        error = ValueError("unreadable")
        error.page = await read()
        raise error

    async with Runtime(keep_runs=1) as runtime:
        pool = Coordinator("pool", attempts=1)
        await runtime.start(pool, Worker(FunctionAgent(work, tools=[read]), net="pool"))
        for _ in range(10):
            await pool.run("go")
    assert len(pool.results) == 7


@jumping_clock
async def test_a_wave_keeps_its_results_in_memory_if_it_cannot_write_them_to_disk(
    monkeypatch, tmp_path, caplog
):
    async def write(prompt):
        return prompt.ljust(4 * MIB)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    tasks, waves = {str(n): str(n) for n in range(9)}, []
    pool = Coordinator("pool", tasks=tasks, on_all_complete=waves.append)
    async with Runtime() as runtime:
        await runtime.start(pool, Worker(FunctionAgent(write), net="pool"))
        await runtime.idle()
    [wave] = waves
    assert {key: result.output.strip() for key, result in wave.items()} == tasks
    assert "stays in memory" in caplog.text


@jumping_clock
async def test_a_task_that_cannot_be_stored_fails_and_its_wave_still_ends(caplog):
    file = File.from_bytes(b"never stored", "text/plain")
    reference = {name: value for name, value in file.to_data().items() if name != "data"}
    waves = []
    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(Coordinator("pool", on_all_complete=waves.append), worker("van"))
        await runtime.bus.send(
            "pool", inform("shop", {"task.a": {"file": reference}, "task.b": "go"})
        )
        await runtime.idle()
    [wave] = waves
    assert (type(wave["a"].error), wave["b"].output) == (DataError, "van: go")
    assert "Coordinator 'pool' refused task 'a'" in caplog.text
