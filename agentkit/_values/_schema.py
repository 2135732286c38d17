"""Validation against JSON Schemas, and simplification of schemas for model providers."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from typing import Any

from agentkit._values._errors import UsageError
from agentkit._values._json import from_json, to_json

MAX_SCHEMA_BYTES = 1024 * 1024
MAX_SCHEMA_DEPTH = 64
_MAX_INLINED_REFS = 2000
_FREE_STEPS = 20_000
_STEPS_PER_PAIR = 10  # For each pair of a value in the schema and a value in the data.
# The values of these keywords map the user's own names to schemas.
_NAME_MAP_KEYWORDS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
# The values of these keywords are data, and not schemas.
_DATA_KEYWORDS = frozenset({"default", "const", "enum", "examples"})


class _TooManyStepsError(Exception):
    pass


class _Allowance:
    """The steps that one check has left. With `$ref`, a tiny schema can ask for 2**60 of them."""

    def __init__(self, schema: object, data: object) -> None:
        self._left = _FREE_STEPS
        self._unmeasured: tuple[object, object] | None = schema, data

    def spend(self) -> None:
        self._left -= 1
        if self._left >= 0:
            return
        if self._unmeasured is None:
            raise _TooManyStepsError
        schema, data = self._unmeasured
        self._left = _STEPS_PER_PAIR * _count_values(schema) * _count_values(data)
        self._unmeasured = None


_allowance: ContextVar[_Allowance] = ContextVar("agentkit.schema_allowance")


class _MeteredSchema(dict[str, Any]):
    """Part of a schema. jsonschema has no hook for its progress, so this counts its look-ups."""

    def get(self, key: str, default: Any = None, /) -> Any:
        if allowance := _allowance.get(None):
            allowance.spend()
        return super().get(key, default)


def check_schema(schema: Mapping[str, Any]) -> None:
    """Raise `UsageError` unless `schema` is a valid JSON Schema within the limits."""
    _validator(to_json(schema))


def schema_errors(schema: Mapping[str, Any], data: object) -> list[str]:
    """Check JSON data against a JSON Schema. A remote `$ref` is never fetched.

    Args:
        schema: The JSON Schema.
        data: The JSON data to check.

    Returns:
        Up to ten messages, each with the path of a mismatch. The list is empty if the data fits.

    Raises:
        UsageError: The schema is not valid, or refers to something outside itself.
    """
    from referencing.exceptions import Unresolvable

    validator = _validator(to_json(schema))
    token = _allowance.set(_Allowance(validator.schema, data))
    try:
        return [
            f"{error.json_path}: {error.message[:300]}"
            for error in islice(validator.iter_errors(data), 10)
        ]
    except Unresolvable as error:
        raise UsageError(
            f"The schema's $ref {error.ref!r} is not inside the schema. "
            "Copy its target into $defs, because other documents are never fetched."
        ) from None
    except RecursionError:
        return ["$: The data is nested too deeply to check."]
    except _TooManyStepsError:
        return ["$: Checking the data takes too many steps. The schema must be made simpler."]
    finally:
        _allowance.reset(token)


@lru_cache(maxsize=512)
def _validator(text: bytes) -> Any:
    import jsonschema
    from referencing import Registry

    if len(text) > MAX_SCHEMA_BYTES:
        raise UsageError(f"The schema has {len(text):,} bytes, but the limit is 1 MiB.")
    schema = from_json(text)
    if (depth := _depth(schema)) > MAX_SCHEMA_DEPTH:
        raise UsageError(
            f"The schema is nested {depth} levels deep, but the limit is {MAX_SCHEMA_DEPTH}. "
            "Move its inner parts to $defs."
        )
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UsageError(
            f"This is not a valid JSON Schema at {error.json_path}: {error.message}"
        ) from None
    return kind(json.loads(text, object_hook=_MeteredSchema), registry=Registry())


def _count_values(node: object) -> int:
    if isinstance(node, dict | list):
        return 1 + sum(map(_count_values, node.values() if isinstance(node, dict) else node))
    return 1


def _depth(node: object) -> int:
    if isinstance(node, dict | list):
        return 1 + max(map(_depth, node.values() if isinstance(node, dict) else node), default=0)
    return 0


def tidy_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove the titles from a pydantic schema, and inline each `$ref` that is not recursive."""
    definitions = schema.get("$defs", {})
    kept_definitions: dict[str, Any] = {}
    inlined = 0

    def walk(node: Any, enclosing: tuple[str, ...]) -> Any:
        nonlocal inlined
        if isinstance(node, list):
            return [walk(item, enclosing) for item in node]
        if not isinstance(node, dict):
            return node
        out: dict[str, Any] = {}
        for key, value in node.items():
            if key in ("title", "$defs") or (key == "mapping" and "propertyName" in node):
                continue
            if key in _NAME_MAP_KEYWORDS:
                out[key] = {name: walk(child, enclosing) for name, child in value.items()}
            else:
                out[key] = value if key in _DATA_KEYWORDS else walk(value, enclosing)
        name = out.get("$ref", "").removeprefix("#/$defs/")
        if name not in definitions:
            return out
        inlined += 1
        if name not in enclosing and inlined < _MAX_INLINED_REFS:
            del out["$ref"]
            return walk(definitions[name], (*enclosing, name)) | out
        if name not in kept_definitions:
            kept_definitions[name] = {}  # This placeholder ends the recursion.
            kept_definitions[name] = walk(definitions[name], (name,))
        return out

    tidy: dict[str, Any] = walk(schema, ())
    return tidy | {"$defs": kept_definitions} if kept_definitions else tidy
