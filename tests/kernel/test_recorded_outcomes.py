"""A replay gets the same values and the same errors as the first attempt did."""

import math
import os
import subprocess
import sys

import anyio
import pytest

from agentkit import (
    Conflict,
    DataError,
    MemoryStore,
    Message,
    ModelError,
    Put,
    Runtime,
    StoreError,
    Task,
    UnknownReceiver,
    tool,
)
from agentkit.testing import FunctionModel, ScriptedModel
from tests.doubles import approve_and_resume
from tests.outages import Unsteady
from tests.support import ASK, agent, bank, jumping_clock


class OutOfStock(Exception):
    def __init__(self, item, *, left):
        super().__init__(f"{item}: {left} left")


async def use(ctx, operation, function):
    async def call():
        return function()

    if operation == "record":
        return ctx.record("it", function)
    return await getattr(ctx, operation)("it", call)


@jumping_clock
@pytest.mark.parametrize("operation", ["step", "record", "transact", "record_read", "record_wait"])
@pytest.mark.parametrize(
    "error", [KeyError("sku"), TimeoutError("slow"), OutOfStock("tea", left=0)], ids=repr
)
async def test_a_caught_error_is_raised_again_on_replay(operation, error):
    (pay, paid), tries, caught = bank(approval=True), [], []

    def fail_once():
        tries.append(1)
        if len(tries) == 1:
            raise error
        return 1, []

    @agent()
    async def worker(ctx):
        try:
            await use(ctx, operation, fail_once)
        except type(error) as raised:
            caught.append(str(raised))
            return await ctx.call_tool(pay, {"cents": 5})

    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(worker)
        result = await approve_and_resume(runtime, await worker.run("go"))
    assert (result.error, paid, tries, caught) == (None, [5], [1], [str(error)] * 2)


@jumping_clock
@pytest.mark.parametrize("method", ["send", "request"])
async def test_a_message_that_could_not_be_sent_is_not_sent_on_replay(method):
    pay, paid = bank(approval=True)

    @agent()
    async def worker(ctx):
        try:
            await getattr(ctx, method)("late", Message("inform", content=1))
        except UnknownReceiver:
            return await ctx.call_tool(pay, {"cents": 5})

    async with Runtime() as runtime:
        await runtime.start(worker)
        paused = await worker.run("go")
        async with runtime.bus.mailbox("late") as inbox:
            result = await approve_and_resume(runtime, paused)
            await runtime.bus.send("late", Message("inform", content="last"))
            assert (await inbox.receive()).content == "last"
    assert (result.error, paid) == (None, [5])


@jumping_clock
async def test_a_model_that_failed_fails_on_replay_with_the_same_status():
    model = ScriptedModel([ModelError("busy", status=529), "second"])
    statuses = []

    @agent()
    async def worker(ctx):
        try:
            await ctx.call_model(model, ASK)
        except ModelError as error:
            statuses.append(error.status)
        answer = await ctx.call_model(model, ASK)
        await ctx.ask("Go on?")
        return answer.text

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await approve_and_resume(runtime, await worker.run("go"))
    assert (result.output, statuses, len(model.requests)) == ("second", [529, 529], 2)


SETS = """
import sys
import anyio, pydantic
from agentkit import FunctionAgent, Runtime, Task, tool

NAMES = {"ann", "bob", "cy", "dee", "eve", "flo", "gus"}

class Team(pydantic.BaseModel):
    members: set[str]
    shifts: dict[str, frozenset[str]]

@tool
async def invite(names: set[str], teams: list[Team]) -> int:
    print("invited")
    return len(names)

async def helper(task, ctx):
    return await ctx.call_tool(invite, {"names": task.data["names"], "teams": []})

async def work(ctx):
    team = Team(members=NAMES, shifts={"day": frozenset(NAMES)})
    await ctx.call_tool(invite, {"names": NAMES, "teams": [team]})
    data = {"names": NAMES, "team": team, "mixed": {1, "a", "b", None, ("c", "d")}}
    (await ctx.delegate(FunctionAgent(helper), Task("help", data=data))).unwrap()
    await ctx.ask("Go on?", arguments={"names": NAMES})

async def main():
    async with Runtime(store=sys.argv[1]) as runtime:
        await runtime.start(worker := FunctionAgent(work))
        for item in await runtime.pending():
            await runtime.approve(item.id)
        result = await worker.run(Task("go", data={"names": NAMES}), run_id="run")
        print(result.status, result.error)

anyio.run(main)
"""


