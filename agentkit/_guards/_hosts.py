"""Host names in URLs and in a tool's arguments."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote, urlsplit

_URL = re.compile(r"(?:\b(?:https?|wss?|ftps?):[/\\]*|://)([^\s/\\?#<>]+)", re.IGNORECASE)
_BARE = re.compile(r"(?://)?[^\s/\\?#]+\.[^\s/\\?#]+(?:[/\\?#]\S*)?")
_IGNORED_IN_URLS = str.maketrans("", "", "\t\r\n")
_PROSE = ".,;!)'\"`"
_ADDRESS_NAMES = re.compile(r"(?:^|_)(?:url|uri|host|hostname|domain|endpoint)s?$", re.IGNORECASE)


def host_of(url: str) -> str:
    """The host as a resolver sees it: no case, port, user-info, escapes or trailing dot."""
    url = url.strip().translate(_IGNORED_IN_URLS).replace("\\", "/")
    found = _URL.search(url.partition("?")[0])
    authority = found[1] if found and "/" not in url[: found.start()] else url.lstrip("/")
    host = authority
    with suppress(ValueError):
        host = unquote(urlsplit("//" + authority).hostname or "")
        host = host.rstrip(".").encode("idna").decode()
    return host.lower().rstrip(".")


def within(host: str, domains: Iterable[str]) -> bool:
    return any(host == domain or host.endswith("." + domain) for domain in domains)


def hosts_in(value: object, name: str = "") -> Iterator[tuple[str, bool]]:
    """Each host in JSON data, and whether it is surely one: report.txt only looks like it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from hosts_in(key)
            yield from hosts_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from hosts_in(item, name)
    elif isinstance(value, str) and (text := value.strip()):
        for found in _URL.finditer(text):
            yield host_of(found[1].rstrip(_PROSE)), True
        joined = text.translate(_IGNORED_IN_URLS)
        if _ADDRESS_NAMES.search(name):
            yield host_of(joined), True
        elif (len(joined) < 2048 and _BARE.fullmatch(joined.replace("\u3002", "."))) or (
            joined != text and _URL.match(joined)
        ):
            yield host_of(joined), False
