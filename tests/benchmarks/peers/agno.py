"""agno, with a plain function as its tool, and no database."""

from dataclasses import dataclass

from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse

from tests.benchmarks import workloads


def not_needed(*args, **kwargs):
    raise NotImplementedError("The benchmark calls only ainvoke().")


@dataclass
class CountingModel(Model):
    id: str = "counting"
    delay: float = 0

    invoke = invoke_stream = ainvoke_stream = not_needed
    _parse_provider_response = _parse_provider_response_delta = not_needed

    async def ainvoke(self, messages, **options):
        if (call := await workloads.next_call(messages[-1].content, self.delay)) is None:
            return ModelResponse(role="assistant", content=workloads.ANSWER)
        function = {"name": call.name, "arguments": call.arguments}
        return ModelResponse(
            role="assistant", tool_calls=[{"id": call.id, "type": "function", "function": function}]
        )


def new_runner(delay=0):
    agent = Agent(model=CountingModel(delay=delay), tools=[workloads.subtract], telemetry=False)

    async def run(prompt):
        return (await agent.arun(prompt)).content

    return run


async def loop():
    return await workloads.tool_loop(new_runner())


async def concurrent():
    return await workloads.concurrent_runs(new_runner(workloads.MODEL_DELAY))


async def cold():
    new_runner()
    return {}


if __name__ == "__main__":
    workloads.main(loop, concurrent, cold)
