"""Names that model providers accept, for tools that MCP allows wider ones."""

import re
from collections import Counter
from collections.abc import Iterable

from agentkit.plugin import digest

_MAX_NAME = 64
_FOREIGN = re.compile(r"[^A-Za-z0-9_-]")


def tool_names(names: Iterable[str], prefix: str = "") -> dict[str, str]:
    """A distinct name for each, whatever their order. One that is already fit stays as it is."""
    plain = {name: _FOREIGN.sub("_", prefix + name) for name in names}
    uses = Counter(plain.values())
    return {
        name: text
        if 0 < len(text) <= _MAX_NAME and (uses[text] == 1 or text == prefix + name)
        else f"{text[: _MAX_NAME - 9]}_{digest(name)[:8]}"
        for name, text in plain.items()
    }
