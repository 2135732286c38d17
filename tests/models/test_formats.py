"""What each format sends, and what it reads."""

import dataclasses
import json
import threading

import pytest

from agentkit import ChatMessage, Image, ModelError, ModelRequest, Text, ToolCall, ToolSpec, Usage
from tests.models.server import Stream
from tests.models.wires import ASK, CHAT, DONE, MESSAGES, RESPONSES, THOUGHT, ask

ADD = ToolSpec("add", "Add.", {"type": "object", "properties": {}})


def following(response, **options):
    results = [ChatMessage("tool", "ok", tool_call_id=call.id) for call in response.tool_calls]
    return ModelRequest(messages=[*ASK.messages, response.to_message(), *results], **options)


async def test_text_calls_and_usage_are_read(wire, server, model, streamed):
    text = "Größe: 日本 \u2028 ok"
    server.will(wire.answer(text, [("a", "add", '{"n": 1}'), ("b", "sub", '{"n": 2}')]))
    response = await ask(model, streamed=streamed)

    assert (response.text, response.finish_reason) == (text, "tool_calls")
    assert (response.id, response.model, response.provider_data) == ("r1", "m-1", None)
    calls = [(call.id, call.name, json.loads(call.arguments)) for call in response.tool_calls]
    assert calls == [("a", "add", {"n": 1}), ("b", "sub", {"n": 2})]
    assert response.usage == Usage(
        100, 20, cache_read_tokens=60, cache_write_tokens=10, reasoning_tokens=5
    )
    assert server.requests[0].path == wire.path


@pytest.mark.parametrize(("cut", "reason"), [(False, "stop"), (True, "length")])
async def test_finish_reasons_have_one_name(wire, server, model, streamed, cut, reason):
    server.will(wire.answer("text", cut=cut))
    assert (await ask(model, streamed=streamed)).finish_reason == reason


async def test_a_refusal_is_text_with_its_own_finish_reason(wire, server, model):
    whole = wire.whole("No.")
    if wire is CHAT:
        whole["choices"][0]["message"] = {"content": None, "refusal": "No."}
    elif wire is RESPONSES:
        whole["output"][0]["content"] = [{"type": "refusal", "refusal": "No."}]
    else:
        whole["stop_reason"] = "refusal"
    server.will(whole)
    response = await ask(model)
    assert (response.text, response.finish_reason) == ("No.", "content_filter")


async def test_text_arrives_before_the_stream_ends(wire, server, model):
    events, heard = wire.events(wire.whole("one two three")), threading.Event()

    def script():
        yield from events[:3]
        if heard.wait(30):
            yield from events[3:]

    server.will(Stream(script()))
    assert (await model.stream(ASK, lambda text: heard.set())).text == "one two three"
    assert len(server.requests) == 1


async def test_comments_pings_crlf_and_characters_split_between_packets_change_nothing(
    wire, server, model
):
    events = [{"type": "ping"}, *wire.events(wire.whole("日本語 text"))]
    text = ": PROCESSING\n\n" + "".join(
        e.decode() if e is DONE else f"data:{json.dumps(e, ensure_ascii=False)}\n\n" for e in events
    )
    data = text.replace("\n", "\r\n").encode()
    server.will(Stream([data[at : at + 5] for at in range(0, len(data), 5)]))
    assert (await ask(model, streamed=True)).text == "日本語 text"


async def test_a_server_may_ignore_the_stream_flag_either_way(wire, server, model):
    server.will(wire.whole("whole"), Stream(wire.events(wire.whole("streamed"))))
    assert (await ask(model, streamed=True)).text == "whole"
    assert (await ask(model)).text == "streamed"


async def test_a_broken_call_in_a_given_history_is_sent_as_valid_json(wire, server, model):
    server.will(wire.answer(calls=[("a", "add", "{}")]))
    history = [
        *ASK.messages,
        ChatMessage("assistant", tool_calls=[ToolCall("a", "add", '{"memo":"Dear sup')]),
        ChatMessage("tool", "cut off", tool_call_id="a"),
    ]
    response = await ask(model, ModelRequest(messages=history))
    assert wire.calls_in(server.bodies[0]) == [("a", {})]
    assert response.tool_calls[0].id not in ("", "a")


@pytest.mark.parametrize("foreign", ["functions.add:0", "x" * 80])
async def test_another_providers_call_id_is_made_acceptable(wire, server, foreign):
    server.will(wire.answer("ok"))
    call = ChatMessage("assistant", tool_calls=[ToolCall(foreign, "add")])
    history = [*ASK.messages, call, ChatMessage("tool", "3", tool_call_id=foreign)]
    await ask(
        wire.model("m", provider="openai", base_url=server.url), ModelRequest(messages=history)
    )
    [(call_id, _)] = wire.calls_in(server.bodies[0])
    assert call_id.isidentifier() and len(call_id) <= 40
    assert wire.results_in(server.bodies[0]) == [(call_id, "3")]


