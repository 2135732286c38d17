"""A batch is run again with a store, after its program was edited."""

import pytest

from agentkit import FunctionAgent, Runtime

APP = """
from agentkit import FunctionAgent
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent
from app import mark

def answer(request):
    mark("calls")
    return "old answer"

helper = LoopAgent("helper", model=FunctionModel(answer), instructions="Be brief.")
"""
RUN = ("run", "edited.py", "--json", "--input")


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("Be brief.", "Be kind.", "The agent 'helper' has changed"),
        ("old answer", "new answer", "The code or another agent in edited.py has changed"),
    ],
)
def test_a_change_is_reported_and_nothing_runs_again_unasked(stored, before, after, message):
    stored.write("edited.py", APP)
    assert "warning" not in stored(*RUN, stored.tasks("a", "b")).err
    # Python would use its cached bytecode for a file of the same size, saved in the same second.
    stored.write("edited.py", APP.replace(before, after) + "# This file was edited.\n")
    for stored_count in (2, 3):
        again = stored(*RUN, stored.tasks("a", "b", "new"))
        assert again.code == 0 and again.err.count(message) == 1 and "--batch" in again.err
        assert f"({stored_count} from the store, 2 of them possibly outdated)" in again.err
        assert len(stored.lines("calls")) == 3
    assert "warning" not in stored(*RUN, "tasks.jsonl", "--batch", "second").err
    assert len(stored.lines("calls")) == 6


def test_a_new_comment_is_not_a_change(stored):
    stored.write("edited.py", APP)
    stored(*RUN, stored.tasks("a"))
    stored.write("edited.py", "# This is a comment.\n" + APP)
    again = stored(*RUN, "tasks.jsonl")
    assert "(1 from the store)" in again.err and "warning" not in again.err


async def test_a_line_is_found_under_the_id_that_release_0_1_gave_it(stored):
    async with Runtime(store=stored.env["AGENTKIT_STORE"]) as runtime:
        await runtime.start(old := FunctionAgent(lambda: "from 0.1", name="depot"))
        await old.run("a", run_id="4460e03a90e87ccb9ccd", user_id="sam")
    line = stored.write("tasks.jsonl", '{"prompt": "a", "id": 7, "user_id": "sam"}')
    ran = stored("run", "app.py:depot", "--input", line)
    assert (ran.out, stored.lines("began")) == ("1: from 0.1\n", [])
    assert "do not say which version" in ran.err
