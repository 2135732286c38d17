"""Model strings, addresses, keys and prices. Hosted addresses are only ever met by a mock."""

import json
import logging
import sys
import traceback
from dataclasses import replace

import genai_prices
import httpx
import pytest

from agentkit import ModelError, Price, Runtime, UsageError
from agentkit_models import AnthropicMessages, OpenAICompatible, OpenAIResponses
from tests.models.server import Provider, Reply
from tests.models.wires import ASK, CHAT, MESSAGES, RESPONSES, ask, run
from tests.support import agent

KEY = "sk-not-a-real-key"


@pytest.fixture
def mock(monkeypatch):
    """Takes the place of the network. It keeps the requests, and gives `mock.reply`."""

    class Mock(list):
        reply = CHAT.whole("hi")

    async def handle(transport, request):
        requests.append(request)
        return httpx.Response(200, stream=httpx.ByteStream(json.dumps(requests.reply).encode()))

    requests = Mock()
    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", handle)
    return requests


@pytest.mark.parametrize(
    ("text", "variable", "wire", "url"),
    [
        ("openai:m", "OPENAI", RESPONSES, "https://api.openai.com/v1/responses"),
        ("openai-responses:m", "OPENAI", RESPONSES, "https://api.openai.com/v1/responses"),
        ("openai-chat:m", "OPENAI", CHAT, "https://api.openai.com/v1/chat/completions"),
        ("anthropic:m", "ANTHROPIC", MESSAGES, "https://api.anthropic.com/v1/messages"),
        ("deepseek:m", "DEEPSEEK", CHAT, "https://api.deepseek.com/chat/completions"),
        ("groq:m", "GROQ", CHAT, "https://api.groq.com/openai/v1/chat/completions"),
        ("mistral:m", "MISTRAL", CHAT, "https://api.mistral.ai/v1/chat/completions"),
        ("ollama:qwen3:8b", "OLLAMA", CHAT, "http://localhost:11434/v1/chat/completions"),
        (
            "openrouter:a/b@preset/c",
            "OPENROUTER",
            CHAT,
            "https://openrouter.ai/api/v1/chat/completions",
        ),
        (
            "gemini:m",
            "GEMINI",
            CHAT,
            "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
        ),
    ],
)
async def test_each_prefix_has_its_address_format_and_key(
    mock, monkeypatch, text, variable, wire, url
):
    model = Runtime().model(text)
    monkeypatch.setenv(f"{variable}_API_KEY", f"{KEY}\r\n")  # set late, and as a file leaves it
    mock.reply = wire.whole("hi")
    assert (await ask(model)).text == "hi"
    [request] = mock
    assert (str(request.url), model.provider) == (url, variable.lower())
    assert json.loads(request.content)["model"] == text.partition(":")[2]
    assert (request.headers.get("x-api-key") or request.headers["authorization"][7:]) == KEY


@pytest.mark.parametrize(
    ("text", "wire", "path", "limit"),
    [
        ("azure:m", RESPONSES, "/openai/v1/responses", "max_output_tokens"),
        ("azure-chat:m", CHAT, "/openai/v1/chat/completions", "max_completion_tokens"),
        (
            "azure:m@{root}/openai/deployments/m?api-version=1",
            CHAT,
            "/openai/deployments/m/chat/completions?api-version=1",
            "max_completion_tokens",
        ),
    ],
)
async def test_azure_gets_its_path_key_header_and_token_limit(
    server, monkeypatch, text, wire, path, limit
):
    root = server.url.removesuffix("/v1")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{root}/")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    server.will(wire.answer("hi"))
    await ask(Runtime().model(text.format(root=root)), replace(ASK, settings={"max_tokens": 9}))
    [request] = server.requests
    assert (request.path, request.headers["api-key"]) == (path, KEY)
    assert request.body[limit] == 9 and "max_tokens" not in request.body


