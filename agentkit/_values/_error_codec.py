"""Conversion of exceptions to and from JSON.

An `except` clause must catch an error that is replayed from a journal, or that comes from another
process, just as it caught the original.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from pydantic_core import InitErrorDetails, PydanticCustomError, ValidationError

from agentkit._values._errors import DataError, RemoteError
from agentkit._values._json import to_data

_MAX_DEPTH = 8  # How deeply causes and the members of exception groups are followed.
_MAX_TEXT_LENGTH = 20_000
_LABEL_LENGTH = 200
# These slots of built-in errors hold the whole object that an operation failed on.
_SKIPPED_SLOTS = frozenset({"obj", "object"})
# The attribute under which a loaded error keeps the data that it was loaded from.
_SOURCE = "_agentkit_source"


def dump_error(error: BaseException) -> dict[str, Any]:
    """Convert an exception and its causes to JSON data.

    Args:
        error: Any exception. Its traceback is left out, and so is any attribute that is private
            or cannot be written as JSON.

    Returns:
        Data for `load_error`. Its `type` is the class's full name, and its `text` is the message.
    """
    return _dump(error, ())


def error_label(data: dict[str, Any]) -> str:
    """Return a short text by which to recognise a dumped error."""
    return f"{data['type']}: {data['text'][:_LABEL_LENGTH]}"


def error_trail(error: BaseException) -> list[str]:
    """Return the labels of an error and of those that caused it or were being handled."""
    labels: list[str] = []
    errors = [error]
    while errors and len(labels) < _MAX_DEPTH:
        error = errors.pop(0)
        own = {"type": _full_name(type(error)), "text": _text(error)}
        if (label := error_label(vars(error).get(_SOURCE, own))) not in labels:
            labels.append(label)
            errors += filter(None, (error.__cause__, error.__context__))
            errors += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return labels


def _dump(error: BaseException, enclosing: tuple[int, ...]) -> dict[str, Any]:
    """Dump an error. `enclosing` holds the ids of the errors whose cause or member it is."""
    if type(error) is RemoteError and _SOURCE in vars(error):
        # Keep the original class's name, since the next reader may have that class.
        data = dict(vars(error)[_SOURCE])
    else:
        data = {"type": _full_name(type(error)), "text": _text(error)}
        with suppress(DataError):
            if error.args != (data["text"],):
                data["args"] = to_data(error.args)
    if attributes := _json_attributes(vars(error)):
        data["attrs"] = data.get("attrs", {}) | attributes
    slots = {name: getattr(error, name, None) for name in _slot_names(type(error))}
    if slots := _json_attributes({k: v for k, v in slots.items() if v is not None}):
        data["slots"] = slots
    if isinstance(error, ValidationError):
        details = error.errors(include_url=False, include_input=False, include_context=False)
        data["validation"] = {"title": error.title, "errors": to_data(details)}

    if len(enclosing) < _MAX_DEPTH and id(error) not in enclosing:
        enclosing = (*enclosing, id(error))
        if isinstance(error, BaseExceptionGroup):
            data["members"] = [_dump(member, enclosing) for member in error.exceptions]
        if error.__cause__ is not None:
            data["cause"] = _dump(error.__cause__, enclosing)
    return data


def load_error(data: dict[str, Any]) -> Exception:
    """Rebuild an exception from JSON data. This imports nothing and calls no `__init__`.

    Args:
        data: What `dump_error` returned.

    Returns:
        An instance of the original class, with the same `str()` and with its attributes as JSON
        data. It is a `RemoteError` instead if this process has not loaded that class, or if the
        class is not an `Exception`, as `SystemExit` is not.
    """
    kind = _find_class(data["type"])
    error = None if kind is None else _rebuild(kind, data)
    if error is None:
        error = RemoteError(f"{data['type']}: {data['text']}")
        vars(error)[_SOURCE] = data
    if "cause" in data:
        _set_attribute(error, "__cause__", load_error(data["cause"]))
    return error


def _rebuild(kind: type[Exception], data: dict[str, Any]) -> Exception | None:
    """Return an instance of `kind` that has the stored message, or None if none can be made."""
    members = [load_error(member) for member in data.get("members", ())]
    stored_args = data.get("args", [data["text"]])
    for args in (stored_args, [data["text"]]):
        with suppress(Exception):
            error = _instantiate(kind, args, data, members)
            if _text(error) == data["text"]:
                repr(error)  # This raises if it needs an attribute that was not stored.
                return error
    # The message depends on something that was not stored, so a subclass has to supply it.
    with suppress(Exception):
        subclass = _subclass_with_stored_text(kind)  # type: ignore[arg-type]
        error = _instantiate(subclass, stored_args, data, members)
        vars(error)[_SOURCE] = data
        return error
    # The class cannot be subclassed. Being caught matters more than having the right message.
    with suppress(Exception):
        return _instantiate(kind, stored_args, data, members)
    return None


def _instantiate(
    kind: type[Exception], args: list[Any], data: dict[str, Any], members: list[Exception]
) -> Exception:
    """Create an error without its class's constructor, whose arguments are not known."""
    slots = data.get("slots", {})
    error: Exception
    if issubclass(kind, ValidationError):
        # Release 0.1 stored neither these details nor the members of a group.
        details = data.get("validation", {"title": "", "errors": []})
        errors = [
            InitErrorDetails(
                type=PydanticCustomError(each["type"], each["msg"]),
                loc=tuple(each["loc"]),
                input=None,
            )
            for each in details["errors"]
        ]
        error = kind.from_exception_data(details["title"], errors)
    elif issubclass(kind, BaseExceptionGroup):
        message = slots.get("message", data["text"])
        error = _allocate(kind, message, members or [RemoteError(data["text"])])
    else:
        error = _allocate(kind, *args)
        _set_attribute(error, "args", tuple(args))
    vars(error).update(data.get("attrs", {}))
    for name in slots.keys() & set(_slot_names(kind)):
        _set_attribute(error, name, slots[name])
    return error


