"""Our side of each benchmark, through the public API with the default guards on.

Imports are local so that `cold` measures only what a loop agent needs.
"""

import os
import time
from statistics import median

import _common as c


class Loop:
    def __init__(self, script, tools, model=None):
        from agentkit import ModelResponse, ToolCall, Usage
        from agentkit_loop import LoopAgent

        class Scripted:
            async def complete(self, request):
                last = request.messages[-1]
                reply = await script.reply(last.content, from_tool=last.role == "tool")
                if isinstance(reply, str):
                    return ModelResponse(reply, usage=Usage(1, 1))
                return ModelResponse(
                    tool_calls=[ToolCall(reply.id, reply.name, reply.args)], usage=Usage(1, 1)
                )

        self.agent = LoopAgent("bench", model=model or Scripted(), tools=tools, max_steps=1000)

    async def run(self, prompt, session=None):
        return (await self.agent.run(prompt, session_id=session)).unwrap()


LOOPS = c.loop_scenarios(Loop, lambda function: function)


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
    result = await LOOPS["loop"]()
    provider.force_flush()
    assert exporter.spans == 2 * (1 + 7 * 50) * 4
    return result


async def http():
    from agentkit_models import OpenAICompatible

    model = OpenAICompatible("scripted", base_url=os.environ["MODEL_URL"], api_key="none")
    return await c.loop_scenarios(lambda s, t: Loop(s, t, model), lambda f: f)["concurrent"]()


async def durable():
    import tempfile
    from pathlib import Path

    from agentkit import Runtime

    out = {}
    with tempfile.TemporaryDirectory() as folder:
        for phase in ("fresh", "long"):
            path, loop, cpu = Path(folder, f"{phase}.db"), Loop(c.Script(), [c.add]), []
            async with Runtime(store=f"sqlite:///{path}") as runtime:
                await runtime.start(loop.agent)
                for n in range(200):
                    began = time.process_time()
                    assert await loop.run("go", str(n) if phase == "fresh" else "one") == "1"
                    cpu.append((time.process_time() - began) * 1e6)
            if phase == "fresh":
                out["cpu_us"] = round(median(cpu))
            else:
                out["db_bytes_200"] = sum(
                    file.stat().st_size for file in Path(folder).glob("long.db*")
                )
    return out


async def pingpong():
    from agentkit import BaseAgent, Message, Runtime

    class Echo(BaseAgent):
        async def on_message(self, message):
            reply = message.reply("inform", {"n": message.content["n"] + 1})
            await self.runtime.bus.send(reply.receiver, reply)

    async def trip():
        assert (await runtime.request("echo", Message("request", content={"n": 1}))).content[
            "n"
        ] == 2

    async with Runtime() as runtime:
        await runtime.start(Echo("echo"))
        return {"round_trips_per_s": round(1e6 / await c.cpu_us(trip, 1000))}


async def fanout():
    from agentkit import BaseAgent, Message, Runtime

    received = []

    class Sink(BaseAgent):
        async def on_message(self, message):
            received.append(message.content["n"])

    async def burst():
        received.clear()
        for n in range(10):
            await runtime.bus.publish("news", Message("inform", content={"n": n}))
        await runtime.idle()
        assert len(received) == 1000

    async with Runtime() as runtime:
        for n in range(100):
            await runtime.start(sink := Sink(f"sink{n}"))
            await sink.subscribe("news")
        return {"deliveries_per_s": round(1e9 / await c.cpu_us(burst, 5))}


def tree_agent(unrelated):
    """Each `job` is seven goals and four belief updates, as in the peer's program."""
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
        for _ in range(300):
            await it.achieve("job")

    return agent


async def goals():
    from agentkit import Runtime

    out = {}
    for unrelated in (10, 1000):
        async with Runtime() as runtime:
            await runtime.start(agent := tree_agent(unrelated))
            micros = await c.cpu_us(lambda: agent.run("job"), 300)
            assert agent.beliefs.get("total") == 4 * (1 + 7 * 300)
            micros_in_one_run = await c.cpu_us(lambda: agent.run("jobs"), 1) / 300
            assert agent.beliefs.get("total") == 4 * (1 + 15 * 300)
        out[f"tree_{unrelated}"] = round(7e6 / micros)
        out[f"one_run_{unrelated}"] = round(7e6 / micros_in_one_run)
    return out


async def routing():
    import routes

    from agentkit import BaseAgent, Capability
    from agentkit_blackboard import SemanticRouter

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


async def auction():
    """Tasks a second, and how evenly the workers share them. See auctions.py."""
    from tests.benchmarks.auctions import measure_all

    return {"rates": await measure_all()}


if __name__ == "__main__":
    others = (traced, http, durable, pingpong, fanout, goals, routing, auction)
    c.main("agentkit-platform", LOOPS | {scenario.__name__: scenario for scenario in others})
