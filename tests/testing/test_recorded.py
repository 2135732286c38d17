import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agentkit import (
    ChatMessage,
    ContextOverflow,
    ModelError,
    ModelRequest,
    ModelResponse,
    Price,
    ToolCall,
    Usage,
    UsageError,
)
from agentkit.testing import ScriptedModel, recorded, refuse_real_models
from agentkit_loop import LoopAgent
from agentkit_models import OpenAICompatible
from tests.support import ASK


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recordings" / "weather.json"


def weather(city: str) -> str:
    return "sleet"


def request(text, **fields):
    return ModelRequest(messages=[ChatMessage("user", text)], **fields)


async def test_a_later_run_is_answered_from_the_file(path):
    def helper(replies):
        model = recorded(ScriptedModel(replies, price=Price(1, 2)), path)
        return LoopAgent("helper", model=model, tools=[weather])

    call_without_id = ToolCall("", "weather", '{"city": "Tromsø"}')
    answer = ModelResponse("Take a coat.", usage=Usage(30, 4), provider_data={"signature": "s"})
    first = await helper([call_without_id, answer]).run("What should I wear?")
    saved = path.read_text("utf-8")
    async with helper([]).stream("What should I wear?") as stream:
        events = [event async for event in stream]
    later = events[-1].result
    assert "".join(event.text for event in events if event.type == "text") == "Take a coat."
    assert (later.output, later.usage, later.tools_used) == (first.output, first.usage, ["weather"])
    assert first.usage.usd > 0
    assert "Tromsø" in saved and path.read_text("utf-8") == saved
    assert list(path.parent.iterdir()) == [path]


async def test_a_real_provider_is_called_once_and_no_key_or_header_is_saved(path):
    keys = []

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Authorization"])
            choice = {"message": {"content": "Hello."}, "finish_reason": "stop"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def ask(model, key):
        settings = {"seed": 1, "api_key": key, "extra_headers": {"X-Team": key}}
        return LoopAgent("a", model=model, model_settings=settings).run("Hi")

    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        real = OpenAICompatible("m", base_url=url, api_key="made-up", headers={"X-A": "made-up"})
        model = recorded(real, path)
        with refuse_real_models():
            assert isinstance((await ask(model, "made-up")).error, UsageError)
        assert [(await ask(model, "made-up")).output for _ in range(2)] == ["Hello."] * 2
        server.shutdown()
    assert keys == ["Bearer made-up"]
    assert "made-up" not in path.read_text() and "127.0.0.1" not in path.read_text()
    with refuse_real_models():
        assert (await ask(recorded(f"openai-chat:m@{url}", path), "")).output == "Hello."


async def test_a_request_that_is_not_in_the_file_shows_how_it_differs_from_the_nearest(path):
    padding = "Some words. " * 500
    model = recorded(ScriptedModel(["a", "b", "c"]), path)
    for text in ("Tell a joke.", f"{padding}Is it cold in Oslo?", "Sing."):
        await model.complete(request(text))
    real = ScriptedModel(["never"])
    with pytest.raises(UsageError, match="delete the file") as caught:
        await recorded(real, path).complete(request(f"{padding}Is it cold in Rome?", max_tokens=9))
    lines = str(caught.value).splitlines()[1:]
    assert "number 2 of 3" in lines[0] and lines[1] == "  messages[0].content"
    assert lines[2].endswith('cold in Oslo?"') and lines[3].endswith('cold in Rome?"')
    assert lines[4:] == ["  max_tokens", "    recorded: (absent)", "    now:      9"]
    assert max(map(len, lines)) < 100 and real.requests == []


async def test_an_overflow_is_recorded_but_an_outage_is_not(path):
    model = recorded(ScriptedModel([ModelError("down"), ContextOverflow("too long")]), path)
    with pytest.raises(ModelError, match="down"):
        await model.complete(ASK)
    assert not path.exists()
    with pytest.raises(ContextOverflow):
        await model.complete(ASK)
    with pytest.raises(ContextOverflow):
        await recorded(ScriptedModel([]), path).complete(ASK)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2, "exchanges": []}', '{"format": 1, "exchanges": [{}]}']
)
def test_a_file_that_is_not_a_recording_is_refused(tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(UsageError, match="other.json cannot be read"):
        recorded(ScriptedModel([]), path)
