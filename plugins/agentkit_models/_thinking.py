"""Keep a leading `<think>` block out of a reply's text, whether it is whole or streamed."""

from collections.abc import Callable

_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}


class ThinkingFilter:
    """Takes a reply's text piece by piece, and gives back the part that is the answer.

    Args:
        on_thinking: Called with each piece of the thinking, without its tags.
    """

    def __init__(self, on_thinking: Callable[[str], None] = lambda text: None) -> None:
        self._on_thinking = on_thinking
        self._buffer = ""
        self._closing_tag: str | None = None
        self._after_thinking = False
        self._answering = False

    def feed(self, piece: str) -> str:
        """Take the next piece of text, and return any text that is now known to be the answer."""
        if self._answering:
            return piece
        self._buffer += piece
        while True:
            if self._closing_tag is not None:
                thinking, closed, rest = self._buffer.partition(self._closing_tag)
                if not closed:
                    # Keep just enough to notice a tag that is split between two pieces.
                    self._on_thinking(thinking[: -len(self._closing_tag)])
                    self._buffer = thinking[-len(self._closing_tag) :]
                    return ""
                self._on_thinking(thinking)
                self._buffer, self._closing_tag, self._after_thinking = rest, None, True
            start = self._buffer.lstrip()
            if opening := next((tag for tag in _TAGS if start.startswith(tag)), None):
                self._buffer, self._closing_tag = start.removeprefix(opening), _TAGS[opening]
            elif any(tag.startswith(start) for tag in _TAGS):
                return ""
            else:
                self._answering = True
                return self.flush()

    def flush(self) -> str:
        """Return the text that was held back in case it began a tag."""
        held, self._buffer = self._buffer, ""
        if self._closing_tag is not None:
            self._on_thinking(held)
            return ""
        return held.lstrip() if self._after_thinking else held


def split_thinking(text: str) -> tuple[str, str]:
    """Split a whole reply into its leading thinking, tags included, and its answer."""
    thinking_filter = ThinkingFilter()
    answer = thinking_filter.feed(text) + thinking_filter.flush()
    return text[: len(text) - len(answer)], answer
