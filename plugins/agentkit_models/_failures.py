"""Turn what a server said about a failed attempt into an `AttemptError`."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from agentkit import DataError, Usage
from agentkit.plugin import from_json, to_json
from agentkit_models._finish import MALFORMED_CALL, finish_reason

_OVERFLOW = re.compile(
    "|".join(
        [
            r"context.(length|window|size|limit).{0,10}(exceeded|overflow|is only|is full)",
            r"exceed_context_size|request_too_large|context.{0,5} overflow",
            r"(prompt|input|conversation|messages?|context)( is| are| was)? too (long|large)",
            r"max(imum)?( allowed)? (context|prompt|input|model|sequence) (length|size|tokens)",
            r"(exceed|(longer|greater|larger|more) than|too (long|large) for|not fit|beyond)"
            r".{0,60}(context.(window|length|size|limit)|maximum context|max_(model|seq)_len)",
            r"(input|prompt) (tokens?|length).{0,40} (exceed|too long)",
            r"(input|prompt) exceeds.{0,30} (length|tokens|limit)",
            r"exceed.{0,20} model.{0,10} (token limit|max)",
            r"too many (input|prompt) tokens|range of input length",
            r"tokens in the prompt.{0,20} exceed|tokens_limit_reached",
            r"reduce the length of (the|your) (messages|prompt|input)",
            r"`inputs`.{0,40} must (be <=|have less than)",
        ]
    ),
    re.IGNORECASE,
)
_QUOTA_SPENT = re.compile(r"insufficient_quota|credit_balance|spend_limit|billing_")
_TRANSIENT = re.compile(
    r"overloaded|rate.?limit|server.?error|\bapi_error|unavailable|time.?out|timed out|try again"
    r"|over.capacity",
    re.IGNORECASE,
)
_TRANSIENT_STATUSES = (408, 409, 429, 498)  # Groq answers 498 when it has no capacity.
_WAIT_IN_MESSAGE = re.compile(
    r"(?:retry|try again) (?:in|after) (\d+(?:\.\d+)?) ?(ms|s|seconds?)\b", re.IGNORECASE
)


class AttemptError(Exception):
    """One failed attempt. Its message may quote a key, so it never leaves this package."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        transient: bool = False,
        overflow: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient
        self.overflow = overflow
        self.retry_after: float | None = None
        self.finish_reason: str | None = None
        """Set if the fault is in what the model wrote, and not in the request."""
        self.usage: Usage | None = None
        """What the provider reported for this attempt and the failed ones before it."""


def stream_cut_short() -> AttemptError:
    """Describe a stream that ended without its last event."""
    return AttemptError("the stream ended before the answer did", transient=True)


def from_status(status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
    """Describe a reply whose status is not 2xx."""
    try:
        data = from_json(body)
    except DataError:
        data = body[:10_000].decode(errors="replace")
    if 300 <= status < 400:
        data = "the server sent a redirect, which is not followed. Pass its target as base_url"
    failure = from_error_body(data, status)
    if (seconds := _wait_in_headers(headers)) is not None:
        failure.retry_after = seconds
    # OpenAI and Anthropic use this header to overrule the usual meaning of a status.
    if (should_retry := headers.get("x-should-retry")) in ("true", "false"):
        failure.transient = should_retry == "true"
    return failure


def from_error_body(data: Any, status: int | None = None) -> AttemptError:
    """Describe an error object. `status` is None for one that came inside a 200."""
    if isinstance(data, list) and data:  # Gemini wraps its errors in a list.
        data = data[0]
    error = (data.get("error") or data) if isinstance(data, dict) else data
    if not isinstance(error, dict):
        error = {"message": error}
    message = error.get("message") or error.get("detail") or error.get("msg")
    message = message if isinstance(message, str) else to_json(message or error).decode()
    # OpenRouter passes on the upstream provider's error as `metadata.raw`.
    if isinstance(upstream := error.get("metadata"), dict) and upstream.get("raw"):
        message = f"{message}: {upstream['raw']}"
    if status is None and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
        status = int(error["code"])
    codes = [error.get("type"), error.get("code"), error.get("status")]
    if isinstance(details := error.get("details"), dict):
        codes.append(details.get("error_code"))
    labels = list(dict.fromkeys(code for code in codes if code and isinstance(code, str)))
    heading = " ".join(filter(None, [f"HTTP {status}" if status else "", ", ".join(labels)]))

    failure = AttemptError(f"{heading}: {message}" if heading else message, status=status)
    text = str(failure)[:2000]
    if MALFORMED_CALL in map(finish_reason, labels):
        failure.finish_reason = MALFORMED_CALL
    elif status != 429 and _OVERFLOW.search(text):
        failure.overflow = True
    elif not _QUOTA_SPENT.search(heading):
        failure.transient = _is_transient(status, text)
        failure.retry_after = _wait_in_body(details, text)
    return failure


def missing_answer(data: Mapping[str, Any]) -> AttemptError:
    """Describe a 200 that lacks the answer. If it gives no reason, it is worth a retry."""
    if any(data.get(key) for key in ("error", "message", "detail", "msg")):
        return from_error_body(data)
    return AttemptError(f"the reply contains no answer: {to_json(data).decode()}", transient=True)


def _is_transient(status: int | None, text: str) -> bool:
    if status is None:
        return bool(_TRANSIENT.search(text))
    return status in _TRANSIENT_STATUSES or (status >= 500 and status != 501)


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) >= 0:
                return seconds
    if date := parsedate_tz(headers.get("retry-after", "")):
        return max(0.0, mktime_tz(date) - time.time())
    return None


def _wait_in_body(details: object, text: str) -> float | None:
    """Read Gemini's `retryDelay`, or else a sentence such as "Please try again in 2.5s"."""
    for detail in details if isinstance(details, list) else ():
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if (seconds := float(detail["retryDelay"].removesuffix("s"))) >= 0:
                return seconds
    if found := _WAIT_IN_MESSAGE.search(text):
        return float(found[1]) / (1000 if found[2].lower() == "ms" else 1)
    return None
