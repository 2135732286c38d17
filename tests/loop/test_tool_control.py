"""Which tools a model is offered, whether it must call one, and tools that end the turn."""

import dataclasses

import pytest

from agentkit import InvalidOutput, Policy, PolicyDenied, Task, UsageError, tool
from tests.doubles import approve_and_resume
from tests.loop.script import SAM, add, batch, call, looping, offered, results, started, stored
from tests.support import bank

SEARCH = {"type": "web_search"}
ADD = call("add", a=1, b=2)


def choices(agent):
    return [request.tool_choice for request in agent.model.requests]


async def test_select_tools_chooses_at_each_step_and_no_other_tool_runs():
    pay, paid = bank()

    async def choose(tools, ctx):
        return [each for each in tools if each.name == "add"] if ctx.steps < 2 else ["pay"]

    replies = ADD, call("pay", cents=1), call("pay", cents=2), "done"
    agent = looping(*replies, tools=[add, pay], select_tools=choose)
    assert (await agent.run("go")).output == "done"
    assert [offered(agent, step) for step in range(3)] == [["add"], ["add"], ["pay"]]
    assert paid == [2] and "not available at this step" in results(agent)[1].text


async def test_a_replay_offers_what_was_offered_before(runtime):
    (pay, paid), names = bank(approval=True), ["pay"]
    agent = await started(
        runtime, call("pay", cents=1), "done", tools=[pay], select_tools=lambda tools, ctx: names
    )
    paused = await agent.run("go")
    names.clear()
    assert (await approve_and_resume(runtime, paused)).ok
    assert (paid, offered(agent)) == ([1], [])


@pytest.mark.parametrize("chosen", [None, "add", ["sub"], [3]])
async def test_a_bad_selection_fails_the_run(chosen):
    result = await looping("done", tools=[add], select_tools=lambda tools, ctx: chosen).run("go")
    assert isinstance(result.error, UsageError) and "select_tools" in str(result.error)


@pytest.mark.parametrize("policy", [Policy(forbidden_tools=["p*"]), Policy(allowed_tools=["add"])])
async def test_a_forbidden_tool_is_not_offered_and_is_still_denied(policy):
    pay, paid = bank()
    agent = looping(call("pay", cents=1), "done", tools=[add, pay], builtins=False)
    result = await agent.run("go", policy=policy)
    assert (offered(agent), paid, result.calls[0].status) == (["add"], [], "denied")


@pytest.mark.parametrize(
    ("rule", "expected"), [("forbidden_tools", []), ("allowed_tools", ["add"])]
)
async def test_a_policy_that_uses_an_alias_decides_whether_the_tool_is_offered(rule, expected):
    agent = looping("done", tools=[tool(add, aliases=["plus"])], builtins=False)
    await agent.run("go", policy=Policy(**{rule: ["plus"]}))
    assert offered(agent) == expected


@pytest.mark.parametrize("choice", ["required", "add", lambda ctx: "add"])
async def test_a_forced_choice_applies_to_the_first_step_of_each_turn(choice):
    agent = looping(ADD, "3", ADD, "3", tools=[add], tool_choice=choice)
    for _ in range(2):
        await agent.run("go", **SAM)
    assert choices(agent) == [choice if isinstance(choice, str) else "add", None] * 2


async def test_a_function_can_change_the_choice_and_none_runs_no_tool():
    agent = looping(
        ADD, ADD, "3", tools=[add], tool_choice=lambda ctx: "none" if ctx.steps else "add"
    )
    assert len((await agent.run("go")).calls) == 1
    assert choices(agent) == ["add", "none", "none"]