def test_a_run_with_sets_resumes_in_a_process_with_another_hash_order(tmp_path):
    def run(seed):
        command = [sys.executable, "-c", SETS, f"sqlite:///{tmp_path}/agents.db"]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    assert run("1") == ["invited", "invited", "paused None"]
    assert run("2") == ["completed None"]


@jumping_clock
@pytest.mark.parametrize("number", [math.nan, math.inf])
@pytest.mark.parametrize("how", ["recover", "run again"])
async def test_a_run_with_nan_in_its_data_and_arguments_resumes_under_middleware(number, how):
    store, seen = MemoryStore(), []

    async def middleware(call, proceed):
        return await proceed(call)

    @tool(approval=True)
    async def plot(values: list[float]) -> None:
        seen.append(repr(values))

    @agent()
    async def worker(task, ctx):
        await ctx.call_tool(plot, {"values": task.data["values"]})

    task = Task("go", data={"values": [number]})
    async with Runtime(store=store, middleware=[middleware]) as runtime:
        await runtime.start(worker)
        await runtime.approve((await worker.run(task, run_id="run")).pending[0].id)
    async with Runtime(store=store, middleware=[middleware]) as runtime:
        await runtime.start(worker)
        if how == "recover":
            [result] = await runtime.recover()
        else:
            result = await worker.run(task, run_id="run")
    assert (result.status, result.error, seen) == ("completed", None, [repr([number])])


@jumping_clock
@pytest.mark.parametrize(("optional", "error"), [(True, "NoneType"), (False, "ReplayDiverged")])
async def test_only_an_optional_record_may_be_left_out_by_a_replay(optional, error):
    (pay, paid), attempts = bank(approval=True), []

    @agent()
    async def worker(ctx):
        attempts.append(1)
        if len(attempts) == 1:
            ctx.record("hint", lambda: 1, optional=optional)
        await ctx.call_tool(pay, {"cents": 5})

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await approve_and_resume(runtime, await worker.run("go"))
    assert (type(result.error).__name__, paid) == (error, [5] if optional else [])


@jumping_clock
async def test_optional_records_reads_and_waits_keep_their_first_values():
    numbers, seen = iter(range(100)), []

    async def next_number():
        return next(numbers)

    @agent()
    async def worker(ctx):
        hint = ctx.record("it", lambda: next(numbers), optional=True)
        read = await ctx.record_read("it", next_number)
        seen.append([hint, read, *[await ctx.record_wait("it", next_number) for _ in range(2)]])
        await ctx.ask("Go on?")

    async with Runtime() as runtime:
        await runtime.start(worker)
        assert (await approve_and_resume(runtime, await worker.run("go"))).ok
    assert seen == [[0, 1, 2, 3]] * 2


@jumping_clock
async def test_a_run_pauses_during_a_recorded_wait_which_then_begins_again():
    waits = []

    async def wait():
        waits.append(1)
        await anyio.sleep(math.inf if len(waits) == 1 else 1)
        return "arrived"

    async def ask_later(ctx):
        await anyio.sleep(1)
        return bool(await ctx.ask("Go on?"))

    @agent()
    async def worker(ctx):
        return await ctx.gather(lambda ctx: ctx.record_wait("parcel", wait), ask_later)

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await approve_and_resume(runtime, await worker.run("go"))
    assert (result.output, len(waits)) == (["arrived", True], 2)


@jumping_clock
async def test_a_recorded_read_is_repeated_after_a_conflict_and_an_outage_leaves_the_run_open():
    store, reads = Unsteady(MemoryStore()), []
    await store.commit([Put("stock/tea", 3)])

    async def read():
        reads.append(1)
        if len(reads) == 1:
            raise Conflict("stock/tea")
        return (await store.get("stock/tea")).value

    @agent()
    async def worker(ctx):
        try:
            return await ctx.record_read("stock", read)
        except Exception:
            return "the agent saw the error"

    async with Runtime(store=store) as runtime:
        await runtime.start(worker)
        store.fail("get", "stock/")
        stopped = await worker.run("go")
        assert isinstance(stopped.error, StoreError)
        assert ((await runtime.resume(stopped.run_id)).output, len(reads)) == (3, 3)


