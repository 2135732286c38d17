"""Finding the host names in URLs and in a tool's arguments."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote, urlsplit

_URL = re.compile(r"(?:\b(?:https?|wss?|ftps?):[/\\]*|://)([^\s/\\?#<>]+)", re.IGNORECASE)
_URL_WITHOUT_SCHEME = re.compile(r"(?://)?[^\s/\\?#][^\s/\\?#.]*\.[^\s/\\?#]+(?:[/\\?#]\S*)?")
_IGNORED_IN_URLS = str.maketrans("", "", "\t\r\n")
_TRAILING_PUNCTUATION = ".,;!)'\"`"
_ADDRESS_ARGUMENT = re.compile(
    r"""
    (?: (?<![^\W\d_])        # The last word follows no letter, as in image_url and image-url,
      | (?<=[a-z])(?=[A-Z])  # or a change of case marks it, as in imageURL
      | (?=[A-Z][a-z])       # and APIHost.
    )
    (?i: (?: url | uri | endpoint | (?:host|domain) (?:[-_ ]?name)? ) s? )
    [-_]? \d* $
    """,
    re.VERBOSE,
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


def hosts_in(value: object, *, is_address: bool = False) -> Iterator[tuple[str, bool]]:
    """Find the host names in JSON data.

    Args:
        value: The data to search.
        is_address: Whether `value` is held by an argument or a key that is named like an address.

    Yields:
        Each host, and whether it is certainly a host. For example, `report.txt` may be a file.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from hosts_in(key)
            yield from hosts_in(item, is_address=bool(_ADDRESS_ARGUMENT.search(key)))
    elif isinstance(value, list):
        for item in value:
            yield from hosts_in(item, is_address=is_address)
    elif isinstance(value, str) and (text := value.strip()):
        for found in _URL.finditer(text):
            yield host_of(found[1].rstrip(_TRAILING_PUNCTUATION)), True
        joined = text.translate(_IGNORED_IN_URLS)
        if is_address:
            yield host_of(joined), True
        elif (
            len(joined) < 2048 and _URL_WITHOUT_SCHEME.fullmatch(joined.replace("\u3002", "."))
        ) or (joined != text and _URL.match(joined)):
            yield host_of(joined), False
