"""Exceptions as JSON, so that an error has one type live, on replay and across the bus."""

from contextlib import suppress
from typing import Any

from agentkit._values._errors import DataError, RemoteError
from agentkit._values._json import to_data

_MAX_CAUSES = 8


def dump_error(error: BaseException) -> dict[str, Any]:
    """An exception and its causes as JSON data, for `load_error`."""
    return _dump(error, 0)


def _dump(error: BaseException, depth: int) -> dict[str, Any]:
    kind = type(error)
    text = str(error)[:20_000].encode(errors="replace").decode()
    data: dict[str, Any] = {"type": f"{kind.__module__}.{kind.__qualname__}", "text": text}
    with suppress(DataError):
        if error.args != (text,):
            data["args"] = to_data(error.args)
    for name, value in vars(error).items():
        with suppress(DataError):
            if not name.startswith("_"):
                data["attrs"] = {**data.get("attrs", {}), name: to_data(value)}
    if error.__cause__ is not None and depth < _MAX_CAUSES:
        data["cause"] = _dump(error.__cause__, depth + 1)
    return data


def load_error(data: dict[str, Any]) -> Exception:
    """Rebuild an exception if its class is loaded. Nothing is imported, no `__init__` runs."""
    error = _rebuild(data) or RemoteError(f"{data['type']}: {data['text']}")
    if "cause" in data:
        error.__cause__ = load_error(data["cause"])
    return error


def _rebuild(data: dict[str, Any]) -> Exception | None:
    kinds: list[type[Exception]] = [Exception]
    while kinds:
        kind = kinds.pop()
        if f"{kind.__module__}.{kind.__qualname__}" == data["type"]:
            for args in (data.get("args"), [data["text"]]):
                with suppress(Exception):
                    error = kind.__new__(kind)
                    error.args = tuple(args)  # type: ignore[arg-type]
                    vars(error).update(data.get("attrs", {}))
                    if str(error) == data["text"]:
                        return error
        kinds += type.__subclasses__(kind)
    return None
