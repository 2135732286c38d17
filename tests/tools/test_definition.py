"""What a model is told about a function, and which functions cannot be tools."""

import functools
import json
import runpy
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import anyio
import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from agentkit import Context, InvalidArguments, OutcomeUnknown, Tool, UsageError, tool
from agentkit.testing import open_context
from tests.support import jumping_clock


def invoices(month: str, account: str, token: str, link: socket.socket | None = None) -> str:
    """List invoices.

    Args:
        month: Its name.
        token: The hidden token.
    """
    return f"{account} {month}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def bind(function):
    return functools.partial(function, account="mine", token="made-up", link=object())


@pytest.mark.parametrize(
    "function",
    [
        bind(invoices),
        bind(logged(invoices)),
        functools.update_wrapper(bind(invoices), invoices),
        functools.partial(functools.update_wrapper(bind(invoices), invoices)),
    ],
    ids=["plain", "decorated", "wrapped", "nested"],
)
async def test_the_bound_arguments_of_a_partial_are_hidden_and_fixed(function):
    made = tool(function)
    assert (made.name, made.description) == ("invoices", "List invoices.")
    assert made.parameters["properties"] == {
        "month": {"type": "string", "description": "Its name."}
    }
    async with open_context() as ctx:
        assert await ctx.call_tool(made, {"month": "May"}) == "mine May"
        with pytest.raises(InvalidArguments, match="account"):
            await ctx.call_tool(made, {"month": "May", "account": "theirs"})


async def test_arguments_that_are_bound_by_position_or_to_a_handler_are_hidden():
    def greet(word: str, name: str):
        return f"{word} {name}"

    wrapped = tool(functools.update_wrapper(functools.partial(greet, "hi"), greet))
    assert list(wrapped.parameters["properties"]) == ["name"]
    handler = functools.partial(lambda arguments, token: token, token="made-up")
    assert await Tool("t", handler=handler).invoke({}, None) == "made-up"


def test_strings_in_annotated_are_descriptions_at_every_depth():
    class Model(BaseModel):
        depth: Annotated[int, "In metres"] = Field(alias="Depth")

    @dataclass
    class Data:
        mass: Annotated[int, "In grams"]

    class Typed(TypedDict):
        time: Annotated[int, "In hours"]

    def heat(
        degrees: Annotated[int, "In Kelvin"],
        limit: Annotated[int, "At most"] | None,
        a: Model,
        b: list[Data],
        c: Typed,
    ):
        """Heat it.

        Args:
            degrees: The target.
        """

    found = tool(heat).parameters["properties"]
    assert found["degrees"] == {"type": "integer", "description": "In Kelvin\nThe target."}
    assert found["limit"]["description"] == "At most"
    assert found["a"]["properties"]["Depth"]["description"] == "In metres"
    assert found["b"]["items"]["properties"]["mass"]["description"] == "In grams"
    assert found["c"]["properties"]["time"]["description"] == "In hours"


