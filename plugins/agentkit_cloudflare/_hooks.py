"""Registers the URL scheme `cloudflare-kv://`."""

import re
from collections.abc import Callable
from urllib.parse import unquote

from agentkit import Store, UsageError
from agentkit.plugin import hookimpl
from agentkit_cloudflare._store import KVStore

_URL = re.compile(r"cloudflare-kv://([\w-]+)/([\w-]+)/?(?:\?prefix=([^&]*))?")


@hookimpl
def register_stores() -> dict[str, Callable[[str], Store]]:
    return {"cloudflare-kv": _from_url}


def _from_url(url: str) -> Store:
    if (found := _URL.fullmatch(url)) is None:
        # The error does not quote the URL, because it may contain a token.
        raise UsageError(
            "This is not a valid Workers KV URL. Write cloudflare-kv://ACCOUNT_ID/NAMESPACE_ID, "
            "optionally followed by ?prefix=TEXT, and put the token in CLOUDFLARE_API_TOKEN."
        )
    return KVStore(found[1], found[2], prefix=unquote(found[3] or ""))
