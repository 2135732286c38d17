"""Makes stores and buses from their URLs."""

import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote

from agentkit._backends._memory_bus import MemoryBus
from agentkit._backends._memory_store import MemoryStore
from agentkit._ports._bus import Bus
from agentkit._ports._store import Store
from agentkit._values._errors import UsageError

FindFactory = Callable[[str, str, str, Sequence[str]], Any]
"""This is the type of `Plugins.find`, which returns what a hook registers under a name."""
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://")


def open_store(url: str, find_factory: FindFactory) -> Store:
    """Return a new store for a URL.

    Raises:
        UsageError: The URL or one of its options is malformed.
        NotFound: Its scheme is not built in, and no plugin registers it.
    """
    scheme = _scheme(url, "sqlite:///agents.db")
    if scheme == "memory":
        return MemoryStore()
    if scheme == "sqlite":
        from agentkit._backends._sqlite import SQLiteStore

        path = unquote(url.partition("?")[0].removeprefix("sqlite://"))
        if len(path) < 2 or path[0] != "/" or path == "/:memory:":
            raise UsageError(
                "Write sqlite:///relative.db or sqlite:////absolute.db, or use memory://."
            )
        return SQLiteStore(path[1:], **_options(url, synchronous=str, timeout=float))
    store: Store = find_factory("register_stores", scheme, "store scheme", ["memory", "sqlite"])(
        url
    )
    return store


def open_bus(url: str, find_factory: FindFactory) -> Bus:
    """Return a new bus for a URL. It raises the same errors as `open_store`."""
    scheme = _scheme(url, "memory://")
    if scheme == "memory":
        return MemoryBus(**_options(url, capacity=int, patience=float))
    bus: Bus = find_factory("register_buses", scheme, "bus scheme", ["memory"])(url)
    return bus


def _scheme(url: str, example: str) -> str:
    if (found := _SCHEME.match(url)) is None:
        # The error does not quote the text, because it may contain a password.
        raise UsageError(f"That is not a URL. Write one such as {example}.")
    return found[1]


def _options(url: str, **kinds: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return {name: kinds[name](value) for name, value in parse_qsl(url.partition("?")[2])}
    except (KeyError, ValueError) as error:
        raise UsageError(f"Bad option in {url}: {error}. It takes {', '.join(kinds)}.") from None
