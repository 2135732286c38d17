"""LangGraph with its cheapest settings: it writes only at exit, and stores messages as deltas."""

import json
from contextlib import asynccontextmanager
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.message import _messages_delta_reducer

from tests.benchmarks import workloads


class StateWithDeltas(AgentState):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


class CountingModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "counting"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, **options):
        raise NotImplementedError("The benchmark calls only _agenerate().")

    async def _agenerate(self, messages, **options):
        if (call := await workloads.next_call(messages[-1].content)) is None:
            reply = AIMessage(workloads.ANSWER)
        else:
            parsed = {"id": call.id, "name": call.name, "args": json.loads(call.arguments)}
            reply = AIMessage("", tool_calls=[parsed])
        return ChatResult(generations=[ChatGeneration(message=reply)])


@asynccontextmanager
async def open_agent(path):
    async def run(prompt, session_id):
        config = {"configurable": {"thread_id": session_id}}
        state = await agent.ainvoke({"messages": [HumanMessage(prompt)]}, config, durability="exit")
        return state["messages"][-1].content

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        agent = create_agent(
            CountingModel(), [workloads.subtract], state_schema=StateWithDeltas, checkpointer=saver
        )
        yield run


async def durable():
    return await workloads.journaled_runs(open_agent)


if __name__ == "__main__":
    workloads.main(durable)
