"""Input past each limit of the agent designs and of Workers KV. See `test_limits.py`."""

import json
import os
import shutil

import pytest

from agentkit import (
    Capability,
    DataError,
    DepthExceeded,
    MemoryStore,
    Put,
    Runtime,
    StoreError,
    ToolCall,
    ToolError,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Board, Orchestrator, Sandbox
from agentkit_cloudflare import KVStore
from agentkit_contractnet import Coordinator
from agentkit_loop import LoopAgent, Memory, SkillError, StepLimitReached, load_skills, parse_skill
from tests.cloudflare.server import KV, TOKEN
from tests.limits.inputs import DEEP_TEXT, MIB, nested, sparse_file
from tests.support import agent

limit = pytest.mark.limit
SKILL = "---\nname: refunds\ndescription: How to refund.\n{}---\nCheck the order.\n"


@tool
async def keep(value: object) -> object:
    """Return a value."""
    return value


@limit("A JSON value")
async def test_arguments_that_a_model_nests_too_deeply():
    model = ScriptedModel([ToolCall("1", "keep", f'{{"value": {DEEP_TEXT}}}'), "Sorry."])
    assert (await LoopAgent("helper", model=model, tools=[keep]).run("go")).ok
    assert "200 levels" in model.requests[1].messages[-1].content


@limit("The steps of a turn")
async def test_a_model_that_never_answers():
    def reply(request):
        number = str(len(request.messages))
        return ToolCall(number, "keep", json.dumps({"value": number}))

    with pytest.raises(StepLimitReached, match="8"):
        (await LoopAgent("helper", model=FunctionModel(reply), tools=[keep]).run("go")).unwrap()


@limit("A fact in memory")
async def test_a_fact():
    memory = Memory(MemoryStore())
    with pytest.raises(DataError, match="120 characters"):
        await memory.update({"k" * 121: "value"}, user_id="sam")
    with pytest.raises(DataError, match="10,000 characters"):
        await memory.update({"key": "v" * 10_001}, user_id="sam")


@limit("A skill's files")
async def test_a_skill(tmp_path):
    (folder := tmp_path / "refunds").mkdir()
    sparse_file(folder / "SKILL.md")
    with pytest.raises(SkillError, match="1,048,576"):
        load_skills(tmp_path)
    with pytest.raises(SkillError, match="32,000"):
        parse_skill(SKILL.format(f"notes: {'x' * 32_000}\n"))

    (folder / "SKILL.md").write_text(SKILL.format(""))
    sparse_file(folder / "log.txt")
    load = ToolCall("1", "load_skill", '{"name": "refunds"}')
    read = ToolCall("2", "read_skill_file", '{"skill": "refunds", "path": "log.txt"}')
    model = ScriptedModel([load, read, "It is too large."])
    assert (await LoopAgent("helper", model=model, skills=tmp_path).run("go")).ok
    assert "1,048,576" in model.requests[2].messages[-1].content


@limit("A belief")
async def test_a_belief():
    beliefs = BDIAgent("robot").beliefs
    with pytest.raises(UsageError, match="256"):
        await beliefs.set("k" * 257, 1)
    with pytest.raises(DataError, match=r"4 MiB|4,194,304"):
        await beliefs.set("map", "x" * 4 * MIB)
    with pytest.raises(DataError, match="200 levels"):
        await beliefs.set("map", nested(100_000))


@limit("Sub-goals")
async def test_a_plan_that_calls_itself():
    robot = BDIAgent("robot", timeout=None)
    robot.plan("search")(lambda it: it.achieve("search"))
    with pytest.raises(DepthExceeded, match="128"):
        (await robot.run("search")).unwrap()


@limit("BDI handlers that keep waking each other")
async def test_a_handler_that_wakes_itself(caplog, monkeypatch):
    # A handler that takes its time is not counted, so a busy machine would get further.
    monkeypatch.setattr("agentkit_bdi._cascade.FORGIVEN_AFTER", 1000)
    robot = BDIAgent("robot")

    @robot.on_belief("n")
    async def count(it):
        await it.beliefs.set("n", it.change.value + 1)

    async with Runtime() as runtime:
        await runtime.start(robot)
        await robot.beliefs.set("n", 0)
        await runtime.idle()
    assert 1000 <= robot.beliefs["n"] < 1005 and "count" in caplog.text


@limit("The id of a streamed task")
def test_the_id_of_a_streamed_task():
    with pytest.raises(UsageError, match="256"):
        Coordinator("pool", tasks={"i" * 257: "a parcel"})


@limit("An entry on a board")
async def test_a_board_entry():
    with pytest.raises(DataError, match="4 MiB"):
        (await agent()(lambda ctx: Board(ctx).post("x" * 4 * MIB)).run("go")).unwrap()
    with pytest.raises(UsageError, match="100 characters"):
        (await agent()(lambda ctx: Board(ctx).post("x", kind="k" * 101)).run("go")).unwrap()


@limit("An orchestrator's note")
async def test_a_note():
    with pytest.raises(DataError, match="4,000"):
        await Orchestrator("desk", embedder="lexical").experience().note("x" * 4001)


@limit("An orchestrator's plan")
async def test_a_plan_with_too_many_sub_tasks():
    steps = [{"id": str(n), "prompt": "track my parcel", "needs": []} for n in range(9)]
    planner = ScriptedModel([json.dumps({"subtasks": steps})] * 2)
    desk = Orchestrator("desk", embedder="lexical", model=planner)
    tracking = Capability("tracking", description="Track a parcel", examples=["track my parcel"])
    desk.add(agent(capabilities=[tracking])(lambda: "on its way"))
    assert "plan does not fit its schema" in str(
        (await desk.run("Compose a sonnet about autumn.")).error
    )


@limit("What a sandbox reads")
async def test_a_sandboxed_file(tmp_path):
    with pytest.raises(ToolError, match="2 MiB"):
        await Sandbox(read=[tmp_path]).read_file(str(sparse_file(tmp_path / "log.txt")))


@limit("What a sandbox reads")
async def test_the_output_of_an_isolated_process():
    if not shutil.which("bwrap"):
        (pytest.fail if os.environ.get("AGENTKIT_NO_SKIPS") == "1" else pytest.skip)("No bwrap.")

    def flood() -> str:
        return "x" * 3 * 2**20

    @agent()
    async def caller(ctx):
        with pytest.raises(ToolError):
            await ctx.call_tool(Sandbox(isolation="process").wrap(flood))
        return (await Board(ctx).read(kind="error"))[-1].content["error"]

    assert "2 MiB" in (await caller.run("go")).unwrap()


@limit("A key and a value in Workers KV", "Calls to Workers KV")
async def test_workers_kv():
    with KV() as server:
        store = KVStore("acc", "ns", base_url=server.url, api_token=TOKEN, max_calls=20)
        with pytest.raises(DataError, match="512"):
            await store.commit([Put("k" * 513, 1)])
        with pytest.raises(DataError, match="25 MiB"):
            await store.commit([Put("key", "x" * 25 * MIB)])
        with pytest.raises(StoreError, match="20 times"):
            for _ in range(21):
                await store.get("key")
        await store.aclose()
