"""Files, tool choices, hosted tools, reasoning and rate limits on the three wire formats."""

import dataclasses
import json

import pytest

from agentkit import File, ModelError, RateLimit, Task, ToolSpec, UsageError, tool
from agentkit.testing import FakeClock
from agentkit_loop import LoopAgent
from tests.conversations.helpers import shown
from tests.conversations.helpers import streamed as all_events
from tests.models.server import Reply, Stream
from tests.models.wires import ASK, CHAT, MESSAGES, RESPONSES, THOUGHT, ask

PDF = File.from_bytes(b"%PDF", "application/pdf", name="bill.pdf")
ZIP = File.from_bytes(b"PK", "application/zip", name="all.zip")
URL = "data:application/pdf;base64,JVBERg=="
SENT_PDF = {
    CHAT: {"type": "file", "file": {"filename": "bill.pdf", "file_data": URL}},
    RESPONSES: {"type": "input_file", "filename": "bill.pdf", "file_data": URL},
    MESSAGES: {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="},
        "title": "bill.pdf",
    },
}
SENT_CHOICES = {
    CHAT: ["required", "none", {"type": "function", "function": {"name": "count"}}],
    RESPONSES: ["required", "none", {"type": "function", "name": "count"}],
    MESSAGES: [{"type": "any"}, {"type": "none"}, {"type": "tool", "name": "count"}],
}
FETCH = [("c1", "fetch", "{}")]


def fetching(model, output):
    return LoopAgent("clerk", model=model, tools=[tool(lambda: output, name="fetch")])


async def test_a_pdf_is_sent_in_a_task_and_in_a_tools_result(wire, server, model):
    server.will(wire.answer(calls=FETCH), wire.answer("ok"))
    assert (await fetching(model, PDF).run(Task("Check it.", files=[PDF]))).output == "ok"
    counts = [json.dumps(each.body).count(json.dumps(SENT_PDF[wire])) for each in server.requests]
    assert counts == [1, 2]


async def test_a_text_file_is_sent_as_text_and_a_picture_as_an_image(wire, server, model, loop):
    server.will(wire.answer("ok"))
    table = File.from_bytes("café,3".encode(), "Text/CSV; charset=utf-8", name="a.csv")
    await loop(model).run(Task("Check.", files=[table, File.from_bytes(b"png", "image/png")]))
    body = json.dumps(server.requests[0].body, ensure_ascii=False)
    assert "café,3" in body and "image" in body.replace("image/png", "") and "cG5n" in body


@pytest.mark.parametrize(
    ("file", "words"), [(ZIP, "application/zip"), (File.from_bytes(b"\xff", "text/plain"), "UTF-8")]
)
async def test_a_file_that_cannot_be_sent_gives_an_error_that_says_so(
    server, model, loop, file, words
):
    error = (await loop(model).run(Task("Check it.", files=[file]))).error
    assert isinstance(error, ModelError) and words in str(error) and not server.requests


async def test_such_a_file_does_not_fail_the_later_turns(wire, server, model):
    server.will(wire.answer(calls=FETCH), wire.answer("ok"))
    agent = fetching(model, ZIP)
    assert "'all.zip'" in str((await agent.run("Fetch it.", session_id="s")).error)
    with pytest.warns(UserWarning, match="left out"):
        assert (await agent.run("Never mind.", session_id="s")).output == "ok"


async def test_a_refusal_of_a_request_with_a_pdf_names_the_type(wire, server, model, loop):
    server.will(Reply(wire.error("invalid_request_error", "unknown variant"), status=400))
    error = (await loop(model).run(Task("Check it.", files=[PDF]))).error
    assert "unknown variant" in str(error) and "application/pdf" in str(error)


async def test_tool_choices_are_sent_in_the_providers_format(wire, server, model, loop):
    for choice, expected in zip(["required", "none", "count"], SENT_CHOICES[wire], strict=True):
        server.will(wire.answer(calls=[("c1", "count", "{}")]), wire.answer("ok"))
        await loop(model, tool_choice=choice).run("go")
        assert server.requests[-2].body["tool_choice"] == expected


async def test_llama_cpp_is_offered_only_the_chosen_tool(
    wire, server, model, streamed, monkeypatch
):
    monkeypatch.setattr(server.RequestHandlerClass, "version_string", lambda _: "llama.cpp")
    server.will(wire.answer("It ignored the choice."), *[wire.answer(calls=FETCH)] * 2)
    tools = [ToolSpec(name, "", {"type": "object"}) for name in ("other", "fetch")]
    request = dataclasses.replace(ASK, tools=tools, tool_choice="fetch")
    for _ in range(2):
        assert (await ask(model, request, streamed=streamed)).tool_calls[0].name == "fetch"
    assert [len(body["tools"]) for body in server.bodies] == [2, 1, 1]
    assert server.bodies[1]["tool_choice"] == SENT_CHOICES[wire][0]


async def test_hosted_tools_are_sent_beside_our_own(wire, server, model, loop):
    server.will(wire.answer("ok"))
    await loop(model, hosted_tools=[{"type": "web_search"}]).run("go")
    assert server.requests[0].body["tools"][1:] == [{"type": "web_search"}]


@pytest.mark.parametrize("in_tags", [False, True])
async def test_reasoning_is_reported_apart_from_the_text(wire, server, model, loop, in_tags):
    whole = wire.whole(f"<think>{THOUGHT}</think>ok" if in_tags else "ok", thought=not in_tags)
    events = wire.events(whole)
    if wire is RESPONSES and not in_tags:
        events.insert(1, {"type": "response.reasoning_summary_text.delta", "delta": THOUGHT})
    server.will(Stream(events))
    heard = await all_events(loop(model))
    assert "".join(event.text for event in heard if event.type == "reasoning") == THOUGHT
    assert shown(heard) == "ok"
    assert len({event.message_id for event in heard if hasattr(event, "message_id")}) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_rate_limit_makes_the_next_call_wait(wire, server, loop):
    limit = RateLimit("provider", calls=1, per=600)
    agent = loop(wire.model("m", base_url=server.url, rate_limit=limit))
    server.will(wire.answer("one"), wire.answer("two"))
    with FakeClock() as clock:
        began = clock.now()
        assert [(await agent.run("go")).output for _ in range(2)] == ["one", "two"]
        assert (clock.now() - began).total_seconds() >= 600


def test_a_rate_limit_must_be_one(wire):
    with pytest.raises(UsageError, match="rate_limit must be"):
        wire.model("m", base_url="http://localhost:1", rate_limit=60)
