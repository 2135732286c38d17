"""Finding the host names in URLs and in a tool's arguments."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote, urlsplit

_URL = re.compile(r"(?:\b(?:https?|wss?|ftps?):[/\\]*|://)([^\s/\\?#<>]+)", re.IGNORECASE)
_URL_WITHOUT_SCHEME = re.compile(r"(?://)?[^\s/\\?#]+\.[^\s/\\?#]+(?:[/\\?#]\S*)?")
_IGNORED_IN_URLS = str.maketrans("", "", "\t\r\n")
_TRAILING_PUNCTUATION = ".,;!)'\"`"
_ADDRESS_ARGUMENT = re.compile(
    r"(?:^|_)(?:url|uri|host|hostname|domain|endpoint)s?$", re.IGNORECASE
)


def host_of(url: str) -> str:
    """Return a URL's host in lower case, without its port, user, escapes or trailing dot."""
    url = url.strip().translate(_IGNORED_IN_URLS).replace("\\", "/")
    found = _URL.search(url.partition("?")[0])
    authority = found[1] if found and "/" not in url[: found.start()] else url.lstrip("/")
    host = authority
    with suppress(ValueError):
        host = unquote(urlsplit("//" + authority).hostname or "")
        host = host.rstrip(".").encode("idna").decode()
    return host.lower().rstrip(".")


def is_in_domains(host: str, domains: Iterable[str]) -> bool:
    """Return whether a host is one of the domains, or a subdomain of one."""
    return any(host == domain or host.endswith("." + domain) for domain in domains)


def hosts_in(value: object, name: str = "") -> Iterator[tuple[str, bool]]:
    """Find the host names in JSON data.

    Args:
        value: The data to search.
        name: The name of the argument or the key that holds `value`.

    Yields:
        Each host, and whether it is certainly a host. For example, `report.txt` may be a file.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from hosts_in(key)
            yield from hosts_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from hosts_in(item, name)
    elif isinstance(value, str) and (text := value.strip()):
        for found in _URL.finditer(text):
            yield host_of(found[1].rstrip(_TRAILING_PUNCTUATION)), True
        joined = text.translate(_IGNORED_IN_URLS)
        if _ADDRESS_ARGUMENT.search(name):
            yield host_of(joined), True
        elif (
            len(joined) < 2048 and _URL_WITHOUT_SCHEME.fullmatch(joined.replace("\u3002", "."))
        ) or (joined != text and _URL.match(joined)):
            yield host_of(joined), False
