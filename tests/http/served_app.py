"""A program for a server that is stopped. Files in the current folder say how far it may go."""

import os
from pathlib import Path

import anyio

from agentkit import ModelResponse, Runtime, ToolCall
from agentkit_http import Caller, create_app
from agentkit_loop import LoopAgent


async def allowed(name):
    while not Path(name).exists():
        await anyio.sleep(0.01)


async def charge() -> str:
    with open("charges", "a") as file:
        file.write("charged\n")
    await allowed("finish-tool")
    return "charged"


class Model:
    name = "halting"

    async def complete(self, request):
        raise AssertionError("A served run streams its model's answers.")

    async def stream(self, request, on_text):
        if request.messages[-1].role == "user":
            return ModelResponse(tool_calls=[ToolCall("1", "charge")])
        on_text("Your card ")
        await allowed("finish-answer")
        on_text("was charged.")
        return ModelResponse("Your card was charged.")


runtime = Runtime(store=os.environ["STORE"], lease=2, grace=float(os.environ.get("GRACE", 0)))
shop = LoopAgent("shop", model=Model(), tools=[charge], timeout=None)


def app():
    return create_app(runtime, agents=[shop], authenticate=lambda request: Caller(operator=True))
