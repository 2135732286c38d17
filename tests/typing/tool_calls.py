"""Typed calls of tools. Strict mypy reports an unused `type: ignore`, so each marks a refusal."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, assert_type

import anyio

from agentkit import Context, Tool, ToolRegistry, tool
from agentkit.testing import open_context


@tool
async def pay(cents: int, note: str = "") -> str:
    return f"paid {cents}"


@tool(idempotent=True)
def halve(amount: Decimal) -> Decimal:
    return amount / 2


@tool(untrusted=True)
async def price(ctx: Context[int], hours: int) -> int:
    return hours * ctx.deps


@tool
def rate(ctx: Context[int]) -> int:
    return ctx.deps


@tool
async def context_last(hours: int, ctx: Context[int]) -> int:
    return hours * ctx.deps


@tool
def echo(value: Any, times: int) -> list[Any]:
    return [value] * times


tools = [pay, halve, price, rate]
annotated: list[Tool] = tools
registry = ToolRegistry(tools)
function: Callable[..., Any] = pay
raw = Tool("raw", handler=lambda arguments: arguments)


@registry.add
def ping() -> bool:
    return True


async def accepted(ctx: Context[int]) -> None:
    assert assert_type(await pay.call(ctx, cents=5, note="lunch"), str) == "paid 5"
    assert assert_type(await halve.call(ctx, Decimal(3)), Decimal) == Decimal("1.5")
    assert assert_type(await price.call(ctx, hours=2), int) == 100
    assert assert_type(await rate.call(ctx), int) == 50
    assert assert_type(await context_last.call(ctx, hours=2, ctx=ctx), int) == 100
    assert assert_type(await echo.call(ctx, value="a", times=2), list[Any]) == ["a", "a"]
    assert assert_type(await ping.call(ctx), bool)
    assert assert_type(await pay.replace(name="send").call(ctx, 1), str) == "paid 1"
    assert assert_type(await tool(pay, timeout=5).call(ctx, 1), str) == "paid 1"
    assert assert_type(await registry["pay"].call(ctx, cents=1), Any) == "paid 1"
    assert assert_type(await raw.call(ctx, anything=1), Any) == {"anything": 1}


async def refused(ctx: Context[int], other: Context[str]) -> None:
    await pay.call(ctx, amunt=1)  # type: ignore[call-overload]
    await pay.call(ctx, cents="1")  # type: ignore[call-overload]
    await pay.call(ctx)  # type: ignore[call-overload]
    await pay.call(cents=1)  # type: ignore[call-overload]
    await halve.call(ctx, amount=1.5)  # type: ignore[arg-type]
    await price.call(ctx, hours="2")  # type: ignore[call-overload]
    await price.call(other, hours=2)  # type: ignore[arg-type]
    await context_last.call(ctx, hour=2, ctx=ctx)  # type: ignore[call-overload]
    (await pay.call(ctx, cents=1)).bit_length()  # type: ignore[attr-defined]


async def main() -> None:
    async with open_context(deps=50) as ctx:
        await accepted(ctx)


anyio.run(main)
