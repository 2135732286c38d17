import contextvars
import functools
import threading
from datetime import date
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from agentkit import (
    Context,
    FunctionAgent,
    InvalidArguments,
    NotFound,
    OutcomeUnknown,
    Tool,
    ToolCrashed,
    ToolError,
    ToolRegistry,
    UnknownTool,
    UsageError,
    tool,
)
from tests.support import agent, bank, jumping_clock


class Address(BaseModel):
    title: str
    city: str


class Node(BaseModel):
    children: list["Node"] = []


async def call(function, arguments=None, name=None):
    """The result of a run that makes one call."""
    [made] = ToolRegistry([function])

    @agent(tools=[made])
    async def worker(ctx):
        return await ctx.call_tool(name or made.name, arguments)

    return await worker.run("go")


def test_the_schema_comes_from_the_signature_and_the_docstring():
    @tool
    def ship(
        to: Address,
        weight: int | None,
        ctx: Context,
        speed: Literal["slow", "fast"] | None = None,
        boxes: Annotated[int, Field(ge=1)] = 1,
    ):
        """Ship a parcel.

        Args:
            to: Where it goes.
            boxes: How many.
        """

    assert ship.description == "Ship a parcel."
    assert ship.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["to", "weight"],
        "properties": {
            "to": {
                "type": "object",
                "description": "Where it goes.",
                "properties": {"title": {"type": "string"}, "city": {"type": "string"}},
                "required": ["title", "city"],
            },
            "weight": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            "speed": {
                "anyOf": [{"enum": ["slow", "fast"], "type": "string"}, {"type": "null"}],
                "default": None,
            },
            "boxes": {"type": "integer", "minimum": 1, "default": 1, "description": "How many."},
        },
    }


async def test_a_recursive_model_keeps_its_ref():
    def depth(tree: Node) -> int:
        return 1 + max((depth(child) for child in tree.children), default=0)

    assert tool(depth).parameters["$defs"]["Node"]["properties"]["children"]["items"] == {
        "$ref": "#/$defs/Node"
    }
    assert (await call(depth, {"tree": {"children": [{"children": [{}]}]}})).output == 3


async def test_a_string_is_decoded_only_where_a_list_or_an_object_is_wanted():
    async def count(bins: list[int], note: str, to: Address | None = None):
        return [bins, note, to.city]

    arguments = {"bins": "[4,9]", "note": "[4,9]", "to": '{"title": "", "city": "Oslo"}'}
    assert (await call(count, arguments)).output == [[4, 9], "[4,9]", "Oslo"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "cents: Field required"),
        ({"cents": "many"}, "cents"),
        ({"cents": 1, "to": 2}, "to: Extra"),
        ('{"cents": ', "not valid JSON"),
        ("[1]", "JSON object"),
        ("[" * 5000, "200 levels"),
    ],
    ids=range(6),
)
async def test_bad_arguments_never_reach_the_tool(arguments, words):
    pay, paid = bank()
    result = await call(pay, arguments)
    assert (type(result.error), paid, result.tools_used) == (InvalidArguments, [], [])
    assert words in result.error.safe_message


@pytest.mark.parametrize("arguments", [None, "", "null", {}])
async def test_no_arguments_can_be_spelled_any_way(arguments):
    assert (await call(tool(lambda: "pong", name="ping"), arguments)).output == "pong"


async def test_an_unknown_tool_suggests_the_nearest():
    error = (await call(bank()[0], name="pya")).error
    assert type(error) is UnknownTool
    assert str(error) == "Tool 'pya' is not registered on agent 'worker'. Did you mean 'pay'?"


async def test_a_tool_can_be_a_schema_and_a_handler():
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = Tool(
        "weather", parameters=schema, handler=lambda args, ctx: [args["city"], ctx.agent.name]
    )
    assert (await call(weather, {"city": "Oslo"})).output == ["Oslo", "worker"]
    assert "$.city" in str((await call(weather, {"city": 3})).error)
    with pytest.raises(UsageError, match="JSON Schema"):
        Tool("bad", parameters={"type": 3}, handler=print)


async def test_a_remote_ref_is_never_fetched():
    remote = Tool(
        "t", parameters={"$ref": "https://schemas.example/a.json"}, handler=lambda args: 1
    )
    assert "not inside the schema" in str((await call(remote)).error)


