"""Ollama drops the oldest messages without a word, so no request may be past its window."""

import json
from dataclasses import replace

import pytest

from agentkit import ChatMessage, ContextOverflow, Runtime, tool
from agentkit_loop import LoopAgent
from tests.models.server import Reply
from tests.models.wires import ASK, CHAT, ask, run

RESULTS = {
    "words": "many jars " * 1600,
    "numbers": json.dumps([[n * 7919, n / 8] for n in range(1000)]),
    "chinese": "请把这批货物的数量和日期记下来。" * 1000,
}


class Ollama:
    """A model that is loaded by its first request, and reports its window only then."""

    def __init__(self, server, window, wire=CHAT):
        self.window, self.wire, self.loaded, self.chats = window, wire, False, []
        server.pages["/api/ps"] = self.running
        server.default = self.serve

    def running(self):
        other = {"name": "other:latest", "context_length": 999_999}
        own = {"name": "m:latest", "context_length": self.window}
        return Reply({"models": [other, own] if self.loaded else [other]})

    def serve(self, request):
        self.loaded = True
        if request.path.startswith("/api/"):
            return {"parameters": 'stop "x"\nnum_ctx   3000'}
        self.chats.append(request.body)
        calls = () if self.wire.results_in(request.body) else [("a", "read", "{}")]
        return self.wire.answer("" if calls else "done", calls)(request)


def tokens(body):
    text = json.dumps(body, ensure_ascii=False)
    return sum(0.25 if c.isascii() and (c.isalpha() or c == " ") else 0.8 for c in text)


def reader(model, result, **options):
    return LoopAgent("reader", model=model, tools=[tool(lambda: result, name="read")], **options)


@pytest.mark.parametrize("kind", RESULTS)
async def test_a_long_result_is_cut_so_that_the_question_stays(wire, server, streamed, kind):
    ollama = Ollama(server, 4096, wire)
    model = wire.model("m", provider="ollama", base_url=server.url)
    assert (await run(reader(model, RESULTS[kind]), streamed)).output == "done"
    assert 2000 < tokens(ollama.chats[-1]) < 4096
    assert "was cut here" in wire.results_in(ollama.chats[-1])[0][1]


async def test_a_large_window_is_asked_for_and_used_in_full(server):
    ollama = Ollama(server, 32_768)
    await reader(f"ollama:m@{server.url}", RESULTS["words"]).run("go")
    assert CHAT.results_in(ollama.chats[-1]) == [("a", RESULTS["words"])]


async def test_a_long_session_is_compacted_also_when_ollama_is_the_fallback(server):
    ollama = Ollama(server, 4096)
    down = CHAT.model("down", base_url=server.url, context_window=200_000)
    server.default = lambda r: Reply({}, 403) if r.body["model"] == "down" else ollama.serve(r)
    agent = reader([down, f"ollama:m@{server.url}"], "ok")
    assert all([(await agent.run("a word " * 400, session_id="s")).ok for _ in range(10)])
    assert max(map(tokens, ollama.chats)) < 4096


@pytest.mark.parametrize(
    ("source", "window"),
    [("given", 2500), ("show", 3000), ("variable", 3500), ("default", 4096), ("malformed", 4096)],
)
async def test_a_request_that_cannot_fit_is_refused_unsent(
    server, monkeypatch, caplog, source, window
):
    ollama = Ollama(server, None)
    if source != "show":
        server.pages.clear()
    if source == "malformed":
        server.pages["/api/ps"] = lambda: Reply({"models": ["m"]})
    if source == "variable":
        monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "3500")
    given = window if source == "given" else None
    model = CHAT.model("m", provider="ollama", base_url=server.url, context_window=given)
    with pytest.raises(ContextOverflow, match=f"window of {window:,}"):
        await ask(model, replace(ASK, messages=[ChatMessage("user", "word " * 5000)]))
    assert ollama.chats == []
    assert ("assumed" in caplog.text) == (source in ("variable", "default", "malformed"))


@pytest.mark.parametrize(("name", "words"), [("m", 5), ("m:120b-cloud", 5000)])
async def test_a_short_request_or_a_hosted_model_needs_no_window(server, name, words):
    server.pages["/api/ps"] = lambda: Reply({"models": []})
    server.default = CHAT.answer("ok")
    request = replace(ASK, messages=[ChatMessage("user", "word " * words)])
    await ask(Runtime().model(f"ollama:{name}@{server.url}"), request)
    assert [request.path for request in server.requests] == [CHAT.path]
