"""The model and the session are told what really happened to an answer or a call."""

import anyio
import pytest

from agentkit import Budget, ModelResponse, ToolCall
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_loop import LoopAgent
from tests.support import bank


class Rambler(FunctionModel):
    """Streams three words, and then never finishes."""

    async def stream(self, request, on_text):
        for word in ("Once ", "upon ", "a"):
            on_text(word)
        await anyio.sleep_forever()


async def test_a_stopped_answer_is_charged_and_kept_with_a_mark(runtime):
    seen, budget = [], Budget(tokens=10_000)
    model = Rambler(lambda request: seen.extend(request.messages) or "Sorry.")
    await runtime.start(agent := LoopAgent("chat", model=model))
    async with agent.stream("A story, please.", session_id="s", budget=budget) as events:
        assert [(await anext(events)).text for _ in range(3)] == ["Once ", "upon ", "a"]
    assert budget.spent_tokens > 0
    assert (await agent.run("Stop.", session_id="s")).output == "Sorry."
    assert [message.text for message in seen] == [
        "A story, please.",
        "Once upon a\n\n[This answer was interrupted here.]",
        "Stop.",
    ]


@pytest.mark.parametrize("pauses_again", [False, True], ids=["live", "replayed"])
async def test_the_model_is_told_the_arguments_that_an_approver_changed(runtime, pauses_again):
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] > 100)
    both = [ToolCall("1", "pay", '{"cents": 50000}'), ToolCall("2", "pay", '{"cents": 7}')]
    later = [ToolCall("3", "pay", '{"cents": 200}')] * pauses_again
    model = ScriptedModel([ModelResponse(tool_calls=both), *later, "Done."])
    await runtime.start(agent := LoopAgent("clerk", model=model, tools=[pay]))
    result = await agent.run("Refund them.")
    await runtime.approve(result.pending[0].id, arguments={"cents": 500})
    while (result := await runtime.resume(result.run_id)).pending:
        await runtime.approve(result.pending[0].id)
    edited, untouched = [m.text for m in model.requests[-1].messages if m.role == "tool"][:2]
    assert 'It ran with: {"cents":500}' in edited
    assert (untouched, paid[:2]) == ("paid 7", [7, 500])