def test_a_schema_past_the_limits_is_refused():
    deep = functools.reduce(lambda inner, _: {"items": inner}, range(100), {})
    for schema in (deep, {"description": "x" * 2**21}):
        with pytest.raises(UsageError, match="limit"):
            Tool("t", parameters=schema, handler=lambda args: 1)


async def test_a_model_is_told_a_tool_errors_text_and_only_the_type_of_another(caplog):
    def refuse():
        raise ToolError("No such order.")

    def crash():
        raise OSError("password=hunter2")

    assert (await call(refuse)).error.safe_message == "No such order."
    error = (await call(crash)).error
    assert (type(error), type(error.__cause__)) == (ToolCrashed, OSError)
    assert error.safe_message == "Tool 'crash' raised OSError"
    assert "hunter2" in caplog.text


async def test_sync_tools_overlap_in_threads_with_their_context_variables():
    barrier, variable = threading.Barrier(3, timeout=20), contextvars.ContextVar("variable")

    def meet() -> str:
        barrier.wait()
        return variable.get()

    @agent(tools=[meet])
    async def worker(ctx):
        variable.set("carried")
        return await ctx.gather(*[lambda slot: slot.call_tool("meet")] * 3)

    assert (await worker.run("go")).output == ["carried"] * 3


@jumping_clock
@pytest.mark.parametrize(("idempotent", "error"), [(False, OutcomeUnknown), (True, ToolError)])
async def test_a_tool_that_times_out_has_an_unknown_outcome(idempotent, error):
    @tool(timeout=2, idempotent=idempotent)
    async def hang():
        await anyio.sleep_forever()

    result = await call(hang)
    assert (type(result.error), result.calls[0].in_doubt) == (error, not idempotent)


async def test_an_output_that_cannot_be_stored_is_a_clear_error():
    result = await call(tool(lambda: object(), name="odd"))
    assert "Tool 'odd' ran, but its output is lost" in str(result.error)
    assert result.tools_used == ["odd"]


async def test_partials_methods_and_postponed_annotations_work():
    class Local(BaseModel):
        day: date

    class Calendar:
        async def weekday(self, when: "Local", offset: int) -> int:
            return when.day.weekday() + offset

    made = tool(functools.partial(Calendar().weekday, offset=1))
    assert (made.name, (await call(made, {"when": {"day": "2026-01-05"}})).output) == ("weekday", 1)


def test_a_registry_holds_tools_and_their_metadata():
    registry = ToolRegistry([tool(lambda: 1, name="one", metadata={"team": "ops"})])
    assert (registry["one"].metadata, registry["one"](), "one" in registry) == (
        {"team": "ops"},
        1,
        True,
    )
    with pytest.raises(UsageError, match="Two tools"):
        registry.add(tool(lambda: 2, name="one"))
    registry.remove("one")
    with pytest.raises(NotFound):
        registry["one"]


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda: 1, {}),
        (lambda *args: 1, {"name": "t"}),
        (lambda: 1, {"name": "t", "aproval": True}),
    ],
)
def test_a_tool_that_cannot_work_is_refused_when_it_is_made(function, options):
    with pytest.raises(UsageError):
        tool(function, **options)


@pytest.mark.parametrize(
    "arguments",
    [
        {"a": 1},
        {"a": "7", "b": 2, "c": "x", "d": "true"},
        {"a": 1.5, "c": 3},
        {"z": 1},
        {"a": None},
    ],
)
async def test_plain_parameters_behave_as_they_do_beside_a_rich_one(arguments):
    async def plain(a: int, b: float = 0.5, c: str = "", d: bool = False):
        """Scalars.

        Args:
            a: The first.
        """
        return repr([a, b, c, d])

    async def rich(a: int, b: float = 0.5, c: str = "", d: bool = False, e: list[int] = ()):
        return await plain(a, b, c, d)

    rich.__doc__ = plain.__doc__
    simple, general = tool(plain, name="t"), tool(rich, name="t")
    del general.parameters["properties"]["e"]
    assert simple.parameters == general.parameters

    async def outcome(made):
        try:
            return await made.invoke(arguments, None)
        except InvalidArguments as error:
            return str(error)

    assert await outcome(simple) == await outcome(general)


def test_the_usual_mistakes_in_a_list_of_tools_get_advice():
    def echo(prompt: str):
        return prompt

    with pytest.raises(UsageError, match=r"For a single tool, write \[tool\]"):
        FunctionAgent(echo, tools=echo)
    with pytest.raises(UsageError, match=r"pass agent\.as_tool\(\)"):
        FunctionAgent(echo, tools=[FunctionAgent(echo)])
