"""What providers really send, through a real loop over real HTTP."""

import json

import pytest

from agentkit import ModelError, Runtime
from tests.models.server import HANG_UP, Provider, Reply, Stream
from tests.models.wires import CHAT, DONE, MESSAGES, THOUGHT, WIRES, ask, run


async def test_empty_missing_and_repeated_ids_are_made_unique_once(
    wire, server, model, loop, streamed
):
    ids = ["", None, "same", "same"]
    calls = [(id, "count", json.dumps({"note": f"n{n}"})) for n, id in enumerate(ids)]
    again = [("same", "count", '{"note": "n4"}')]
    server.will(wire.answer(calls=calls), wire.answer(calls=again), *[wire.answer("done")] * 2)
    agent = loop(model)
    first = await run(agent, streamed)
    assert (await run(agent, streamed, session_id=first.session_id)).ok

    sent = wire.calls_in(server.bodies[2])
    assert len({id for id, _ in sent if id}) == 5
    assert wire.results_in(server.bodies[2]) == [(id, f"counted {a['note']}") for id, a in sent]
    assert wire.calls_in(server.bodies[1]) == sent[:4]
    assert wire.calls_in(server.bodies[3]) == sent


@pytest.mark.parametrize(("arguments", "note"), [("", ""), (None, ""), ({"note": "x"}, "x")])
async def test_empty_null_and_object_arguments_run_the_tool(
    wire, server, model, loop, ran, streamed, arguments, note
):
    server.will(wire.answer(calls=[("a", "count", arguments)]), wire.answer("done"))
    assert (await run(loop(model), streamed)).output == "done"
    assert ran == [(None, note)]
    assert wire.calls_in(server.bodies[1]) == [("a", arguments or {})]


async def test_json_in_a_string_is_decoded_only_where_a_list_is_wanted(
    wire, server, model, loop, ran
):
    arguments = json.dumps({"bins": "[4,9]", "note": "[4,9]"})
    server.will(wire.answer(calls=[("a", "count", arguments)]), wire.answer("done"))
    await loop(model).run("go")
    assert ran == [([4, 9], "[4,9]")]


def fragment(arguments, id=None, name=None, **more):
    return {"id": id, "function": {"name": name, "arguments": arguments}, **more}


A, B, END = '{"note":"a', '{"note":"b', '"}'
FRAGMENTS = {
    "no index": [fragment(A, "1", "count"), fragment(END), fragment(B + END, "2", "count")],
    "all at index 0": [
        fragment(A, "1", "count", index=0),
        fragment(END, index=0),
        fragment(B, "2", "count", index=0),
        fragment(END, index=0),
    ],
    "no index and no id": [fragment(A + END, "", "count"), fragment(B + END, "", "count")],
    "id and name on every fragment": [
        fragment(piece, id, "count", index=0)
        for id, piece in [("1", A), ("1", END), ("1", ""), ("2", B), ("2", END)]
    ],
    "interleaved by index": [
        fragment(A, "1", "count", index=0),
        fragment(B, "2", "count", index=1),
        fragment(END, index=0),
        fragment(END, index=1),
    ],
    "interleaved by id": [
        fragment(A, "1", "count"),
        fragment(B, "2", "count"),
        fragment(END, "1"),
        fragment(END, "2"),
    ],
    "index on the first fragment only": [
        fragment(A, "1", "count", index=0),
        fragment(END),
        fragment(B, "2", "count", index=1),
        fragment(END),
    ],
}


@pytest.mark.parametrize("style", FRAGMENTS)
async def test_streamed_fragments_become_the_right_calls(server, loop, ran, style):
    chunks = [CHAT.chunk({"tool_calls": [piece]}) for piece in FRAGMENTS[style]]
    server.will(Stream([*chunks, CHAT.chunk(finish="stop"), DONE]), CHAT.answer("done"))
    assert (await run(loop(CHAT.model("m", base_url=server.url)), True)).ok
    assert sorted(note for _, note in ran) == ["a", "b"]


async def test_reasoning_survives_a_restart_and_goes_back_to_its_provider_only(
    wire, server, model, loop, streamed, tmp_path
):
    async def turn(model):
        async with Runtime(store=f"sqlite:///{tmp_path}/a.db?synchronous=normal") as runtime:
            await runtime.start(agent := loop(model))
            assert (await run(agent, streamed, session_id="s")).output == "done"

    server.will(wire.answer(calls=[("a", "count", "{}")], thought=True))
    server.default = wire.answer("done")
    await turn(model)
    await turn(wire.model("m", base_url=server.url))
    assert [THOUGHT in json.dumps(body) for body in server.bodies] == [False, True, True]

    with Provider() as elsewhere:
        elsewhere.will(wire.answer("done"))
        await turn(wire.model("m", base_url=elsewhere.url))
    other = next(other for other in WIRES.values() if other is not wire)
    server.will(other.answer("done"))
    await turn(other.model("m", base_url=server.url))
    for format, body in ((wire, elsewhere.bodies[0]), (other, server.bodies[-1])):
        assert format.calls_in(body) == [("a", {})]
        assert THOUGHT not in json.dumps(body)


