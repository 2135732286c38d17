"""A tool's parameters: their JSON Schema, and how arguments are checked against them."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, NamedTuple, NotRequired, Union, get_args, get_origin

from pydantic_core import SchemaValidator, ValidationError, core_schema
from typing_extensions import TypedDict

from agentkit._values._codec import describe_validation_error, type_hints
from agentkit._values._errors import DataError, InvalidArguments, UsageError
from agentkit._values._json import from_json, to_data, to_json
from agentkit._values._schema import check_schema, schema_errors, tidy_schema

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_REQUIRED = inspect.Parameter.empty
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}


class InjectedContext:
    """The base class of `Context`. A parameter of this type is filled in by the kernel."""

    __slots__ = ()


class Parameters:
    """Parameters given as a JSON Schema."""

    def __init__(self, tool: str, schema: Mapping[str, Any]) -> None:
        self.tool = tool
        self.schema: dict[str, Any] = to_data(schema)
        self._structured = [
            name
            for name, child in self.schema.get("properties", {}).items()
            if (kinds := _kinds(child)) & {"array", "object"} and "string" not in kinds
        ]

    @classmethod
    def checked(cls, tool: str, schema: Mapping[str, Any]) -> "Parameters":
        check_schema(schema)
        return cls(tool, schema)

    def decode_strings(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Models often send a list or an object as a string of JSON."""
        for name in self._structured:
            if isinstance(text := arguments.get(name), str):
                with suppress(DataError):
                    arguments[name] = from_json(text)
        return arguments

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if found := schema_errors(self.schema, arguments):
            raise self._invalid("; ".join(found))
        return dict(to_data(arguments))

    def _invalid(self, why: str) -> InvalidArguments:
        return InvalidArguments(f"Invalid arguments for tool {self.tool!r}: {why}")


class TypedParameters(Parameters):
    """Parameters read from a function's signature and docstring."""

    def __init__(self, tool: str, function: Callable[..., Any], notes: Mapping[str, str]) -> None:
        fields: list[_Field] = []
        self.context_name: str | None = None
        try:
            hints = type_hints(annotated(function))
            for name, parameter in inspect.signature(function).parameters.items():
                if parameter.kind in _VARIADIC or parameter.kind is parameter.POSITIONAL_ONLY:
                    raise TypeError(f"{parameter} cannot be passed by name")
                if _is_context(hint := hints.get(name, Any)):
                    self.context_name = name
                else:
                    fields.append(_Field(name, hint, parameter.default, notes.get(name)))
            schema, validator = (_plain if all(map(_is_plain, fields)) else _by_pydantic)(fields)
            super().__init__(tool, schema)
        except (NameError, TypeError) as error:
            raise UsageError(f"Cannot make a tool of {tool!r}: {error}") from error
        self._validate = validator.validate_json

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            values: dict[str, Any] = self._validate(to_json(arguments))
        except ValidationError as error:
            raise self._invalid(describe_validation_error(error)) from None
        return values


class _Field(NamedTuple):
    name: str
    hint: Any
    default: Any
    note: str | None


def _is_plain(field: _Field) -> bool:
    is_scalar = isinstance(field.hint, type) and field.hint in _SCALARS
    return is_scalar and (field.default is _REQUIRED or type(field.default) is field.hint)


def _plain(fields: list[_Field]) -> tuple[dict[str, Any], Any]:
    """What `_by_pydantic` makes of scalars, without the third of a start that its import takes."""
    properties: dict[str, Any] = {}
    checks = {}
    for name, hint, default, note in fields:
        check: Any = {"type": hint.__name__}
        properties[name] = {"type": _SCALARS[hint], **({"description": note} if note else {})}
        if default is not _REQUIRED:
            properties[name]["default"] = default
            check = core_schema.with_default_schema(check, default=default)
        checks[name] = core_schema.typed_dict_field(check, required=default is _REQUIRED)
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if required := [field.name for field in fields if field.default is _REQUIRED]:
        schema["required"] = required
    return schema, SchemaValidator(core_schema.typed_dict_schema(checks, extra_behavior="forbid"))


def _by_pydantic(fields: list[_Field]) -> tuple[dict[str, Any], Any]:
    from pydantic import Field, PydanticUserError, TypeAdapter, with_config
    from pydantic.fields import FieldInfo

    hints: dict[str, Any] = {}
    for name, hint, default, note in fields:
        if note:
            hint = Annotated[hint, Field(description=note)]
        if default is not _REQUIRED:
            info = default if isinstance(default, FieldInfo) else Field(default=default)
            hint = Annotated[hint, info]
            hint = hint if info.is_required() else NotRequired[hint]
        hints[name] = hint
    try:
        arguments: Any = TypedDict("Arguments", hints)  # type: ignore[misc]
        adapter: TypeAdapter[Any] = TypeAdapter(with_config(extra="forbid")(arguments))
        return tidy_schema(adapter.json_schema()), adapter.validator
    except PydanticUserError as error:
        raise TypeError(str(error)) from error


def annotated(function: Any) -> Any:
    """What holds the annotations and the docstring of a partial or a callable object."""
    function = getattr(function, "func", function)
    return function if inspect.isroutine(function) else function.__call__


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and one for each parameter, in the Google, NumPy or Sphinx style."""
    text = inspect.getdoc(getattr(function, "func", function)) or ""
    if "\n" not in text:
        return text, {}
    from docstring_parser import parse

    parsed = parse(text)
    notes = {p.arg_name: p.description for p in parsed.params if p.description}
    return (parsed.description or "").strip(), notes


def _is_context(hint: Any) -> bool:
    if get_origin(hint) in (Union, UnionType):
        return any(map(_is_context, get_args(hint)))
    kind = get_origin(hint) or hint
    return isinstance(kind, type) and issubclass(kind, InjectedContext)


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    kind = schema.get("type", "object" if "$ref" in schema else [])
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return set([kind] if isinstance(kind, str) else kind).union(*map(_kinds, options))
