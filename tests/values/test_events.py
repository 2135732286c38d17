import json
import math

import pytest

from agentkit import Result, ResultEvent, ToolResultEvent
from agentkit.plugin import from_json, to_json

NUMBERS = [math.nan, math.inf, -math.inf, 1.5, "NaN"]


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not valid JSON."))


def test_numbers_that_json_lacks_become_null_in_an_event_and_stay_in_stored_data():
    expected = [None, None, None, 1.5, "NaN"]
    called = ToolResultEvent(agent="a", run_id="r", call_id="c", tool="t", output=NUMBERS)
    result = Result(status="completed", output=NUMBERS, agent="a", run_id="r")
    ended = ResultEvent(agent="a", run_id="r", result=result)
    assert strict(called.to_json())["output"] == expected
    assert strict(ended.to_json())["result"]["output"] == expected
    assert repr(from_json(to_json(called.to_data()))["output"]) == repr(NUMBERS)


@pytest.mark.parametrize("edited", [None, {"cents": 5}])
def test_edited_arguments_are_written_only_if_there_are_any(edited):
    event = ToolResultEvent(agent="a", run_id="r", call_id="c", tool="t", edited_arguments=edited)
    assert strict(event.to_json()).get("edited_arguments", "absent") == (edited or "absent")
