"""Agents for the tests of the server."""

import anyio

from agentkit import FunctionAgent, ModelResponse, ToolCall, tool
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent


def echo():
    return FunctionAgent(lambda prompt: prompt.upper(), name="echo")


def waiter():
    async def wait(task, ctx):
        return await ctx.wait_for_signal("go")

    return FunctionAgent(wait, name="waiter")


def calls_then_reports(*calls):
    """A model that makes these calls, and then answers with their outputs."""

    def reply(request):
        last = max(i for i, message in enumerate(request.messages) if message.role == "user")
        outputs = [str(each.content) for each in request.messages[last:] if each.role == "tool"]
        return " ".join(outputs) or ModelResponse(tool_calls=list(calls))

    return FunctionModel(reply)


def clerk(*more_calls):
    """Asks for approval of a refund. `agent.refunds` lists those that were made."""
    refunds = []

    @tool(approval=True)
    async def refund(cents: int) -> str:
        refunds.append(cents)
        return f"Refunded {cents}."

    model = calls_then_reports(ToolCall("r1", "refund", '{"cents": 5}'), *more_calls)
    agent = LoopAgent("clerk", model=model, tools=[refund])
    agent.refunds = refunds
    return agent


def asker():
    """Asks its own user for a colour."""

    @tool(external=True)
    async def ask_colour() -> str: ...

    async def ask(task, ctx):
        return f"You chose {await ctx.call_tool('ask_colour')}."

    return FunctionAgent(ask, name="asker", tools=[ask_colour])


def historian():
    """Answers with everything that its model was sent."""
    model = FunctionModel(lambda request: "|".join(str(m.content) for m in request.messages))
    return LoopAgent("historian", model=model)


class HaltingModel:
    """Streams half of its answer, and the rest once `proceed` is set."""

    name = "halting"

    def __init__(self):
        self.proceed = anyio.Event()

    async def complete(self, request):
        raise AssertionError("A served run streams its model's answers.")

    async def stream(self, request, on_text):
        on_text("The first half, ")
        await self.proceed.wait()
        on_text("and the second.")
        return ModelResponse("The first half, and the second.")
