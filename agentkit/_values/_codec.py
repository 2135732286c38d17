"""Conversion of values of a declared type to JSON data and back."""

import inspect
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, get_type_hints

from pydantic_core import ValidationError

from agentkit._values._errors import InvalidOutput, UsageError
from agentkit._values._json import from_json, to_data, to_json
from agentkit._values._schema import tidy_schema

# JSON data already has these types, so they need no codec.
_AS_IS = (Any, object, str, int, float, bool, None, type(None), dict, list)


class TypeCodec:
    """Converts the values of one type, which pydantic must be able to validate."""

    def __init__(self, kind: Any) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
        except PydanticUserError as error:
            raise UsageError(
                f"The type {kind!r} cannot be used, because pydantic cannot validate it. Use a "
                f"dataclass, a TypedDict or a pydantic model. pydantic says: {error.message}"
            ) from None

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The type's JSON Schema."""
        return tidy_schema(self._adapter.json_schema())

    def dump(self, value: object) -> Any:
        """Convert a value to JSON data that `load` accepts, using the type's own serialisers."""
        try:
            text = self._adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error")
        except ValueError:
            return to_data(value)
        return from_json(text)

    def load(self, data: object) -> Any:
        """Convert JSON data to the type, or raise `InvalidOutput`."""
        try:
            return self._adapter.validate_json(to_json(data), by_name=True)
        except ValidationError as error:
            raise InvalidOutput(
                f"The output does not fit its type: {describe_validation_error(error)}"
            ) from None

    def load_partial(self, text: str) -> Any:
        """Convert the beginning of some JSON text to the type, or raise what validation raises."""
        return self._adapter.validate_json(
            text, by_name=True, experimental_allow_partial="trailing-strings"
        )

    def load_or_keep(self, data: object) -> Any:
        """Convert JSON data to the type, or return it unchanged if it does not fit."""
        try:
            return self.load(data)
        except Exception:  # a validator may raise anything when it is given its own result
            return data

    def convert_or_keep(self, value: object) -> Any:
        """Do as `load_or_keep` does, for a value that may hold bytes as well as JSON data."""
        try:
            return self._adapter.validate_python(value, by_name=True)
        except ValidationError:
            return value


_cached_codec = lru_cache(maxsize=1024)(TypeCodec)


def codec_for(kind: Any) -> TypeCodec:
    """Return the codec for a type, or raise `UsageError` if pydantic cannot validate it."""
    try:
        hash(kind)
    except TypeError:
        return TypeCodec(kind)
    return _cached_codec(kind)


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Return a function's annotations, looking in the callers' locals for unknown names."""
    try:
        return get_type_hints(function, include_extras=True)
    except NameError:
        names: dict[str, Any] = {}
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_globals is getattr(function, "__globals__", None):
                names = {**frame.f_locals, **names}
            frame = frame.f_back
        return get_type_hints(function, localns=names, include_extras=True)


def return_codec(function: Callable[..., Any]) -> TypeCodec | None:
    """The type that a function declares it returns, unless JSON data already has that type."""
    try:
        return codec_for_return_type(type_hints(function).get("return", Any))
    except (NameError, TypeError):
        return None


def codec_for_return_type(kind: Any) -> TypeCodec | None:
    """Return a type's codec, or None if JSON data has that type or pydantic does not know it."""
    try:
        return None if kind in _AS_IS else codec_for(kind)
    except (NameError, TypeError, UsageError):
        return None


def describe_validation_error(error: ValidationError) -> str:
    """Describe up to ten of pydantic's errors on one line, without quoting the input."""
    found = error.errors(include_url=False, include_input=False)[:10]
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or '$'}: {e['msg']}" for e in found)
