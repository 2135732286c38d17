"""Agents and helpers that the console's tests share."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from agentkit import Capability, FunctionAgent, ToolCall, ToolError, tool
from agentkit.testing import ScriptedModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent, Skill

MARKUP = '<img src=x onerror="document.title=1"></script><b>bold</b>'


class Address(BaseModel):
    city: Annotated[str, Field(min_length=1)]
    floor: int | None = None


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def submit(client, agent, task="go", **options):
    """Begin a run for the operator's tenant, and wait until it ends or pauses."""
    options = {"tenant_id": "acme", "record_events": True, "auto_resume": True} | options
    return await (await client.runtime.submit(agent, task, **options)).result()


def calling(called, arguments, name="clerk", **options):
    """An agent that makes one tool call."""

    async def work(prompt, ctx):
        return await ctx.call_tool(called.name, arguments)

    return FunctionAgent(work, name=name, tools=[called], **options)


def refunder(**arguments):
    """An agent whose call needs approval. Its `calls` has the arguments that the tool got."""
    calls = []

    @tool(approval=lambda arguments, ctx: "It is a large refund.")
    async def refund(
        cents: Annotated[int, Field(gt=0)],
        account: int = 1,
        form: Literal["card", "credit"] = "card",
        urgent: bool = False,
        note: str | None = None,
        items: list[str] | None = None,
        address: Address | None = None,
        extra: dict[str, int] | None = None,
    ) -> str:
        """Give money back."""
        given = {"cents": cents, "account": account, "form": form, "urgent": urgent, "note": note}
        calls.append(given | {"items": items, "address": address, "extra": extra})
        return f"refunded {cents}"

    agent = calling(refund, {"cents": 500} | arguments)
    agent.calls = calls
    return agent


def waiter(name="waiter"):
    async def wait(prompt, ctx):
        return await ctx.wait_for_signal("delivered")

    return FunctionAgent(wait, name=name)


def flaky():
    """An agent whose tool fails the first time."""
    tries = []

    @tool
    async def ship() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise ToolError("The depot is closed.")
        return "shipped"

    return calling(ship, {}, name="shipper")


def all_designs():
    """An orchestrator, and then the agents below it."""
    refunds = BDIAgent("refunds", beliefs={"limit": 50, "motto": MARKUP})

    @refunds.plan("refund", description="Refund an order", examples=["refund my order"])
    async def by_card(it):
        await it.ctx.confirm("Refund it?")
        return "refunded"

    def courier(name, price):
        delivery = Capability("delivery", examples=["collect my parcel"])
        inner = FunctionAgent(lambda prompt: f"{name} comes", name=name, capabilities=[delivery])
        return Worker(inner, net="couriers", bid=lambda task: price)

    accounts = LoopAgent(
        "accounts",
        model=ScriptedModel([ToolCall("1", "load_skill", '{"name": "passwords"}'), "Reset it."]),
        skills=[Skill("passwords", "How to sign in again.", "Send the link.")],
        capabilities=[Capability("account", examples=["I forgot my password"])],
    )
    agents = [refunds, Coordinator("couriers"), accounts]
    desk = Orchestrator("desk", agents=agents, embedder="lexical")
    return [desk, *agents, courier("bike", 4), courier("van", 11)]
