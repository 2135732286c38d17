"""How a tool's output is stored and returned."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel, Field, SecretStr

from agentkit import Runtime, ToolCall, ToolError, tool
from agentkit.testing import ScriptedModel, open_context
from agentkit_loop import LoopAgent
from tests.support import agent

JPEG = b"\xff\xd8\xff"


class Scan(BaseModel):
    image: bytes
    name: str = Field(alias="Name")


@dataclass
class Score:
    value: int


class Account(BaseModel):
    password: SecretStr


async def returned(output):
    async with open_context() as ctx:
        return await ctx.call_tool(tool(lambda: output, name="t"))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"total": np.int64(3), "ok": np.bool_(True)}, {"total": 3, "ok": True}),
        ([np.float32(0.5), np.longdouble(2), np.eye(2)], [0.5, 2.0, [[1, 0], [0, 1]]]),
        ({np.int64(1): Score(np.int8(2))}, {"1": {"value": 2}}),
        (np.datetime64("2026-01-05T00:00:00.000000001"), "2026-01-05T00:00:00.000000001"),
        (JPEG, JPEG),
        ({"files": (JPEG, b"text")}, {"files": [JPEG, "text"]}),
        ({"$agentkit.bytes": 1}, {"$agentkit.bytes": 1}),
        ("caf\udce9.txt", r"caf\udce9.txt"),
        ({"\ud83d": ["é\ud83d"]}, {r"\ud83d": [r"é\ud83d"]}),
        ([Path("caf\udce9")], [r"caf\udce9"]),
        ("**********", "**********"),
    ],
    ids=range(11),
)
async def test_output_with_numpy_values_bytes_or_lone_surrogates_is_kept(output, expected):
    assert await returned(output) == expected


async def test_an_iterator_loses_no_item():
    assert await returned(map(np.int64, [1, 2])) == [1, 2]


async def test_binary_output_keeps_its_type_in_a_replay(tmp_path):
    scans, seen = [], []

    @tool
    def scan() -> Scan:
        scans.append(1)
        return Scan(image=JPEG, Name="a")

    @agent()
    async def worker(ctx):
        seen.append(await scan.call(ctx))
        await ctx.ask("Go on?")

    async with Runtime(store=f"sqlite:///{tmp_path}/runs.db") as runtime:
        await runtime.start(worker)
        paused = await worker.run("go")
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).ok
    assert (scans, seen) == ([1], [Scan(image=JPEG, Name="a")] * 2)


async def test_a_model_is_shown_binary_output():
    model = ScriptedModel([ToolCall("1", "scan"), "done"])
    result = await LoopAgent("a", model=model, tools=[tool(lambda: JPEG, name="scan")]).run("go")
    assert (result.output, model.requests[1].messages[-1].text) == ("done", repr(JPEG))


@pytest.mark.parametrize(
    "output", [SecretStr("made-up"), {"users": [Account(password="made-up")], "n": np.int8(1)}]
)
async def test_a_secret_in_the_output_is_an_error_that_does_not_show_it(output):
    with pytest.raises(ToolError, match="SecretStr.*get_secret_value") as caught:
        await returned(output)
    assert "made-up" not in str(caught.value)


@pytest.mark.parametrize("value", [object(), map(np.int64, [1, 2])], ids=["object", "iterator"])
async def test_other_output_is_an_error_that_says_what_to_return(value):
    with pytest.raises(ToolError, match="value of type .* Return a string"):
        await returned({"rows": [value]})


async def test_output_that_contains_itself_is_an_error():
    (loop := []).append(loop)
    with pytest.raises(ToolError, match="cannot be stored"):
        await returned(loop)