async def test_a_requests_settings_join_and_override_the_models(wire, server):
    server.will(wire.answer("ok"))
    settings = {"seed": 1, "top_k": 1, "metadata": {"a": "1"}}
    model = wire.model("m", base_url=server.url, settings=settings)
    await ask(model, dataclasses.replace(ASK, settings={"seed": 2, "metadata": {"b": "2"}}))
    body = server.bodies[0]
    assert (body["seed"], body["top_k"], body["metadata"]) == (2, 1, {"a": "1", "b": "2"})
    assert settings["metadata"] == {"a": "1"}


@pytest.mark.parametrize(("asked", "sent"), [(None, 20_000), (50, 50), (30_000, 20_000)])
async def test_a_setting_cannot_raise_the_requests_token_limit(wire, server, asked, sent):
    server.will(wire.answer("ok"))
    model = wire.model("m", base_url=server.url, settings={wire.limit: 20_000})
    await ask(model, dataclasses.replace(ASK, max_tokens=asked))
    assert server.bodies[0][wire.limit] == sent


@pytest.mark.parametrize(
    ("provider", "field"),
    [("openai", "max_completion_tokens"), ("deepseek", "max_tokens"), ("ollama", "max_tokens")],
)
async def test_chat_servers_get_the_token_limit_under_the_name_they_read(server, provider, field):
    server.will(CHAT.answer("ok"))
    model = CHAT.model("m", provider=provider, base_url=server.url)
    await ask(model, dataclasses.replace(ASK, max_tokens=7, temperature=0))
    messages = [{"role": "user", "content": "hello"}]
    assert server.bodies == [{"model": "m", "messages": messages, "temperature": 0, field: 7}]


async def test_images_from_tools_follow_the_whole_batch_in_chat(server):
    server.will(CHAT.answer("ok"))
    history = [
        ChatMessage("assistant", tool_calls=[ToolCall("a", "plot"), ToolCall("b", "plot")]),
        ChatMessage("tool", [Text("a chart"), Image("https://example.com/a")], tool_call_id="a"),
        ChatMessage("tool", "none", tool_call_id="b"),
    ]
    await ask(CHAT.model("m", base_url=server.url), ModelRequest(messages=history))
    sent = server.bodies[0]["messages"]
    assert [message["role"] for message in sent] == ["assistant", "tool", "tool", "user"]
    assert sent[3]["content"][0]["image_url"] == {"url": "https://example.com/a"}


async def test_gemini_gets_its_signature_back_and_its_reasoning_is_counted(server):
    signed = {"google": {"thought_signature": "c2ln"}}
    call = {"id": "a", "function": {"name": "add", "arguments": "{}"}}
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 40}
    chunks = [
        CHAT.chunk({"tool_calls": [{**call, "extra_content": signed}]}),
        CHAT.chunk({"tool_calls": [{**call, "id": "b"}]}, "stop"),
    ]
    server.will(Stream([*({**chunk, "usage": usage} for chunk in chunks), DONE]))
    server.default = CHAT.answer("ok")
    gemini = CHAT.model("m", provider="gemini", base_url=server.url)
    response = await ask(gemini, streamed=True)
    await ask(gemini, following(response))
    await ask(gemini, following(dataclasses.replace(response, provider_data=None)))

    assert response.usage == Usage(10, 30, reasoning_tokens=28)
    own, foreign = (body["messages"][1]["tool_calls"] for body in server.bodies[1:])
    assert [call.get("extra_content") for call in own] == [signed, None]
    assert "skip" in foreign[0]["extra_content"]["google"]["thought_signature"]


async def test_openrouter_gets_its_reasoning_back_joined_and_names_the_cost(server):
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 1, "data": "xyz"}
    details = [
        {**text, "text": "one "},
        {**text, "text": "two"},
        {**text, "signature": "s"},
        sealed,
    ]
    chunks = [CHAT.chunk({"reasoning_details": [detail]}) for detail in details]
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.25}
    server.will(Stream([*chunks, {**CHAT.chunk({"content": "hi"}, "stop"), "usage": usage}, DONE]))
    server.will(CHAT.answer("ok"))
    model = CHAT.model("m", provider="openrouter", base_url=server.url)
    response = await ask(model, streamed=True)
    await ask(model, following(response))

    assert response.usage.usd == 0.25
    joined = {**text, "text": "one two", "signature": "s"}
    assert server.bodies[1]["messages"][1]["reasoning_details"] == [joined, sealed]


async def test_deepseek_gets_a_reasoning_field_on_answers_that_came_from_elsewhere(server):
    server.will(CHAT.answer("ok"))
    request = ModelRequest(messages=[ChatMessage("assistant", tool_calls=[ToolCall("a", "add")])])
    await ask(CHAT.model("m", provider="deepseek", base_url=server.url), request)
    assert server.bodies[0]["messages"][0]["reasoning_content"] == ""


