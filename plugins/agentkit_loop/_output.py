"""A model's text as the type that was asked for."""

import re
from typing import Any

from agentkit import ChatMessage, DataError, InvalidOutput, Task
from agentkit.plugin import from_json, to_json

_FENCED = re.compile(r"```[a-zA-Z]*(.*)```", re.DOTALL)


def parse_answer(wanted: Task[Any], text: str) -> Any:
    """JSON, which may be in one code fence, or else the bare text if the type takes strings."""
    text = text.strip()
    fenced = _FENCED.search(text) if text.count("```") == 2 and text[0] not in '{["' else None
    try:
        return wanted.parse(from_json(fenced[1] if fenced else text))
    except DataError as error:
        failure = InvalidOutput(f"The output is not JSON. {error}")
    except InvalidOutput as error:
        failure = error
    if not text.startswith(('"', "{", "[")):
        try:
            return wanted.parse(text)
        except InvalidOutput:
            pass
    raise failure


def correction(wanted: Task[Any], error: InvalidOutput) -> ChatMessage:
    schema = to_json(wanted.schema).decode()
    return ChatMessage("user", f"{error}\nAnswer again, with only JSON that fits: {schema}")
