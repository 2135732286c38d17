"""Adapt JSON Schemas to what providers accept.

The kernel validates every answer and every call against the original schema, so what is sent may
safely be looser than that.
"""

from collections.abc import Iterator, Mapping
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
_COMBINATORS = ("oneOf", "anyOf", "allOf")
_REFUSED_AT_ROOT = frozenset({*_COMBINATORS, "$ref", "not", "enum", "const"})

Schema = Mapping[str, Any]


class _NotEnforceable(Exception):
    """The schema cannot be enforced without ruling out answers that it means to allow."""


def prompt_with_schema(system: str, schema: Schema) -> str:
    """Add the schema to a system prompt, for a provider that will not show it to the model."""
    ask = "Give your final answer as JSON that fits this JSON Schema, with no other text:"
    return f"{system}\n\n{ask}\n{to_json(schema).decode()}".lstrip()


def openai_format(schema: Schema) -> dict[str, Any] | None:
    """Return OpenAI's `json_schema` object, strict if possible, or None if it refuses the root."""
    if schema.get("type") != "object" or schema.keys() & _REFUSED_AT_ROOT:
        return None
    strict = _strict_schema(schema, require_all=True)
    nodes = list(_walk(strict)) if strict else []
    if (
        sum(len(node.get("properties", ())) for node, _ in nodes) > 5000
        or sum(len(node.get("enum", ())) for node, _ in nodes) > 1000
        or any(depth >= 10 and "properties" in node for node, depth in nodes)
    ):
        strict = None
    return {"name": "output", "schema": strict or schema, "strict": strict is not None}


def anthropic_schema(schema: Schema) -> dict[str, Any] | None:
    """Return the schema as Anthropic can enforce it, or None if it is past Anthropic's limits."""
    if (strict := _strict_schema(schema, require_all=False)) is None:
        return None
    optional = unions = 0
    for node, _ in _walk(strict):
        optional += len(node.get("properties", {}).keys() - node.get("required", ()))
        unions += "anyOf" in node or isinstance(node.get("type"), list)
    return strict if optional <= 24 and unions <= 16 else None


def tool_parameters(schema: Schema) -> Schema:
    """Return a tool's parameters as one plain object, which Anthropic and OpenAI both require.

    Alternatives at the root are merged, and described in words so that the model still knows them.
    """
    if schema.get("type") == "object" and _REFUSED_AT_ROOT.isdisjoint(schema):
        return schema
    properties, required = _merged_properties(schema, schema, ())
    plain = {key: value for key, value in schema.items() if key not in _REFUSED_AT_ROOT}
    plain.pop("discriminator", None)
    plain |= {"type": "object", "properties": properties, "required": required}
    if rules := {key: schema[key] for key in schema if key in _REFUSED_AT_ROOT and key != "$ref"}:
        note = f"The arguments must also fit this JSON Schema: {to_json(rules).decode()}"
        plain["description"] = f"{schema.get('description', '')} {note}".lstrip()
    return plain


def _merged_properties(
    node: Any, root: Schema, followed: tuple[str, ...]
) -> tuple[dict[str, Any], list[str]]:
    """Return every property that `node` may have, and the names of those that it always has."""
    if not isinstance(node, Mapping):
        return {}, []
    properties, required = dict(node.get("properties") or {}), list(node.get("required") or ())
    groups = {key: node[key] for key in _COMBINATORS if node.get(key)}
    if (reference := node.get("$ref")) and reference not in followed:
        section, _, name = reference.removeprefix("#/").partition("/")
        groups["$ref"] = [root.get(section, {}).get(name)]
        followed = (*followed, reference)
    for key, branches in groups.items():
        merged = [_merged_properties(branch, root, followed) for branch in branches]
        variants: dict[str, list[Any]] = {}
        for own, _ in merged:
            for name, child in own.items():
                if child not in variants.setdefault(name, []):
                    variants[name].append(child)
        for name, children in variants.items():
            properties.setdefault(name, children[0] if len(children) == 1 else {"anyOf": children})
        for name in [name for _, names in merged for name in names]:
            if key == "allOf" or all(name in names for _, names in merged):
                required.append(name)
    return properties, list(dict.fromkeys(required))


def _walk(node: Schema, depth: int = 0) -> Iterator[tuple[Schema, int]]:
    """Yield each node of a strict schema, with the number of objects that enclose it."""
    yield node, depth
    for child in node.get("properties", {}).values():
        yield from _walk(child, depth + 1)
    for child in [*node.get("anyOf", ()), *([node["items"]] if "items" in node else ())]:
        yield from _walk(child, depth)


def _strict_schema(schema: Schema, *, require_all: bool) -> dict[str, Any] | None:
    """Return the schema in the subset that constrained decoding takes, or None if it does not fit.

    Objects allow no additional properties, and bounds move into descriptions. With `require_all`,
    every property becomes required, so an optional one must be nullable or have a default.
    """
    try:
        return _strict_node(schema, require_all)
    except _NotEnforceable:
        return None


def _strict_node(node: Any, require_all: bool) -> dict[str, Any]:
    if not isinstance(node, Mapping):
        raise _NotEnforceable
    # A node must be either a union or a plain value. Providers refuse one that is both.
    if bool(node.keys() & {"anyOf", "oneOf"}) == bool(node.keys() & {"type", "enum", "const"}):
        raise _NotEnforceable
    if any(isinstance(value, dict | list) for value in [*node.get("enum", ()), node.get("const")]):
        raise _NotEnforceable
    out: dict[str, Any] = {}
    for key, value in node.items():
        if key in _KEPT:
            out[key] = value
        elif key == "properties":
            out[key] = {name: _strict_node(child, require_all) for name, child in value.items()}
        elif key == "items":
            out[key] = _strict_node(value, require_all)
        elif key in ("anyOf", "oneOf"):
            out["anyOf"] = [_strict_node(child, require_all) for child in value]
        elif key not in _HINTS | _DROPPED and (key, value) != ("additionalProperties", False):
            raise _NotEnforceable
    if hints := {key: value for key, value in node.items() if key in _HINTS}:
        out["description"] = f"{node.get('description', '')} {to_json(hints).decode()}".lstrip()
    if _allows(node, "array") and "items" not in node:
        raise _NotEnforceable
    if _allows(node, "object"):
        if "properties" not in node:
            raise _NotEnforceable
        out["additionalProperties"] = False
        if require_all:
            for name, child in node["properties"].items():
                if not (name in node.get("required", ()) or "default" in child or _nullable(child)):
                    raise _NotEnforceable
            out["required"] = list(node["properties"])
    return out


def _allows(node: Schema, kind: str) -> bool:
    kinds = node.get("type", ())
    return kind == kinds if isinstance(kinds, str) else kind in kinds


def _nullable(node: Schema) -> bool:
    return _allows(node, "null") or any(map(_nullable, node.get("anyOf", ())))
