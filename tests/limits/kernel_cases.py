"""Input past each limit of the kernel. `test_limits.py` runs these under caps."""

import threading

import pytest

from agentkit import (
    DataError,
    DepthExceeded,
    File,
    Image,
    InvalidArguments,
    InvalidOutput,
    MailboxFull,
    MemoryBus,
    Message,
    Queue,
    RateLimit,
    Runtime,
    Task,
    Tool,
    ToolError,
    UsageError,
    tool,
)
from agentkit.plugin import from_json, schema_errors
from tests.limits.inputs import DEEP_TEXT, MIB, doubling_schema, nested, sparse_file
from tests.support import agent

limit = pytest.mark.limit


@tool
async def keep(value: object) -> None:
    """Take any value."""


async def as_task_data(value):
    Task("go", data={"value": value})


async def as_argument(value):
    caller = agent(tools=[keep])(lambda ctx: ctx.call_tool("keep", {"value": value}))
    (await caller.run("go")).unwrap()


async def as_tool_output(value):
    give = tool(lambda: value, name="give")
    (await agent()(lambda ctx: ctx.call_tool(give)).run("go")).unwrap()


async def as_agent_output(value):
    (await agent()(lambda: value).run("go")).unwrap()


async def as_step(value):
    (await agent()(lambda ctx: ctx.step("make", lambda: value)).run("go")).unwrap()


async def as_message(value):
    Message.from_json(Message("inform", content=value).to_json())


@limit("A JSON value")
@pytest.mark.parametrize(
    "use", [as_task_data, as_argument, as_tool_output, as_agent_output, as_step, as_message]
)
@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: "x" * (16 * MIB + 1), "16,777,216"),
        (lambda: nested(202), "200 levels"),
        (lambda: nested(100_000), "200 levels"),
    ],
    ids=["large", "deep", "very deep"],
)
async def test_a_json_value(use, make, complaint):
    with pytest.raises((DataError, InvalidArguments, InvalidOutput, ToolError), match=complaint):
        await use(make())


@limit("A JSON value")
@pytest.mark.parametrize(
    ("make", "complaint"),
    [(lambda: DEEP_TEXT, "200 levels"), (lambda: "[" + "[]," * 20 * MIB + "0]", "16,777,216")],
    ids=["deep", "large"],
)
def test_json_text(make, complaint):
    with pytest.raises(DataError, match=complaint):
        from_json(make())


@limit("A JSON Schema")
def test_a_schema():
    with pytest.raises(UsageError, match="1 MiB"):
        Task("go", output_schema={"allOf": [{}] * MIB})
    with pytest.raises(UsageError, match="limit is 64"):
        Task("go", output_schema={"const": nested(64)})


def nested_unevaluated():
    schema = {}
    for _ in range(30):
        schema = {"allOf": [schema], "unevaluatedProperties": False}
    return schema


@limit("Checking data against a JSON Schema")
@pytest.mark.parametrize("make", [doubling_schema, nested_unevaluated])
def test_a_small_schema_that_takes_for_ever_to_check(make):
    [problem] = schema_errors(make(), {})
    assert "too many steps" in problem


def test_a_long_check_of_much_data_is_not_cut_short():
    schema = {"items": {"anyOf": [{"const": n} for n in range(100)]}}
    [problem] = schema_errors(schema, [*[99] * 200, 100])
    assert problem.startswith("$[200]")


@limit("A file, or an image that a tool returns")
async def test_a_file(tmp_path):
    with pytest.raises(DataError, match="10 MiB"):
        File.from_path(sparse_file(tmp_path / "scan.pdf"))
    with pytest.raises(DataError, match="10 MiB"):
        File.from_bytes(bytes(10 * MIB + 1), "application/pdf")
    with pytest.raises(UsageError, match="255 characters"):
        File.from_bytes(b"", "application/pdf", name="n" * 256)
    with pytest.raises((DataError, ToolError), match="10 MiB"):
        await as_tool_output(Image.from_bytes(bytes(10 * MIB + 3), "image/png"))


