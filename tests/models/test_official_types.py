"""Requests against the official packages' types, and these tests' replies too."""

import types
from collections import abc
from functools import cache
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest
from anthropic.types.message_create_params import MessageCreateParams
from openai.types import EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams
from openai.types.responses import ResponseCreateParams
from pydantic import TypeAdapter
from typing_extensions import get_type_hints, is_typeddict

from agentkit import ChatMessage, File, Image, ModelRequest, Text, ToolCall, ToolSpec
from agentkit_models import OpenAIEmbedder
from tests.models.wires import CHAT, DONE, MESSAGES, RESPONSES, ask

REQUESTS = {
    CHAT: CompletionCreateParams,
    RESPONSES: ResponseCreateParams,
    MESSAGES: MessageCreateParams,
}
REPLIES = {
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
PICTURES = [Image("https://example.com/a.png"), Image.from_bytes(b"png", "image/png")]


@cache
def fields(kind):
    return get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Stricter than pydantic, which lets unknown keys by and checks an Iterable only if read."""
    origin, args = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return True
    if origin in (Required, Annotated):
        return fits(value, args[0])
    if origin in (Union, types.UnionType):
        return any(fits(value, arg) for arg in args)
    if origin is Literal:
        return any(value == arg and type(value) is type(arg) for arg in args)
    if is_typeddict(kind):
        known = fields(kind)
        required = {name for name, hint in known.items() if get_origin(hint) is Required}
        shaped = isinstance(value, dict) and required <= value.keys() <= known.keys()
        return shaped and all(fits(item, known[name]) for name, item in value.items())
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, args[1]) for item in value.values())
    if origin in (list, abc.Iterable, abc.Sequence):
        return isinstance(value, list) and all(fits(item, args[0]) for item in value)
    return type(value) is kind


async def test_a_request_that_uses_everything_fits_the_official_type(wire, server, streamed):
    provider = "anthropic" if wire is MESSAGES else "openai"
    model = wire.model("m", provider=provider, base_url=server.url)
    calls = [("a", "add", '{"a": 1}'), ("b", "add", '{"a": 2}')]
    server.default = wire.answer("Let me see.", calls, thought=wire is not CHAT)
    request = ModelRequest(
        system="Be brief.",
        messages=[ChatMessage("user", [Text("What is this?"), *PICTURES])],
        tools=[ToolSpec("add", "Add.", SCHEMA)],
        max_tokens=50,
        temperature=0.5,
        output_schema=SCHEMA,
    )
    request.messages += [
        (await ask(model, request, streamed=streamed)).to_message(),
        ChatMessage("tool", [Text("a chart"), PICTURES[1]], tool_call_id="a"),
        ChatMessage("tool", "failed", tool_call_id="b", is_error=True),
        ChatMessage("assistant", tool_calls=[ToolCall("c", "add", '{"a": ')]),
        ChatMessage("tool", "", tool_call_id="c"),
        ChatMessage("assistant", "Three."),
        ChatMessage("user", "Thanks."),
    ]
    await ask(model, request, streamed=streamed)

    assert [fits(body, REQUESTS[wire]) for body in server.bodies] == [True, True]
    assert len(wire.calls_in(server.bodies[1])) == len(wire.results_in(server.bodies[1])) == 3


@pytest.mark.parametrize("choice", ["auto", "required", "none", "add"])
async def test_files_and_tool_choices_fit_the_official_types(wire, server, model, choice):
    server.will(wire.answer("hi"))
    files = [File.from_bytes(b"x", kind) for kind in ("application/pdf", "text/csv", "image/png")]
    messages = [
        ChatMessage("user", [Text("Read these."), *files]),
        ChatMessage("assistant", tool_calls=[ToolCall("a", "add")]),
        ChatMessage("tool", [Text("three files"), *files], tool_call_id="a"),
    ]
    tools = [ToolSpec("add", "Add.", SCHEMA)]
    await ask(model, ModelRequest(messages=messages, tools=tools, tool_choice=choice))
    assert fits(server.bodies[0], REQUESTS[wire])


async def test_the_check_finds_a_stray_a_missing_and_a_mistyped_field(wire, server, model):
    server.will(wire.answer("hi"))
    await ask(model)
    body, turns = server.bodies[0], "input" if wire is RESPONSES else "messages"
    turn = body[turns][0]

    assert fits(body, REQUESTS[wire])
    assert not fits({**body, "max_length": 5}, REQUESTS[wire])
    for wrong in ({**turn, "extra": 1}, {"role": "user"}, {**turn, "content": 5}):
        assert not fits({**body, turns: [wrong]}, REQUESTS[wire])


async def test_an_embedding_request_fits_the_official_type(server):
    server.will({"data": [{"index": 0, "embedding": [1.0]}]})
    await OpenAIEmbedder("e", base_url=server.url, dimensions=1).embed(["a"])
    assert fits(server.bodies[0], EmbeddingCreateParams)


@pytest.mark.parametrize("cut", [False, True])
def test_the_replies_that_these_tests_use_fit_the_official_types(wire, cut):
    arguments = '{"memo": "Dear' if cut else '{"a": 1}'
    whole = wire.whole("Let me see.", [("a", "add", arguments)], thought=True, cut=cut)
    reply, event = map(TypeAdapter, REPLIES[wire])
    assert reply.validate_python(whole).id == "r1"
    assert all(event.validate_python(e) for e in wire.events(whole) if e is not DONE)
