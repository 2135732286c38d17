"""Errors, retries and fallback."""

import time
from email.utils import formatdate

import pytest

from agentkit import Budget, BudgetExceeded, ContextOverflow, ModelError, Price
from tests.models.server import SILENCE, Provider, Reply, Stream
from tests.models.wires import ASK, CHAT, MESSAGES, ask
from tests.support import agent


@pytest.fixture
def chat(server):
    return CHAT.model("m", base_url=server.url)


def calling(models, **options):
    @agent(**options)
    async def caller(task, ctx):
        return (await ctx.call_model(models, ASK)).text

    return caller


@pytest.mark.parametrize("status", [408, 409, 429, 500, 502, 503, 529])
async def test_a_passing_failure_is_retried(server, chat, waits, status):
    server.will(Reply(b"<html>Try later</html>", status), CHAT.answer("fine"))
    assert (await ask(chat)).text == "fine"
    assert server.bodies[0] == server.bodies[1] and 0.25 <= waits[0] <= 1


@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, 422, 501])
async def test_a_lasting_failure_is_not(server, chat, status):
    server.will(Reply(CHAT.error("invalid_request_error", "Not like that"), status))
    with pytest.raises(ModelError, match=f"Model 'm' at {server.url} .*Not like that") as caught:
        await ask(chat)
    assert (caught.value.status, caught.value.transient) == (status, False)
    assert len(server.requests) == 1


@pytest.mark.parametrize("retries", [0, 6])
async def test_retries_are_bounded(wire, server, waits, streamed, retries):
    server.default = Reply(wire.error("overloaded_error", "Overloaded"), 529)
    with pytest.raises(ModelError, match="Overloaded") as caught:
        await ask(wire.model("m", base_url=server.url, retries=retries), streamed=streamed)
    assert caught.value.transient and len(server.requests) == retries + 1
    assert len(waits) == retries and all(0.25 <= wait <= 8 for wait in waits)


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "7"}, 7, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5, 1.5),
        ({"retry-after": "date"}, 20, 50),
        ({"retry-after": "soon"}, 0.25, 1),
        ({"retry-after": "-5", "retry-after-ms": "nan"}, 0.25, 1),
    ],
)
async def test_retry_after_is_honoured(server, chat, waits, headers, least, most):
    date = formatdate(time.time() + 50, usegmt=True)
    headers = {name: value.replace("date", date) for name, value in headers.items()}
    server.will(Reply({}, 429, headers), CHAT.answer("fine"))
    await ask(chat)
    assert len(waits) == 1 and least <= waits[0] <= most


GEMINI_DETAILS = [
    {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": []},
    {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "12.5s"},
]


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        ([{"error": {"code": 429, "message": "Quota.", "details": GEMINI_DETAILS}}], 12.5),
        ({"error": {"code": 429, "message": "Quota.", "details": GEMINI_DETAILS}}, 12.5),
        ({"error": {"message": "Rate limit reached. Please try again in 9500ms."}}, 9.5),
        ({"error": {"message": "Too many requests. Please retry after 20 seconds."}}, 20),
    ],
)
async def test_a_wait_in_the_body_is_honoured(wire, server, model, waits, streamed, body, seconds):
    server.will(Reply(body, 429), wire.answer("fine"))
    await ask(model, streamed=streamed)
    assert waits == [seconds]


@pytest.mark.parametrize(("status", "hint", "requests"), [(500, "false", 1), (400, "true", 3)])
async def test_a_servers_own_advice_on_retrying_wins(server, chat, waits, status, hint, requests):
    server.default = Reply({"error": "No."}, status, {"x-should-retry": hint})
    with pytest.raises(ModelError):
        await ask(chat)
    assert len(server.requests) == requests


async def test_the_wait_really_happens(server, chat):
    server.will(Reply({}, 429, {"retry-after-ms": "100"}), CHAT.answer("fine"))
    began = time.monotonic()
    await ask(chat)
    assert time.monotonic() - began >= 0.1


@pytest.mark.parametrize(("seconds", "timeout"), [(45, 40), (3600, None)])
async def test_a_wait_past_the_deadline_or_a_minute_fails_at_once(server, chat, seconds, timeout):
    server.will(Reply({"error": "Slow down"}, 429, {"retry-after": seconds}))
    result = await calling(chat, timeout=timeout).run("go")
    assert type(result.error) is ModelError and result.error.transient
    assert f"wait of {seconds} s" in str(result.error) and len(server.requests) == 1


