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
        (list[int], "[1, 2]", [1, 2]),
        (list[str], '["```a```"]', ["```a```"]),
        (Literal["yes", "no"], "yes", "yes"),
        (Literal["1", "2"], "1", "1"),
        (Order | None, "null", None),
        (bool, "false", False),
        (str, '{"a": 1}', '{"a": 1}'),
    ],
)
async def test_the_answer_has_the_type_of_the_agent_or_the_task(kind, text, value):
    assert (await looping(text, output_type=kind).run("go")).unwrap() == value
    task = Task("go", output_type=kind)
    assert (await looping(text, output_type=float).run(task)).unwrap() == value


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