@limit("Signals")
async def test_signals():
    async with Runtime() as runtime:
        await runtime.start(waiter := agent()(lambda ctx: ctx.wait_for_signal("never")))
        await waiter.run("go", run_id="r")
        with pytest.raises(DataError, match="1,048,576"):
            await runtime.signal("r", "news", "x" * MIB)
        with pytest.raises(DataError, match="200 levels"):
            await runtime.signal("r", "news", nested(100_000))
        for _ in range(1000):
            await runtime.signal("r", "news")
        with pytest.raises(DataError, match="1,000 signals"):
            await runtime.signal("r", "news")


@limit("The journal of a run")
async def test_a_journal_with_too_many_records():
    @agent(timeout=None)
    async def endless(ctx):
        while True:
            ctx.record("n", int)  # This never lets the run be cancelled.

    assert "250,000 records" in str((await endless.run("go")).error)


@limit("The journal of a run")
async def test_a_journal_with_too_many_bytes(tmp_path):
    @agent(timeout=None)
    async def endless(ctx):
        while True:
            await ctx.step("page", lambda: "x" * 4 * MIB)

    async with Runtime(store=f"sqlite:///{tmp_path}/runs.db?synchronous=normal") as runtime:
        await runtime.start(endless)
        assert "256 MiB" in str((await endless.run("go")).error)


@limit("Delegation and handoffs")
async def test_agents_that_delegate_in_a_cycle():
    @agent(timeout=None)
    async def again(ctx):
        return (await ctx.delegate(again, "go")).unwrap()

    with pytest.raises(DepthExceeded, match="32"):
        (await again.run("go")).unwrap()


@limit("Delegation and handoffs")
async def test_agents_that_keep_handing_back():
    specialist = agent("specialist")(lambda ctx: ctx.hand_back())

    @agent(timeout=None)
    async def reception(task, ctx):
        while True:
            await ctx.hand_off(specialist, task)

    with pytest.raises(DepthExceeded, match="5 times"):
        (await reception.run("go")).unwrap()


@limit("An id of a run, user, tenant or session")
@pytest.mark.parametrize("option", ["run_id", "user_id", "tenant_id", "session_id"])
async def test_an_id(option):
    with pytest.raises(UsageError, match="512"):
        await agent()(lambda: None).run("go", **{option: "x" * 513})


@limit("The name of an agent, queue, rate limit, schedule or signal")
async def test_a_name():
    name = "n" * 201
    for create in (
        lambda: agent(name)(lambda: None),
        lambda: Queue(name, concurrency=1),
        lambda: RateLimit(name, calls=1, per=1),
    ):
        with pytest.raises(UsageError, match="200"):
            create()
    async with Runtime() as runtime:
        await runtime.start(waiter := agent()(lambda ctx: ctx.wait_for_signal("never")))
        await waiter.run("go", run_id="r")
        with pytest.raises(UsageError, match="200"):
            await runtime.schedule(name, waiter, "go", every=60)
        with pytest.raises(UsageError, match="200"):
            await runtime.signal("r", name)


@limit("A tool's name")
def test_a_tool_name():
    with pytest.raises(UsageError, match="64"):
        Tool("n" * 65, handler=lambda arguments: None, parameters={"type": "object"})


@limit("A mailbox")
async def test_a_mailbox_that_nobody_reads():
    bus = MemoryBus(patience=0.01)
    async with bus.mailbox("idle"):
        for _ in range(1024):
            await bus.send("idle", Message("inform"))
        with pytest.raises(MailboxFull):
            await bus.send("idle", Message("inform"))


@limit("Threads of one synchronous tool that outlive their calls")
async def test_a_tool_that_never_returns():
    release = threading.Event()

    @tool(timeout=0.01, idempotent=True)
    def hang() -> None:
        release.wait()

    caller = agent()(lambda ctx: ctx.call_tool(hang))
    usual_size = threading.stack_size(MIB)  # A thread's whole stack counts towards the cap.
    try:
        while "was not run" not in str(error := (await caller.run("go")).error):
            pass
    finally:
        threading.stack_size(usual_size)
        release.set()
    assert "64 earlier calls" in str(error)
