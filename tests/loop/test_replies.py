"""Replies that cannot be used, from a model of any kind."""

import pytest

from agentkit import ModelError, ModelResponse
from tests.loop.script import add, call, looping, sent


@pytest.mark.parametrize("reason", ["content_filter", "a_new_reason"])
async def test_no_call_runs_from_a_rejected_reply(reason):
    reply = ModelResponse(tool_calls=[call("add", a=1, b=2)], finish_reason=reason)
    result = await looping(reply, "never", tools=[add]).run("go")
    assert isinstance(result.error, ModelError) and reason in str(result.error)
    assert result.tools_used == []


@pytest.mark.parametrize("reason", [None, "STOP", "end_turn", "eos", "COMPLETE"])
async def test_a_providers_usual_word_for_success_is_understood(reason):
    assert (await looping(ModelResponse("hi", finish_reason=reason)).run("go")).unwrap() == "hi"


@pytest.mark.parametrize(
    "text",
    [
        'I will add.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        "<tool_call>add<arg_key>a</arg_key></tool_call>",
        "<function=add><parameter=a>1</parameter></function>",
        '[TOOL_CALLS][{"name": "add", "arguments": {}}]',
        '<|python_tag|>{"name": "add"}',
        '{"name": "add", "parameters": {"a": 1, "b": 2}}',
        '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}',
        '<|channel|>commentary to=functions.add <|message|>{"a": 1}',
        "[add(a=1, b=2)]",
        "```tool_code\nprint(default_api.add(a=1, b=2))\n```",
        '```json\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n```',
    ],
)
async def test_a_call_that_is_written_as_text_is_neither_run_nor_the_answer(text):
    agent = looping(text, "3", tools=[add])
    result = await agent.run("go")
    assert (result.output, result.tools_used) == ("3", [])
    assert sent(agent)[1] == text and "did not run" in sent(agent)[2]


@pytest.mark.parametrize(
    "text",
    [
        "Qwen wraps its calls in <tool_call> tags.",
        'Like this:\n```\n<tool_call>{"name": "add"}</tool_call>\n```',
        '{"example": "<tool_call>{}</tool_call>"}',
        '{"name": "Ada", "parameters": {}}',
        "[max(1, 2)]",
        "```python\nadd(a=1, b=2)\n```",
    ],
)
async def test_an_answer_that_only_mentions_a_call_is_an_answer(text):
    assert (await looping(text, tools=[add]).run("go")).unwrap() == text


async def test_asking_again_takes_a_step_and_a_good_reply_resets_the_count():
    steps, replies = [], ["", "", call("add", a=1, b=2), "", "", "3"]
    result = await looping(*replies, tools=[add], on_step=steps.append).run("go")
    assert (result.output, result.steps, len(steps)) == ("3", 6, 6)

    result = await looping(*replies, max_steps=2).run("go")
    assert isinstance(result.error, ModelError) and result.steps == 2
