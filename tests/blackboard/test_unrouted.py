"""What happens to a task that no one agent fits."""

import json

import anyio
import pytest

from agentkit import Capability, NoRoute, Rejected, Runtime, Task
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_blackboard import Orchestrator
from tests.blackboard.desk import OFF_TOPIC, billing, clerk, desk_of, shipping
from tests.support import bank, jumping_clock


def plan(*parts):
    subtasks = [{"id": name, "prompt": prompt, "needs": needs} for name, prompt, *needs in parts]
    return json.dumps({"subtasks": subtasks})


BOTH = plan(("a", "refund my order"), ("b", "where is my parcel"))


async def test_with_no_model_and_nobody_to_ask_there_is_no_route():
    error = (await desk_of(billing(), shipping()).run(OFF_TOPIC)).error
    assert isinstance(error, NoRoute)
    assert {each["agent"] for each in error.candidates} == {"billing", "shipping"}


@jumping_clock
async def test_sub_tasks_run_in_parallel_and_wait_for_what_they_need():
    async def slow(task):
        await anyio.sleep(10)
        return [task.capability, task.data.get("inputs")]

    steps = plan(
        ("c", "track my parcel", "a", "b"), ("a", "refund my order"), ("b", "where is my parcel")
    )
    result = await desk_of(billing(slow), shipping(slow), model=ScriptedModel([steps])).run(
        OFF_TOPIC
    )
    assert result.output == ["track", {"a": ["refund", None], "b": ["track", None]}]
    assert (result.agent, result.duration) == ("shipping", 20)


async def test_two_sub_tasks_can_go_to_one_loop_agent():
    steps = plan(("a", "refund order A1"), ("b", "refund order A2"))
    agent = clerk(lambda request: request.messages[-1].text[-2:])
    result = await desk_of(agent, model=ScriptedModel([steps])).run(OFF_TOPIC)
    assert result.output == {"a": "A1", "b": "A2"}


async def test_the_model_joins_several_results_when_a_schema_asks_for_one():
    desk = desk_of(billing(), shipping(), model=(model := ScriptedModel([BOTH, "```json\n2\n```"])))
    assert (await desk.run(Task(OFF_TOPIC, output_type=int))).output == 2
    assert "on its way" in model.requests[1].messages[0].text


async def test_a_failed_sub_task_stops_those_that_need_it_and_keeps_the_rest():
    ran = []
    steps = plan(("a", "refund my order"), ("b", "track my parcel", "a"), ("c", "track parcel P1"))
    agents = billing(lambda: 1 / 0), shipping(lambda prompt: ran.append(prompt) or "ok")
    result = await desk_of(*agents, model=ScriptedModel([steps])).run(OFF_TOPIC)
    assert isinstance(result.error, ZeroDivisionError)
    assert (result.output, ran) == ({"c": "ok"}, ["track parcel P1"])


@pytest.mark.parametrize(
    "reply",
    [
        "I cannot.",
        plan(),
        plan(("a", "refund my order", "b"), ("b", "track my parcel", "a")),
        plan(("a", "refund my order", "z"), ("b", "track my parcel")),
        plan(("a", "refund my order"), ("a", "track my parcel")),
        plan(*((str(n), "refund my order") for n in range(9))),
    ],
)
async def test_a_plan_that_cannot_be_run_starts_nothing(reply):
    desk = desk_of(agent := billing(), shipping(), model=ScriptedModel([reply]))
    assert isinstance((await desk.run(OFF_TOPIC)).error, NoRoute)
    assert agent.stats.runs == 0


async def test_decomposition_has_a_bounded_depth():
    model = FunctionModel(lambda request: plan(("a", OFF_TOPIC), ("b", OFF_TOPIC)))
    result = await desk_of(billing(), shipping(), model=model, max_depth=2).run(OFF_TOPIC)
    assert isinstance(result.error, NoRoute) and result.steps == 3


async def test_a_pause_in_one_sub_task_repeats_neither_the_plan_nor_the_other(store_url):
    (free, paid), (guarded, approved) = bank(), bank(approval=True)

    async def pay(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    agents = billing(pay, tools=[guarded]), shipping(pay, tools=[free])
    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(*agents, model=ScriptedModel([BOTH])))
        paused = await desk.run(OFF_TOPIC)
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).output == {"a": "paid 5", "b": "paid 5"}
    assert paid == approved == [5]


async def test_a_person_routes_a_task_once_and_that_users_next_needs_nobody(tmp_path):
    url = f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    async with Runtime(store=url) as runtime:
        await runtime.start(desk := desk_of(billing(), shipping(), autonomy="auto"))
        [item] = (await desk.run(OFF_TOPIC, user_id="u1")).pending
        assert item.kind == "escalation" and "No agent reaches" in item.reason
        other = {"billing": "shipping", "shipping": "billing"}[item.arguments["agent"]]
        await runtime.approve(item.id, arguments={"agent": other})
        assert (await runtime.resume(item.run_id)).agent == other
    async with Runtime(store=url) as runtime:
        await runtime.start(desk := desk_of(billing(), shipping()))
        assert (await desk.run(OFF_TOPIC, user_id="u1")).agent == other
        assert isinstance((await desk.run(OFF_TOPIC, user_id="u2")).error, NoRoute)


