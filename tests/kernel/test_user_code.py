"""Code that exits, blocks or stops reading harms only its own call or run."""

import sys
import threading
from contextlib import aclosing, contextmanager
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator, BaseModel

from agentkit import FunctionAgent, Runtime, ToolError, tool
from agentkit.testing import FunctionModel
from tests.doubles import approve_and_resume, at_once
from tests.support import ASK, agent


def exit_now():
    sys.exit(0)


async def exit_soon(*_):
    await anyio.lowlevel.checkpoint()
    sys.exit(0)


async def exit_in_a_task():
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.sleep_forever)
        sys.exit(0)


async def delegate_to(ctx, function):
    (await ctx.delegate(FunctionAgent(function), "go")).unwrap()


EXITS = {
    "sync tool": lambda ctx: ctx.call_tool(tool(exit_now)),
    "tool with a task group": lambda ctx: ctx.call_tool(tool(exit_in_a_task)),
    "sync agent": lambda ctx: delegate_to(ctx, exit_now),
    "async agent": lambda ctx: delegate_to(ctx, exit_soon),
    "sync step": lambda ctx: ctx.step("exit", exit_now),
    "async step": lambda ctx: ctx.step("exit", exit_soon),
    "gather branch": lambda ctx: ctx.gather(exit_soon, lambda ctx: anyio.sleep_forever()),
    "model": lambda ctx: ctx.call_model(FunctionModel(exit_soon), ASK),
}


@pytest.mark.parametrize("source", EXITS)
async def test_system_exit_fails_only_its_run(source):
    @agent()
    async def worker(ctx):
        await EXITS[source](ctx)

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await runtime.submit(worker, "go").result()
        assert (await runtime.inspect(result.run_id)).status == "failed"
    assert isinstance(result.error, Exception)


@pytest.mark.parametrize("source", [source for source in EXITS if source != "gather branch"])
async def test_system_exit_in_a_call_can_be_caught_and_is_replayed(source):
    caught = []

    @agent()
    async def worker(ctx):
        try:
            await EXITS[source](ctx)
        except Exception as error:
            caught.append(type(error))
        await ctx.ask("Go on?")

    async with Runtime() as runtime:
        await runtime.start(worker)
        assert (await approve_and_resume(runtime, await worker.run("go"))).ok
    first, replayed = caught
    assert first is replayed


@contextmanager
def thread_limit(threads):
    limiter = anyio.to_thread.current_default_thread_limiter()
    before, limiter.total_tokens = limiter.total_tokens, threads
    try:
        yield
    finally:
        limiter.total_tokens = before


def calling(function, **options):
    the_tool = tool(**options)(function)

    @agent(timeout=30)
    async def worker(ctx):
        return await ctx.call_tool(the_tool)

    return worker


async def test_sync_tools_that_fill_the_thread_pool_can_run_agents_with_sync_tools():
    outer_full, middle_full = threading.Barrier(4), threading.Barrier(4)
    inner = FunctionAgent(lambda: "deep", name="inner")

    def ask_inner() -> str:
        middle_full.wait(20)
        return inner.run_sync("go").unwrap()

    def ask_middle() -> str:
        outer_full.wait(20)
        return calling(ask_inner).run_sync("go").unwrap()

    with thread_limit(4):
        results = await at_once(8, lambda: calling(ask_middle).run("go"))
    assert [result.output for result in results] == ["deep"] * 8


async def test_waiting_for_a_thread_uses_no_tool_timeout_and_leaves_nothing_in_doubt():
    begun, release, ran = anyio.Event(), threading.Event(), []

    def block() -> None:
        anyio.from_thread.run_sync(begun.set)
        release.wait(30)

    def quick() -> None:
        ran.append(1)

    with thread_limit(1):
        async with Runtime() as runtime:
            runtime.submit(calling(block), "go")
            await begun.wait()
            patient = runtime.submit(calling(quick, timeout=0.5), "go")
            impatient = await calling(quick).run("go", timeout=0.6)
            release.set()
            assert (await patient.result()).error is None
    assert (impatient.status, ran) == ("failed", [1])
    assert not any(call.in_doubt for call in impatient.calls)


async def test_the_hung_threads_of_one_tool_are_bounded_and_block_no_other_tool(anyio_backend):
    release, threads = threading.Event(), []

    async def run_until_it_hangs():
        with anyio.CancelScope() as scope:

            def hang() -> None:
                threads.append(1)
                anyio.from_thread.run_sync(scope.cancel)
                release.wait(60)

            return await calling(hang, name=f"hang_{anyio_backend}").run("go")

    def healthy() -> str:
        return "fine"

    try:
        *_, refused = [await run_until_it_hangs() for _ in range(66)]
        assert (await calling(healthy).run("go")).output == "fine"
    finally:
        release.set()
    assert len(threads) == 64
    assert isinstance(refused.error, ToolError)
    assert not any(call.in_doubt for call in refused.calls)


@pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
@pytest.mark.parametrize("nested", [False, True], ids=["top level", "inside a run"])
async def test_leaving_a_generator_around_a_stream_cancels_only_that_run(closed, nested):
    stopped = anyio.Event()

    @agent("talker")
    async def talker(ctx):
        try:
            await ctx.call_model(FunctionModel(lambda request: "one two"), ASK)
            await anyio.sleep_forever()
        finally:
            stopped.set()

    async def words():
        async with talker.stream("go") as events:
            async for event in events:
                yield event.text

    async def read():
        if closed:
            async with aclosing(words()) as generator:
                word = await anext(generator)
        else:
            async for each in words():
                word = each
                break
        await stopped.wait()
        await anyio.wait_all_tasks_blocked()
        return word

    async with Runtime() as runtime:
        await runtime.start(talker, reader := FunctionAgent(read))
        with anyio.fail_after(20):
            word = (await reader.run("go")).unwrap() if nested else await read()
        await runtime.idle()
        statuses = [run.status for run in await runtime.runs()]
    assert (word, statuses) == ("one ", ["completed" if nested else "cancelled"])


async def test_a_validator_that_cannot_take_its_own_result_does_not_escape_the_run():
    class Order(BaseModel):
        number: Annotated[str, AfterValidator(lambda text: text.split("-")[1])]

    async def parse() -> Order:
        return Order(number="order-7")

    assert (await FunctionAgent(parse).run("go")).output == Order(number="order-7")
