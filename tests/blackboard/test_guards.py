"""Input and output guards, on an orchestrator and on its agents."""

import json

import pytest
from pydantic import BaseModel

from agentkit import FunctionAgent, PolicyDenied, Task
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_loop import LoopAgent
from tests.blackboard.desk import OFF_TOPIC, Shop, billing, clerk, desk_of, shipping
from tests.conversations.helpers import shown, streamed

SECRET = "4242"


def redact(output, ctx):
    return f"{str(output).replace(SECRET, 'XXXX')}!"


def redact_prompt(task, ctx):
    return task.prompt.replace(SECRET, "XXXX")


async def remembered(desk):
    entries = await desk.board("s").read()
    episodes = await desk.experience().episodes("refund parcel")
    return json.dumps([[entry.content for entry in entries], [*map(str, episodes)]])


async def test_the_board_the_memory_and_listeners_get_only_the_guarded_answer(runtime):
    seen = []
    desk = desk_of(clerk(lambda _: f"Card {SECRET}"), output_guard=redact)
    desk.add(FunctionAgent(lambda task: seen.append(task.data["entries"]), name="log"), on="result")
    await runtime.start(desk)
    events = await streamed(desk, "refund my order", session_id="s")
    assert events[-1].result.output == shown(events) == seen[0][0]["content"] == "Card XXXX!"
    assert "Card XXXX!" in await remembered(desk) and SECRET not in await remembered(desk)


async def test_a_refused_answer_is_not_stored_and_a_handler_can_stand_in():
    def refuse(output, ctx):
        if SECRET in output:
            raise PolicyDenied("It has a card number.")
        return output

    desk = desk_of(billing(lambda: SECRET), output_guard=refuse)
    result = await desk.run("refund my order", session_id="s")
    assert isinstance(result.error, PolicyDenied) and result.output is None
    desk.add(FunctionAgent(lambda: "Sorry.", name="apology"), on="error", posts="result")
    assert (await desk.run("refund my order", session_id="s")).output == "Sorry."
    assert SECRET not in await remembered(desk)


async def test_a_reviewer_sees_the_guarded_answer_and_a_correction_is_guarded_too(runtime):
    calls = []

    def guard(output, ctx):
        calls.append(output)
        return redact(output, ctx)

    desk = desk_of(billing(lambda: SECRET), autonomy="supervised", output_guard=guard)
    await runtime.start(desk)
    paused = await desk.run("refund my order", session_id="s")
    await runtime.approve(paused.pending[0].id)
    [item] = (await runtime.resume(paused.run_id)).pending
    assert item.arguments == {"output": "XXXX!"}
    await runtime.approve(item.id, arguments={"output": f"It is {SECRET}"})
    assert (await runtime.resume(paused.run_id)).output == "It is XXXX!"
    assert calls == [SECRET, f"It is {SECRET}"] and SECRET not in await remembered(desk)


async def test_an_agent_with_a_guard_streams_nothing_that_a_reviewer_may_reject():
    desk = desk_of(clerk(lambda _: "5000", output_guard=redact), autonomy="supervised")
    events = await streamed(desk, "refund my order", approver=lambda i: "output" not in i.arguments)
    assert shown(events) == "" and not events[-1].result.ok


async def test_the_last_output_is_guarded_when_no_agent_posts_a_result():
    desk = desk_of(output_guard=redact)
    desk.add(FunctionAgent(lambda: SECRET, name="card"), on="task")
    assert (await desk.run("refund my order", session_id="s")).output == "XXXX!"
    assert (await desk.experience().episodes("refund"))[0].output == "XXXX!"


class Answer(BaseModel):
    card: str


@pytest.mark.parametrize("prompt", ["refund my order", OFF_TOPIC], ids=["routed", "joined"])
async def test_the_guard_gets_the_tasks_type(prompt):
    def guard(output, ctx):
        return Answer(card="XXXX") if isinstance(output, Answer) else "a part"

    steps = [{"prompt": "refund my order"}, {"prompt": "where is my parcel"}]
    model = ScriptedModel([json.dumps({"subtasks": steps}), json.dumps({"card": SECRET})])
    desk = desk_of(billing(lambda: {"card": SECRET}), shipping(), model=model, output_guard=guard)
    result = await desk.run(Task(prompt, output_type=Answer), session_id="s")
    assert result.output == Answer(card="XXXX") and SECRET not in await remembered(desk)


async def test_the_orchestrators_input_guard_comes_before_the_board_and_the_memory():
    desk = desk_of(billing(lambda prompt: prompt), input_guard=redact_prompt)
    result = await desk.run(f"refund my order {SECRET}", session_id="s")
    assert result.output == "refund my order XXXX" and SECRET not in await remembered(desk)


async def test_no_episode_or_view_of_the_board_bypasses_an_agents_input_guard():
    requests = []
    model = FunctionModel(lambda request: requests.append(request) or "ok")
    desk = desk_of(clerk(model, input_guard=redact_prompt))
    desk.add(LoopAgent("audit", model=model, input_guard=redact_prompt), on="result")
    for _ in range(2):
        assert (await desk.run(f"refund my order {SECRET}")).ok
    assert len(requests) == 4 and SECRET not in repr(requests)


@pytest.mark.parametrize("which", ["input_guard", "output_guard"])
async def test_no_procedure_skips_a_guard_of_its_agent(which):
    def refuse(value, ctx):
        if "A9" in str(value):
            raise PolicyDenied("That order is blocked.")
        return value

    shop = Shop()
    desk = desk_of(clerk(shop.think, tools=shop.tools, **{which: refuse}), procedures=True)
    for order in ("A1", "A20", "A5", "A6"):
        assert (await desk.run(f"refund order {order}")).ok
    assert isinstance((await desk.run("refund order A9")).error, PolicyDenied)


@pytest.mark.parametrize("is_delegate", [False, True])
async def test_an_agents_session_gets_only_the_guarded_answer(runtime, is_delegate):
    async def front(task, ctx):
        return await ctx.delegate(desk, task)

    desk = desk_of(agent := clerk(lambda _: f"Card {SECRET}"), output_guard=redact)
    await runtime.start(entry := FunctionAgent(front) if is_delegate else desk, agent)
    for prompt in ("refund my order", "yes"):
        await entry.run(prompt, session_id="s")
    stored = [message.text for message in await agent.sessions.messages("s", user_id=None)]
    assert stored == ["refund my order", "Card XXXX!", "yes"]
