from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from agentkit import InvalidOutput, Task
from tests.loop.script import add, call, looping, sent


class Order(BaseModel):
    cents: int = Field(gt=0)


@dataclass
class Due:
    on: date


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Order, '{"cents": 5}', Order(cents=5)),
        (Order, 'Here:\n```json\n{"cents": 5}\n```', Order(cents=5)),
        (Due, '{"on": "2026-01-02"}', Due(date(2026, 1, 2))),
        (Order, '```json\n{"cents": 5}\n```\nSee [1]', Order(cents=5)),
        (list[int], "[1, 2]", [1, 2]),
        (list[str], '["```a```"]', ["```a```"]),
        (Literal["yes", "no"], "yes", "yes"),
        (Literal["1", "2"], "1", "1"),
        (Order | None, "null", None),
        (bool, "false", False),
        (str, '{"a": 1}', '{"a": 1}'),
        (Order, '<think>\nEasy.\n</think>\n\n{"cents": 5}', Order(cents=5)),
        (Order, 'Easy.</think>{"cents": 5}', Order(cents=5)),
        (Order, '<think>```json\n{"cents": 1}\n```</think>{"cents": 5}', Order(cents=5)),
        (Order, '{"cents": 1}? No.\n</think>\n```json\n{"cents": 5}\n```', Order(cents=5)),
        (Order, '[THINK]{"cents": 1}[/THINK]{"cents": 5}', Order(cents=5)),
        (Order, '```json\n{"cents": 5}', Order(cents=5)),
        (Order, 'Run\n```sh\nls\n```\nto get\n```\n{"cents": 5}\n```\nBye.', Order(cents=5)),
        (list[str], '```json\n["run ```ls``` first"]\n```', ["run ```ls``` first"]),
        (list[str], '["<think>", "</think>"]', ["<think>", "</think>"]),
        (list[str], 'Here:\n```json\n["end with </think>"]\n```', ["end with </think>"]),
        (int, "```\n5\n```", 5),
        (Literal["yes", "no"], "<think>no</think>yes", "yes"),
        (str, "<think>Hm.</think>\nHello.", "Hello."),
        (str, "Hm.\n</think>\nHello.", "Hello."),
        (str, "It ends with </think>", "It ends with </think>"),
        (str, "Like so:\n<think>\nHm.\n</think>", "Like so:\n<think>\nHm.\n</think>"),
    ],
)
async def test_the_answer_has_the_type_of_the_agent_or_the_task(kind, text, value):
    assert (await looping(text, output_type=kind).run("go")).unwrap() == value
    task = Task("go", output_type=kind)
    assert (await looping(text, output_type=float).run(task)).unwrap() == value


@pytest.mark.parametrize(
    "draft",
    [
        '<think>```json\n{"cents": 1}\n```',
        '<think>```json\n{"cents": 1}\n```</think>',
        '<thought>```json\n{"cents": 1}\n```</thought>{"cents": 2}',
        'Draft:\n```json\n{"cents": 1}\n```\nFinal: {"cents": 2}',
        '<think>```json\n{"cents": 1}\n```</think>I cannot say.',
        '```json\n{"cents": 1}\n```\nOr rather:\n```json\n{"cents": 2}\n```',
        '```json\n{"cents": 1}\n```\nOr rather:\n```json\n{"cents": ',
    ],
)
async def test_a_draft_is_never_the_answer(draft):
    result = await looping(draft, '{"cents": 5}', output_type=Order).run("go")
    assert result.unwrap() == Order(cents=5)


async def test_a_model_is_shown_its_error_and_can_use_tools_first():
    replies = call("add", a=2, b=3), "five", '{"cents": -5}', '{"cents": 5}'
    agent = looping(*replies, tools=[add], output_type=Order)
    assert (await agent.run("go")).output == Order(cents=5)
    assert "not JSON" in sent(agent)[4] and "greater than 0" in sent(agent)[6]
    assert agent.model.requests[0].output_schema["required"] == ["cents"]


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 3), ({"output_retries": 0}, 1), ({"max_steps": 2}, 2)]
)
async def test_retries_are_bounded(options, steps):
    result = await looping(*["no"] * 9, output_type=Order, **options).run("go")
    assert isinstance(result.error, InvalidOutput)
    assert (result.steps, result.output) == (steps, "no")


async def test_a_json_schema_is_checked_too():
    task = Task("go", output_schema={"type": "array", "minItems": 2})
    assert (await looping("", "[1]", "[1, 2]").run(task)).unwrap() == [1, 2]
