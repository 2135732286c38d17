"""Replies that a provider rejected, paused or could not parse, through a real loop over HTTP."""

import json

import pytest

from agentkit import Budget, ModelError
from tests.models.server import Reply, Stream
from tests.models.wires import CHAT, DONE, MESSAGES, RESPONSES, ask, run

CALL = [("a", "count", '{"note": "x"}')]
TOOL_USE_FAILED = {"error": {"message": "Missing property: bins", "code": "tool_use_failed"}}


@pytest.mark.parametrize("calls", [CALL, ()], ids=["with calls", "text only"])
@pytest.mark.parametrize(
    "reason",
    ["refusal", "schema_enforcement_failed", "content_filter: RECITATION", "a_new_reason"],
)
async def test_a_rejected_reply_runs_nothing_is_charged_and_spoils_no_session(
    wire, server, model, loop, ran, streamed, reason, calls
):
    server.will(wire.ending(reason, "Half an ans", calls), wire.answer("fine"))
    agent, budget = loop(model), Budget(tokens=50_000)
    result = await run(agent, streamed, session_id="s", budget=budget)
    assert isinstance(result.error, ModelError) and reason in str(result.error)
    assert (ran, result.usage.total_tokens, budget.spent_tokens) == ([], 120, 120)

    assert (await run(agent, streamed, session_id="s")).output == "fine"
    assert "Half an ans" not in json.dumps(server.bodies[1])


async def test_code_that_calls_a_model_itself_gets_no_calls_from_a_rejected_reply(
    wire, server, model, streamed
):
    server.will(wire.ending("a_new_reason", calls=CALL))
    response = await ask(model, streamed=streamed)
    assert (response.finish_reason, list(response.tool_calls)) == ("a_new_reason", [])


@pytest.mark.parametrize("reason", ["max_messages", "max_output_tokens", None, "stop"])
async def test_an_incomplete_response_fails(server, loop, streamed, reason):
    server.will(RESPONSES.ending(reason, "Half"))
    result = await run(loop(RESPONSES.model("m", base_url=server.url)), streamed)
    assert isinstance(result.error, ModelError) and result.output == "Half"
    assert (reason if reason and reason != "stop" else "incomplete") in str(result.error)


async def test_a_call_that_is_marked_incomplete_does_not_run(server, loop, ran, streamed):
    whole = RESPONSES.whole(calls=CALL, cut=True)
    whole["output"][0]["status"] = "incomplete"
    server.will(RESPONSES.send(whole), RESPONSES.answer("sorry"))
    result = await run(loop(RESPONSES.model("m", base_url=server.url)), streamed)
    assert (result.output, ran) == ("sorry", [])


@pytest.mark.parametrize(
    ("choice", "shown"),
    [
        ({"finish_reason": "content_filter: RECITATION"}, "RECITATION"),
        ({"finish_reason": "stop", "native_finish_reason": "SAFETY"}, "SAFETY"),
        ({"finish_reason": "model_length", "message": {"content": "Half"}}, "model_length"),
        (
            {
                "finish_reason": "content_filter",
                "content_filter_results": {"hate": {}, "violence": {"filtered": True}},
            },
            "content_filter: violence",
        ),
    ],
    ids=["gemini", "openrouter", "mistral", "azure"],
)
async def test_the_error_gives_the_providers_own_reason(server, loop, streamed, choice, shown):
    reply = {"choices": [choice]}
    server.will(Stream([reply, CHAT.chunk(finish="stop"), DONE]) if streamed else reply)
    result = await run(loop(CHAT.model("m", base_url=server.url)), streamed)
    assert isinstance(result.error, ModelError) and shown in str(result.error)


async def test_the_error_gives_anthropics_explanation_of_a_refusal(server, loop, streamed):
    details = {"type": "refusal", "category": "cyber", "explanation": "This looks like malware."}
    whole = MESSAGES.whole() | {"stop_reason": "refusal", "stop_details": details}
    server.will(MESSAGES.send(whole))
    result = await run(loop(MESSAGES.model("m", base_url=server.url)), streamed)
    assert "This looks like malware." in str(result.error)


def paused(text):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"q": "jam"}}
    whole = MESSAGES.whole(text) | {"stop_reason": "pause_turn"}
    whole["content"].append(search)
    return whole


@pytest.mark.parametrize("text", ["Jam is ", ""])
async def test_a_paused_reply_is_sent_back_and_continued(server, loop, streamed, text):
    server.will(MESSAGES.send(paused(text)), MESSAGES.answer("sweet."), MESSAGES.answer("ok"))
    agent = loop(MESSAGES.model("m", base_url=server.url))
    result = await run(agent, streamed, session_id="s")
    assert (result.output, result.usage.total_tokens) == (f"{text}sweet.", 240)
    blocks = paused(text)["content"]
    assert server.bodies[1]["messages"][1:] == [{"role": "assistant", "content": blocks}]

    await run(agent, streamed, session_id="s")
    assert server.bodies[2]["messages"][1]["content"] == [
        *blocks,
        {"type": "text", "text": "sweet."},
    ]


