"""A tool's parameters: their JSON Schema, and how arguments are checked against them."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import ValidationError

from agentkit._tools._fields import ToolField, compile_fields
from agentkit._tools._repair import repair
from agentkit._tools._signature import (
    annotated,
    annotation_of,
    bound_keywords,
    is_context,
    open_parameters,
    read_docstring,
    signature_of,
)
from agentkit._tools._snapshot import hashed_form, schema_hashed_as
from agentkit._values._codec import describe_validation_error
from agentkit._values._errors import DataError, InvalidArguments, UsageError
from agentkit._values._json import from_json, to_data, to_json
from agentkit._values._schema import schema_errors


class Parameters:
    """Parameters that are given as a JSON Schema.

    Args:
        tool: The tool's name, for error messages.
        schema: The JSON Schema of the arguments.
    """

    def __init__(self, tool: str, schema: Mapping[str, Any]) -> None:
        self.tool = tool
        self.schema: dict[str, Any] = to_data(schema)
        if (hashed := hashed_form(schema)) is not schema:
            self.schema = schema_hashed_as(self.schema, to_data(hashed))
        self._container_names = [
            name
            for name, child in self.schema.get("properties", {}).items()
            if (kinds := _json_types(child)) & {"array", "object"} and "string" not in kinds
        ]

    def decode_strings(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Decode, in place, each top-level list or object that was sent as a string of JSON.

        The result is hashed into journal keys, so this method must never change what it does.
        Other corrections belong in `repair`.
        """
        for name in self._container_names:
            if isinstance(text := arguments.get(name), str):
                with suppress(DataError):
                    arguments[name] = from_json(text)
        return arguments

    def repair(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as `validate` reads them if they are not valid as they are.

        A guard that inspects arguments must inspect these too, since they are what the tool gets.
        """
        return repair(arguments, self.schema)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Check arguments that are JSON data, and return the values that the function takes.

        Raises:
            InvalidArguments: The arguments do not fit, even after `repair`.
        """
        try:
            return self._check(arguments)
        except InvalidArguments:
            if (repaired := self.repair(arguments)) == arguments:
                raise
        return self._check(repaired)

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the arguments of a Python call to the mapping that `Context.call_tool` takes.

        Raises:
            InvalidArguments: An argument was given by position.
        """
        if args:
            raise self._invalid("it is made from a schema, so pass its arguments by name.")
        return dict(kwargs)

    def _check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if errors := schema_errors(self.schema, arguments):
            raise self._invalid("; ".join(errors))
        return dict(to_data(arguments))

    def _invalid(self, reason: str) -> InvalidArguments:
        return InvalidArguments(f"Invalid arguments for tool {self.tool!r}: {reason}")


class TypedParameters(Parameters):
    """Parameters that are read from a function's signature and docstring.

    Args:
        tool: The tool's name, for error messages.
        function: The function.

    Attributes:
        context_names: The parameters that get the `Context`, which a model does not see.

    Raises:
        UsageError: A parameter cannot be filled in from JSON arguments.
    """

    def __init__(self, tool: str, function: Callable[..., Any]) -> None:
        try:
            parameters = open_parameters(function)
            _check_callable_by_name(function, parameters)
            fields = _read_fields(function, parameters)
            self.context_names = [field.name for field in fields if is_context(field.hint)]
            fields = [field for field in fields if field.name not in self.context_names]
            schema, self._validator = compile_fields(fields)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot make a tool of {tool!r}: {error}") from error
        if bound_keywords(function):
            schema = _hashed_with_bound_keywords(schema, function)
        super().__init__(tool, schema)
        self._names = [parameter.name for parameter in parameters]
        self._aliases = {field.name: field.alias for field in fields}

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the arguments of a Python call to the mapping that `Context.call_tool` takes.

        A context among the arguments is left out, because the call gets a context of its own.

        Raises:
            InvalidArguments: There are too many positional arguments, or one is given twice.
        """
        names = [name for name in self._names if name not in self.context_names]
        args = [value for value in args if not is_context(type(value))]
        if len(args) > len(names):
            raise self._invalid(f"it takes {len(names)} arguments, but got {len(args)}.")
        named = dict(zip(names, args, strict=False))
        if repeated := named.keys() & kwargs.keys():
            raise self._invalid(f"{min(repeated)!r} was given both by position and by name.")
        return {
            self._aliases.get(name, name): value
            for name, value in {**named, **kwargs}.items()
            if name not in self.context_names
        }

    def _check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            values: dict[str, Any] = self._validator.validate_json(to_json(arguments))
        except ValidationError as error:
            raise self._invalid(describe_validation_error(error)) from None
        return values


def _check_callable_by_name(
    function: Callable[..., Any], parameters: Sequence[inspect.Parameter]
) -> None:
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(
                f"a model cannot know what to pass for {parameter}. Declare each parameter by "
                "name, or use Tool(name, parameters=schema, handler=function)."
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(
                f"its parameter {parameter.name!r} is positional-only, but a model passes "
                "arguments by name. Remove the `/`, or wrap the function in another one."
            )
    owner = getattr(annotated(function), "__qualname__", "").rpartition(".")[0]
    defined_in_class = owner and not owner.endswith("<locals>")
    if defined_in_class and parameters and parameters[0].name == "self":
        raise TypeError(
            "it is a method with no instance for `self`. Pass the method of an instance, as in "
            "tools=[shop.refund]."
        )


def _read_fields(
    function: Callable[..., Any], parameters: Sequence[inspect.Parameter]
) -> list[ToolField]:
    descriptions = read_docstring(function)[1]
    fields = []
    for parameter in parameters:
        name = parameter.name
        try:
            hint = annotation_of(function, name)
        except (NameError, AttributeError, SyntaxError) as error:
            raise TypeError(
                f"the annotation of {name!r} cannot be evaluated: {error}. Define or import the "
                "type before the tool is made."
            ) from error
        fields.append(ToolField(name, hint, parameter.default, descriptions.get(name)))
    return fields


def _hashed_with_bound_keywords(
    schema: dict[str, Any], function: Callable[..., Any]
) -> dict[str, Any]:
    """Mark a partial's schema with the one that 0.1 hashed, which listed the bound keywords."""
    try:
        fields = _read_fields(function, list(signature_of(function).parameters.values()))
        with warnings.catch_warnings(action="ignore"):  # A bound value need not be JSON data.
            full, _ = compile_fields([field for field in fields if not is_context(field.hint)])
        return schema_hashed_as(schema, to_data(hashed_form(full)))
    except (TypeError, ValueError, DataError):
        return schema  # Release 0.1 refused this function, so there is no id to keep.


def _json_types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    kind = schema.get("type", "object" if "$ref" in schema else [])
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return set([kind] if isinstance(kind, str) else kind).union(*map(_json_types, options))
