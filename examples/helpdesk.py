"""A help desk of all four designs, traced as one run for each request.

An orchestrator routes by meaning to a refund policy written as BDI plans, to couriers who bid,
or to a model with a skill. The first run downloads the embedder, about 90 MB.
With --serve, it shows its runs in the web console instead of printing them.
"""

import argparse
import json
import re
import secrets
import sys
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Literal

import anyio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import Field

from agentkit import (
    AgentkitError,
    Budget,
    Capability,
    Context,
    FunctionAgent,
    ModelResponse,
    NoRoute,
    Price,
    Queue,
    Runtime,
    Task,
    ToolCall,
    ToolError,
    TraceStore,
    Usage,
    configure_tracing,
    format_trace,
    tool,
)
from agentkit.plugin import printable
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent, Intention
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent, Skill

REQUESTS = [
    "The kettle from order A7 arrived broken, can I get my money back?",
    "Please refund order B2, I changed my mind",
    "Can someone collect a heavy parcel from my flat tomorrow?",
    "I can't sign in, I think I forgot my password",
    "Which fern likes shade?",
]
LARGE_REFUNDS = [
    "Please refund my order C9, the espresso machine is damaged",
    "I want my money back for order D4",
]
ORDERS = {
    "A7": {"cents": 3900, "days_ago": 12},
    "B2": {"cents": 8500, "days_ago": 75},
    "C9": {"cents": 24_900, "days_ago": 3},
    "D4": {"cents": 61_250, "days_ago": 44},
}


def refund_policy() -> BDIAgent:
    @tool(idempotent=True)
    async def find_order(number: str) -> dict:
        """Look an order up."""
        if number not in ORDERS:
            raise ToolError(f"There is no order {number}.")
        return {"number": number, **ORDERS[number]}

    def if_large(arguments: dict, ctx: Context) -> str | bool:
        return arguments["cents"] > 10_000 and "A refund of more than 100.00 needs a second look."

    @tool(approval=if_large)
    async def repay(
        order: str,
        cents: Annotated[int, Field(gt=0)],
        form: Literal["a card payment", "store credit"],
    ) -> str:
        """Give money back.

        Args:
            order: The order's number.
            cents: The amount, in cents.
            form: How the customer gets it.
        """
        return f"{cents / 100:.2f} for order {order} comes back to you as {form}."

    agent = BDIAgent("refunds", beliefs={"return_days": 30}, tools=[find_order, repay])

    @agent.plan(
        "refund",
        description="Refund an order or a purchase",
        examples=[
            "I want my money back",
            "please refund my last order",
            "the item is damaged and I would like a refund",
            "I was charged twice for one purchase",
            "how do I return this for a refund",
        ],
    )
    async def by_policy(it: Intention) -> str:
        return await it.achieve("compensate", **await it.achieve("identify"))

    @agent.plan("refund")
    async def ask_back(it: Intention) -> str:
        return "I could not find that order. What is its number?"

    @agent.plan("identify", when=lambda beliefs, goal: re.search(r"\b[A-Z]\d+\b", goal.prompt))
    async def by_number(it: Intention) -> dict:
        number = re.findall(r"\b[A-Z]\d+\b", it.goal.prompt)[0]
        return await it.ctx.call_tool("find_order", {"number": number})

    def repay_as(form: str):
        def step(it: Intention):
            order = {"order": it.goal.params["number"], "cents": it.goal.params["cents"]}
            return it.ctx.call_tool("repay", order | {"form": form})

        return step

    def recent(beliefs, goal) -> bool:
        return goal.params["days_ago"] <= beliefs["return_days"]

    agent.plan("compensate", name="cash", when=recent, steps=[repay_as("a card payment")])
    agent.plan("compensate", name="credit", steps=[repay_as("store credit")])
    return agent


def courier(name: str, price: float, *, carries_heavy: bool) -> Worker:
    async def book(prompt: str) -> str:
        return f"The {name} is booked, for {price:.2f}."

    def bid(task) -> float | None:
        return None if "heavy" in task.prompt.lower() and not carries_heavy else price

    delivery = Capability(
        "delivery",
        description="Send a courier to collect or deliver a parcel",
        examples=[
            "I need a package picked up",
            "send this parcel to my office today",
            "book a courier for tomorrow morning",
            "can you deliver it again, I was not at home",
            "have my order shipped to another address",
        ],
    )
    return Worker(FunctionAgent(book, name=name, capabilities=[delivery]), net="couriers", bid=bid)


def account_helper(model) -> LoopAgent:
    passwords = Skill(
        "passwords",
        "How customers get back into their account.",
        "Tell the customer: choose 'Forgot password' on the sign-in page, and follow the link "
        "that we email. It works for one hour.",
    )
    account = Capability(
        "account",
        description="Help with signing in, passwords and account settings",
        examples=[
            "I forgot my password",
            "I am locked out of my account",
            "how do I change my email address",
            "the login page rejects my details",
            "reset my password please",
        ],
    )
    return LoopAgent(
        "accounts",
        model=model,
        instructions="You help customers with their account. Answer in one sentence.",
        skills=[passwords],
        capabilities=[account],
        max_tokens=100,
        timeout=180,
    )