async def test_azure_needs_an_address_and_takes_an_entra_token_as_a_bearer(server):
    with pytest.raises(UsageError, match="Set AZURE_OPENAI_ENDPOINT"):
        Runtime().model("azure:m")
    server.will(CHAT.answer("hi"))
    await ask(OpenAICompatible("m", provider="azure", base_url=server.url, api_key="eyJ.a.b"))
    assert server.requests[0].headers["authorization"] == "Bearer eyJ.a.b"


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://eu.api.openai.com/v1", "openai"),
        ("https://acme.openai.azure.com/openai/v1", "azure"),
        ("https://acme.cognitiveservices.azure.com", "azure"),
        ("https://eu.api.openai.com.example.com/v1", "custom"),
        ("http://eu.api.openai.com/v1", "custom"),
    ],
)
def test_regional_and_azure_hosts_are_known_by_their_address(url, provider):
    assert Runtime().model(f"openai-chat:m@{url}").provider == provider


async def test_a_known_host_in_openais_variable_still_gets_openais_key(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://api.groq.com/openai/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    await ask(Runtime().model("openai:m"))
    assert mock[0].headers["authorization"] == f"Bearer {KEY}"


async def test_a_missing_key_names_its_variable_and_nothing_is_sent(mock):
    with pytest.raises(ModelError, match="Set DEEPSEEK_API_KEY"):
        await ask(OpenAICompatible("m", base_url="https://api.deepseek.com/v1"))
    assert mock == []


@pytest.mark.parametrize(
    ("prefix", "wire"),
    [("openai", CHAT), ("openai-responses", RESPONSES), ("anthropic", MESSAGES), ("gemini", CHAT)],
)
async def test_the_environments_key_goes_only_to_the_environments_address(
    server, monkeypatch, prefix, wire
):
    variable = prefix.partition("-")[0].upper()
    monkeypatch.setenv(f"{variable}_API_KEY", KEY)
    monkeypatch.setenv(f"{variable}_BASE_URL", server.url)
    with Provider() as other:
        server.default = other.default = wire.answer("hi")
        await ask(Runtime().model(f"{prefix}:m"))
        await ask(Runtime().model(f"{prefix}:m@{other.url}"))
    assert server.requests[0].path == other.requests[0].path == wire.path
    assert KEY in str(server.requests[0].headers)
    assert KEY not in str(other.requests[0].headers)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box", "http://box:11434/v1"),
        ("box:99", "http://box:99/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://box/", "https://box/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert Runtime().model("ollama:m").base_url == url


@pytest.mark.parametrize("ending", ["/", " \n", "whole path", "?api-version=1"])
async def test_an_address_works_as_people_paste_it(wire, server, ending):
    server.will(wire.answer("hi"))
    url = server.url + ending.replace("whole path", wire.path.removeprefix("/v1"))
    model = wire.model("m", base_url=url, headers={"X-Title": "app"})
    await ask(model)
    assert server.requests[0].path == wire.path + (ending if "?" in ending else "")
    assert (model.base_url, server.requests[0].headers["x-title"]) == (server.url, "app")


def test_anthropics_address_may_leave_out_the_version():
    assert AnthropicMessages("m", base_url="http://box:1").base_url == "http://box:1/v1"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base_url": "localhost:8000"}, "not an HTTP address"),
        ({"base_url": KEY}, "not an HTTP address"),
        ({"base_url": "http://box:port/v1"}, "not an HTTP address"),
        ({"base_url": f"https://me:{KEY}@box/v1"}, "holds a password"),
        ({"provider": "deepsek"}, "Did you mean 'deepseek'"),
        ({"headers": {"x-key": f"{KEY}\r\nx-admin: 1"}}, "HTTP forbids"),
        ({"retries": -1}, "at least 0"),
        ({"timeout": 0}, "positive"),
        ({"tier": "free"}, "cheap, balanced, premium"),
        ({"price": (1, 2)}, "Price"),
    ],
)
def test_a_bad_option_is_explained_without_its_secret(options, words):
    with pytest.raises(UsageError, match=words) as caught:
        OpenAICompatible("m", **options)
    assert KEY not in str(caught.value)


def test_an_unknown_option_and_a_missing_name_are_refused():
    with pytest.raises(UsageError, match="no option 'temperature'"):
        OpenAICompatible("m", temperature=0)
    with pytest.raises(UsageError, match="model's name"):
        Runtime().model("ollama")


async def test_a_key_with_a_line_break_inside_is_not_sent_or_shown(server):
    with pytest.raises(ModelError, match="line break") as caught:
        await ask(OpenAICompatible("m", base_url=server.url, api_key=f"{KEY}\nx-admin: 1"))
    assert KEY not in str(caught.value) and server.requests == []