def _allocate(kind: type[Exception], *args: Any) -> Exception:
    """Call the nearest built-in `__new__`, skipping any that are written in Python."""
    for base in kind.__mro__:
        allocate = vars(base).get("__new__")
        if isinstance(allocate, BuiltinFunctionType):
            # Given arguments, OSError would choose a subclass by itself.
            for given in ((), args):
                with suppress(TypeError):
                    error: Exception = allocate(kind, *given)
                    return error
    raise TypeError(f"{_full_name(kind)} cannot be created from its stored arguments.")


class _StoredText:
    """A mixin for a loaded error whose own class cannot produce the stored message."""

    def __init_subclass__(cls) -> None:
        """Keep the error's own class from treating the new subclass as one of the user's."""

    def __str__(self) -> str:
        return str(vars(self)[_SOURCE]["text"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return load_error, (vars(self)[_SOURCE],)


@lru_cache(maxsize=256)
def _subclass_with_stored_text(kind: type[Exception]) -> type[Exception]:
    """Create a subclass with the same full name, so that it is stored under that name again."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (_StoredText, kind), names)


def _find_class(full_name: str) -> type[Exception] | None:
    """Return the loaded exception class of that name. Of two siblings, the newer one wins."""
    kinds: list[type[Exception]] = [Exception]
    while kinds:
        kind = kinds.pop()
        if _full_name(kind) == full_name and not issubclass(kind, _StoredText):
            return kind
        kinds += type.__subclasses__(kind)
    return None


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _text(error: BaseException) -> str:
    return str(error)[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()


def _slot_names(kind: type) -> Iterator[str]:
    """Yield the public attributes that are kept outside `__dict__`, such as OSError's `errno`."""
    for base in kind.__mro__:
        for name, member in vars(base).items():
            is_public = not name.startswith("_") and name not in _SKIPPED_SLOTS
            if is_public and isinstance(member, MemberDescriptorType):
                yield name


def _json_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the public attributes that can be written as JSON, as JSON data."""
    data = {}
    for name, value in attributes.items():
        if not name.startswith("_"):
            with suppress(DataError):
                data[name] = to_data(value)
    return data


def _set_attribute(error: Exception, name: str, value: object) -> None:
    """Set an attribute, even on a frozen dataclass. One that is read-only is left as it is."""
    with suppress(AttributeError, TypeError):
        BaseException.__setattr__(error, name, value)
