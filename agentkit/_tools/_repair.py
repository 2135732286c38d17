"""Corrects two mistakes that models often make in a tool's arguments.

A model sends `null` where it means to leave an argument out, and sends a list or an object as a
string of JSON. Only a value that the schema is certain to refuse is changed.
"""

from collections.abc import Mapping
from typing import Any

from agentkit._values._errors import DataError
from agentkit._values._json import from_json

Schema = Mapping[str, Any]


def repair(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Return a corrected copy of `arguments`, which are JSON data that should fit `schema`."""
    try:
        repaired: dict[str, Any] = _repair(arguments, schema, schema)
    except RecursionError:  # The schema refers to itself endlessly, and validation will say so.
        return arguments
    return repaired


def _repair(value: Any, schema: Any, root: Schema) -> Any:
    options = _alternatives(schema, root)
    if isinstance(value, str) and not _allowing("string", options):
        value = _decode(value, options)
    if isinstance(value, dict):
        candidates = [each for each in _allowing("object", options) if _could_be(value, each)]
        if len(candidates) == 1:
            return _repair_object(value, candidates[0], root)
    elif isinstance(value, list) and len(candidates := _allowing("array", options)) == 1:
        return _repair_array(value, candidates[0], root)
    return value


def _repair_object(value: dict[str, Any], schema: Schema, root: Schema) -> dict[str, Any]:
    properties = schema.get("properties", {})
    others = None if "patternProperties" in schema else schema.get("additionalProperties")
    repaired = {}
    for name, item in value.items():
        child = properties.get(name, others)
        optional = name in properties and name not in _required(schema)
        if item is None and optional and not _allowing("null", _alternatives(child, root)):
            continue
        repaired[name] = _repair(item, child, root)
    return repaired


def _repair_array(value: list[Any], schema: Schema, root: Schema) -> list[Any]:
    first = schema.get("prefixItems", ())
    return [
        _repair(item, first[index] if index < len(first) else schema.get("items"), root)
        for index, item in enumerate(value)
    ]


def _decode(text: str, options: list[Schema]) -> Any:
    """Return the list or object that `text` spells if the schema wants one, or else `text`."""
    try:
        value = from_json(text)
    except DataError:
        return text
    kind = "array" if isinstance(value, list) else "object"
    return value if isinstance(value, list | dict) and _allowing(kind, options) else text


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Follow references and unions, and return the schemas of which a value must fit one."""
    if not isinstance(schema, Mapping):
        return [{}]
    if "type" in schema:
        return [schema]
    if str(reference := schema.get("$ref")).startswith("#"):
        target: Any = root
        for key in str(reference).split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return _alternatives(target, root)
    members = schema.get("anyOf") or schema.get("oneOf") or ()
    return [each for member in members for each in _alternatives(member, root)] or [schema]


def _allowing(kind: str, options: list[Schema]) -> list[Schema]:
    """Return the schemas that may accept a value of the JSON type `kind`."""

    def allows(schema: Schema) -> bool:
        if kind == "null" and None not in schema.get("enum", [None]):
            return False
        kinds = schema.get("type", kind)
        return kind in kinds if isinstance(kinds, list) else kind == kinds

    return [schema for schema in options if allows(schema)]


def _could_be(value: dict[str, Any], schema: Schema) -> bool:
    """Tell the members of a union apart by their required and their constant properties."""
    constants = {
        name: child["const"]
        for name, child in schema.get("properties", {}).items()
        if isinstance(child, Mapping) and "const" in child
    }
    return all(name in value for name in _required(schema)) and all(
        value.get(name) in (None, constant) for name, constant in constants.items()
    )


def _required(schema: Schema) -> list[str]:
    required = schema.get("required")
    return required if isinstance(required, list) else []  # In draft 3 it is a boolean.
