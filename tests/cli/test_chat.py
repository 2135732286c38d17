import signal
import threading

import pytest

from tests.models.server import Provider, Reply, Stream


def words(*pieces):
    """A streamed answer. A piece that is an event holds it back."""
    events = [
        {"choices": [{"index": 0, "delta": {"content": p}}]} if isinstance(p, str) else p
        for p in pieces
    ]
    return Stream([*events, {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}])


@pytest.fixture
def provider(cli):
    with Provider() as provider:
        cli.env["OLLAMA_BASE_URL"] = provider.url
        yield provider


def test_a_model_and_skills_are_enough_and_the_answer_streams(cli, provider):
    cli.write("skills/stock/SKILL.md", "---\nname: stock\ndescription: Counts pens\n---\nCount.")
    provider.will(words("Hello, ", rest := threading.Event(), "Sam\x1b[2J"), words("Sam."))
    chat = cli.start("chat", "--model", "ollama:m", "--skills", "skills", "--instructions", "Purr.")
    chat.type("I am Sam\n")
    chat.expect("Hello, ")
    rest.set()
    chat.type("\nWho am I?\n/exit\nunread\n")
    assert (chat.wait().code, chat.out) == (0, "Hello, Sam\\x1b[2J\nSam.\n")
    system, *turns = (message["content"] for message in provider.bodies[-1]["messages"])
    assert "Purr." in system and "Counts pens" in system
    assert turns == ["I am Sam", "Hello, Sam\x1b[2J", "Who am I?"]


def test_a_failed_turn_ends_nothing_and_a_session_can_be_taken_up_later(stored, provider):
    provider.will(Reply({"error": {"message": "Bad day"}}, 400), words("Noted."), words("Blue."))
    chat = ("chat", "--model", "ollama:m", "--session", "s1")
    first = stored(*chat, input="hello\nI like blue\n")
    assert (first.code, first.out) == (1, "Noted.\n") and "Bad day" in first.err
    assert stored(*chat, input="Which colour?\n").out == "Blue.\n"
    assert "I like blue" in str(provider.bodies[-1]["messages"])


def test_the_person_answers_approvals_even_those_left_from_last_time(stored):
    chat = ("chat", "app.py:refunds", "--session", "s1")
    first = stored(*chat, input="100\nno\n200\ny\n300\n")
    assert first.code == 3 and 'pay {"cents": 300}' in first.err
    assert stored(*chat, input="y\n").out == "paid 300\n"
    assert stored.lines("paid") == ["200", "300"]


def test_ctrl_c_at_a_terminal_stops_the_turn_and_then_the_chat(cli):
    chat = cli.start("chat", "app.py:waiter", terminal=True)
    chat.type("long\n")
    cli.wait_for("waiting")
    chat.signal(signal.SIGINT).expect("(interrupted)")
    chat.type("quick\n")
    chat.expect("waited for quick")
    chat.expect("> ", times=3)
    assert chat.signal(signal.SIGINT).wait().code == 130


def test_with_nothing_to_talk_to_it_says_what_to_give(cli):
    ran = cli("chat")
    assert ran.code == 2 and "Give --model" in ran.err


TEAM = """
from agentkit import ToolCall, tool
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent

pick = tool(lambda: "", name="pick", external=True, final=True)
billing = LoopAgent("billing", model=ScriptedModel([ToolCall("c", "pick")]), tools=[pick])
transfer = ToolCall("c", "transfer_to_billing")
triage = LoopAgent("triage", model=ScriptedModel([transfer]), handoffs=[billing])
"""


def test_a_handoff_is_shown_and_the_person_supplies_an_external_output(cli):
    cli.write("team.py", TEAM)
    ran = cli("chat", "team.py:triage", input="hello\nMay 4\n")
    assert (ran.code, ran.out) == (0, "May 4\n")
    assert "[triage] hands the conversation to billing" in ran.err


def test_reasoning_is_shown_apart_from_the_answer(cli, provider):
    provider.will(words("<think>Let me\x1b", " see.</think>", "Blue."))
    ran = cli("chat", "--model", "ollama:m", input="Which colour?\n")
    assert ran.out == "Blue.\n" and "[chat] thinks: Let me\\x1b see.\n" in ran.err


def test_a_file_goes_with_the_next_message_only(cli, provider):
    cli.write("first.csv", "pens,3")
    cli.write("my notes", "ink")
    provider.will(words("One."), words("Two."))
    typed = "/attach my notes\n/attach missing.pdf\n/attach\nRead.\nAnd?\n"
    ran = cli("chat", "--model", "ollama:m", "--attach", "first.csv", input=typed)
    assert (ran.code, ran.out) == (1, "One.\nTwo.\n") and "'missing.pdf' cannot be" in ran.err
    assert "error: Give the file's path" in ran.err
    first, _, second = (message["content"] for message in provider.bodies[-1]["messages"])
    assert ([part["text"][-3:] for part in first], second) == (["ad.", "s,3", "ink"], "And?")
