import functools
from decimal import Decimal
from unittest.mock import Mock

import pytest

from agentkit import Context, FunctionAgent, Retry, Tool, ToolCrashed, UsageError, tool
from agentkit.testing import open_context, override
from tests.support import bank


async def pay(amount: Decimal, ctx: Context, account: str, currency: str = "EUR") -> Decimal:
    raise AssertionError("The real tool ran.")


PAY = tool(functools.partial(pay, account="mine"))


async def call_with(fake, real=PAY, **arguments):
    with override(tools={"pay": fake}):
        async with open_context(deps="db") as ctx:
            return await ctx.call_tool(real, {"amount": "1.10", **arguments})


async def test_a_fake_gets_what_the_real_tool_would():
    got = []
    await call_with(lambda amount, ctx, account, currency: got.extend([amount, ctx.deps, account]))
    assert got == [Decimal("1.10"), "db", "mine"]
    await call_with(mock := Mock(return_value=None))
    mock.assert_called_once_with(amount=Decimal("1.10"), currency="EUR")


@pytest.mark.parametrize("wrap", [lambda fake: fake, lambda fake: tool(fake, name="fake")])
async def test_a_fake_may_leave_out_only_the_parameters_that_the_call_does_not_use(wrap):
    fake = wrap(lambda amount: amount * 2)
    assert await call_with(fake) == Decimal("2.20")
    with pytest.raises(ToolCrashed, match="currency"):
        await call_with(fake, currency="NOK")


async def test_a_schema_tool_can_be_faked_and_can_be_a_fake():
    def typed(amount: Decimal, run: Context):
        return [amount.is_finite(), run.deps]

    schema_tool = Tool("pay", handler=lambda arguments: arguments["amount"] + "0")
    assert await call_with(typed, real=schema_tool) == [True, "db"]
    assert await call_with(lambda **given: given, real=schema_tool) == {"amount": "1.10"}
    assert str(await call_with(schema_tool)) == "1.100"


async def test_an_override_that_matches_no_tool_warns():
    with pytest.warns(UserWarning) as caught, override(tools={"pya": print, "refund": print}):
        async with open_context(tools=[bank()[0], tool(lambda: 1, name="refund")]) as ctx:
            await ctx.call_tool("pay", {"cents": 1})
    [warning] = [each for each in caught if each.category is UserWarning]
    assert "'pya' was not used" in str(warning.message)
    assert "Did you mean 'pay'?" in str(warning.message)
    assert warning.filename == __file__


def test_a_fake_must_be_callable():
    with pytest.raises(UsageError, match="'pay'.*'paid'"):
        override(tools={"pay": "paid"})


async def test_a_fake_is_retried_and_runs_once_as_the_real_tool_would():
    real, _ = bank(retry=Retry(on=ConnectionError, delay=0), once=True)
    fake = Mock(side_effect=[ConnectionError, "paid"])
    with override(tools={"pay": fake}):
        async with open_context() as ctx:
            outputs = [await ctx.call_tool(real, {"cents": 5}) for _ in range(2)]
    assert (outputs, fake.call_count) == (["paid", "paid"], 2)


@pytest.mark.parametrize("has_undo", [False, True])
async def test_a_fake_is_undone_only_by_an_undo_of_its_own(has_undo):
    undone = []
    real, _ = bank(undo=lambda arguments, output, ctx: undone.append("real"))
    own_undo = (lambda arguments, output, ctx: undone.append("fake")) if has_undo else None

    async def order(ctx):
        await ctx.call_tool(real, {"cents": 5})
        raise ValueError

    with override(tools={"pay": bank(undo=own_undo)[0]}):
        await FunctionAgent(order, tools=[real], undo_on_failure=True).run("go")
    assert undone == ["fake"] * has_undo


async def test_a_fake_may_have_an_annotation_that_cannot_be_resolved():
    async def fake(amount: "Money"):  # noqa: F821
        return amount * 2

    assert await call_with(fake) == Decimal("2.20")
