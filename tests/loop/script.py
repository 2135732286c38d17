"""Short ways to script a model, and to see what it was sent."""

import json

from agentkit import ModelResponse, ToolCall
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_loop import LoopAgent

SAM = {"user_id": "sam", "session_id": "s"}


def call(tool, /, **arguments):
    return ToolCall("c", tool, json.dumps(arguments))


def batch(*calls, text=""):
    return ModelResponse(text, tool_calls=calls)


def by_position(*replies):
    """A model for one turn, which gives the same reply if a step is asked for again."""
    return FunctionModel(lambda asked: replies[sum(m.role == "assistant" for m in asked.messages)])


def looping(*replies, **options):
    return LoopAgent("helper", model=ScriptedModel(replies), **options)


async def started(runtime, *replies, **options):
    await runtime.start(agent := looping(*replies, **options))
    return agent


def texts(messages):
    return [message.text for message in messages]


def sent(agent, at=-1):
    assert_sendable(agent.model.requests[at].messages)
    return texts(agent.model.requests[at].messages)


def results(agent):
    return [message for message in agent.model.requests[-1].messages if message.role == "tool"]


def offered(agent, at=-1):
    return [spec.name for spec in agent.model.requests[at].tools]


async def stored(agent, session_id="s", user_id="sam"):
    assert_sendable(messages := await agent.sessions.messages(session_id, user_id=user_id))
    return texts(messages)


def assert_sendable(messages):
    """What providers demand: unique ids, JSON objects, and each call's result straight after it."""
    due, ids = [], []
    for message in messages:
        if message.role == "tool":
            assert message.tool_call_id == due.pop(0)
            continue
        assert not due
        due = [made.id for made in message.tool_calls]
        ids += due
        assert all(type(json.loads(made.arguments)) is dict for made in message.tool_calls)
    assert not due and all(ids) and len(set(ids)) == len(ids)


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b
