"""A model passes the conversation to another agent, which keeps it until it hands back."""

import dataclasses
import itertools
import signal

import anyio
import pytest

from agentkit import (
    ChatMessage,
    DepthExceeded,
    FunctionAgent,
    ModelError,
    ModelRequest,
    Policy,
    Runtime,
    Task,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_bdi import BDIAgent
from agentkit_loop import LoopAgent
from tests.crash.story import PROCESSES, Doomed, url_of
from tests.doubles import approve_and_resume, two_runtimes
from tests.loop.script import SAM, add, batch, call, offered, results, sent, stored
from tests.support import agent, bank

TO_BILLING, TO_TRIAGE = call("transfer_to_billing"), call("transfer_to_triage")


def scripted(name, *replies, **options):
    return LoopAgent(name, model=ScriptedModel(replies), builtins=False, **options)


async def test_the_target_sees_the_conversation_and_keeps_it_until_it_hands_back(runtime):
    billing = scripted("billing", call("add", a=1, b=2), "b1", "b2", TO_TRIAGE, "b3", tools=[add])
    triage = scripted("triage", "t1", TO_BILLING, "t2", TO_BILLING, handoffs=[billing])
    await runtime.start(triage)
    answers = [await triage.run(prompt, **SAM) for prompt in ("q1", "q2", "q3", "q4", "q5")]
    assert [(each.agent, each.output) for each in answers] == [
        *[("triage", "t1"), ("billing", "b1"), ("billing", "b2")],
        *[("triage", "t2"), ("billing", "b3")],
    ]
    assert sent(billing, 0) == ["q1", "t1", "q2"]
    assert offered(billing) == ["add", "transfer_to_triage"]
    own_tool, own_transfer = ["", "3"], ["", "The conversation goes to triage."]
    assert sent(billing) == [
        *["q1", "t1", "q2", *own_tool, "b1", "q3", "b2", "q4", *own_transfer, "t2", "q5"]
    ]
    assert "billing has handed the conversation back" in triage.model.requests[2].system
    said = [text for text in await stored(triage) if len(text) == 2]
    assert said == ["q1", "t1", "q2", "b1", "q3", "b2", "q4", "t2", "q5", "b3"]


@pytest.mark.parametrize("names", [("请求", "账单"), ("x" * 60 + "1", "x" * 60 + "2")])
async def test_targets_whose_names_do_not_fit_a_tool_name_get_distinct_tools(runtime, names):
    def choose_the_second(request):
        assert all(each.name.isascii() and len(each.name) <= 64 for each in request.tools)
        return call(request.tools[1].name)

    targets = [scripted(name, "hello") for name in names]
    model = FunctionModel(choose_the_second)
    triage = LoopAgent("triage", model=model, builtins=False, handoffs=targets)
    await runtime.start(triage)
    result = await triage.run("q")
    assert (result.agent, result.output) == (names[1], "hello")


@pytest.mark.parametrize("name", ["billing", "billing eu", "büro", "x" * 60])
@pytest.mark.parametrize("is_forbidden", [True, False])
async def test_a_policy_names_a_handoff_by_the_real_name_of_its_target(runtime, name, is_forbidden):
    def hand_off_if_possible(request):
        is_first = request.messages[-1].role == "user"
        return call(request.tools[0].name) if request.tools and is_first else "I stay."

    model, target = FunctionModel(hand_off_if_possible), scripted(name, "hello")
    triage = LoopAgent("triage", model=model, builtins=False, handoffs=[target])
    await runtime.start(triage)
    policy = Policy(
        **{"forbidden_tools" if is_forbidden else "allowed_tools": [f"transfer_to_{name}"]}
    )
    result = await triage.run("q", policy=policy)
    assert result.agent == ("triage" if is_forbidden else name)
    assert len(target.model.requests) == (0 if is_forbidden else 1)


async def test_the_holder_is_remembered_after_a_pause_and_a_restart(reopened):
    pay, paid = bank(approval=True)

    def team(triage_replies, billing_replies):
        billing = scripted("billing", *billing_replies, tools=[pay])
        return scripted("triage", *triage_replies, handoffs=[billing])

    async with reopened() as runtime:
        await runtime.start(triage := team([TO_BILLING], [call("pay", cents=5)]))
        paused = await triage.run("refund me", **SAM)
    async with reopened() as runtime:
        await runtime.start(team([], ["refunded"]))
        result = await approve_and_resume(runtime, paused)
    assert (result.agent, result.output, paid) == ("billing", "refunded", [5])
    async with reopened() as runtime:
        await runtime.start(triage := team([], ["welcome"]))
        result = await triage.run("thanks", **SAM)
    assert (result.agent, result.output) == ("billing", "welcome")


async def test_the_target_sees_the_tools_that_ran_for_this_prompt_but_its_guarded_prompt():
    billing = scripted("billing", "b1", input_guard=lambda task, ctx: "guarded")
    replies = call("add", a=1, b=2), batch(TO_BILLING, text="One moment.")
    await scripted("triage", *replies, tools=[add], handoffs=[billing]).run("q1")
    assert sent(billing) == ["guarded", "", "3"]


async def test_a_target_that_gets_the_turn_again_remembers_what_it_did():
    pay, paid = bank()
    billing = scripted("billing", call("pay", cents=5), TO_TRIAGE, "done", tools=[pay])
    triage = scripted("triage", TO_BILLING, TO_BILLING, handoffs=[billing])
    assert (await triage.run("q1")).output == "done"
    assert sent(billing) == ["q1", "", "paid 5", "", "The conversation goes to triage.", "q1"]
    assert paid == [5] and "handed the conversation back" in results(triage)[0].text


def summarising(first_reply):
    """A model that gives one reply, and otherwise only writes summaries."""

    def reply(request):
        model.summaries += (is_summary := "Summarise" in (request.system or ""))
        return "They talked." if is_summary else first_reply

    model = FunctionModel(reply)
    model.summaries = 0
    return model


@pytest.mark.parametrize(("window", "words"), [(4000, 200), (None, 4000)])
async def test_the_history_that_is_passed_on_does_not_grow_without_bound(window, words):
    sizes = []

    @agent("billing")
    async def billing(task: Task):
        sizes.append(ModelRequest(messages=task.conversation).estimate_tokens())
        return "word " * words

    model = summarising(TO_BILLING)
    triage = LoopAgent("triage", model=model, handoffs=[billing], context_window=window)
    for number in range(40):
        assert (await triage.run(f"q{number}", **SAM)).agent == "billing"
    assert max(sizes) <= (window or 50_000) and 2 <= model.summaries <= 10
    assert len([text for text in await stored(triage) if text.startswith("q")]) == 40


@pytest.mark.parametrize("words", [200, 3000], ids=["short", "each longer than the window"])
async def test_a_target_gets_each_message_once_through_compactions_and_pauses(runtime, words):
    pay, paid = bank(approval=True)
    answers = [f"b{number} " + "word " * words for number in range(16)]
    replies = [reply for answer in answers for reply in (call("pay", cents=1), answer)]
    billing, model = scripted("billing", *replies, tools=[pay]), summarising(TO_BILLING)
    triage = LoopAgent("triage", model=model, handoffs=[billing], context_window=4000)
    await runtime.start(triage)
    for number in range(16):
        paused = await triage.run(f"q{number}", **SAM)
        summaries = model.summaries
        assert (await approve_and_resume(runtime, paused)).agent == "billing"
        assert model.summaries == summaries
    said = [text.split()[0] for text in sent(billing) if text and not text.startswith("paid")]
    assert said == [f"{who}{number}" for number in range(16) for who in "qb"][:-1]
    assert model.summaries and len(paid) == 16


async def test_a_chain_of_handoffs_is_remembered_and_can_be_left_in_one_step():
    refunds = scripted("refunds", "r1", "r2", TO_TRIAGE)
    billing = scripted("billing", call("transfer_to_refunds"), "b1", handoffs=[refunds])
    triage = scripted("triage", TO_BILLING, "t1", TO_BILLING, handoffs=[billing])
    answers = [await triage.run(prompt, **SAM) for prompt in ("q1", "q2", "q3", "q4")]
    assert [(each.agent, each.output) for each in answers] == [
        *[("refunds", "r1"), ("refunds", "r2"), ("triage", "t1"), ("billing", "b1")]
    ]
    assert offered(refunds) == ["transfer_to_triage", "transfer_to_billing"]
    assert sent(refunds) == ["q1", "r1", "q2", "r2", "q3"]
    assert sent(billing)[-5:] == ["q2", "r2", "q3", "t1", "q4"]


async def test_any_kind_of_agent_can_be_the_target_and_its_output_keeps_its_type():
    @dataclasses.dataclass
    class Seen:
        said: list[str]

    def listen(task) -> Seen:
        return Seen([message.text for message in task.conversation] + [task.prompt])

    clerk = BDIAgent("clerk")

    @clerk.plan("answer")
    async def answer(it):
        return "filed"

    targets = [FunctionAgent(listen, name="billing"), clerk]
    triage = scripted("triage", "t1", TO_BILLING, call("transfer_to_clerk"), handoffs=targets)
    await triage.run("q1", **SAM)
    assert (await triage.run("q2", **SAM)).output == Seen(["q1", "t1", "q2"])
    result = await triage.run("answer")
    assert (result.agent, result.output) == ("clerk", "filed")


async def test_a_target_in_another_runtime_holds_and_returns_the_conversation():
    async with two_runtimes() as (near, far):
        await far.start(billing := scripted("billing", "b1", TO_TRIAGE))
        triage = scripted("triage", TO_BILLING, "t1", handoffs=[near.remote("billing")])
        await near.start(triage)
        answers = [await triage.run(prompt, **SAM) for prompt in ("q1", "q2")]
    assert [(each.agent, each.output) for each in answers] == [("billing", "b1"), ("triage", "t1")]
    assert sent(billing) == ["q1", "b1", "q2"]


async def test_a_loop_catches_up_with_a_conversation_from_another_kind_of_agent():
    billing, said = scripted("billing", "b1", "b2"), []

    @agent()
    async def front(task, ctx):
        result = await ctx.hand_off(billing, Task(task.prompt, conversation=[*said]))
        said.extend([ChatMessage("user", task.prompt), ChatMessage("assistant", result.output)])
        return result

    await front.run("q1", **SAM)
    said += [ChatMessage("user", "q2"), ChatMessage("assistant", "other")]
    await front.run("q3", **SAM)
    assert sent(billing) == ["q1", "b1", "q2", "other", "q3"]


async def test_agents_that_keep_handing_a_turn_to_each_other_are_stopped():
    billing = LoopAgent("billing", model=FunctionModel(lambda request: TO_TRIAGE))
    triage = scripted("triage", *[TO_BILLING] * 6, "t1", handoffs=[billing])
    error = (await triage.run("q1", **SAM)).error
    assert isinstance(error, DepthExceeded) and "keep handing" in str(error)
    assert (await triage.run("q2", **SAM)).agent == "triage"


async def test_a_holder_that_fails_keeps_the_conversation_but_a_new_target_does_not():
    billing = scripted("billing", ModelError("down"), "b1", ModelError("down"), "b2")
    triage = scripted("triage", TO_BILLING, TO_BILLING, handoffs=[billing])
    answers = [await triage.run(prompt, **SAM) for prompt in ("q1", "q2", "q3", "q4")]
    assert [each.output for each in answers] == [None, "b1", None, "b2"]
    assert sent(billing) == ["q2", "b1", "q4"]


async def test_a_conversation_keeps_its_trust_in_both_directions():
    read = tool(lambda: "a page", name="read", untrusted=True)
    billing = scripted("billing", call("read"), "b1", TO_TRIAGE, tools=[read])
    triage = scripted("triage", TO_BILLING, "t1", handoffs=[billing])
    assert [(await triage.run(q, **SAM)).trust for q in ("q1", "q2")] == ["untrusted"] * 2


async def test_only_the_first_of_two_transfers_is_made():
    billing, tech = scripted("billing", "b1"), scripted("tech")
    both = batch(TO_BILLING, call("transfer_to_tech"))
    triage = scripted("triage", both, handoffs=[billing, tech])
    assert (await triage.run("q1", **SAM)).agent == "billing"
    assert "The conversation was not transferred." in await stored(triage)


async def test_a_policy_applies_to_a_transfer_as_to_any_tool():
    triage = scripted("triage", TO_BILLING, "t1", handoffs=[scripted("billing")])
    result = await triage.run("q1", policy=Policy(forbidden_tools=["transfer_*"]))
    assert (result.agent, offered(triage), results(triage)[0].is_error) == ("triage", [], True)


async def test_no_session_keeps_an_answer_that_the_first_agent_has_yet_to_guard():
    billing = scripted("billing", "card 4111", "b2")
    redact = lambda output, ctx: output.replace("4111", "****")  # noqa: E731
    triage = scripted("triage", TO_BILLING, handoffs=[billing], output_guard=redact)
    async with Runtime() as runtime:
        await runtime.start(triage, billing)
        result = await triage.run("q1", **SAM)
        assert (result.agent, result.output) == ("billing", "card ****")
        assert await stored(billing) == ["q1"]
        await triage.run("q2", **SAM)
    assert sent(billing) == ["q1", "card ****", "q2"]


async def test_deleting_a_session_deletes_what_its_targets_keep(runtime):
    billing = scripted("billing", "b1")
    await runtime.start(triage := scripted("triage", TO_BILLING, handoffs=[billing]), billing)
    await triage.run("q1", **SAM)
    assert await stored(billing) == ["q1", "b1"]
    await triage.sessions.delete("s", user_id="sam")
    assert await stored(billing) == []


@pytest.mark.parametrize(
    ("names", "words"),
    [(["a", "a"], "two handoffs"), (["a.b", "a_b"], "two handoffs"), (["triage"], "own name")],
)
def test_handoffs_that_cannot_be_told_apart_are_refused(names, words):
    with pytest.raises(UsageError, match=words):
        scripted("triage", handoffs=[FunctionAgent(lambda: "", name=name) for name in names])


async def test_other_bad_handoffs_are_refused():
    for wrong in (["billing"], scripted("billing")):
        with pytest.raises(UsageError, match="list of agents"):
            scripted("triage", handoffs=wrong)
    clash = tool(lambda: "", name="transfer_to_billing")
    result = await scripted("triage", tools=[clash], handoffs=[scripted("billing")]).run("q1")
    assert "both a tool and a handoff" in str(result.error)


async def two_turns(store):
    billing = LoopAgent("billing", model=FunctionModel(lambda r: f"re {r.messages[-1].text}"))
    triage = LoopAgent("triage", model=FunctionModel(lambda r: TO_BILLING), handoffs=[billing])
    async with Runtime(store=store, lease=0.2) as runtime:
        await runtime.start(triage, billing)
        answers = [await triage.run(q, run_id=q, **SAM) for q in ("q1", "q2")]
        return answers, await stored(triage), await stored(billing)


def die_at(boundary, url):
    anyio.run(two_turns, Doomed(Runtime().open_store(url), boundary))


async def test_a_kill_at_any_commit_leaves_each_turn_once_in_each_session(tmp_path):
    for boundary in itertools.count(2, 2):
        (folder := tmp_path / str(boundary)).mkdir()
        (process := PROCESSES.Process(target=die_at, args=(boundary, url_of(folder)))).start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        answers, of_triage, of_billing = await two_turns(url_of(folder))
        assert [(each.agent, each.steps) for each in answers] == [("billing", 2), ("billing", 1)]
        assert of_billing == of_triage[:1] + of_triage[3:] == ["q1", "re q1", "q2", "re q2"]
        if process.exitcode == 0:
            break
    assert boundary > 10
