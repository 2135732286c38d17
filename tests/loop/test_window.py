"""Keeping requests inside the context window."""

import pytest

from agentkit import ContextOverflow, ModelResponse, Runtime, Usage, tool
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent
from tests.loop.script import SAM, call

CHINESE = "请把这批货物的数量和日期记下来。"


def is_summary(request):
    return request.system.startswith("Summarise")


def counting(sizes, tokens_per_character):
    def reply(request):
        sizes.append(int(tokens_per_character * sum(len(m.text) for m in request.messages)))
        return ModelResponse("ok", usage=Usage(sizes[-1], 1))

    return FunctionModel(reply, context_window=4096)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("prompt", "rate"), [(CHINESE * 30, 0.7), (CHINESE * 30, 1.5), ("9f3a" * 200, 1)], ids="abc"
)
async def test_estimates_follow_the_usage_that_the_provider_reports(prompt, rate, restarts):
    sizes = []
    async with Runtime() as runtime:
        agent = None
        for _ in range(25):
            if agent is None or restarts:  # A new agent has only what the store holds.
                agent = LoopAgent("helper", model=counting(sizes, rate), sessions=runtime.store)
            assert (await agent.run(prompt, **SAM)).ok
    assert 2048 < max(sizes) <= 4096


@pytest.mark.parametrize("window", [4096, None])
async def test_a_result_that_is_too_dense_for_the_window_is_cut(window):
    def reply(request):
        if 0.7 * sum(len(message.text) for message in request.messages) > 4096:
            overflows.append(request)
            raise ContextOverflow("too long")
        return call("read") if len(request.messages) == 1 else request.messages[-1].text

    overflows, read = [], tool(lambda: f"A{CHINESE * 600}Z", name="read")
    agent = LoopAgent("helper", model=FunctionModel(reply, context_window=window), tools=[read])
    shown = (await agent.run("go")).unwrap()
    assert (shown[0], shown[-1], "was cut here" in shown) == ("A", "Z", True)
    assert len(overflows) == (0 if window else 1)


async def compacted(summary, **options):
    """Return the request for a summary, and the message that took the history's place."""
    requests = []

    def reply(request):
        requests.append(request)
        return summary if is_summary(request) else "ok"

    agent = LoopAgent("helper", model=FunctionModel(reply), context_window=4000, **options)
    while not any(map(is_summary, requests)):
        (await agent.run("some words " * 200, **SAM)).unwrap()
    return requests[-2], requests[-1].messages[0].text


@pytest.mark.parametrize(("max_tokens", "sent"), [(None, None), (1900, 1900), (20, 500)])
async def test_a_summary_is_asked_for_with_the_agents_settings_and_enough_tokens(max_tokens, sent):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    settings = {**thinking, "tools": [{"type": "web_search"}], "tool_choice": "required"}
    request, lead = await compacted(
        "<think>A draft.</think>The gist.",
        model_settings=settings,
        max_tokens=max_tokens,
        temperature=1,
    )
    assert (request.settings, request.max_tokens, request.temperature) == (thinking, sent, 1)
    assert lead.endswith("\nThe gist.")


@pytest.mark.parametrize(
    ("summary", "logged"),
    [
        (ModelResponse(finish_reason="length"), "'length'"),
        (ModelResponse("<think>Let me see", finish_reason="length"), "'length'"),
        (ModelResponse("I will not.", finish_reason="content_filter"), "content_filter"),
    ],
)
async def test_excerpts_stand_in_for_a_missing_summary_with_a_warning(caplog, summary, logged):
    _, lead = await compacted(summary)
    assert "user: some words" in lead
    [record] = caplog.records
    assert record.levelname == "WARNING" and logged in record.getMessage()
