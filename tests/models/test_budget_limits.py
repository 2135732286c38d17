"""A budget leaves the limit that is set on a model alone, unless it cannot cover it."""

import pytest

from agentkit import Budget, ModelResponse, Runtime
from agentkit_models import AnthropicMessages, OpenAICompatible
from tests.support import ASK, agent

UNUSED_SERVER = {"base_url": "http://127.0.0.1:1", "api_key": "key"}


async def limit_of_request(model, tokens):
    """Return the `max_tokens` that the kernel puts in a request. Nothing is sent."""
    limits = []

    async def answer(call, proceed):
        limits.append(call.request.max_tokens)
        return ModelResponse("done")

    @agent()
    async def asker(ctx):
        await ctx.call_model(model, ASK)

    async with Runtime(middleware=[answer]) as runtime:
        await runtime.start(asker)
        assert (await asker.run("go", budget=Budget(tokens=tokens))).ok
    return limits[0]


@pytest.mark.parametrize(
    ("tokens", "expected"), [(100_000, None), (30_000, 30_000 - ASK.estimate_tokens())]
)
async def test_a_limit_in_the_settings_is_lowered_only_to_fit_the_budget(tokens, expected):
    model = OpenAICompatible("model", settings={"max_tokens": 60_000}, **UNUSED_SERVER)
    assert await limit_of_request(model, tokens) == expected


async def test_a_large_budget_does_not_raise_the_default_limit_of_an_adapter():
    assert await limit_of_request(AnthropicMessages("model", **UNUSED_SERVER), 100_000) is None