def scripted(request) -> ModelResponse:
    """Loads the skill, and repeats what it says."""
    usage = Usage(sum(len(str(m.content)) for m in request.messages) // 4, 20, estimated=True)
    if (last := request.messages[-1]).role == "tool":
        advice = re.findall(r"Tell the customer: (.*)", last.content)[0]
        return ModelResponse(f"Please {advice}", usage=usage)
    return ModelResponse(
        tool_calls=[ToolCall("1", "load_skill", '{"name": "passwords"}')], usage=usage
    )


def order_tracker() -> FunctionAgent:
    """Make an agent whose runs wait for days, for a signal and then for a timer."""

    async def follow_order(task: Task, ctx: Context) -> str:
        """Follows an order to the door, and asks for a review a day later."""
        await ctx.wait_for_signal("delivered", timeout=timedelta(days=3))
        await ctx.sleep(timedelta(days=1))
        return "Please tell us how you like your order."

    return FunctionAgent(follow_order, name="tracker")


async def start_desk(runtime: Runtime, options: argparse.Namespace) -> Orchestrator:
    stand_in = FunctionModel(scripted, name="scripted", price=Price(3, 15))  # a made-up price
    fleet = courier("bike", 4.5, carries_heavy=False), courier("van", 11, carries_heavy=True)
    helper = account_helper(runtime.model(options.model or stand_in))
    agents = [refund_policy(), Coordinator("couriers"), helper]
    desk = Orchestrator(
        "desk",
        agents=agents,
        embedder=options.embedder,
        description="Routes each customer's request to the agent that fits.",
    )
    await runtime.start(*agents, *fleet, desk)
    await desk.router.route(REQUESTS[0])  # loads the embedder, which is no part of a run
    return desk


async def serve(options: argparse.Namespace) -> None:
    """Make some finished, failed and waiting runs, and serve the console until Ctrl-C."""
    async with Runtime() as runtime:
        desk, tracker = await start_desk(runtime, options), order_tracker()
        await runtime.start(tracker)
        shipping = Queue("shipping", concurrency=2)
        for order in ("A7", "B2"):
            prompt, run_id = f"Follow order {order}", f"order-{order}"
            await runtime.submit(tracker, prompt, run_id=run_id, queue=shipping, record_events=True)
        await runtime.signal("order-A7", "delivered", {"by": "van"})
        await runtime.schedule("weekly", desk, "Book a courier for the returns", cron="0 9 * * 1")
        for number, request in enumerate(options.requests or REQUESTS + LARGE_REFUNDS, 1):
            handle = await runtime.submit(
                desk, request, user_id=f"customer-{number}", record_events=True, auto_resume=True
            )
            await handle.result()

        token = secrets.token_urlsafe(24)

        def announce(url: str) -> None:
            print(f"Open {url}/console#token={token}\nPress Ctrl-C to stop.", flush=True)

        address = f"127.0.0.1:{options.port}"
        await runtime.serve(
            "http", address=address, agents=[desk], token=token, on_listening=announce
        )


def read_requests(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = list(file)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeError:
        sys.exit(f"Cannot read {path}: it is not UTF-8 text.")
    requests = []
    for number, line in enumerate(lines, 1):
        try:
            match json.loads(line) if line.strip() else None:
                case {"prompt": str(text)} | {"query": str(text)} if text.strip():
                    requests.append(text)
                case _ if line.strip():
                    raise ValueError('it is not an object with a "prompt" or a "query"')
        except ValueError as error:
            print(f"{path}, line {number}, is skipped: {error}", file=sys.stderr)
    return requests or sys.exit(f"{path} holds no request.")


async def main(options: argparse.Namespace) -> bool:
    given = [text for text in options.requests if text.strip()]
    requests = given + (read_requests(options.input) if options.input else []) or REQUESTS
    provider = configure_tracing(service_name="helpdesk") if options.otlp else TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
    if options.traces:
        provider.add_span_processor(TraceStore(options.traces))
    print(f"Model: {options.model or 'a scripted stand-in. Name a real one with --model.'}\n")

    handled, tokens, began = Counter(), 0, time.perf_counter()
    async with Runtime(tracer_provider=provider) as runtime:
        desk = await start_desk(runtime, options)
        for request in requests:
            result = await desk.run(request, budget=Budget(tokens=20_000))
            trace = [
                s
                for s in spans.get_finished_spans()
                if f"{s.context.trace_id:032x}" == result.trace_id
            ]
            spans.clear()
            why = [s.attributes["agentkit.reason"] for s in trace if s.name.startswith("route")]
            unroutable = isinstance(result.error, NoRoute)
            who = "no agent fits" if unroutable else result.agent if result.ok else "failed"
            print(f"> {printable(request)}\n  {who}: {' '.join(why)}")
            if not unroutable:
                print(f"  {printable(str(result.output if result.ok else result.error))}")
                print("\n".join(f"    {line}" for line in format_trace(trace).splitlines()))
            print()
            handled[who] += 1
            tokens += result.usage.total_tokens
    provider.shutdown()
    print(f"{len(requests):,} requests, {tokens:,} tokens, {time.perf_counter() - began:.1f} s")
    for who, count in handled.most_common():
        print(f"{count:7,}  {who}")
    return "failed" not in handled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", nargs="*", help="by default, five of its own")
    parser.add_argument("--input", metavar="FILE", help="JSON Lines, with a prompt or query field")
    parser.add_argument("--model", help="such as ollama:qwen3 or openai:NAME")
    parser.add_argument("--embedder", default="local", help="lexical needs no download")
    parser.add_argument("--traces", metavar="FILE", help="keep the traces, for `agentkit trace`")
    parser.add_argument("--otlp", action="store_true", help="export as the OTEL_* variables say")
    parser.add_argument("--serve", action="store_true", help="show some runs in the web console")
    parser.add_argument("--port", type=int, default=0, help="for --serve; by default, a free one")
    options = parser.parse_args()
    if options.serve and (options.input or options.traces or options.otlp):
        parser.error("--serve cannot be combined with --input, --traces or --otlp")
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.serve:
            with suppress(KeyboardInterrupt):
                anyio.run(serve, options)
        else:
            sys.exit(not anyio.run(main, options))
    except AgentkitError as error:
        sys.exit(str(error))