@jumping_clock
@pytest.mark.parametrize("watcher_raises", [False, True])
async def test_interrupted_work_is_skipped_on_replay_and_still_counted(watcher_raises):
    (pay, paid), begun, seen = bank(), [], []

    async def work(ctx):
        begun.append(1)
        ctx.charge(tokens=7)
        await ctx.call_tool(pay, {"cents": 1})
        await anyio.sleep(10)
        await ctx.call_tool(pay, {"cents": 2})

    async def watcher():
        await anyio.sleep(1)
        if watcher_raises:
            raise LookupError("withdrawn")
        return LookupError("withdrawn")

    @agent()
    async def worker(ctx):
        try:
            await ctx.interruptible("job", work, watcher=watcher)
        except LookupError as error:
            seen.append((str(error), ctx.usage.total_tokens, len(ctx.calls)))
        await ctx.ask("Go on?")
        await ctx.call_tool(pay, {"cents": 3})

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await approve_and_resume(runtime, await worker.run("go"))
    assert (result.error, paid, begun, seen) == (None, [1, 3], [1], [("withdrawn", 7, 1)] * 2)
    assert (result.usage.total_tokens, len(result.calls)) == (7, 2)


@jumping_clock
@pytest.mark.parametrize("interrupted", [False, True])
async def test_interruptible_work_can_pause_and_be_interrupted_on_its_replay(interrupted):
    (pay, paid), attempts = bank(), []

    async def work(ctx):
        await ctx.call_tool(pay, {"cents": 1})
        await anyio.sleep(1)
        await ctx.call_tool(pay, {"cents": 2})
        await ctx.ask("Go on?")
        return "finished"

    async def watcher():
        await anyio.sleep(0.5 if interrupted and len(attempts) == 2 else math.inf)
        return LookupError("withdrawn")

    @agent()
    async def worker(ctx):
        attempts.append(1)
        try:
            outcome = await ctx.interruptible("job", work, watcher=watcher)
        except LookupError as error:
            outcome = str(error)
        await ctx.ask("Report it?")
        return outcome

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await approve_and_resume(runtime, await worker.run("go"))
        result = await approve_and_resume(runtime, result)
    assert result.output == ("withdrawn" if interrupted else "finished")
    assert (paid, len(result.calls)) == ([1, 2], 2)


@jumping_clock
@pytest.mark.parametrize("quiet", [False, True])
async def test_on_text_gets_each_streamed_piece_and_nothing_on_replay(quiet):
    model, pieces = FunctionModel(lambda request: "one two"), []

    @agent()
    async def worker(ctx):
        answer = await ctx.call_model(model, ASK, quiet=quiet, on_text=pieces.append)
        await ctx.ask("Go on?")
        return answer.text

    async with Runtime() as runtime:
        await runtime.start(worker)
        async with worker.stream("go", run_id="run") as stream:
            events = [event async for event in stream]
        await runtime.approve(events[-1].result.pending[0].id)
        async with runtime.stream("run") as stream:
            events += [event async for event in stream]
    assert (pieces, events[-1].result.output) == (["one ", "two"], "one two")
    assert [event.text for event in events if event.type == "text"] == ([] if quiet else pieces)


@jumping_clock
@pytest.mark.parametrize("operation", ["step", "record", "record_read", "record_wait"])
async def test_a_value_that_cannot_be_stored_raises_again_on_replay(operation):
    values, caught = [object(), 1], []

    @agent()
    async def worker(ctx):
        try:
            await use(ctx, operation, lambda: values.pop(0))
        except DataError:
            caught.append(1)
        await ctx.ask("Go on?")

    async with Runtime() as runtime:
        await runtime.start(worker)
        result = await approve_and_resume(runtime, await worker.run("go"))
    assert (result.error, caught, values) == (None, [1, 1], [1])
