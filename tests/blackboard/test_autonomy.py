import re

import pytest

from agentkit import Capability, NoRoute, Rejected, Runtime, Task
from agentkit.testing import FunctionModel
from agentkit_blackboard import Autonomy
from tests.blackboard.desk import billing, clerk, desk_of, shipping
from tests.blackboard.test_routing import sample
from tests.support import ASK, bank


class Person:
    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    def __call__(self, item):
        self.asked.append(item)
        return self.answers.pop(0) if self.answers else True


@pytest.mark.parametrize(
    ("autonomy", "questions"),
    [
        ("manual", ["Give", "Policy", "Release"]),
        ("supervised", ["Give", "Release"]),
        (Autonomy("auto", threshold=0.99), ["Give"]),
        ("auto", []),
        (Autonomy("auto_aggressive", threshold=0.99), []),
    ],
)
async def test_each_level_pauses_where_it_says(autonomy, questions, store_url):
    pay, paid = bank()

    async def handle(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(billing(handle, tools=[pay]), autonomy=autonomy))
        result, asked = await desk.run("refund my order"), []
        while result.status == "paused":
            asked.append(result.pending[0].reason.split()[0])
            await runtime.approve(result.pending[0].id)
            result = await runtime.resume(result.run_id)
    assert (asked, result.output, paid) == (questions, "paid 5", [5])


async def test_a_person_rejects_or_modifies_the_task_or_its_answer():
    desk = desk_of(agent := billing(lambda prompt: prompt), shipping(), autonomy="supervised")

    def run(*answers):
        return desk.run("refund my order", approver=Person(*answers))

    assert isinstance((await run(False)).error, Rejected) and agent.stats.runs == 0
    assert (await run({"prompt": "refund half"})).output == "refund half"
    assert (await run(True, {"output": "edited"})).output == "edited"
    withheld = await run(True, False)
    assert isinstance(withheld.error, Rejected) and withheld.output is None
    assert isinstance((await run({"agent": "nobody"})).error, NoRoute)
    assert (await run({"agent": "shipping"})).output == "on its way"


async def test_failures_bring_a_person_in_and_approved_successes_let_them_go():
    broken = True
    desk = desk_of(
        billing(lambda: 1 / (not broken)), autonomy="auto", approver=(person := Person())
    )
    await desk.run("refund my order")
    assert person.asked == []
    for _ in range(4):
        await desk.run("refund my order")
    broken, while_broken = False, len(person.asked)
    for _ in range(12):
        await desk.run("refund my order")
    thresholds = [float(re.search(r"threshold of (\S+)", i.reason)[1]) for i in person.asked]
    assert 0 < while_broken < len(thresholds) < while_broken + 12
    assert thresholds[0] > 0.6 and thresholds[-1] < max(thresholds)
    assert "past success" in person.asked[0].reason


async def test_a_strict_schema_earns_the_confidence_to_go_ahead():
    def run(schema):
        desk = desk_of(billing(), autonomy=Autonomy("auto", threshold=0.85))
        return desk.run(Task("refund it", capability="refund", output_schema=schema))

    assert (await run({"type": "string"})).status == "paused"
    assert (await run({"enum": ["refunded", "refused"]})).ok


async def test_a_corrected_answer_is_posted_and_lowers_confidence():
    desk = desk_of(billing(lambda: "wrong"), autonomy="supervised")
    person = Person(True, {"output": "right"})
    result = await desk.run("refund my order", approver=person)
    posted = await desk.board(result.session_id).read(kind="result")
    assert (result.output, [entry.content for entry in posted]) == ("right", ["wrong", "right"])
    await desk.run("refund my order", approver=person)
    assert re.search(r"threshold of 0.65 .* past success 0.60", person.asked[2].reason)


@pytest.mark.parametrize(
    ("answers", "says"),
    [
        ([True, {"answer": "right"}], "can change output, but not 'answer'"),
        ([{"capability": "refnud"}], "no capability of 'billing'"),
    ],
)
async def test_a_mistyped_change_is_not_taken_for_an_approval(answers, says):
    desk = desk_of(billing(), autonomy="supervised")
    assert says in str((await desk.run("refund my order", approver=Person(*answers))).error)


@pytest.mark.parametrize("level", ["manual", "supervised"])
async def test_a_person_is_asked_before_a_task_goes_to_the_agents_that_it_wakes(level, runtime):
    seen = []
    await runtime.start(desk := desk_of(autonomy=level))
    desk.add(billing(lambda task: seen.append(task) or "done"), on="task")
    refused = await desk.run("refund order A1", approver=lambda item: False)
    assert isinstance(refused.error, Rejected) and seen == []
    [item] = (await desk.run("refund order A2")).pending
    await runtime.approve(item.id, arguments={"prompt": "refund order A3"})
    assert (await runtime.resume(item.run_id, approver=lambda item: True)).output == "done"
    [task] = seen
    assert task.prompt == task.data["entries"][0]["content"]["prompt"] == "refund order A3"


@pytest.mark.parametrize("level", ["manual", "supervised", "auto"])
async def test_no_text_is_streamed_while_a_person_may_still_reject_the_answer(level):
    desk = desk_of(clerk(lambda request: "Refunding 5000."), autonomy=level)
    async with desk.stream("refund my order", approver=Person(True, False)) as events:
        text = "".join([event.text async for event in events if event.type == "text"])
    assert text == ("Refunding 5000." if level == "auto" else "")


async def test_plain_requests_that_are_routed_rightly_rarely_need_a_person_or_the_premium_model():
    models = {tier: FunctionModel(lambda _, tier=tier: tier) for tier in ("cheap", "premium")}

    async def think(ctx):
        return (await ctx.call_model("unused:model", ASK)).text

    offers = [
        Capability(route["name"], description=route["description"], examples=route["examples"])
        for route in sample("routes")
    ]
    agents = [billing(think, name=offer.name, capabilities=[offer]) for offer in offers]
    desk = desk_of(*agents, embedder="local", autonomy="auto", models=models)
    person, tiers = Person(), []
    for user, request in enumerate(sample("new_subjects")):
        if (await desk.router.route(request["query"])).agent == request["route"]:
            result = await desk.run(request["query"], approver=person, user_id=str(user))
            tiers.append(result.output)
    assert len(tiers) > 40 and max(len(person.asked), tiers.count("premium")) <= len(tiers) / 5
