"""A support chat with triage, a handoff, a redacting guard, an attached bill and a refund.

python examples/support.py                       with scripted models, so it needs no API key
python examples/support.py --model ollama:qwen3  with a real one
"""

import argparse
import re
import tempfile
from dataclasses import replace

import anyio

from agentkit import Context, File, ModelChoice, ModelRequest, Runtime, Task, ToolCall, tool
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent

CARD_NUMBER = re.compile(r"\b\d(?:[ -]?\d){12,18}\b")
BILL = File.from_bytes(
    b"order,item,cents\nA7,lamp,4200\nA7,lamp,4200\n", "text/csv", name="bill.csv"
)


def redact(task: Task, ctx: Context) -> Task:
    return replace(task, prompt=CARD_NUMBER.sub("[card]", task.prompt))


@tool(approval=True)
async def refund(order: str, cents: int) -> str:
    """Refund a part of an order."""
    return f"Refunded {cents} cents for order {order}."


def build_team(model: ModelChoice | None) -> LoopAgent:
    billing = LoopAgent(
        "billing",
        description="Answers questions about bills, and makes refunds.",
        instructions="Check the customer's bill. Refund anything that was charged twice.",
        model=model or FunctionModel(scripted_billing),
        tools=[refund],
        builtins=False,
        timeout=600,
    )
    return LoopAgent(
        "triage",
        instructions="Answer general questions. Transfer anything about money to billing.",
        model=model or FunctionModel(scripted_triage),
        handoffs=[billing],
        input_guard=redact,
        builtins=False,
        timeout=600,
    )


async def ask(runtime: Runtime, triage: LoopAgent, task: Task) -> None:
    """Submit a turn and show its events, as a web server would for a browser."""
    print(f"\ncustomer: {task.prompt}")
    handle = await runtime.submit(
        triage, task, user_id="sam", session_id="chat", record_events=True, auto_resume=True
    )
    last_seen = 0
    while True:
        async with runtime.watch(handle.run_id, after=last_seen) as events:
            async for event in events:
                last_seen = event.id or last_seen
                if event.type == "decision":
                    print(f"  ({event.agent} hands the conversation to {event.choice})")
                elif event.type == "result":
                    print(f"{event.result.agent}: {event.result.unwrap()}")
                    return
                elif event.type == "paused":
                    break  # The customer closes the page while the refund waits for a manager.
        for item in await runtime.pending(run_id=handle.run_id):
            print(f"  (a manager approves {item.tool} {item.arguments})")
            await runtime.approve(item.id, by="the duty manager")


async def main(model: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(store=f"sqlite:///{folder}/agents.db") as runtime:
            await runtime.start(triage := build_team(model))
            complaint = "My card 4111 1111 1111 1111 was charged twice."
            await ask(runtime, triage, Task(complaint, files=[BILL]))
            await ask(runtime, triage, Task("When will I get the money?"))
            await ask(runtime, triage, Task("Are you open on Sundays?"))
            messages = await triage.sessions.messages("chat", user_id="sam")
            print(f"\nThe session begins with: {messages[0].text}")


def scripted_triage(request: ModelRequest) -> str | ToolCall:
    if "open" in request.messages[-1].text:
        return "Yes, from ten to four."
    return ToolCall("transfer", "transfer_to_billing")


def scripted_billing(request: ModelRequest) -> str | ToolCall:
    last = request.messages[-1]
    if last.role == "tool":
        return f"The lamp is on your bill twice. {last.text}"
    if "twice" in last.text:
        return ToolCall("refund", "refund", '{"order": "A7", "cents": 4200}')
    if "money" in last.text:
        return "Within three days."
    return ToolCall("transfer", "transfer_to_triage")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A support chat.")
    parser.add_argument("--model", help="such as ollama:qwen3")
    anyio.run(main, parser.parse_args().model)
