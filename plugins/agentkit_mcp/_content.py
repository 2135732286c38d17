"""Outputs to MCP results and back."""

from typing import TYPE_CHECKING, Any

from agentkit.plugin import to_data, to_json

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


def output_of(result: "CallToolResult") -> Any:
    """Structured content if there is any, and otherwise the text."""
    structured = result.structured_content
    if structured is None:
        return text_of(result)
    return structured["result"] if _is_wrapping(structured) else structured


def text_of(result: "CallToolResult") -> str:
    return "\n".join(map(_block_text, result.content))


def result_of(output: object) -> dict[str, Any]:
    """The fields of a result. Older clients take only an object as structured content."""
    data = to_data(output)
    if isinstance(data, str):
        return {"content": [{"type": "text", "text": data}]}
    bare = isinstance(data, dict) and not _is_wrapping(data)
    return {
        "content": [{"type": "text", "text": to_json(data).decode()}],
        "structuredContent": data if bare else {"result": data},
    }


def _is_wrapping(data: object) -> bool:
    return isinstance(data, dict) and data.keys() == {"result"}


def _block_text(block: "ContentBlock") -> str:
    """Base64 would fill a model's context and tell it nothing, so it is only named."""
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link to {block.name}: {block.uri}]"
    if block.type != "resource":
        return f"[{block.mime_type} left out]"
    text: str | None = getattr(block.resource, "text", None)
    return f"[{block.resource.uri} left out]" if text is None else text
