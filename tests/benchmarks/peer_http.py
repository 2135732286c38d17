"""openai-agents over loopback HTTP, with a clone for each run, which is its cheaper way."""

import asyncio
import os

import _common as c
from agents import OpenAIChatCompletionsModel, function_tool
from openai import AsyncOpenAI
from openai_agents_bench import Cloning


def build(script, tools):
    peer, client = (
        Cloning(script, tools),
        AsyncOpenAI(base_url=os.environ["MODEL_URL"], api_key="none"),
    )
    peer.agent.model = OpenAIChatCompletionsModel("scripted", client)
    return peer


c.emit("openai-agents", "http", asyncio.run(c.loop_scenarios(build, function_tool)["concurrent"]()))
