"""Servers that refuse what others accept."""

import re
from dataclasses import replace

import pytest

from agentkit import ChatMessage, Image, ModelError, ModelRequest, ToolCall, ToolSpec
from tests.models.server import Provider, Reply
from tests.models.wires import ASK, CHAT, MESSAGES, RESPONSES, ask, run

CALL = [("call_Zq81hTTw0pLm", "count", "{}")]


def refuse(message):
    return Reply({"object": "error", "message": message}, 400)


def spoken_roles(wire, body):
    """The roles that a chat template checks, which leaves out calls and their results."""
    if wire is RESPONSES:
        return [item["role"] for item in body["input"] if "role" in item]
    if wire is CHAT:
        turns = [turn for turn in body["messages"] if not turn.get("tool_calls")]
        return [turn["role"] for turn in turns if turn["role"] in ("user", "assistant")]
    turns = [turn for turn in body["messages"] if turn["content"][-1]["type"] in ("text", "image")]
    return [turn["role"] for turn in turns]


def alternating(wire, reply):
    def serve(request):
        roles = spoken_roles(wire, request.body)
        if roles != (["user", "assistant"] * len(roles))[: len(roles)]:
            return refuse("Conversation roles must alternate user/assistant/user/assistant/...")
        return reply(request)

    return serve


async def test_roles_alternate_after_compaction(wire, server, model, loop, streamed):
    server.default = alternating(wire, wire.answer("Noted. " * 100))
    agent = loop(model, context_window=1000)
    assert all([(await run(agent, streamed, session_id="s")).ok for _ in range(8)])
    assert "Summary of the conversation" in str(server.bodies[-1])


async def test_roles_alternate_after_empty_replies_and_a_turn_that_ended_in_a_result(
    wire, server, model, loop, streamed
):
    replies = iter([wire.answer(calls=CALL), *[wire.answer("")] * 4, wire.answer("fine")])
    server.default = alternating(wire, lambda request: next(replies)(request))
    agent = loop(model)
    assert "empty" in str((await run(agent, streamed, session_id="s")).error)
    assert (await run(agent, streamed, session_id="s")).output == "fine"


async def test_any_given_history_is_made_to_alternate_and_loses_no_text(wire, server, model):
    server.default = alternating(wire, wire.answer("ok"))
    history = [
        ChatMessage("assistant", "one"),
        ChatMessage("assistant", "two"),
        ChatMessage("user", "three"),
        ChatMessage("assistant", ""),
        ChatMessage("user", [Image("https://example.com/four")]),
        ChatMessage("assistant", tool_calls=[ToolCall("a", "plot")]),
        ChatMessage("tool", [Image("https://example.com/five")], tool_call_id="a"),
    ]
    await ask(model, ModelRequest(messages=history))
    assert re.search("one.*two.*three.*four.*five", str(server.bodies[-1]))


def mistral(request):
    messages = request.body["messages"]
    for call_id, _ in CHAT.calls_in(request.body):
        if not re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return refuse(f"Tool call id was {call_id} but must be a-z, 0-9, with a length of 9.")
    if "stream_options" in request.body:
        return refuse({"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]})
    if any(message["content"] is None for message in messages):
        return refuse("content must be a string")
    return CHAT.answer("fine")(request)


@pytest.mark.parametrize("provider", ["mistral", None])
async def test_a_turn_can_fall_back_to_mistral_named_or_not(server, loop, streamed, provider):
    server.will(CHAT.answer(calls=CALL))
    server.default = Reply({"error": "Down"}, 503)
    with Provider() as second:
        second.default = mistral
        first = CHAT.model("m", base_url=server.url, retries=0)
        agent = loop([first, CHAT.model("m", provider=provider, base_url=second.url)])
        assert (await run(agent, streamed)).output == "fine"
    [(call_id, _)] = CHAT.calls_in(second.bodies[-1])
    assert CHAT.results_in(second.bodies[-1]) == [(call_id, "counted ")]
    assert (len(second.requests) == 1) == (provider == "mistral")


async def test_a_gateway_that_refuses_max_tokens_is_asked_its_own_way_from_then_on(server):
    server.will(refuse("'max_tokens' is not supported. Use 'max_completion_tokens' instead."))
    server.default = CHAT.answer("ok")
    model = CHAT.model("m", base_url=server.url)
    for _ in range(2):
        await ask(model, replace(ASK, max_tokens=9))
    assert [body.get("max_completion_tokens") for body in server.bodies] == [None, 9, 9]


async def test_a_server_that_refuses_both_spellings_is_not_asked_for_ever(server):
    def serve(request):
        if "max_tokens" in request.body:
            return refuse("Use 'max_completion_tokens' instead.")
        return refuse("extra_forbidden: max_completion_tokens")

    server.default = serve
    with pytest.raises(ModelError, match="max_completion_tokens"):
        await ask(CHAT.model("m", base_url=server.url), replace(ASK, max_tokens=9))
    assert len(server.requests) <= 3


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
async def test_a_limit_in_the_settings_is_renamed_and_clamped_however_it_is_spelt(
    wire, server, name
):
    server.default = wire.answer("ok")
    model = wire.model("m", provider="deepseek", base_url=server.url, settings={name: 900})
    for asked in (None, 50):
        await ask(model, replace(ASK, max_tokens=asked))
    limits = [{k: v for k, v in body.items() if k.startswith("max_")} for body in server.bodies]
    assert limits == [{wire.limit: 900}, {wire.limit: 50}]


async def test_tools_in_the_settings_are_added_to_the_agents(wire, server, loop, streamed):
    server.will(wire.answer("ok"))
    search, code = {"type": "web_search"}, {"type": "code_execution", "name": "code"}
    model = wire.model("m", base_url=server.url, settings={"tools": [search]})
    await run(loop(model, model_settings={"tools": [code, search, {"name": "count"}]}), streamed)
    own, *added = server.bodies[0]["tools"]
    assert (own.get("function", own)["description"], added) == ("Count stock.", [search, code])


async def test_settings_about_tools_are_sent_only_with_tools(server):
    server.default = MESSAGES.answer("ok")
    model = MESSAGES.model("m", base_url=server.url, settings={"tool_choice": {"type": "auto"}})
    await ask(model)
    await ask(model, replace(ASK, tools=[ToolSpec("add", "Add.", {"type": "object"})]))
    assert ["tool_choice" in body for body in server.bodies] == [False, True]