async def test_a_correction_for_a_tenant_reaches_its_users_only():
    desk = desk_of(billing(), shipping())
    await desk.correct("shipping", OFF_TOPIC, tenant_id="t1")
    assert (await desk.run(OFF_TOPIC, tenant_id="t1", user_id="u1")).agent == "shipping"
    assert not (await desk.run(OFF_TOPIC, tenant_id="t2", user_id="u1")).ok
    desk.remove("shipping")
    assert isinstance((await desk.run(OFF_TOPIC, tenant_id="t1")).error, NoRoute)


async def test_an_orchestrator_can_be_an_agent_of_another():
    shop = Capability("shop", examples=["refund my order", "where is my parcel"])
    inner = desk_of(billing(), shipping(), capabilities=[shop])
    outer = Orchestrator("front", agents=[inner], embedder="lexical")
    assert (await outer.run("where is my parcel")).agent == "shipping"


async def test_what_a_model_makes_of_the_sub_answers_is_released_by_a_person_too():
    model = ScriptedModel([BOTH, '{"text": "all done"}'])
    desk = desk_of(billing(), shipping(), model=model, autonomy="supervised")

    def person(item):
        return item.arguments.get("output") != {"text": "all done"}

    result = await desk.run(Task(OFF_TOPIC, output_schema={"type": "object"}), approver=person)
    assert isinstance(result.error, Rejected)


async def test_a_sub_task_keeps_the_inputs_of_its_task():
    model = ScriptedModel([plan(("a", "refund my order"), ("b", "where is my parcel", "a"))])
    desk = desk_of(billing(), shipping(lambda task: task.data["inputs"]), model=model)
    result = await desk.run(Task(OFF_TOPIC, data={"inputs": {"mine": 1}}))
    assert result.output == {"mine": 1, "a": "refunded"}


async def test_inputs_that_are_no_mapping_are_kept_too():
    model = ScriptedModel([plan(("a", "refund my order"), ("b", "where is my parcel", "a"))])
    desk = desk_of(billing(), shipping(lambda task: task.data["inputs"]), model=model)
    result = await desk.run(Task(OFF_TOPIC, data={"inputs": [1]}))
    assert result.output == {"inputs": [1], "a": "refunded"}


async def test_a_task_that_wakes_an_agent_is_not_split_and_one_that_does_not_is():
    desk = desk_of(billing(), shipping(), model=(model := ScriptedModel([BOTH])))
    gardener = billing(lambda: "a fern", name="gardener")
    desk.add(gardener, on="task", when=lambda entry: "garden" in entry.content["data"])
    assert (await desk.run(Task(OFF_TOPIC, data={"garden": 1}))).output == "a fern"
    assert not model.requests
    assert (await desk.run(OFF_TOPIC)).output == {"a": "refunded", "b": "on its way"}


TWO_REQUESTS = "Refund order A1, and tell me where is my parcel B2"


async def test_a_task_with_parts_for_two_agents_is_split_even_if_one_agent_fits():
    desk = desk_of(billing(), shipping(), model=(model := ScriptedModel([BOTH])))
    assert (await desk.router.route(TWO_REQUESTS)).agent is not None
    assert (await desk.run("Refund order A1, and please refund order A2")).ok
    assert not model.requests
    assert (await desk.run(TWO_REQUESTS)).output == {"a": "refunded", "b": "on its way"}


@pytest.mark.parametrize("reply", [plan(), plan(("a", "refund my order")), "I cannot."])
async def test_such_a_task_keeps_its_route_if_the_planner_does_not_split_it(reply):
    agents = billing(lambda prompt: prompt), shipping(lambda prompt: prompt)
    desk = desk_of(*agents, model=FunctionModel(lambda request: reply))
    assert (await desk.run(TWO_REQUESTS)).output == TWO_REQUESTS


@pytest.mark.parametrize("can_be_split", [False, True])
async def test_every_step_is_routed_before_any_begins(can_be_split):
    first = plan(("a", "refund my order"), ("b", OFF_TOPIC, "a"))
    model = ScriptedModel([first, BOTH if can_be_split else plan()])
    result = await desk_of(agent := billing(), shipping(), model=model).run(OFF_TOPIC)
    assert (result.ok, agent.stats.runs, result.steps) == (can_be_split, 2 * can_be_split, 2)
    assert can_be_split or "the step 'b'" in str(result.error)


@pytest.mark.parametrize(
    "replies",
    [
        [
            '{"subtasks": [{"id": 1, "prompt": "track my parcel", "needs": null},'
            '{"id": 2, "prompt": "refund my order", "needs": [1]}]}'
        ],
        [f"Here is [my] plan:\n```json\n{plan(('a', 'refund my order'))}\n```\nGood luck."],
        [f"<think>{BOTH}</think>" + '[{"prompt": "refund my order"}]'],
        ["Let me think.", plan(("a", "refund my order"))],
    ],
)
async def test_an_untidy_plan_is_accepted_or_asked_for_again(replies):
    desk = desk_of(billing(), shipping(), model=ScriptedModel(replies))
    assert (await desk.run(OFF_TOPIC)).output == "refunded"


async def test_no_route_says_what_was_wrong_with_the_plan():
    desk = desk_of(billing(), shipping(), model=FunctionModel(lambda request: "I cannot."))
    assert "did not answer with JSON" in str((await desk.run(OFF_TOPIC)).error)