@pytest.mark.parametrize("reason", ["error", "insufficient_system_resource"])
async def test_an_answer_that_the_server_broke_off_is_not_an_answer(server, streamed, reason):
    whole = CHAT.whole("half of")
    whole["choices"][0]["finish_reason"] = reason
    server.will(Stream(CHAT.events(whole)) if streamed else whole)
    with pytest.raises(ModelError, match="broke off"):
        await ask(CHAT.model("m", base_url=server.url, retries=0), streamed=streamed)


async def test_responses_are_not_stored_and_their_items_go_back_in_order(server):
    whole = RESPONSES.whole("Checking.", [("a", "add", "{}")], thought=True)
    whole["output"][1]["phase"] = "commentary"
    whole["output"].insert(2, {"type": "reasoning", "id": "rs_unstored", "summary": []})
    server.will(whole, RESPONSES.answer("ok"))
    model = RESPONSES.model("m", base_url=server.url)
    await ask(model, following(await ask(model), tools=[ADD]))

    body = server.bodies[1]
    assert body["store"] is False and body["tools"][0]["strict"] is False
    assert body["input"][1:4] == [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": THOUGHT},
        {"type": "message", "role": "assistant", "content": "Checking.", "phase": "commentary"},
        {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"},
    ]


async def test_a_failed_response_has_the_servers_words(server):
    error = {"code": "invalid_prompt", "message": "That prompt is not allowed"}
    failed = {**RESPONSES.whole(), "status": "failed", "error": error}
    server.will(Stream(RESPONSES.events(failed)))
    with pytest.raises(ModelError, match="That prompt is not allowed"):
        await ask(RESPONSES.model("m", base_url=server.url), streamed=True)


async def test_anthropic_gets_its_version_a_limit_caching_and_no_temperature(server):
    server.will(MESSAGES.answer("ok"))
    model = MESSAGES.model("m", provider="anthropic", base_url=server.url, api_key="k")
    await ask(model, dataclasses.replace(ASK, temperature=0.2, system="Be brief."))
    [request] = server.requests
    assert request.headers["anthropic-version"] == "2026-10-21"
    assert request.headers["x-api-key"] == "k" and "authorization" not in request.headers
    assert request.body == {
        "model": "m",
        "max_tokens": 8192,
        "system": "Be brief.",
        "cache_control": {"type": "ephemeral"},
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hello"}]}],
    }


async def test_anthropic_turns_alternate_and_hold_no_blank_text(server):
    server.will(MESSAGES.answer("ok"))
    history = [
        ChatMessage("user", " "),
        ChatMessage("assistant", "\n", tool_calls=[ToolCall("a", "add"), ToolCall("b", "add")]),
        ChatMessage("tool", "1", tool_call_id="a"),
        ChatMessage("tool", "failed", tool_call_id="b", is_error=True),
        ChatMessage("assistant", ""),
        ChatMessage("user", [Text("and this?"), Image.from_bytes(b"png", "image/png")]),
    ]
    await ask(MESSAGES.model("m", base_url=server.url), ModelRequest(messages=history))
    first, calls, rest = (turn["content"] for turn in server.bodies[0]["messages"])
    assert first[0]["text"].strip()
    assert [block["type"] for block in calls] == ["tool_use", "tool_use"]
    assert [block["type"] for block in rest] == ["tool_result", "tool_result", "text", "image"]
    assert rest[1]["is_error"] is True
    assert rest[3]["source"] == {"type": "base64", "media_type": "image/png", "data": "cG5n"}


async def test_thinking_blocks_go_back_unchanged_and_in_order(server, streamed):
    whole = MESSAGES.whole("First.", [("a", "add", '{"n": 1}')], thought=True)
    whole["content"].append({"type": "redacted_thinking", "data": "xyz"})
    whole["content"] += MESSAGES.whole("Second.", [("b", "add", '{"n": 2}')])["content"]
    server.will(Stream(MESSAGES.events(whole)) if streamed else whole, MESSAGES.answer("ok"))
    model = MESSAGES.model("m", base_url=server.url)
    await ask(model, following(await ask(model, streamed=streamed)))
    assert server.bodies[1]["messages"][1]["content"] == whole["content"]


@pytest.mark.parametrize("change", ["tools", "system", "messages"])
async def test_thinking_is_left_out_once_what_it_was_signed_with_has_changed(server, change):
    server.will(MESSAGES.answer(calls=[("a", "add", "{}")], thought=True))
    server.default = MESSAGES.answer(calls=[("b", "add", "{}")], thought=True)
    model = MESSAGES.model("m", base_url=server.url)
    request = following(await ask(model))
    summarised = [ChatMessage("user", "a summary"), *request.messages[1:]]
    setattr(request, change, {"tools": [ADD], "system": "New.", "messages": summarised}[change])
    request.messages += following(await ask(model, request)).messages[1:]
    await ask(model, request)

    answers = server.bodies[2]["messages"][1::2]
    kinds = [[block["type"] for block in turn["content"]] for turn in answers]
    assert kinds == [["tool_use"], ["thinking", "tool_use"]]
