"""What a Redis URL says. No error repeats the URL, which may hold a password."""

import math
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from agentkit import UsageError
from agentkit.plugin import suggest

_NUMBERS = {"timeout": float, "capacity": int, "patience": float, "lease": float, "attempts": int}
_TLS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")


@dataclass(slots=True)
class Settings:
    """The store and the bus take the same options, so that one URL serves both."""

    label: str
    tls: bool
    connection: dict[str, Any] = field(repr=False)
    prefix: str = "agentkit"
    timeout: float = 15.0
    capacity: int = 1024
    patience: float = 2.0
    lease: float = 10.0
    attempts: int = 5


def parse_url(url: str) -> Settings:
    try:
        parts = urlsplit(url.strip())
        port = parts.port
        sound = (
            parts.scheme in ("redis", "rediss")
            and parts.hostname
            and re.fullmatch(r"/?[0-9]*", parts.path)
            # An @ here ends a password whose beginning was taken for the host and port.
            and "@" not in parts.query + parts.fragment
        )
    except ValueError:
        sound = False
    if not sound:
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
            raise UsageError("The Redis option prefix must be text without braces.")
        settings.prefix = text
    elif name in _NUMBERS:
        try:
            number = _NUMBERS[name](text)
        except ValueError:
            number = 0
        if not 0 < number < math.inf:
            kind = "whole number" if _NUMBERS[name] is int else "number of seconds"
            raise UsageError(f"The Redis option {name} must be a positive {kind}.")
        setattr(settings, name, number)
    elif name not in _TLS:
        hint = suggest(name, ["prefix", *_NUMBERS, *_TLS])
        raise UsageError(f"A Redis URL has no option {name!r}. {hint}")
    elif settings.tls:
        settings.connection[name] = text
    else:
        raise UsageError(f"The Redis option {name} needs TLS. Write rediss://.")
