"""A typed answer can be read while the model is writing it."""

import json

from pydantic import BaseModel, field_validator

from agentkit import Runtime, Task
from tests.conversations.helpers import streamed, types, watched
from tests.loop.script import looping


class Note(BaseModel):
    title: str
    points: list[str] = []


ANSWER = '{"title": "A long day", "points": ["up early", "home late"]}'


def partials(events):
    return [event.output for event in events if event.type == "partial_output"]


async def test_each_partial_output_has_the_type_and_the_last_is_the_answer():
    events = await streamed(looping(f"```json\n{ANSWER}\n```", output_type=Note))
    outputs = partials(events)
    assert outputs[0] == Note(title="A ") and outputs[-1] == events[-1].result.output
    assert Note(title="A long day", points=["up "]) in outputs


async def test_a_schema_gives_json_data_and_so_does_a_recorded_event():
    task = Task("go", output_schema=Note.model_json_schema())
    assert {"title": "A "} in partials(await streamed(looping(ANSWER), task))
    async with Runtime() as runtime:
        await runtime.submit(
            looping(ANSWER, output_type=Note), "go", run_id="r", record_events=True
        )
        assert partials(await watched(runtime, "r"))[-1] == json.loads(ANSWER)


async def test_a_validator_that_needs_the_whole_value_does_not_fail_the_run():
    class Strict(Note):
        @field_validator("title")
        @classmethod
        def has_three_words(cls, title):
            return title if title.split()[2] == "day" else None

    events = await streamed(looping(ANSWER, output_type=Strict))
    assert {each.title for each in partials(events)} == {"A long day"} and events[-1].result.ok


async def test_a_long_answer_is_not_read_again_for_every_piece():
    answer = json.dumps({"title": "t", "points": ["a word"] * 5000})
    outputs = partials(await streamed(looping(answer, output_type=Note)))
    assert len(outputs) < 600 and len(outputs[-1].points) == 5000


async def test_an_output_guard_holds_partial_output_back():
    agent = looping(ANSWER, output_type=Note, output_guard=lambda note, ctx: note)
    assert "partial_output" not in types(await streamed(agent))
