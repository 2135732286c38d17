"""Find the answer in a model's text, and convert it to the type that was asked for."""

import json
import re
from typing import Any

from agentkit import ChatMessage, DataError, InvalidOutput, Task
from agentkit.plugin import from_json, to_json

_OPENING_TAG = re.compile(r"<think(?:ing)?>|\[THINK\]")
_CLOSING_TAG = re.compile(r"</think(?:ing)?>|\[/THINK\]")
_QUOTE = re.compile(r'(?<!\\)"')
_JSON_FENCE = re.compile(r"```(?:json[c5]?\b\s*|[a-z]*\s*(?=[\[{]))", re.IGNORECASE)
_FENCED_SCALAR = re.compile(r"[^`]*```[a-zA-Z]*\s(.*?)(?:```[^`]*)?", re.DOTALL)
_JSON_STARTS = ('"', "{", "[")


def without_thinking(text: str, *, typed: bool = False) -> str:
    """Remove the thinking that a reasoning model wrote before its answer.

    Many chat templates put the opening tag in the prompt, so a reply may have only the closing one.
    """
    if "think" not in text and "THINK" not in text:
        return text
    while True:
        opened = _OPENING_TAG.match(text.lstrip()) is not None
        tags = _CLOSING_TAG.finditer(text)
        closing = next((tag for tag in tags if opened or _ends_thinking(tag, typed)), None)
        if closing is None:
            return "" if opened else text
        text = text[closing.end() :].lstrip()


def _ends_thinking(tag: re.Match[str], typed: bool) -> bool:
    """Tell a closing tag that ends thinking from one that the answer merely mentions."""
    before, after = tag.string[: tag.start()], tag.string[tag.end() :]
    line_before, line_after = before.rpartition("\n")[2], after.partition("\n")[0]
    if typed:  # A JSON string cannot span lines, so the quotes on this line show if it is in one.
        return not all(len(_QUOTE.findall(part)) % 2 for part in (line_before, line_after))
    return not (line_before or _OPENING_TAG.search(before) or before.count("```") % 2)


def json_text(text: str) -> str:
    """Return the JSON in an answer: the contents of its one JSON code fence, or else all of it."""
    text = text.strip()
    if "```" not in text or _is_json(text):
        return text
    values: list[str] = []
    position = 0
    while fence := _JSON_FENCE.search(text, position):
        # The decoder finds the end, since a string may hold a fence and the last may be missing.
        try:
            end = json.JSONDecoder().raw_decode(text, fence.end())[1]
        except (ValueError, RecursionError):
            return text[fence.end() :].partition("```")[0].strip()
        rest = text[end:].lstrip()
        if rest and not rest.startswith("`"):
            return text[fence.end() :].partition("```")[0].strip()
        values.append(text[fence.end() : end])
        position = len(text) - len(rest.lstrip("`"))
    if not values and (scalar := _FENCED_SCALAR.fullmatch(text)):
        return scalar[1].strip()
    if len(values) != 1 or _ends_with_another(text[position:], values[0]):
        return text  # With two, either one could be a draft.
    return values[0]


def _ends_with_another(rest: str, value: str) -> bool:
    """Return whether the text after a fence ends with JSON of the same kind as `value`."""
    if not value.startswith(("{", "[")) or (start := rest.find(value[0])) < 0:
        return False
    return _is_json(rest[start:])


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except DataError:
        return False
    return True


def parse_answer(output_spec: Task[Any], text: str, as_json: str) -> Any:
    """Parse `as_json`, which is the JSON in `text`. If the type takes strings, `text` may do.

    Raises:
        InvalidOutput: Neither of them fits the type or schema of `output_spec`.
    """
    try:
        return output_spec.parse(from_json(as_json))
    except DataError as error:
        failure = InvalidOutput(f"The output is not JSON. {error}")
    except InvalidOutput as error:
        failure = error
    if not (text := text.strip()).startswith(_JSON_STARTS):
        try:
            return output_spec.parse(text)
        except InvalidOutput:
            pass
    raise failure


def correction_message(output_spec: Task[Any], error: InvalidOutput) -> ChatMessage:
    """Return the message that shows a model its mistake and asks it to answer again."""
    schema = to_json(output_spec.schema).decode()
    return ChatMessage("user", f"{error}\nAnswer again, with only JSON that fits: {schema}")
