"""How the arguments of a call reach the function."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, Field, SecretBytes, SecretStr

from agentkit import (
    Context,
    InvalidArguments,
    Policy,
    PolicyDenied,
    Rejected,
    Tool,
    UsageError,
    tool,
)
from agentkit.testing import open_context
from tests.support import bank


class Filter(BaseModel):
    kind: Literal["filter"] = "filter"
    tags: list[str] = ["all"]
    note: str = ""
    inner: "Filter | None" = None


class Other(BaseModel):
    kind: Literal["other"]
    tags: str


async def test_null_means_the_default_unless_the_type_allows_none():
    @tool
    async def page(query: str, size: int = 20, after: int | None = 5, where: Filter | None = None):
        return [size, after, where and where.tags]

    arguments = {"query": "", "size": None, "after": None, "where": {"tags": None}}
    async with open_context() as ctx:
        assert await ctx.call_tool(page, arguments) == [20, None, ["all"]]
        assert ctx.calls[0].arguments == arguments
        with pytest.raises(InvalidArguments, match="query"):
            await ctx.call_tool(page, {"query": None})


async def test_a_list_or_an_object_in_a_string_is_decoded_at_any_depth():
    @tool
    async def find(where: list[Filter | Other], groups: dict[str, list[int]]):
        return [where[0].inner.tags, where[0].note, where[1].tags, groups]

    where = ['{"inner": {"tags": "[\\"a\\"]"}, "note": "[1]"}', '{"kind": "other", "tags": "[2]"}']
    output = await find.invoke({"where": where, "groups": {"x": "[3]"}}, None)
    assert output == [["a"], "[1]", "[2]", {"x": [3]}]


async def test_a_schema_tool_gets_the_same_corrections():
    inner = {"type": "object", "properties": {"ids": {"type": "array"}}}
    schema = {"type": "object", "properties": {"size": {"type": "integer"}, "where": inner}}
    echo = Tool("echo", parameters=schema, handler=lambda arguments: arguments)
    output = await echo.invoke({"size": None, "where": {"ids": "[1]"}}, None)
    assert output == {"where": {"ids": [1]}}


async def test_arguments_that_are_valid_as_they_are_stay_unchanged():
    @tool
    async def page(size: Annotated[int, BeforeValidator(lambda size: size or 0)] = 20):
        return size

    assert await page.invoke({"size": None}, None) == 0


async def test_policy_sees_what_was_decoded():
    @tool
    async def fetch(where: Filter):
        return where.tags

    escaped = r'["\u0068ttps\u003a\u002f\u002fblocked\u002eexample"]'
    async with open_context(policy=Policy(forbidden_domains=["blocked.example"])) as ctx:
        with pytest.raises(PolicyDenied):
            await ctx.call_tool(fetch, {"where": {"tags": escaped}})


@dataclass
class Login:
    password: SecretStr


@pytest.mark.parametrize(
    "secret", [SecretStr("made-up"), [SecretBytes(b"made-up")], Login(SecretStr("made-up"))]
)
async def test_a_secret_argument_is_refused_and_never_becomes_asterisks(secret):
    got = []
    async with open_context(tools=[tool(lambda value: got.append(value), name="login")]) as ctx:
        with pytest.raises(InvalidArguments, match="Secret.*get_secret_value"):
            await ctx.call_tool("login", {"value": secret})
        await ctx.call_tool("login", {"value": "**********"})
    assert got == ["**********"]


async def test_a_secret_parameter_gets_the_real_value_of_a_string():
    @tool
    async def login(password: SecretStr):
        return password.get_secret_value()

    assert await login.invoke({"password": "made-up"}, None) == "made-up"


async def test_a_typed_call_is_the_same_call_as_call_tool():
    @tool
    def convert(amount: Decimal, ctx: Context, to: Annotated[str, Field(alias="To")]) -> Decimal:
        return amount * ctx.deps

    async with open_context(deps=2) as ctx:
        outputs = [
            await ctx.call_tool(convert, {"amount": Decimal(3), "To": "EUR"}),
            await convert.call(ctx, amount=Decimal(3), to="EUR"),
            await convert.call(ctx, Decimal(3), ctx=ctx, to="EUR"),
            await convert.call(ctx, Decimal(3), ctx, "EUR"),
        ]
        assert outputs == [Decimal(6)] * 4
        assert [call.arguments for call in ctx.calls] == [{"amount": "3", "To": "EUR"}] * 4


async def test_a_typed_call_passes_the_guards_and_reports_misuse():
    pay, paid = bank(approval=True)
    async with open_context() as ctx:
        with pytest.raises(Rejected):
            await pay.call(ctx, cents=1)
        for args, kwargs in [((1, 2), {}), ((1,), {"cents": 1}), ((), {"cnts": 1})]:
            with pytest.raises(InvalidArguments):
                await pay.call(ctx, *args, **kwargs)
        with pytest.raises(UsageError, match=r"pay.call\(ctx"):
            await pay.call(1)
    assert paid == []


async def test_a_tool_that_is_made_from_a_schema_takes_no_argument_by_position():
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}}
    pay = Tool(name="pay", description="Pay.", parameters=schema, handler=lambda given: given)
    async with open_context() as ctx:
        with pytest.raises(InvalidArguments, match="pass its arguments by name"):
            await pay.call(ctx, 5)
        assert await pay.call(ctx, cents=5) == {"cents": 5}


async def test_a_schema_that_refers_to_itself_endlessly_refuses_the_call():
    schema = {
        "type": "object",
        "properties": {"cents": {"$ref": "#/$defs/loop"}},
        "$defs": {"loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}},
    }
    pay = Tool(name="pay", description="Pay.", parameters=schema, handler=pytest.fail)
    async with open_context() as ctx:
        with pytest.raises(InvalidArguments, match="nested too deeply"):
            await ctx.call_tool(pay, {"cents": "5"})
