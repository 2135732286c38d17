"""Convert MCP tool names to the narrower set of names that model providers accept."""

import re
from collections import Counter
from collections.abc import Iterable

from agentkit.plugin import digest

_MAX_NAME_LENGTH = 64
_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")


def tool_names(names: Iterable[str], prefix: str = "") -> dict[str, str]:
    """Map each name to a distinct valid one. The result does not depend on their order.

    A name that is already valid is kept. One that is too long, or that clashes with another after
    its characters are replaced, ends in a hash.
    """
    cleaned = {name: _INVALID_CHARACTER.sub("_", prefix + name) for name in names}
    uses = Counter(cleaned.values())
    return {
        name: text
        if 0 < len(text) <= _MAX_NAME_LENGTH and (uses[text] == 1 or text == prefix + name)
        else f"{text[: _MAX_NAME_LENGTH - 9]}_{digest(name)[:8]}"
        for name, text in cleaned.items()
    }
