"""Pieces that tests of several folders share."""

import pytest
from trio.testing import MockClock

from agentkit import ChatMessage, FunctionAgent, ModelRequest, ModelResponse, Usage, tool
from agentkit.testing import FunctionModel

ASK = ModelRequest(messages=[ChatMessage("user", "hello")])


def jumping_clock(test):
    """Run the test on trio with a clock that skips every wait. It does not suit threads."""
    backend = ("trio", {"clock": MockClock(autojump_threshold=0)})
    return pytest.mark.parametrize("anyio_backend", [backend], ids=["jumping"])(test)


def agent(name="worker", **options):
    """A decorator that makes an agent of a function."""
    return lambda function: FunctionAgent(function, name=name, **options)


def bank(**options):
    """A `pay` tool, and the list of the sums that it has paid."""
    paid = []

    @tool(**options)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return f"paid {cents}"

    return pay, paid


def metered(tokens=100, **options):
    """A model whose every answer takes `tokens`, and which keeps its requests."""

    def reply(request):
        model.requests.append(request)
        return ModelResponse(f"answer {len(model.requests)}", usage=Usage(tokens - 10, 10))

    model = FunctionModel(reply, **options)
    model.requests = []
    return model
