"""Turns data into text that is short enough for a model."""

from agentkit.plugin import to_json

CHARS_PER_TOKEN = 4
_CUT_MARK = " [cut short]"


def as_text(content: object) -> str:
    """Return a string as it is, and any other JSON data as JSON text."""
    return content if isinstance(content, str) else to_json(content).decode()


def cut_short(text: str, length: int) -> str:
    """Shorten a text to `length` characters, and say so at its end."""
    return text if len(text) <= length else text[: max(0, length - len(_CUT_MARK))] + _CUT_MARK