async def test_a_server_that_ignores_the_choice_causes_a_warning():
    with pytest.warns(UserWarning, match="did not follow tool_choice='add'"):
        await looping("3", tools=[add], tool_choice="add").run("go")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tool_choice": "ad", "tools": [add]}, "no tool of that name.*add"),
        ({"tool_choice": "required"}, "no tool is offered"),
        ({"tool_choice": lambda ctx: 3}, "tool_choice must be"),
    ],
)
async def test_a_choice_that_cannot_be_followed_fails_before_the_model_is_asked(options, words):
    agent = looping("3", builtins=False, **options)
    with pytest.raises(UsageError, match=words):
        (await agent.run("go")).unwrap()
    assert agent.model.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": 3},
        {"tool_choice": tool(add)},
        {"select_tools": []},
        {"hosted_tools": SEARCH},
    ],
)
def test_options_of_the_wrong_type_are_refused(options):
    with pytest.raises(UsageError, match=f"{next(iter(options))} must be"):
        looping(**options)


async def test_hosted_tools_make_the_run_untrusted_also_in_a_replay(runtime):
    pay, paid = bank(sensitive=True)
    agent = await started(runtime, call("pay", cents=1), "ok", tools=[pay], hosted_tools=[SEARCH])
    result = await approve_and_resume(runtime, await agent.run("go"))
    assert (result.trust, paid, agent.model.requests[0].hosted_tools) == (
        "untrusted",
        [1],
        [SEARCH],
    )


@pytest.mark.parametrize(
    "rule", ["forbidden_tools", "allowed_tools", "forbidden_domains", "allowed_domains"]
)
async def test_hosted_tools_are_refused_under_a_policy_that_they_would_escape(rule):
    agent = looping("ok", hosted_tools=[SEARCH])
    result = await agent.run("go", policy=Policy(**{rule: ["example.com"]}))
    assert isinstance(result.error, PolicyDenied) and agent.model.requests == []


@dataclasses.dataclass
class Ticket:
    number: int


@tool(final=True)
async def open_ticket(number: int) -> Ticket:
    return Ticket(number)


async def test_a_final_tool_gives_the_answer_once_the_other_calls_have_run():
    pay, paid = bank()
    replies = call("open_ticket"), batch(call("open_ticket", number=7), call("pay", cents=1))
    agent = looping(*replies, tools=[open_ticket, pay])
    result = await agent.run("go", **SAM)
    assert (result.output, result.steps, paid) == (Ticket(7), 2, [1])
    assert (await stored(agent))[-1] == '{"number":7}'


async def test_a_final_tools_output_must_fit_the_requested_type():
    agent = looping(call("open_ticket", number=7), tools=[open_ticket])
    assert isinstance((await agent.run(Task("go", output_type=list[str]))).error, InvalidOutput)


async def test_an_external_tools_output_goes_back_to_the_model(runtime):
    pick = tool(lambda: "", name="pick_date", external=True)
    agent = await started(runtime, call("pick_date"), "booked", tools=[pick])
    paused = await agent.run("go")
    await runtime.resolve(paused.pending[0].id, "May 4")
    assert (await runtime.resume(paused.run_id)).output == "booked"
    assert results(agent)[0].text == "May 4"


async def test_a_session_keeps_only_what_the_guards_have_passed():
    def redact(text, ctx):
        calls.append(text)
        return getattr(text, "prompt", text).replace("4111", "****")

    calls, replies = [], [batch(ADD, text="I see 4111."), "It is 4111.", "ok"]
    agent = looping(*replies, tools=[add], input_guard=redact, output_guard=redact)
    assert (await agent.run("my 4111", **SAM)).output == "It is ****."
    assert await stored(agent) == ["my ****", "", "3", "It is ****."] and len(calls) == 2
    await agent.run("again", **SAM)
    assert "4111" not in str(agent.model.requests[-1])


@pytest.mark.parametrize("reply", ["It is 4111.", call("look")])
async def test_a_session_does_not_keep_an_answer_that_the_guard_refused(reply):
    def refuse(output, ctx):
        raise KeyError(output)

    look = tool(lambda: "4111", name="look", final=True)
    agent = looping(reply, tools=[look], output_guard=refuse)
    result = await agent.run("go", **SAM)
    assert (type(result.error), result.output) == (PolicyDenied, None)
    assert "4111" not in str(await stored(agent))
