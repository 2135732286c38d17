"""agentkit's side of each benchmark, through the public API and with the default guards on.

The imports are local, so that `cold` measures only what a loop agent needs.
"""

import os
from contextlib import asynccontextmanager
from functools import partial

from tests.benchmarks import workloads


def new_agent(model=None, delay=0):
    from agentkit import ModelResponse, ToolCall, Usage
    from agentkit_loop import LoopAgent

    class CountingModel:
        async def complete(self, request):
            if (call := await workloads.next_call(request.messages[-1].content, delay)) is None:
                return ModelResponse(workloads.ANSWER, usage=Usage(1, 1))
            calls = [ToolCall(call.id, call.name, call.arguments)]
            return ModelResponse(tool_calls=calls, usage=Usage(1, 1))

    model = model or CountingModel()
    return LoopAgent("counter", model=model, tools=[workloads.subtract], max_steps=1000)


def runner(agent):
    async def run(prompt, session_id=None):
        return (await agent.run(prompt, session_id=session_id)).unwrap()

    return run


async def loop():
    return await workloads.tool_loop(runner(new_agent()))


async def traced():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class Counting(SpanExporter):
        spans = 0

        def export(self, spans):
            self.spans += len(spans)
            return SpanExportResult.SUCCESS

    provider, exporter = TracerProvider(), Counting()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=10_000))
    trace.set_tracer_provider(provider)
    figures = await loop()
    provider.force_flush()
    assert exporter.spans == 4 * workloads.calls_made(workloads.LOOP_BATCH)
    return figures


async def steps():
    run, figures = runner(new_agent()), {}
    for count in 10, 200:
        work = partial(workloads.count_down, run, count)
        seconds = await workloads.cpu_seconds(work, batch_size=200 // count)
        figures[f"cpu_us_{count}"] = 1e6 * seconds / count
    return figures


async def concurrent():
    return await workloads.concurrent_runs(runner(new_agent(delay=workloads.MODEL_DELAY)))


async def http():
    from agentkit_models import OpenAICompatible

    model = OpenAICompatible("counting", base_url=os.environ["MODEL_URL"], api_key="none")
    return await workloads.concurrent_runs(runner(new_agent(model)))


async def cold():
    """There is no figure here, because `compare` times the whole process."""
    new_agent()
    return {}


async def durable():
    from agentkit import Runtime

    @asynccontextmanager
    async def open_agent(path):
        async with Runtime(store=f"sqlite:///{path}") as runtime:
            await runtime.start(agent := new_agent())
            yield runner(agent)

    return await workloads.journaled_runs(open_agent)


async def pingpong():
    from agentkit import BaseAgent, Message, Runtime

    class Incrementer(BaseAgent):
        async def on_message(self, message):
            reply = message.reply("inform", {"number": message.content["number"] + 1})
            await self.runtime.bus.send(reply.receiver, reply)

    async def increment(number):
        request = Message("request", content={"number": number})
        return (await runtime.request("incrementer", request)).content["number"]

    async with Runtime() as runtime:
        await runtime.start(Incrementer("incrementer"))
        return await workloads.round_trips(increment)


async def fanout():
    from agentkit import BaseAgent, Message, Runtime

    received = []

    class Subscriber(BaseAgent):
        async def on_message(self, message):
            received.append(message.content["number"])

    async def publish(numbers):
        for number in numbers:
            await runtime.bus.publish("news", Message("inform", content={"number": number}))
        await runtime.idle()

    async with Runtime() as runtime:
        for n in range(workloads.SUBSCRIBERS):
            await runtime.start(subscriber := Subscriber(f"subscriber{n}"))
            await subscriber.subscribe("news")
        return await workloads.deliveries(publish, received)


def tree_agent(unrelated):
    """Return an agent with the plans of the goal tree, and that many that are never used."""
    from agentkit_bdi import BDIAgent

    agent = BDIAgent("tree", beliefs={"total": 0})

    async def nothing(it):
        pass

    for n in range(unrelated):
        agent.plan(f"other{n}")(nothing)
        agent.rule(lambda beliefs, key=f"mode{n}": beliefs.get(key), name=f"rule{n}")(nothing)
        agent.on_belief(f"seen{n}.*", name=f"handler{n}")(nothing)

    @agent.plan("tick", when=lambda beliefs, goal: beliefs.get("total") is not None)
    async def tick(it):
        await it.beliefs.set("total", it.beliefs.get("total") + 1)

    @agent.plan("part")
    async def part(it):
        await it.achieve("tick")
        await it.achieve("tick")

    @agent.plan("job")
    async def job(it):
        await it.achieve("part")
        await it.achieve("part")

    @agent.plan("jobs")
    async def jobs(it):
        for _ in range(workloads.TREES):
            await it.achieve("job")

    return agent


SHAPES = ("tree", "job", 1), ("one_run", "jobs", workloads.TREES)


async def goals(shapes=SHAPES):
    from agentkit import Runtime

    figures = {}
    for unrelated in workloads.UNRELATED_PLANS:
        async with Runtime() as runtime:
            await runtime.start(agent := tree_agent(unrelated))
            read_total = partial(agent.beliefs.get, "total")
            for name, goal, trees in shapes:
                figures[f"{name}_{unrelated}"] = await workloads.goals_per_second(
                    partial(agent.run, goal), read_total, trees_in_call=trees
                )
    return figures


async def goals_in_one_run():
    """Only the second half of `goals`, so that it can be profiled apart."""
    return await goals(SHAPES[1:])


async def routing():
    from agentkit import BaseAgent, Capability
    from agentkit_blackboard import SemanticRouter
    from tests.benchmarks import routes

    class Lookup:
        async def embed(self, texts):
            return [routes.VECTORS[text] for text in texts]

    agents = [
        BaseAgent(name, capabilities=[Capability(name, description=name, examples=examples)])
        for name, examples in routes.ROUTES.items()
    ]
    router = SemanticRouter(agents, embedder=Lookup())

    async def route(query):
        return (await router.route(query)).agent

    return await routes.measure(route)


if __name__ == "__main__":
    workloads.main(
        loop, traced, steps, concurrent, http, cold, durable, pingpong, fanout, goals, routing
    )
