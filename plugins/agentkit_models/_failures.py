"""What went wrong with one attempt, from whatever a server said about it."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from agentkit import DataError
from agentkit.plugin import from_json, to_json

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|(prompt|input) is too long"
    r"|maximum (context|prompt) length|input token count.{0,40} exceeds"
    r"|(exceed|(longer|greater) than).{0,40} context (window|length|size|limit)",
    re.IGNORECASE,
)
_SPENT = re.compile(r"insufficient_quota|credit_balance|spend_limit|billing_")
_PASSING = re.compile(
    r"overloaded|rate.?limit|server.?error|\bapi_error|unavailable|time.?out|timed out|try again",
    re.IGNORECASE,
)


class Failure(Exception):
    """One failed attempt. Its words may hold a key, so it never leaves this package."""

    def __init__(
        self,
        words: str,
        *,
        status: int | None = None,
        transient: bool = False,
        overflow: bool = False,
    ) -> None:
        super().__init__(words)
        self.status = status
        self.transient = transient
        self.overflow = overflow
        self.retry_after: float | None = None


def cut_short() -> Failure:
    return Failure("the stream ended before the answer did", transient=True)


def refusal(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    """The failure of a reply whose status is not 2xx."""
    try:
        data = from_json(body)
    except DataError:
        data = body[:10_000].decode(errors="replace")
    if 300 <= status < 400:
        data = "a redirect, which is not followed. Give the final address as base_url"
    failure = reported(data, status)
    failure.retry_after = _retry_after(headers)
    return failure


def reported(data: Any, status: int | None = None) -> Failure:
    """The failure that an error object describes. One inside a 200 has no `status`."""
    if isinstance(data, list) and data:  # Gemini
        data = data[0]
    error = (data.get("error") or data) if isinstance(data, dict) else data
    if not isinstance(error, dict):
        error = {"message": error}
    words = error.get("message") or error.get("detail") or error.get("msg")
    words = words if isinstance(words, str) else to_json(words or error).decode()
    codes = [error.get("type"), error.get("code")]
    if isinstance(details := error.get("details"), dict):
        codes.append(details.get("error_code"))
    if isinstance(upstream := error.get("metadata"), dict) and upstream.get("raw"):  # OpenRouter
        words = f"{words}: {upstream['raw']}"
    if status is None and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
        status = int(error["code"])
    labels = ", ".join(dict.fromkeys(code for code in codes if code and isinstance(code, str)))
    said = f"{labels} {words[:2000]}"
    overflow = status != 429 and bool(_OVERFLOW.search(said))
    if overflow or _SPENT.search(labels):
        transient = False
    elif status is None:
        transient = bool(_PASSING.search(said))
    else:
        transient = status in (408, 409, 429) or (status >= 500 and status != 501)
    heading = " ".join(filter(None, [f"HTTP {status}" if status else "", labels]))
    words = f"{heading}: {words}" if heading else words
    return Failure(words, status=status, transient=transient, overflow=overflow)


def unanswered(data: Mapping[str, Any]) -> Failure:
    """The failure of a 200 that lacks the answer. With no reason given, it is worth a retry."""
    if any(data.get(key) for key in ("error", "message", "detail", "msg")):
        return reported(data)
    return Failure(f"the reply holds no answer: {to_json(data).decode()}", transient=True)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) >= 0:
                return seconds
    if date := parsedate_tz(headers.get("retry-after", "")):
        return max(0.0, mktime_tz(date) - time.time())
    return None
