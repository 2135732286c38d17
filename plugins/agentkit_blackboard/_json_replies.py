"""Finds the JSON in a model's reply."""

import json
import re
from contextlib import suppress
from typing import Any

from agentkit import DataError, InvalidOutput
from agentkit.plugin import from_json, to_data

_MAX_JSON_STARTS = 50


def parse_json_reply(text: str) -> Any:
    """Return the value of a reply that is nothing but JSON, apart from a fence."""
    try:
        return from_json(text.strip().removeprefix("```json").strip("`"))
    except DataError as error:
        raise InvalidOutput(f"The model did not answer with JSON. {error}") from None


def find_json(text: str) -> Any:
    """Return the JSON in a reply, which may have thinking, a fence or sentences around it."""
    text = text.rpartition("</think>")[2]
    try:
        return parse_json_reply(text)
    except InvalidOutput:
        found = []
        for start in [match.start() for match in re.finditer(r"[{\[]", text)][:_MAX_JSON_STARTS]:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(text, start)
                found.append((end - start, value))
        if not found:
            raise
        return to_data(max(found, key=lambda each: each[0])[1])
