"""How a tool's output is stored and returned."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pytest
from pydantic import BaseModel, Field, SecretStr, field_serializer

from agentkit import Runtime, Task, ToolCall, ToolError, tool
from agentkit.plugin import describe_output_type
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


async def test_an_output_whose_serializer_raises_is_reported_as_lost():
    class Receipt(BaseModel):
        cents: int

        @field_serializer("cents")
        def format_cents(self, cents):
            raise KeyError("currency")

    with pytest.raises(ToolError, match=r"ran, but its output is lost.*currency"):
        await returned(Receipt(cents=5))


async def test_bytes_that_do_not_fit_the_declared_type_are_returned_as_they_are():
    def scan() -> Score:
        return {"image": JPEG}

    async with open_context() as ctx:
        assert await ctx.call_tool(tool(scan)) == {"image": JPEG}


async def test_an_output_type_need_not_be_hashable():
    task = Task("count", output_type=Annotated[int, {"unit": "cents"}])
    assert (await agent()(lambda: "5").run(task)).output == 5


def test_a_return_type_that_cannot_be_resolved_has_no_description():
    def scan() -> "Missing": ...  # noqa: F821

    assert describe_output_type(scan) is None


@pytest.mark.skipif(sys.version_info < (3, 12), reason="The type statement needs Python 3.12.")
def test_an_alias_of_a_missing_type_is_described_as_any():
    exec("type Rows = Missing", names := {})
    rows = names["Rows"]
    lazy, plain = (agent()(lambda: None) for _ in range(2))
    lazy.output_type, plain.output_type = list[rows], list[Any]
    assert describe_output_type(lazy) == describe_output_type(plain)
