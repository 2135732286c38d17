"""Describes a type as JSON data, so that a stored or a sent output can get its type back.

A class is described by its full name, and a generic type by a list of its origin and arguments.
Reading a description imports nothing, and finds only classes that hold data.
"""

import operator
import sys
import types
from collections import abc, deque
from dataclasses import is_dataclass
from enum import Enum
from functools import partial, reduce
from typing import Annotated, Any, Union, get_args, get_origin
from weakref import WeakValueDictionary

from typing_extensions import is_typeddict

from agentkit._values._codec import TypeCodec, codec_for_return_type
from agentkit._values._json import to_data

_ANY, _UNION, _ELLIPSIS = "any", "union", "..."
_BASIC = (str, int, float, bool, bytes, type(None), list, dict, tuple, set, frozenset, deque)
_ABSTRACT = (abc.Sequence, abc.Mapping, abc.Set)
_VALUE_MODULES = frozenset({"datetime", "decimal", "fractions", "ipaddress", "uuid"})


def _full_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


# This also holds each class that this process has described, since one that is defined inside a
# function cannot be found by its name.
_classes = WeakValueDictionary({_full_name(kind): kind for kind in (*_BASIC, *_ABSTRACT)})


def describe_type(kind: Any, inside_aliases: tuple[Any, ...] = ()) -> Any:
    """Describe a type. Any part of it that cannot be described becomes `Any`."""
    describe = partial(describe_type, inside_aliases=inside_aliases)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return describe(arguments[0])
    if origin in (Union, types.UnionType):
        return [_UNION, *map(describe, arguments)]
    if (generic := getattr(kind, "__pydantic_generic_metadata__", None)) and generic["origin"]:
        origin, arguments = generic["origin"], generic["args"]
    if origin is not None:
        if not _holds_data(origin):
            return _ANY
        return [describe(origin), *map(describe, arguments)] if arguments else describe(origin)
    if kind is ...:
        return _ELLIPSIS
    if type(kind).__name__ == "TypeAliasType" and kind not in inside_aliases:
        try:
            return describe_type(kind.__value__, (*inside_aliases, kind))
        except NameError:
            return _ANY
    if not _holds_data(kind):
        return _ANY
    _classes[_full_name(kind)] = kind
    return _full_name(kind)


def described_codec(description: Any) -> TypeCodec | None:
    """Return the codec of a described type, or None if it needs none or is not imported here."""
    try:
        return None if description is None else codec_for_return_type(_find_type(description))
    except (LookupError, TypeError, ValueError):
        return None


def load_output(output: Any, description: Any) -> Any:
    """Convert an output to the type that `describe_output_type` described, in any process.

    Args:
        output: The output, as JSON data.
        description: What `describe_output_type` returned.

    Returns:
        A value of that type. It is `output` itself if this process has not imported the type, or
        if the output does not fit it.
    """
    if (codec := described_codec(description)) is None:
        return output
    return output if (loaded := codec.load_or_keep(data := to_data(output))) is data else loaded


def _find_type(description: Any) -> Any:
    if isinstance(description, list):
        origin, *rest = description
        arguments = tuple(map(_find_type, rest))
        return (
            reduce(operator.or_, arguments) if origin == _UNION else _find_type(origin)[arguments]
        )
    if description in (_ANY, _ELLIPSIS):
        return Any if description == _ANY else ...
    if (kind := _classes.get(description)) is not None:
        return kind
    module, _, path = str(description).partition(":")
    found: Any = sys.modules[module]
    for name in path.split("."):
        found = vars(found)[name]  # `getattr` could make a module import something.
    if not _holds_data(found):
        raise LookupError(description)
    return found


def _holds_data(kind: Any) -> bool:
    return isinstance(kind, type) and (
        kind in (*_BASIC, *_ABSTRACT)
        or kind.__module__ in _VALUE_MODULES
        or hasattr(kind, "__pydantic_validator__")
        or is_dataclass(kind)
        or is_typeddict(kind)
        or issubclass(kind, Enum)
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )
