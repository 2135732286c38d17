"""Reads a typed answer while the model is still writing it."""

import re
from collections.abc import Mapping
from typing import Any

import pydantic_core

from agentkit._runs._scope import InvocationState
from agentkit._values._codec import codec_for

_JSON_START = re.compile(r"[\[{]")
_GROWTH = 64  # The text is read again once it has grown by this fraction, so the cost is linear.


class PartialOutput:
    """Takes the text of one reply piece by piece.

    The answer is converted to the output type of the task or the agent, if that is the type that
    the model was asked for. Otherwise it stays JSON data.

    Args:
        state: The state of the agent that asks the model.
        schema: The schema that the model was sent.
    """

    def __init__(self, state: InvocationState, schema: Mapping[str, Any]) -> None:
        kind = state.task.output_type or state.agent.output_type
        codec = None if kind is None else codec_for(kind)
        self._codec = codec if codec is not None and codec.schema == schema else None
        self._pieces: list[str] = []
        self._length = self._length_when_read = 0
        self.value: Any = None
        """The answer so far."""

    def feed(self, piece: str) -> bool:
        """Take the next piece, and return whether `value` has changed."""
        self._pieces.append(piece)
        self._length += len(piece)
        return self._length - self._length_when_read > self._length // _GROWTH and self.read()

    def read(self) -> bool:
        """Read all of the text so far, and return whether `value` has changed."""
        text, self._length_when_read = "".join(self._pieces), self._length
        self._pieces = [text]
        if (start := _JSON_START.search(text)) is None:
            return False
        text = text[start.start() :].rstrip("`\n")
        try:
            if self._codec is None:
                value = pydantic_core.from_json(text, allow_partial="trailing-strings")
            else:
                value = self._codec.load_partial(text)
            has_changed = bool(value != self.value)
        except Exception:  # A required field is missing yet, or a validator needs a whole value.
            return False
        self.value = value
        return has_changed