@pytest.mark.parametrize("text", ["an answer", None])
async def test_null_usage_or_content_gives_an_answer_and_an_estimate(
    wire, server, model, loop, streamed, text
):
    server.default = wire.answer(text, usage=False)
    response = await ask(model, streamed=streamed)
    assert (response.text, response.usage) == (text or "", None)

    server.will(wire.answer(text, [("a", "count", "{}")], usage=False))
    server.will(wire.answer("done", usage=False))
    result = await run(loop(model), streamed)
    assert result.output == "done"
    assert result.usage.estimated and result.usage.input_tokens and result.usage.output_tokens


async def test_an_error_inside_a_200_has_the_servers_words(wire, server, model, loop, streamed):
    server.will(wire.error("invalid_request_error", "No such deployment"))
    result = await run(loop(model), streamed)
    assert type(result.error) is ModelError and not result.error.transient
    assert "No such deployment" in str(result.error)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        {"error": {"message": "Upstream failed", "code": 502}},
        {"error": {"message": "Busy", "type": "overloaded_error"}},
        {"id": "x", "choices": None, "output": None, "content": None},
        Stream([{"error": {"message": "Upstream failed", "code": 502}}], end="never"),
        Reply(b""),
    ],
    ids=["code", "type", "null", "event", "empty"],
)
async def test_a_transient_error_inside_a_200_is_retried(wire, server, model, waits, reply):
    server.will(reply, wire.answer("fine"))
    assert (await ask(model, streamed=True)).text == "fine"


async def test_null_choices_that_come_with_a_reason_are_not_retried(server):
    server.will({"choices": None, "message": "This key is disabled"})
    with pytest.raises(ModelError, match="This key is disabled"):
        await ask(CHAT.model("m", base_url=server.url))
    assert len(server.requests) == 1


@pytest.mark.parametrize("arguments", ['{"note":"Dear sup', ""])
async def test_arguments_that_were_cut_off_never_run(
    wire, server, model, loop, ran, streamed, arguments
):
    server.will(wire.answer(calls=[("a", "count", arguments)], cut=True), wire.answer("sorry"))
    assert (await run(loop(model), streamed)).output == "sorry"
    assert ran == []
    assert wire.calls_in(server.bodies[1]) == [("a", {})]
    [(_, told)] = wire.results_in(server.bodies[1])
    assert "JSON" in told or "cut off" in told


async def test_a_whole_call_before_one_that_was_cut_off_stays_whole(server, streamed):
    whole = MESSAGES.whole(calls=[("a", "count", {}), ("b", "count", {"note": "Dea"})], cut=True)
    server.will(Stream(MESSAGES.events(whole)) if streamed else whole)
    response = await ask(MESSAGES.model("m", base_url=server.url), streamed=streamed)
    assert json.loads(response.tool_calls[0].arguments) == {}
    with pytest.raises(json.JSONDecodeError):
        json.loads(response.tool_calls[1].arguments)


async def test_a_connection_that_closed_while_idle_is_replaced(wire, server, model, waits):
    server.will(Reply(wire.whole("one"), hang_up=True), wire.whole("two"))
    server.will(HANG_UP, wire.whole("three"))  # closed just as the request went out
    assert [(await ask(model)).text for _ in range(3)] == ["one", "two", "three"]
    assert server.requests[1].port == server.requests[2].port != server.requests[3].port


@pytest.mark.parametrize("end", ["cut", "clean"])
async def test_a_stream_that_ends_before_any_text_is_retried_from_scratch(
    wire, server, model, waits, end
):
    events = wire.events(wire.whole(calls=[("a", "count", '{"note": "first"}')]))
    server.will(Stream(events[: -3 if wire is CHAT else -1], end), wire.answer("second"))
    response = await ask(model, streamed=True)
    assert (response.text, list(response.tool_calls)) == ("second", [])


@pytest.mark.parametrize("end", ["cut", "clean"])
async def test_a_stream_that_ends_after_some_text_fails_and_is_not_repeated(
    wire, server, model, loop, end
):
    server.will(Stream(wire.events(wire.whole("The total is 1,250"))[:4], end))
    server.default = wire.answer("again")
    async with loop([model, model]).stream("go") as events:
        *texts, last = [event async for event in events]
    assert "".join(event.text for event in texts).startswith("The tota")
    assert last.result.status == "failed" and type(last.result.error) is ModelError
    assert len(server.requests) == 1


async def test_an_error_inside_a_choice_runs_no_tool_and_has_the_upstreams_words(
    server, loop, ran, streamed
):
    error = {"code": 400, "message": "Provider failed", "metadata": {"raw": "No such region"}}
    said = {"tool_calls": [fragment("{}", "1", "count", index=0)]}
    reply = {"choices": [{"index": 0, "delta" if streamed else "message": said, "error": error}]}
    server.will(Stream([reply, DONE]) if streamed else reply)
    result = await run(loop(CHAT.model("m", base_url=server.url)), streamed)
    assert (type(result.error), ran, len(server.requests)) == (ModelError, [], 1)
    assert "Provider failed: No such region" in str(result.error)


async def test_a_reply_that_cannot_be_decompressed_is_asked_for_again(wire, server, model, waits):
    server.will(Reply(b"not gzip", headers={"content-encoding": "gzip"}), wire.answer("fine"))
    assert ((await ask(model)).text, len(server.requests)) == ("fine", 2)