@pytest.mark.parametrize(("first", "second"), [("[1, ", "2]"), ("Let me look. ", "[1, 2]")])
async def test_a_typed_answer_may_span_a_pause_or_follow_it(server, loop, first, second):
    server.will(paused(first), MESSAGES.answer(second))
    agent = loop(MESSAGES.model("m", base_url=server.url), output_type=list[int])
    assert (await agent.run("go")).output == [1, 2]


@pytest.mark.parametrize("last", [paused("More"), MESSAGES.whole("Cut", cut=True)])
async def test_a_pause_that_never_ends_well_leaves_no_hosted_call_in_the_session(
    server, loop, last
):
    server.will(paused("Looking"), last, MESSAGES.answer("fine"))
    agent = loop(MESSAGES.model("m", base_url=server.url), max_steps=2)
    assert [(await agent.run("go", session_id="s")).ok for _ in range(2)] == [False, True]
    assert "server_tool_use" not in json.dumps(server.bodies[2])


UNUSABLE = {
    "empty": lambda wire: wire.answer(""),
    "only thinking": lambda wire: wire.answer("<think>Hm.</think>"),
    "MALFORMED_FUNCTION_CALL": lambda wire: wire.ending("MALFORMED_FUNCTION_CALL", calls=CALL),
    "function_call_filter": lambda wire: wire.ending("function_call_filter: MALFORMED_CALL"),
    "as text": lambda wire: wire.answer('<tool_call>\n{"name": "count"}\n</tool_call>'),
    "tool_use_failed": lambda wire: Reply(TOOL_USE_FAILED, 400),
    "Missing property": lambda wire: Stream([TOOL_USE_FAILED]),
}


@pytest.mark.parametrize("kind", UNUSABLE)
async def test_an_unusable_reply_is_asked_for_again_twice_and_then_the_turn_fails(
    wire, server, model, loop, ran, streamed, kind
):
    server.will(*[UNUSABLE[kind](wire)] * 5, wire.answer("fine"))
    agent = loop(model)
    failed = await run(agent, streamed, session_id="s")
    assert isinstance(failed.error, ModelError) and len(server.requests) == 3
    assert kind.replace("only thinking", "empty") in str(failed.error)
    assert server.bodies[0] != server.bodies[1], "the model is told what was wrong"

    assert (await run(agent, streamed, session_id="s")).output == "fine" and ran == []
    assert [m.text for m in await agent.sessions.messages("s", user_id=None)] == ["go", "fine"]


async def test_a_reply_that_announces_a_call_but_has_none_is_not_the_answer(server, loop, streamed):
    server.will(CHAT.ending("tool_calls", "Let me check."), CHAT.answer("fine"))
    assert (await run(loop(CHAT.model("m", base_url=server.url)), streamed)).output == "fine"


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=["chat", "responses"])
async def test_usage_that_came_with_a_failure_is_charged(
    wire, server, model, loop, streamed, waits, recovers
):
    error = {"code": "server_error", "message": "It broke."}
    failed = RESPONSES.send(RESPONSES.whole(calls=CALL) | {"status": "failed", "error": error})
    server.default = CHAT.ending("error", calls=CALL) if wire is CHAT else failed
    server.will(server.default, server.default, wire.answer("fine") if recovers else server.default)
    result = await run(loop(model), streamed, budget=(budget := Budget(tokens=50_000)))
    assert (result.ok, result.usage.total_tokens, budget.spent_tokens) == (recovers, 360, 360)


async def test_groqs_stream_reports_usage_and_errors_in_a_field_of_its_own(server):
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    last = CHAT.chunk({"content": "hi"}, "stop")
    server.will(Stream([last | {"x_groq": {"usage": usage}}, DONE]))
    server.will(Stream([last | {"x_groq": {"error": "over_capacity"}}, DONE]))
    model = CHAT.model("m", provider="groq", base_url=server.url, retries=0)
    assert (await ask(model, streamed=True)).usage.total_tokens == 9
    with pytest.raises(ModelError, match="over_capacity"):
        await ask(model, streamed=True)


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        ("\n<think>A draft: {}</think>\n\nThe answer.", "The answer."),
        ("<think>One.</think><think>Two.</think>Yes", "Yes"),
        ("<think>It never ends", ""),
        ("<thin ice> and <think>", "<thin ice> and <think>"),
        (" <thi", " <thi"),
    ],
)
async def test_leading_thinking_is_neither_streamed_nor_returned(
    wire, server, model, streamed, sent, text
):
    server.will(wire.answer(sent))
    assert (await ask(model, streamed=streamed)).text == text


async def test_thinking_that_led_to_a_call_goes_back_to_its_model(server, loop):
    server.will(CHAT.answer("<think>Count first.</think>", CALL), CHAT.answer("3"))
    await loop(CHAT.model("m", base_url=server.url)).run("go")
    assert server.bodies[1]["messages"][1]["content"] == "<think>Count first.</think>"


@pytest.mark.parametrize("status", ["cancelled", "in_progress"])
async def test_the_calls_of_a_response_that_did_not_finish_do_not_run(
    server, loop, ran, waits, status
):
    server.default = RESPONSES.whole(calls=CALL) | {"status": status}
    result = await run(loop(RESPONSES.model("m", base_url=server.url)), False)
    assert (isinstance(result.error, ModelError), ran, len(server.requests)) == (True, [], 3)
    assert f"ended with the status {status!r}" in str(result.error)
