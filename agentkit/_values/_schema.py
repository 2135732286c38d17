"""JSON Schema: the one checker, and the tidying that providers need."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from agentkit._values._errors import UsageError
from agentkit._values._json import from_json, to_json

MAX_SCHEMA_BYTES = 1024 * 1024
MAX_SCHEMA_DEPTH = 64
_MAX_INLINED = 2000
_NAMED = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_DATA = frozenset({"default", "const", "enum", "examples"})


def check_schema(schema: Mapping[str, Any]) -> None:
    """Raise `UsageError` unless `schema` is a valid JSON Schema within the limits."""
    _validator(to_json(schema))


def schema_errors(schema: Mapping[str, Any], data: object) -> list[str]:
    """How JSON `data` fails `schema`: at most ten lines. A remote `$ref` is never fetched."""
    from referencing.exceptions import Unresolvable

    try:
        return [
            f"{error.json_path}: {error.message[:300]}"
            for error in islice(_validator(to_json(schema)).iter_errors(data), 10)
        ]
    except Unresolvable as error:
        raise UsageError(f"The schema's $ref {error.ref!r} is not inside the schema.") from None
    except RecursionError:
        return ["$: nested too deeply to check"]


@lru_cache(maxsize=512)
def _validator(text: bytes) -> Any:
    import jsonschema
    from referencing import Registry

    if len(text) > MAX_SCHEMA_BYTES:
        raise UsageError(f"A schema of {len(text):,} bytes is past the limit of 1 MiB.")
    schema = from_json(text)
    if _depth(schema) > MAX_SCHEMA_DEPTH:
        raise UsageError(f"The schema is nested past the limit of {MAX_SCHEMA_DEPTH} levels.")
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UsageError(f"Not a valid JSON Schema at {error.json_path}: {error.message}") from None
    return kind(schema, registry=Registry())


def _depth(node: object) -> int:
    if isinstance(node, dict | list):
        return 1 + max(map(_depth, node.values() if isinstance(node, dict) else node), default=0)
    return 0


def tidy_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic's schema without titles, and with every `$ref` inlined that is not recursive."""
    definitions = schema.get("$defs", {})
    kept: dict[str, Any] = {}
    inlined = 0

    def walk(node: Any, inside: tuple[str, ...]) -> Any:
        nonlocal inlined
        if isinstance(node, list):
            return [walk(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        out: dict[str, Any] = {}
        for key, value in node.items():
            if key in ("title", "$defs") or (key == "mapping" and "propertyName" in node):
                continue
            if key in _NAMED:
                out[key] = {name: walk(child, inside) for name, child in value.items()}
            else:
                out[key] = value if key in _DATA else walk(value, inside)
        name = out.get("$ref", "").removeprefix("#/$defs/")
        if name not in definitions:
            return out
        inlined += 1
        if name not in inside and inlined < _MAX_INLINED:
            del out["$ref"]
            return walk(definitions[name], (*inside, name)) | out
        if name not in kept:
            kept[name] = {}
            kept[name] = walk(definitions[name], (name,))
        return out

    tidy: dict[str, Any] = walk(schema, ())
    return tidy | {"$defs": kept} if kept else tidy
