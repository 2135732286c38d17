"""Output schemas in the forms that providers accept. The kernel checks the answer in any case."""

from collections.abc import Mapping
from typing import Any

from agentkit.plugin import to_json

_KEPT = frozenset({"type", "enum", "const", "description", "required"})
_DROPPED = frozenset({"$schema", "discriminator", "title"})
_HINTS = frozenset(
    {
        *("default", "deprecated", "examples", "format", "pattern", "uniqueItems"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "minItems", "maxItems"),
    }
)


class _Open(Exception):
    """The schema cannot be enforced without ruling out answers that it means to allow."""


def instructed(system: str, schema: Mapping[str, Any]) -> str:
    """A system prompt that asks for the schema, where the provider cannot enforce it."""
    ask = "Give your final answer as JSON that fits this JSON Schema, with no other text:"
    return f"{system}\n\n{ask}\n{to_json(schema).decode()}".lstrip()


def openai_format(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """OpenAI's `json_schema` object: strict if it can be, and None if the root is no object."""
    if schema.get("type") != "object":
        return None
    strict = closed(schema, require_all=True)
    return {"name": "output", "schema": strict or schema, "strict": strict is not None}


def closed(schema: Mapping[str, Any], *, require_all: bool) -> dict[str, Any] | None:
    """The schema in the subset that constrained decoding takes, or None if it does not fit.

    Objects are closed, and bounds move into descriptions. With `require_all` every property
    becomes required, so one that is optional must be nullable or have a default.
    """
    try:
        return _close(schema, require_all)
    except _Open:
        return None


def _close(node: Any, require_all: bool) -> dict[str, Any]:
    if not isinstance(node, Mapping) or not node.keys() & {
        "type",
        "enum",
        "const",
        "anyOf",
        "oneOf",
    }:
        raise _Open
    out: dict[str, Any] = {}
    for key, value in node.items():
        if key in _KEPT:
            out[key] = value
        elif key == "properties":
            out[key] = {name: _close(child, require_all) for name, child in value.items()}
        elif key == "items":
            out[key] = _close(value, require_all)
        elif key in ("anyOf", "oneOf"):
            out["anyOf"] = [_close(child, require_all) for child in value]
        elif key not in _HINTS | _DROPPED and (key, value) != ("additionalProperties", False):
            raise _Open
    if hints := {key: value for key, value in node.items() if key in _HINTS}:
        out["description"] = f"{node.get('description', '')} {to_json(hints).decode()}".lstrip()
    if _allows(node, "array") and "items" not in node:
        raise _Open
    if _allows(node, "object"):
        if "properties" not in node:
            raise _Open
        out["additionalProperties"] = False
        if require_all:
            for name, child in node["properties"].items():
                if not (name in node.get("required", ()) or "default" in child or _nullable(child)):
                    raise _Open
            out["required"] = list(node["properties"])
    return out


def _allows(node: Mapping[str, Any], kind: str) -> bool:
    kinds = node.get("type", ())
    return kind == kinds if isinstance(kinds, str) else kind in kinds


def _nullable(node: Mapping[str, Any]) -> bool:
    return _allows(node, "null") or any(map(_nullable, node.get("anyOf", ())))
