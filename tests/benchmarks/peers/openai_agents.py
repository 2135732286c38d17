"""The OpenAI Agents SDK, over loopback HTTP."""

import os

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

from tests.benchmarks import workloads


async def http():
    config = RunConfig(tracing_disabled=True)

    async def run(prompt):
        # With many runs at once, a clone for each is cheaper than sharing one agent.
        return (await Runner.run(agent.clone(), prompt, run_config=config)).final_output

    # The default limit of five seconds to connect is too short for 1,000 runs on a busy machine.
    async with AsyncOpenAI(base_url=os.environ["MODEL_URL"], api_key="none", timeout=600) as client:
        model = OpenAIChatCompletionsModel("counting", client)
        agent = Agent("counter", model=model, tools=[function_tool(workloads.subtract)])
        return await workloads.concurrent_runs(run)


if __name__ == "__main__":
    workloads.main(http)
