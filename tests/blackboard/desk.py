"""A small shop's agents, for the orchestrator's tests."""

import json
import re

from agentkit import Capability, FunctionAgent, ToolCall, ToolError, tool
from agentkit.testing import FunctionModel
from agentkit_blackboard import LexicalEmbedder, Orchestrator
from agentkit_loop import LoopAgent

REFUND = Capability(
    "refund",
    description="Refund an order",
    examples=["refund order A7", "refund my order", "please refund the order", "I want a refund"],
)
TRACK = Capability(
    "track",
    description="Track a parcel",
    examples=["where is my parcel", "track my parcel", "track parcel P1", "has my parcel shipped"],
)
OFF_TOPIC = "which fern likes shade?"


def billing(function=lambda prompt: "refunded", *, name="billing", **options):
    options.setdefault("capabilities", [REFUND])
    return FunctionAgent(function, name=name, **options)


def shipping(function=lambda prompt: "on its way", **options):
    return FunctionAgent(function, name="shipping", capabilities=[TRACK], **options)


def clerk(model, **options):
    """The billing agent, as a model in a loop."""
    model = model if hasattr(model, "complete") else FunctionModel(model)
    return LoopAgent("billing", model=model, capabilities=[REFUND], builtins=False, **options)


def desk_of(*agents, **options):
    options.setdefault("embedder", LexicalEmbedder())
    return Orchestrator("desk", agents=agents, **options)


def call(name, **arguments):
    return ToolCall("", name, json.dumps(arguments))


def this_turn(request):
    """The user's latest words, and the results of tools since."""
    start = max(n for n, message in enumerate(request.messages) if message.role == "user")
    results = [message.text for message in request.messages[start:] if message.role == "tool"]
    return request.messages[start].text, results


async def entries(desk, result, **filters):
    return await desk.board(result.session_id).read(**filters)


class Shop:
    """Three tools, and a model that refunds an order with them in four calls."""

    def __init__(self, **refund_options):
        self.totals = {f"{letter}{n}": 100 * n + 5 for letter in "AB" for n in range(1, 60)}
        self.status, self.refunds, self.mails = {}, [], []
        self.outages = self.model_calls = 0

        @tool(idempotent=True)
        async def look_up(order: str) -> dict:
            status = self.status.get(order, "delivered")
            return {"cents": self.totals[order], "status": status, "email": f"{order}@shop.test"}

        @tool(**refund_options)
        async def refund(order: str, cents: int, currency: str) -> str:
            self.refunds.append((order, cents))
            return f"receipt R{len(self.refunds)}"

        async def mail(to: str, text: str) -> str:
            if self.outages:
                self.outages -= 1
                raise ToolError("The mail server is down.")
            self.mails.append((to, text))
            return "sent"

        self.tools = [look_up, refund, mail]
        self.agent = clerk(self.think, tools=self.tools)

    def think(self, request):
        self.model_calls += 1
        prompt, results = this_turn(request)
        order = re.search(r"[A-Z]\d+", prompt)[0]
        if not results:
            return call("look_up", order=order)
        found = json.loads(results[0])
        if found["status"] != "delivered":
            return f"{order} cannot be refunded."
        if len(results) == 1:
            return call("refund", order=order, cents=found["cents"], currency="usd")
        if results[-1] != "sent":
            return call("mail", to=found["email"], text=f"We refunded {order}.")
        return f"Refunded {found['cents']} cents for {order}."