@pytest.mark.parametrize("place", ["api_key", "headers", "base_url"])
async def test_a_key_that_the_server_echoes_is_in_no_repr_log_trace_or_error(
    wire, server, spans, caplog, waits, place
):
    caplog.set_level(logging.DEBUG)
    given = {"api_key": KEY, "headers": {"api-key": KEY}, "base_url": f"{server.url}?key={KEY}"}
    model = wire.model("m", **{"base_url": server.url, place: given[place]})
    server.will(Reply({"error": f"Cannot check {KEY}"}, 500), Reply(f"Bad key {KEY}".encode(), 401))

    @agent(debug=True)
    async def caller(task, ctx):
        return await ctx.call_model(model, ASK)

    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(caller)
        result = await caller.run("go")
    assert "Bad key [hidden]" in str(result.error) and "Cannot check [hidden]" in caplog.text
    shown = [repr(model), repr(vars(model)), repr(result), repr(result.error.__context__)]
    shown += [*traceback.format_exception(result.error), *(span.to_json() for span in spans())]
    assert KEY not in "".join(shown) + caplog.text


async def spend(model):
    @agent()
    async def caller(task, ctx):
        return (await ctx.call_model(model, ASK)).text

    return (await caller.run("go")).usage.usd


async def test_a_given_price_wins_and_counts_cached_tokens_apart(mock):
    price = Price(10, 100, cache_read=1, cache_write=20)
    model = OpenAICompatible("gpt-5", api_key=KEY, price=price, context_window=9, tier="premium")
    assert await spend(model) == pytest.approx((30 * 10 + 60 * 1 + 10 * 20 + 20 * 100) / 1e6)
    assert (model.context_window, model.tier) == (9, "premium")


@pytest.mark.parametrize(
    ("byok", "price", "usd"),
    [(True, None, 21), (False, None, 1), (True, Price(2e4, 0), 2), (True, Price(0, 0), 0)],
)
async def test_openrouters_cost_includes_the_upstream_bill_unless_a_price_is_given(
    wire, server, streamed, loop, byok, price, usd
):
    whole = wire.whole("hi")
    whole["usage"] |= {"cost": 1, "is_byok": byok, "cost_details": {"upstream_inference_cost": 20}}
    server.will(wire.send(whole))
    model = wire.model("m", provider="openrouter", base_url=server.url, price=price)
    assert (await run(loop(model), streamed)).usage.usd == pytest.approx(usd)


async def test_genai_prices_gives_the_price_the_window_and_the_rate_for_long_prompts(mock):
    mock.reply = {**MESSAGES.whole("hi"), "usage": {"input_tokens": 300_000, "output_tokens": 10}}
    model = AnthropicMessages("claude-sonnet-4-5", api_key=KEY)
    usage = genai_prices.Usage(input_tokens=300_000, output_tokens=10)
    listed = genai_prices.calc_price(usage, model.name, provider_id="anthropic")

    assert await spend(model) == pytest.approx(float(listed.total_price))
    assert 0 < model.price.input * 0.3 < listed.input_price
    assert model.context_window == listed.model.context_window


@pytest.mark.parametrize(
    "options", [{}, {"price": Price(2, 8, cache_read=1)}], ids=["listed", "own"]
)
@pytest.mark.parametrize(
    "counts",
    [
        {"input_tokens_details": {"cached_tokens": 9000}},
        {"input_tokens_details": {"cached_tokens": -5}},
        {"input_tokens": -9000},
        {"output_tokens": -9000},
    ],
)
async def test_impossible_counts_neither_fail_a_call_nor_make_its_cost_negative(
    mock, counts, options
):
    usage = {"input_tokens": 10, "output_tokens": 1} | counts
    mock.reply = {**RESPONSES.whole("hi"), "usage": usage}
    assert await spend(OpenAIResponses("gpt-5", api_key=KEY, **options)) > 0


def test_a_model_has_no_price_if_it_is_unknown_or_elsewhere_or_there_is_no_catalogue(monkeypatch):
    assert OpenAIResponses("gpt-5").price is not None
    assert OpenAIResponses("no-such-model").price is None
    assert OpenAIResponses("gpt-5", base_url="https://example.com/v1").price is None
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert OpenAIResponses("gpt-5").price is None
