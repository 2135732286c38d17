"""A shop whose runs are in every state that release 0.1 could leave them in.

Release 0.1 ran `fill` to write `shop1.db`, and the keys with the prefix `shop` in `release1.rdb`.
Those files are never written again, so this module uses only what 0.1 offered.
"""

from contextlib import asynccontextmanager, suppress

from agentkit import Context, FunctionAgent, Policy, Runtime, StoreError, ToolError, tool
from tests.support import ASK, metered

FINISHED = 220  # With the other runs, that is three commits of the upgrade.
OWNERS = [{"tenant_id": "acme", "user_id": "ana"}, {"tenant_id": "zeta", "user_id": "bo"}]
OPEN = ["waiting", "approved", "expiring", "interrupted", "parent"]


@asynccontextmanager
async def shop(store, *, filling=False, **options):
    """Yield the open runtime, its agent, and the prompts that have been paid for."""
    model, paid = metered(100), []

    @tool(approval=True)
    async def pay(order: str) -> str:
        paid.append(order)
        return f"paid {order}"

    async def sell(prompt: str, ctx: Context) -> str:
        await ctx.call_model(model, ASK)
        if prompt == "failed":
            raise ToolError("out of stock")
        if prompt == "interrupted" and filling:
            await ctx.suspend(StoreError("The disk is full."))
        if prompt == "parent":
            return (await ctx.delegate(ctx.runtime.remote("seller"), "child")).unwrap()
        if prompt in ("finished", "interrupted"):
            return "sold"
        return await ctx.call_tool(pay, {"order": prompt})

    async with Runtime(store=store, **options) as runtime:
        await runtime.start(seller := FunctionAgent(sell, name="seller"))
        yield runtime, seller, paid


async def fill(store):
    async with shop(store, filling=True) as (runtime, seller, _):
        for number in range(FINISHED):
            await seller.run("finished", run_id=f"order-{number}", **OWNERS[number % 2])
        for name in ("failed", "cancelled", *OPEN):
            policy = Policy(approval_timeout=5) if name == "expiring" else None
            with suppress(StoreError):
                await seller.run(name, run_id=name, policy=policy, **OWNERS[0])
        await runtime.cancel("cancelled")
        [item] = await runtime.pending(run_id="approved")
        await runtime.approve(item.id, by="sam")
