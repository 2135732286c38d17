"""Converts MCP results to the outputs of tools, and the outputs of agents to MCP results."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pydantic_core

from agentkit import DataError
from agentkit.plugin import from_json, to_data

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock

_TEXT_KEY = "mcp_text"


def output_of(result: "CallToolResult") -> Any:
    """Return a result's structured content, its text, or both if they say different things.

    To return both, the text is added to the structured content under the key `mcp_text`, so
    code that reads the other keys is not affected.
    """
    structured = result.structured_content
    texts = [_block_text(block) for block in result.content]
    if structured is None:
        return "\n".join(texts)
    value = structured["result"] if _is_wrapped(structured) else structured
    # Servers repeat the structured content as text, with a list in one block for each item.
    copies = [structured, *_with_items(value)]
    extra = [text for text in texts if text.strip() and not _repeats(text, copies)]
    if not extra:
        return value
    can_add_key = isinstance(value, dict) and _TEXT_KEY not in value
    return (value if can_add_key else {"result": value}) | {_TEXT_KEY: "\n".join(extra)}


def error_text_of(result: "CallToolResult") -> str:
    """Return all that a failed result says, as text. It is empty if the result says nothing."""
    output = output_of(result)
    return output if isinstance(output, str) else _strict_json(output) if output else ""


def result_of(output: object) -> dict[str, Any]:
    """Return the fields of the MCP result for an agent's output."""
    data = to_data(output)
    if isinstance(data, str):
        return {"content": [{"type": "text", "text": data}]}
    text = _strict_json(data)
    data = from_json(text)
    # Older clients accept only an object as structured content.
    needs_wrapping = not isinstance(data, dict) or _is_wrapped(data)
    return {
        "content": [{"type": "text", "text": text}],
        "structuredContent": {"result": data} if needs_wrapping else data,
    }


def _strict_json(data: object) -> str:
    """Encode data as JSON, which has no NaN or infinity, so those become null."""
    return pydantic_core.to_json(data, inf_nan_mode="null").decode()


def _is_wrapped(data: object) -> bool:
    return isinstance(data, dict) and data.keys() == {"result"}


def _with_items(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, list):
        for item in value:
            yield from _with_items(item)


def _repeats(text: str, values: list[object]) -> bool:
    """Return whether `text` is one of `values`, either as it is or encoded as JSON."""
    try:
        return text in values or from_json(text) in values
    except DataError:
        return False


def _block_text(block: "ContentBlock") -> str:
    """Return a block's text. Binary data is only named, since base64 tells a model nothing."""
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link to {block.name}: {block.uri}]"
    if block.type != "resource":
        return f"[{block.mime_type} left out]"
    text: str | None = getattr(block.resource, "text", None)
    return f"[{block.resource.uri} left out]" if text is None else text
