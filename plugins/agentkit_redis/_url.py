"""Parsing of Redis URLs. No error repeats the URL, since it may hold a password."""

import math
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from agentkit import UsageError
from agentkit.plugin import suggest

_NUMBER_OPTIONS = {
    "timeout": float,
    "capacity": int,
    "patience": float,
    "lease": float,
    "attempts": int,
}
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")


@dataclass(slots=True)
class Settings:
    """A parsed URL. The store and the bus accept the same options, so one URL serves both."""

    label: str
    """The URL without its user, password and options, for use in messages."""
    tls: bool
    connection: dict[str, Any] = field(repr=False)
    prefix: str = "agentkit"
    timeout: float = 15.0
    capacity: int = 1024
    patience: float = 2.0
    lease: float = 10.0
    attempts: int = 5


def parse_url(url: str) -> Settings:
    """Parse a `redis://` or `rediss://` URL, or raise `UsageError`."""
    try:
        parts = urlsplit(url.strip())
        port = parts.port
        valid = (
            parts.scheme in ("redis", "rediss")
            and parts.hostname
            and re.fullmatch(r"/?[0-9]*", parts.path)
            # An @ here means that part of a password was mistaken for the host and the port.
            and "@" not in parts.query + parts.fragment
        )
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(
            "That is not a Redis URL. Write redis://user:password@host:port/0, or rediss:// for "
            "TLS, and percent-encode any of / ? # @ [ ] in the password."
        )
    connection = {
        "host": parts.hostname,
        "port": 6379 if port is None else port,
        "db": int(parts.path.lstrip("/") or 0),
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
    }
    label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    settings = Settings(label, parts.scheme == "rediss", connection)
    for name, text in parse_qsl(parts.query, keep_blank_values=True):
        _set_option(settings, name, text)
    return settings


def _set_option(settings: Settings, name: str, text: str) -> None:
    if name == "prefix":
        if not text or "{" in text or "}" in text:
            raise UsageError(
                f"The Redis option prefix must be text without braces, but got {text!r}."
            )
        settings.prefix = text
    elif name in _NUMBER_OPTIONS:
        try:
            number = _NUMBER_OPTIONS[name](text)
        except ValueError:
            number = 0
        if not 0 < number < math.inf:
            kind = "whole number" if _NUMBER_OPTIONS[name] is int else "number of seconds"
            raise UsageError(
                f"The Redis option {name} must be a positive {kind}, but got {text!r}."
            )
        setattr(settings, name, number)
    elif name not in _TLS_OPTIONS:
        hint = suggest(name, ["prefix", *_NUMBER_OPTIONS, *_TLS_OPTIONS])
        raise UsageError(f"A Redis URL has no option {name!r}. {hint}")
    elif settings.tls:
        settings.connection[name] = text
    else:
        raise UsageError(f"The Redis option {name} needs TLS. Write rediss://.")