@pytest.mark.parametrize(
    ("parameters", "rest"),
    [
        (
            "Args:\n    account: Its\n        number.\n\n",
            "Returns:\n    Cents.\n\nNote:\n    Not closed ones.\n\nLimits:\n    Ten a day.",
        ),
        (
            "Parameters\n----------\naccount : str\n    Its\n    number.\n\n",
            "Returns\n-------\nint\n    Cents.\n\nNotes\n-----\nNot closed ones.",
        ),
        (
            ":param account: Its\n    number.\n:type account: str\n",
            ":returns: Cents.\n\n.. note:: Not closed ones.",
        ),
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_a_model_sees_every_section_of_a_docstring_once(parameters, rest):
    def balance(account: str) -> int: ...

    balance.__doc__ = f"Read a balance.\n\n{parameters}{rest}"
    made = tool(balance)
    assert made.spec.description == f"Read a balance.\n\n{rest}"
    assert made.parameters["properties"]["account"]["description"] == "Its\nnumber."


def rows():
    yield 1


async def async_rows():
    yield 1


class Shop:
    def __call__(self):
        yield 1

    def refund(self, order: str): ...


def takes_a_socket(name: list[str], link: socket.socket): ...


def takes_an_unknown_type(order: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (rows, "generator.*list"),
        (async_rows, "generator.*list"),
        (functools.partial(async_rows), "generator.*list"),
        (Shop(), "generator.*list"),
        (Shop.refund, "method of an instance"),
        (takes_a_socket, "'link'.*functools.partial"),
        (takes_an_unknown_type, "'order'.*'Missing'.*import"),
        (lambda **options: 1, r"\*\*options.*Declare each"),
        (lambda a, /: 1, "'a' is positional-only.*Remove"),
        (dict, "Wrap it in a function"),
        ("refund", r"@tool\(name="),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_with_advice(function, advice):
    with pytest.raises(UsageError, match=advice):
        tool(function, name="t")


@pytest.mark.parametrize(
    "handler", [lambda: 1, lambda a, b, c: 1, lambda arguments: (yield), "refund"]
)
def test_a_handler_that_cannot_be_called_is_refused(handler):
    with pytest.raises(UsageError, match="'t'"):
        Tool("t", handler=handler)


DEFERRED = """
from typing import TYPE_CHECKING

from agentkit import FunctionAgent, Tool, tool

if TYPE_CHECKING:
    import datetime as dt
    from decimal import Decimal

    from agentkit import Context
    from not_installed import Deps, Report

@tool
def double(amount: Decimal, days: list[dt.date], ctx: Context[Deps]) -> Decimal:
    return amount * 2 * days[0].day * ctx.deps

@tool
def report(ctx: Context | None = None) -> Report:
    return ctx.deps

def handle(arguments: Report, ctx: Context):
    return ctx.deps

def answer(prompt: str, ctx: Context) -> Report:
    return prompt

def unusable(deps: Deps): ...

raw, agent = Tool("raw", handler=handle), FunctionAgent(answer)
"""
HEADERS = ["from __future__ import annotations"] + [""] * (sys.version_info >= (3, 14))


@pytest.mark.parametrize("header", HEADERS)
async def test_an_annotation_may_be_imported_under_type_checking(header, tmp_path):
    (tmp_path / "app.py").write_text(header + DEFERRED)
    app = runpy.run_path(str(tmp_path / "app.py"))
    async with open_context(deps=3) as ctx:
        arguments = {"amount": "0.10", "days": ["2026-01-01"]}
        assert await ctx.call_tool(app["double"], arguments) == Decimal("0.60")
        assert await ctx.call_tool(app["report"]) == await ctx.call_tool(app["raw"]) == 3
    assert (await app["agent"].run("hi")).output == "hi"
    with pytest.raises(UsageError, match="'deps'.*not_installed"):
        tool(app["unusable"])


async def test_every_context_parameter_is_injected():
    def same(a: Context, b: Annotated[Context, "The run"]):
        return a is b

    assert "run" not in json.dumps(tool(same).parameters)
    async with open_context(tools=[same]) as ctx:
        assert await ctx.call_tool("same") is True


@jumping_clock
async def test_a_timeout_may_be_a_timedelta():
    slow = tool(anyio.sleep_forever, timeout=timedelta(minutes=2))
    assert (slow.timeout, slow.replace(timeout=timedelta(seconds=1)).timeout) == (120, 1)
    async with open_context() as ctx:
        with pytest.raises(OutcomeUnknown, match="120 s"):
            await ctx.call_tool(slow)
    with pytest.raises(UsageError, match="timedelta.*'2m'"):
        slow.replace(timeout="2m")


def test_a_tool_cannot_have_its_own_name_as_an_alias():
    with pytest.raises(UsageError, match="its own name among its aliases"):
        tool(lambda: None, name="pay", aliases=["charge", "pay"])


def test_a_model_that_refers_to_a_local_class_by_name_keeps_its_schema():
    class Line(BaseModel):
        cents: int

    class Order(BaseModel):
        line: "Line"

    def place(order: Order) -> None: ...

    assert '"cents"' in json.dumps(tool(place).parameters)


def test_an_annotation_whose_evaluation_raises_a_name_error_is_refused():
    def lookup():
        raise NameError("The registry has no such type.")

    def place(order: "lookup()") -> None: ...

    with pytest.raises(UsageError, match="The registry has no such type"):
        tool(place)