@pytest.mark.parametrize(
    "error",
    [
        {"type": "insufficient_quota", "code": "credit_balance_exhausted"},
        {"code": "project_spend_limit_exceeded"},
        {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
    ],
)
async def test_a_spent_quota_is_never_retried(server, chat, error):
    server.will(Reply({"error": {"message": "Out of credit", **error}}, 429, {"retry-after": 0}))
    with pytest.raises(ModelError, match="Out of credit") as caught:
        await ask(chat)
    assert not caught.value.transient and len(server.requests) == 1


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Too much.", "code": "context_length_exceeded"}},
        {"error": {"message": "Too much.", "type": "exceed_context_size_error", "code": 400}},
        MESSAGES.error("invalid_request_error", "prompt is too long: 210000 tokens > 200000"),
        {"object": "error", "message": "This model's maximum context length is 4096 tokens."},
        [{"error": {"code": 400, "message": "The input token count (9) exceeds the maximum."}}],
        {"error": "the input length exceeds the context length"},
        {"error": {"code": "tokens_limit_reached", "message": "Max size: 8000 tokens."}},
    ],
    ids=["openai", "llama.cpp", "anthropic", "vllm", "gemini", "ollama", "github"],
)
async def test_an_overflow_has_its_own_type(server, chat, body):
    server.will(Reply(body, 400))
    with pytest.raises(ContextOverflow):
        await ask(chat, streamed=True)


@pytest.mark.parametrize(
    ("message", "is_overflow"),
    [
        ("You passed 950 input tokens, but the context length is only 900 tokens.", True),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context", True),
        ("Please reduce the length of the messages or completion.", True),
        ("The decoder prompt (length 5951) is longer than the maximum model length of 4096", True),
        ("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096", True),
        ("Input tokens exceed the configured limit of 272000 tokens.", True),
        ("Your request exceeded model token limit: 8192", True),
        ("Range of input length should be [1, 30720]", True),
        ("Input is too long for requested model.", True),
        ("too many tokens: total number of tokens in the prompt cannot exceed 4081", True),
        ("the request exceeds the available context size, try increasing it", True),
        ("max_tokens is too large: 90000. This model supports at most 16384.", False),
        ("max_tokens: 90000 > 64000, which is the maximum allowed number of output tokens", False),
        ("Invalid 'tools[0].name': string too long.", False),
    ],
)
async def test_overflows_are_told_from_other_refusals(server, chat, message, is_overflow):
    server.will(Reply({"error": {"message": message}}, 400))
    with pytest.raises(ModelError) as caught:
        await ask(chat)
    assert isinstance(caught.value, ContextOverflow) == is_overflow


async def test_a_silent_server_times_out(server):
    server.will(SILENCE)
    with pytest.raises(ModelError, match="Timeout") as caught:
        await ask(CHAT.model("m", base_url=server.url, timeout=0.05, retries=0))
    assert caught.value.transient


async def test_a_redirect_is_not_followed(server, chat):
    server.will(Reply(b"", 307, {"location": f"{server.url}/elsewhere"}))
    with pytest.raises(ModelError, match="redirect"):
        await ask(chat)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        Reply(b"<html>Sign in to the proxy</html>"),
        {"choices": ["x"], "output": ["x"], "content": ["x"]},
        Reply(b"7"),
        Reply(b"[" * 5000),
        Stream([b"data: not json\n\n"], end="never"),
    ],
    ids=["html", "shape", "number", "nesting", "event"],
)
async def test_a_reply_in_another_format_is_a_short_error_that_shows_it(server, model, reply):
    server.will(reply)
    with pytest.raises(ModelError, match="It sent: ") as caught:
        await ask(model, streamed=True)
    assert len(str(caught.value)) < 1200 and len(server.requests) == 1


@pytest.mark.parametrize(("stream", "limit"), [(False, "16 MiB"), (True, "128 MiB")])
async def test_a_reply_past_the_limit_is_refused(server, chat, stream, limit):
    endless = Stream(iter(lambda: b"x" * 2**20, None))
    server.will(endless if stream else Reply(b" " * (17 * 2**20)))
    with pytest.raises(ModelError, match=limit):
        await ask(chat, streamed=stream)


async def test_a_listeners_own_error_is_not_blamed_on_the_server(server, chat):
    server.will(CHAT.answer("some text"))
    with pytest.raises(KeyError):
        await chat.stream(ASK, {}.__getitem__)


async def test_a_chain_falls_back_across_formats_once_retries_are_spent(server, chat, waits):
    server.default = Reply({"error": "Down"}, 503)
    with Provider() as spare:
        spare.will(MESSAGES.answer("from the spare"))
        result = await calling([chat, f"anthropic:m@{spare.url}"]).run("go")
    assert (result.output, result.usage.total_tokens) == ("from the spare", 120)
    assert len(server.requests) == 3


async def test_under_a_money_cap_a_fallback_with_no_price_is_never_called(server):
    server.will(Reply({"error": "No"}, 400))
    priced = CHAT.model("priced", base_url=server.url, price=Price(1, 1))
    chain = [priced, CHAT.model("unpriced", base_url=server.url)]
    result = await calling(chain).run("go", budget=Budget(usd=1))
    assert isinstance(result.error, BudgetExceeded) and "no price" in str(result.error)
    assert [body["model"] for body in server.bodies] == ["priced"]
