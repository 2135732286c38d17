"""Builds a JSON Schema and a validator from the typed parameters of a function."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, get_args, get_origin

from pydantic_core import SchemaValidator, core_schema
from typing_extensions import TypedDict, get_type_hints

from agentkit._tools._snapshot import schema_hashed_as
from agentkit._values._schema import tidy_schema

_NO_DEFAULT = inspect.Parameter.empty
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}


class ToolField(NamedTuple):
    """One parameter of a function, with its type, its default and its text in the docstring."""

    name: str
    hint: Any
    default: Any
    description: str | None

    @property
    def alias(self) -> str:
        """The name of the argument, which a pydantic `Field` may set to another one."""
        extras = get_args(self.hint)[1:] if get_origin(self.hint) is Annotated else ()
        aliases = [getattr(each, "validation_alias", None) for each in (self.default, *extras)]
        return next((alias for alias in aliases if isinstance(alias, str)), self.name)


def compile_fields(fields: Sequence[ToolField]) -> tuple[dict[str, Any], Any]:
    """Return the JSON Schema of the fields, and a validator that has `validate_json`.

    Raises:
        TypeError: A field has a type that cannot be read from JSON.
    """
    if all(map(_is_scalar, fields)):
        return _compile_scalars(fields)
    from pydantic import PydanticUserError

    try:
        return _compile_with_pydantic(fields)
    except PydanticUserError as error:
        if len(fields) > 1:  # Compile each field alone, so that the error names the one at fault.
            for field in fields:
                compile_fields([field])
        raise TypeError(
            f"its parameter {fields[0].name!r} has the type {fields[0].hint!r}, which cannot be "
            "read from JSON. Use a JSON type, a dataclass or a pydantic model. To give the tool "
            "an object of your own, bind it with functools.partial, or pass it as `deps`."
        ) from error


def _is_scalar(field: ToolField) -> bool:
    has_scalar_type = isinstance(field.hint, type) and field.hint in _SCALARS
    return has_scalar_type and (field.default is _NO_DEFAULT or type(field.default) is field.hint)


def _compile_scalars(fields: Sequence[ToolField]) -> tuple[dict[str, Any], Any]:
    """Do the same as pydantic, whose import would be a third of a small program's start-up."""
    properties: dict[str, Any] = {}
    checks = {}
    for name, hint, default, description in fields:
        check: Any = {"type": hint.__name__}
        properties[name] = {"type": _SCALARS[hint]}
        if description:
            properties[name]["description"] = description
        if default is not _NO_DEFAULT:
            properties[name]["default"] = default
            check = core_schema.with_default_schema(check, default=default)
        checks[name] = core_schema.typed_dict_field(check, required=default is _NO_DEFAULT)
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if required := [field.name for field in fields if field.default is _NO_DEFAULT]:
        schema["required"] = required
    return schema, SchemaValidator(core_schema.typed_dict_schema(checks, extra_behavior="forbid"))


def _compile_with_pydantic(fields: Sequence[ToolField]) -> tuple[dict[str, Any], Any]:
    from pydantic import Field, TypeAdapter, with_config
    from pydantic.fields import FieldInfo

    hints: dict[str, Any] = {}
    for name, hint, default, description in fields:
        if description:
            hint = Annotated[hint, Field(description=description)]
        if default is not _NO_DEFAULT:
            info = default if isinstance(default, FieldInfo) else Field(default=default)
            hint = Annotated[hint, info]
            hint = hint if info.is_required() else NotRequired[hint]
        hints[name] = hint
    arguments: Any = TypedDict("Arguments", hints)  # type: ignore[misc]
    adapter: TypeAdapter[Any] = TypeAdapter(with_config(extra="forbid")(arguments))
    plain = tidy_schema(adapter.json_schema())
    described = tidy_schema(adapter.json_schema(schema_generator=_describing_generator()))
    return plain if described == plain else schema_hashed_as(described, plain), adapter.validator


def _describing_generator() -> Any:
    """Return a schema generator that takes the strings in `Annotated` as descriptions."""
    from pydantic.json_schema import GenerateJsonSchema

    class DescribingGenerator(GenerateJsonSchema):
        def typed_dict_schema(self, schema: Any) -> Any:
            return _describe(super().typed_dict_schema(schema), schema, schema)

        def model_schema(self, schema: Any) -> Any:
            return _describe(super().model_schema(schema), schema, schema["schema"])

        def dataclass_schema(self, schema: Any) -> Any:
            return _describe(super().dataclass_schema(schema), schema, schema["schema"])

    return DescribingGenerator


def _describe(json_schema: dict[str, Any], owner: Any, body: Any) -> dict[str, Any]:
    """Add the `Annotated` strings of a class's fields to the descriptions in its JSON Schema.

    `owner` is pydantic's core schema of the class, and `body` is the part that lists its fields.
    """
    try:
        hints = get_type_hints(owner.get("cls"), include_extras=True)
    except (NameError, TypeError):  # The class refers to a local name that only pydantic saw.
        return json_schema
    fields = body.get("fields", {})
    if isinstance(fields, list):
        fields = {field["name"]: field for field in fields}
    properties = json_schema.get("properties", {})
    for name, hint in hints.items():
        alias = fields.get(name, {}).get("validation_alias")
        key = alias if isinstance(alias, str) else name
        if key in properties and (texts := list(_annotated_strings(hint))):
            texts.append(properties[key].get("description", ""))
            description = "\n".join(dict.fromkeys(filter(None, texts)))
            properties[key] = properties[key] | {"description": description}
    return json_schema


def _annotated_strings(hint: Any) -> Iterator[str]:
    """Yield the strings in `Annotated[...]`, also from inside a union or a container."""
    if get_origin(hint) is Annotated:
        inner, *extras = get_args(hint)
        yield from (extra for extra in extras if isinstance(extra, str))
        yield from _annotated_strings(inner)
    elif get_origin(hint) is not Literal:
        for argument in get_args(hint):
            yield from _annotated_strings(argument)
