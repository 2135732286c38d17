"""The rows of `scale.py` for waits, recovery, recorded events, conversations and reactions."""

from datetime import timedelta
from functools import partial

import anyio

from agentkit import (
    File,
    FunctionAgent,
    ModelResponse,
    Queue,
    Task,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from agentkit.testing import FakeClock, FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_loop import LoopAgent

HOUR = 3600


async def double(number: int) -> int:
    return 2 * number


async def call_in_turn(ctx, count):
    for number in range(count):
        await ctx.call_tool("double", {"number": number})


async def started(runtime, function, **options):
    options = {"name": "clerk", "tools": [double], "timeout": None} | options
    await runtime.start(agent := FunctionAgent(function, **options))
    return agent


def in_parallel(ctx, branch, count):
    return ctx.gather(*(partial(branch, number) for number in range(count)), limit=count)


# Waits


async def timers_in_one_run(runtime, count):
    async def nap(number, ctx):
        await ctx.sleep(due)
        return number

    async def work(ctx):
        return sum(await in_parallel(ctx, nap, count))

    agent = await started(runtime, work)
    with FakeClock() as clock:
        due = clock.now() + timedelta(hours=1)
        paused = await agent.run("go")
        assert len(paused.waiting_for) == count
        await clock.advance(HOUR)
        assert (await runtime.wait(paused.run_id)).output == sum(range(count))


async def pauses_of_one_run(runtime, count):
    async def work(ctx):
        for _ in range(count):
            await ctx.sleep(HOUR)
        return "done"

    agent = await started(runtime, work)
    with FakeClock() as clock:
        paused = await agent.run("go")
        for _ in range(count):
            await clock.advance(HOUR + 1)
        assert (await runtime.wait(paused.run_id)).output == "done"


async def buffered_signals(runtime, count):
    async def work(ctx):
        await ctx.confirm("Begin?")
        return sum([await ctx.wait_for_signal("number") for _ in range(count)])

    paused = await (await started(runtime, work)).run("go")
    for number in range(count):
        await runtime.signal(paused.run_id, "number", number, key=str(number))
    await runtime.approve(paused.pending[0].id)
    assert (await runtime.resume(paused.run_id)).output == sum(range(count))


async def signalled_runs(runtime, count):
    async def work(ctx):
        return await ctx.wait_for_signal("number")

    agent = await started(runtime, work)
    run_ids = [(await agent.run("go")).run_id for _ in range(count)]
    for number, run_id in enumerate(run_ids):
        await runtime.signal(run_id, "number", number)
        assert (await runtime.wait(run_id)).output == number


async def external_calls_in_one_run(runtime, count):
    async def call(number, ctx):
        return await ctx.call_tool("double", {"number": number})

    async def work(ctx):
        return sum(await in_parallel(ctx, call, count))

    paused = await (await started(runtime, work, tools=[tool(double, external=True)])).run("go")
    for item in paused.pending:
        await runtime.resolve(item.id, 1)
    assert (await runtime.resume(paused.run_id)).output == count


async def queued_runs(runtime, count):
    async def echo(prompt):
        return prompt

    agent, queue = await started(runtime, echo), Queue("work", concurrency=5, per="tenant_id")
    handles = [
        await runtime.submit(agent, str(n), queue=queue, tenant_id=str(n % 10))
        for n in range(count)
    ]
    assert [(await handle.result()).output for handle in handles] == [*map(str, range(count))]


async def schedules(runtime, count):
    prompts = []

    async def work(prompt):
        prompts.append(prompt)

    agent = await started(runtime, work)
    with FakeClock() as clock:
        for number in range(count):
            await runtime.schedule(f"report{number}", agent, str(number), every=24 * HOUR)
        await clock.advance(24 * HOUR)
    assert len(set(prompts)) == count


# Recovery


async def checked_and_replayed_calls(runtime, count):
    """Half of the calls are made in turn, and half in branches of their own."""

    async def branch(number, ctx):
        await ctx.call_tool("double", {"number": number})

    async def work(ctx):
        await call_in_turn(ctx, count // 2)
        await in_parallel(ctx, branch, count // 2)
        await ctx.confirm("Finish?")

    paused = await (agent := await started(runtime, work)).run("go")
    assert [check.ok for check in await runtime.check_runs(agent)] == [True]
    await runtime.approve(paused.pending[0].id)
    assert len((await runtime.resume(paused.run_id)).calls) == count


async def retried_calls(runtime, count):
    failures = [ToolError("The service is down.")]

    async def finish():
        if failures:
            raise failures.pop()

    async def work(ctx):
        await call_in_turn(ctx, count)
        await ctx.call_tool("finish")

    failed = await (await started(runtime, work, tools=[double, finish])).run("go")
    assert not failed.ok and (await runtime.retry(failed.run_id)).ok


async def undone_calls(runtime, count):
    undone = []

    async def undo(arguments, output, ctx):
        undone.append(arguments["number"])

    async def work(ctx):
        await call_in_turn(ctx, count)
        raise ToolError("The order was withdrawn.")

    tools = [tool(double, undo=undo)]
    await (await started(runtime, work, tools=tools, undo_on_failure=True)).run("go")
    assert undone == [*reversed(range(count))]


async def calls_made_once(runtime, count):
    made = []

    @tool(name="double", once=True)
    async def note(number: int) -> None:
        made.append(number)

    async def work(ctx):
        await call_in_turn(ctx, count)
        await call_in_turn(ctx, count)

    (await (await started(runtime, work, tools=[note])).run("go")).unwrap()
    assert len(made) == count


async def erased_runs(runtime, count):
    async def work(ctx):
        await ctx.confirm("Go on?")

    agent = await started(runtime, work)
    for _ in range(count):
        await agent.run("go", user_id="sam")
    await runtime.erase(user_id="sam")
    assert not await runtime.runs(user_id="sam")


# Recorded events


async def count_results(runtime, run_id):
    async with runtime.watch(run_id, after=0) as events:
        return len([event async for event in events if event.type == "tool_result"])


async def watched_calls(runtime, count):
    async def work(ctx):
        await call_in_turn(ctx, count)

    handle = await runtime.submit(await started(runtime, work), "go", record_events=True)
    assert await count_results(runtime, handle.run_id) == count


async def watched_runs(runtime, count):
    async def work(ctx):
        await anyio.sleep(0.05)
        await call_in_turn(ctx, 1)

    async def submit_and_watch():
        handle = await runtime.submit(agent, "go", record_events=True)
        assert await count_results(runtime, handle.run_id) == 1

    agent = await started(runtime, work)
    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(submit_and_watch)


# Conversations.


def answering(name):
    """Its context window keeps the requests from growing with the session."""
    return LoopAgent(name, model=FunctionModel(lambda _: "done"), context_window=2000)


async def handed_off_turns(runtime, count):
    transfer = FunctionModel(lambda _: ToolCall("1", "transfer_to_billing", "{}"))
    triage = LoopAgent("triage", model=transfer, handoffs=[answering("billing")])
    await runtime.start(triage)
    for number in range(count):
        assert (await triage.run(f"question {number}", session_id="one")).agent == "billing"


async def guarded_steps(runtime, count):
    numbers = iter(range(count))

    def reply(request):
        if (number := next(numbers, None)) is None:
            return ModelResponse("done", usage=Usage(1, 1))
        call = ToolCall(str(number), "double", f'{{"number": {number}}}')
        return ModelResponse(tool_calls=[call], usage=Usage(1, 1))

    agent = LoopAgent(
        "helper",
        model=FunctionModel(reply),
        tools=[double],
        max_steps=count + 1,
        input_guard=lambda task, ctx: task,
        output_guard=lambda output, ctx: output.upper(),
    )
    await runtime.start(agent)
    assert (await agent.run("go")).output == "DONE"


async def files_in_one_task(runtime, count):
    files = [File.from_bytes(b"%10000d" % n, "text/plain", name=f"{n}.txt") for n in range(count)]
    model = FunctionModel(lambda request: str(len(request.messages[-1].content)))
    await runtime.start(agent := LoopAgent("helper", model=model))
    assert (await agent.run(Task("Read these.", files=files))).output == str(count + 1)


async def turns_with_files_and_a_fork(runtime, count):
    await runtime.start(agent := answering("helper"))
    for number in range(count):
        file = File.from_bytes(b"%1000d" % number, "text/plain", name="notes.txt")
        (await agent.run(Task("Read this.", files=[file]), session_id="one")).unwrap()
    fork = await agent.sessions.fork("one", before_turn=count, user_id=None)
    assert (await agent.run("Go on.", session_id=fork)).output == "done"


# Reactions


async def handled_percepts(runtime, count):
    agent, seen = BDIAgent("miner"), []

    @agent.on_belief("gold.*", change="added")
    async def note(it):
        seen.append(it.change.key)

    await runtime.start(agent)
    await agent.beliefs.replace("gold.", {str(number): True for number in range(count)})
    await runtime.idle()
    assert len(seen) == count


async def continued_goals(runtime, count):
    agent = BDIAgent("counter", timeout=None)

    @agent.plan("count")
    async def count_on(it):
        number = it.goal.params.get("number", 0)
        return number if number == count else it.continue_with("count", number=number + 1)

    await runtime.start(agent)
    assert (await agent.run("count")).output == count


async def goals_that_wait_durably(runtime, count):
    agent = BDIAgent("porter")

    @agent.plan("enter")
    async def enter(it):
        door = it.goal.params["door"]
        await it.wait_until(lambda beliefs: beliefs.get(door), durable=True)

    await runtime.start(agent)
    tasks = [Task("enter", data={"door": f"door{number}"}) for number in range(count)]
    paused = [await agent.run(task) for task in tasks]
    for number, result in enumerate(paused):
        assert result.status == "paused"
        await agent.beliefs.set(f"door{number}", True)
        assert (await runtime.wait(result.run_id)).ok


SIZES = {
    timers_in_one_run: 2000,
    pauses_of_one_run: 300,
    buffered_signals: 1000,
    signalled_runs: 5000,
    external_calls_in_one_run: 2000,
    queued_runs: 5000,
    schedules: 1000,
    checked_and_replayed_calls: 10_000,
    retried_calls: 10_000,
    undone_calls: 5000,
    calls_made_once: 5000,
    erased_runs: 5000,
    watched_calls: 10_000,
    watched_runs: 1000,  # The in-memory store keeps no more finished runs than this.
    handed_off_turns: 1000,
    guarded_steps: 2000,
    files_in_one_task: 1000,
    turns_with_files_and_a_fork: 1000,
    handled_percepts: 5000,
    continued_goals: 50_000,
    goals_that_wait_durably: 2000,
}
