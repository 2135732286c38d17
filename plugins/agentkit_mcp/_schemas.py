"""Rewrites a server's JSON Schema so that Python's validator and model providers accept it.

Servers are written in many languages and against every draft of JSON Schema. Keywords of older
drafts are respelled as in draft 2020-12. A constraint that cannot be checked here is removed, and
the server checks it instead.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from agentkit import UsageError
from agentkit.plugin import schema_errors, to_data

Schema = dict[str, Any]

_KEYWORDS_WITH_SCHEMAS = (
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "contains",
    "else",
    "if",
    "items",
    "not",
    "oneOf",
    "prefixItems",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
)
_KEYWORDS_WITH_NAMED_SCHEMAS = (
    "$defs",
    "definitions",
    "dependencies",
    "dependentSchemas",
    "patternProperties",
    "properties",
)


def usable_schema(original: Schema) -> Schema:
    """Return a schema that can be checked here, and that accepts all that `original` does.

    A schema that already works is returned unchanged, because it is part of an agent's snapshot
    id. One that is wrong in every draft stays wrong.
    """
    schema: Schema = to_data(original)
    # A list, not a generator, so that `any` does not stop at the first removal.
    removals = [_remove_uncheckable(node, schema) for node in _walk(schema)]
    if not any(removals) and is_valid(original):
        return original
    for node in _walk(schema):
        _upgrade(node)
        if any(removals):
            _remove_negations(node)
    return schema


def is_valid(schema: Schema) -> bool:
    """Return whether the kernel can validate data against `schema`."""
    try:
        schema_errors(schema, None)
    except UsageError:
        return False
    return True


def _walk(node: object) -> Iterator[Schema]:
    """Yield a schema and then each schema inside it. The caller may change what is yielded."""
    if isinstance(node, list):
        for item in node:
            yield from _walk(item)
    elif isinstance(node, dict):
        yield node
        for keyword in _KEYWORDS_WITH_SCHEMAS:
            yield from _walk(node.get(keyword))
        for keyword in _KEYWORDS_WITH_NAMED_SCHEMAS:
            if isinstance(named := node.get(keyword), dict):
                yield from _walk(list(named.values()))


def _remove_uncheckable(node: Schema, root: Schema) -> bool:
    """Remove the constraints that cannot be checked here, and return whether there were any."""
    removed = False
    if isinstance(pattern := node.get("pattern"), str) and not _compiles(pattern):
        del node["pattern"]
        # The model still needs to know the rule.
        rule = f"It must match the regular expression {pattern}"
        node["description"] = f"{node.get('description') or ''} {rule}".lstrip()
        removed = True
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and not all(map(_compiles, patterns)):
        # Without the patterns, the properties that they allow would count as additional.
        for keyword in ("patternProperties", "additionalProperties"):
            node.pop(keyword, None)
        removed = True
    if isinstance(reference := node.get("$ref"), str) and not _resolves(reference, root):
        del node["$ref"]
        removed = True
    return removed


def _compiles(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _resolves(reference: str, root: Schema) -> bool:
    """Return whether a `$ref` points into `root`. Other documents are never fetched."""
    document, _, fragment = unquote(reference).partition("#")
    if document:
        return any(str(node.get("$id", "")).endswith(document) for node in _walk(root))
    if fragment and not fragment.startswith("/"):
        id_keyword = "id" if re.search("draft-0[34]", str(root.get("$schema"))) else "$id"
        return any(
            node.get("$anchor") == fragment or node.get(id_keyword) == reference
            for node in _walk(root)
        )
    target: Any = root
    try:
        for part in fragment.split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _remove_negations(node: Schema) -> None:
    """Remove the keywords under which a looser subschema would make the whole schema stricter."""
    for keyword in ("not", "if", "then", "else", "maxContains", "unevaluatedProperties"):
        node.pop(keyword, None)
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))


def _upgrade(node: Schema) -> None:
    """Respell the keywords of drafts 3 to 7 that draft 2020-12 rejects."""
    node.pop("$schema", None)
    if node.get("type") == "any":
        del node["type"]
    for keyword in ("id", "$id"):
        if isinstance(name := node.get(keyword), str) and name.startswith("#"):
            del node[keyword]
            if re.fullmatch(r"#[A-Za-z_][\w.-]*", name, re.ASCII):
                node["$anchor"] = name[1:]

    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool):
            is_exclusive = node.pop(exclusive)
            if is_exclusive and inclusive in node:
                node[exclusive] = node.pop(inclusive)

    if isinstance(node.get("items"), list):
        if items := node.pop("items"):
            node["prefixItems"] = items
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")

    # In draft 3, each property says for itself whether it is required.
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, required = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        for name, child in properties.items():
            if isinstance(child, dict) and child.get("required") is True and name not in required:
                required.append(name)
        if required:
            node["required"] = required
