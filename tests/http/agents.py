"""Agents for the tests of the server."""

import anyio

from agentkit import Context, FunctionAgent, ModelResponse, ToolCall, ToolError, tool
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


def flaky():
    """Fails the first time that it is given a task."""
    tries = set()

    async def fetch(ctx: Context) -> str:
        if ctx.idempotency_key not in tries:
            tries.add(ctx.idempotency_key)
            raise ToolError("Not now.")
        return "fetched"

    async def work(task, ctx):
        return await ctx.call_tool("fetch")

    return FunctionAgent(work, name="flaky", tools=[fetch])


def shop(wait=None):
    """Makes a charge that can be undone, and waits. `agent.ledger` lists what it has done."""
    ledger = []

    async def refund(arguments, output, ctx):
        ledger.append("refund")

    @tool(undo=refund)
    async def charge() -> None:
        ledger.append("charge")

    async def sell(task, ctx):
        await ctx.call_tool("charge")
        await (wait() if wait else ctx.wait_for_signal("delivered"))

    agent = FunctionAgent(sell, name="shop", tools=[charge], undo_on_failure=True)
    agent.ledger = ledger
    return agent


def reader():
    """Answers with the name, the type and the content of each of its files."""

    async def read(task, ctx):
        return "|".join(
            f"{file.name} {file.media_type} {file.data.decode()}" for file in task.files
        )

    return FunctionAgent(read, name="reader")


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
