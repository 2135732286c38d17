"""Options that are spelled as in other libraries are refused with the right spelling."""

import pytest

from agentkit import UsageError
from agentkit_loop import LoopAgent
from tests.loop.script import looping


@pytest.mark.parametrize(
    ("given", "right"),
    [("system_prompt", "instructions="), ("system", "instructions="), ("history", "history=")],
)
def test_the_constructor_names_the_right_option(given, right):
    with pytest.raises(UsageError, match=f"no option '{given}'.*{right}"):
        looping(**{given: "Be brief."})


@pytest.mark.parametrize(
    ("given", "right"),
    [("message_history", "history="), ("messages", "history="), ("system_prompt", "instructions=")],
)
async def test_each_run_method_names_the_right_option(given, right):
    agent, message = looping(), f"no option '{given}'.* {right}"
    with pytest.raises(UsageError, match=message):
        await agent.run("Hi.", **{given: []})
    for method in agent.run_sync, agent.stream:
        with pytest.raises(UsageError, match=message):
            method("Hi.", **{given: []})


@pytest.mark.parametrize("model", [None, "", []])
def test_an_agent_needs_a_model(model):
    with pytest.raises(UsageError, match="Agent 'helper' needs a model"):
        LoopAgent("helper", model=model)
