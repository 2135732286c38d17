"""A model that calls a real one once, and from then on answers from a file."""

import dataclasses
import json
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentkit import (
    ContextOverflow,
    File,
    Model,
    ModelRequest,
    ModelResponse,
    Runtime,
    ToolCall,
    Usage,
    UsageError,
)
from agentkit._ports._model import model_name
from agentkit._values._json import digest, load_dataclass, new_id, to_data
from agentkit.testing._differences import describe_nearest
from agentkit.testing._models import FunctionModel

_FORMAT = 1
_CREDENTIAL = re.compile(
    r"(?:^|[-_])(?:(?:api|access|secret)?key|(?:access|auth)?token|secret|password|credentials?"
    r"|auth|authorization|cookie|headers?)$",
    re.IGNORECASE,
)


def recorded(model: Model | str, path: str | os.PathLike[str]) -> Model:
    """Wrap a model so that a test calls it once, and is answered from a file after that.

    If the file does not exist, each new request goes to the real model, and the exchange is saved
    as JSON. If the file exists, the real model is never called, so no key or network is needed. A
    request that is not in the file then fails with a `UsageError`, which shows how it differs from
    the nearest recorded one. Delete the file to record again. No key, header or URL is saved.

    Args:
        model: The real model, or a string such as `"ollama:qwen3"`.
        path: The file. Give each recorded model a file of its own.

    Returns:
        A model with the name, price and context window of the real one.

    Raises:
        UsageError: The file exists but is not a recording, or the model string is not known.
    """
    return RecordedModel(Runtime().model(model) if isinstance(model, str) else model, Path(path))


class RecordedModel(FunctionModel):
    """The model that `recorded` returns.

    Attributes:
        real_model: The model that is recorded.
        is_recording: Whether a new request goes to the real model, and is not an error.
    """

    def __init__(self, model: Model, path: Path) -> None:
        super().__init__(
            self._answer,
            name=model_name(model),
            price=getattr(model, "price", None),
            tier=getattr(model, "tier", None),
            latency=getattr(model, "latency", None),
            context_window=getattr(model, "context_window", None),
        )
        self.real_model = model
        self._path = path.absolute()
        self._lock = threading.Lock()  # Runs in several threads may share the model.
        self.is_recording = not self._path.exists()
        self._exchanges = {} if self.is_recording else _read(self._path)

    async def _answer(self, request: ModelRequest) -> ModelResponse:
        asked = _dump_request(request)
        key = digest(asked)
        if key not in self._exchanges:
            if not self.is_recording:
                known = [exchange["request"] for exchange in self._exchanges.values()]
                raise UsageError(
                    f"This request is not in the recording {self._path}. If the change is "
                    "intended, delete the file and run again to record it.\n"
                    + describe_nearest(asked, known)
                )
            self._save(key, {"request": asked, **await self._ask_real_model(request)})
        # The first run also answers from the record, so that it is the same as later runs.
        exchange = self._exchanges[key]
        if "context_overflow" in exchange:
            raise ContextOverflow(exchange["context_overflow"])
        return _load_response(to_data(exchange["response"]))

    async def _ask_real_model(self, request: ModelRequest) -> dict[str, Any]:
        try:
            return {"response": _dump_response(await self.real_model.complete(request))}
        except ContextOverflow:
            # Unlike other errors, this one follows from the request, and an agent acts on it.
            # The provider's own text is left out, since it may quote a key or a URL.
            return {"context_overflow": f"The request does not fit the window of {self.name!r}."}

    def _save(self, key: str, exchange: dict[str, Any]) -> None:
        with self._lock:
            self._exchanges.setdefault(key, exchange)
            exchanges = list(self._exchanges.values())
            document = {"format": _FORMAT, "model": self.name, "exchanges": exchanges}
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_name(f"{self._path.name}.{new_id()}.tmp")
            draft.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", "utf-8")
            draft.replace(self._path)


def _read(path: Path) -> dict[str, dict[str, Any]]:
    """Return the exchanges in a file, by the digest of their request."""
    try:
        document = json.loads(path.read_text("utf-8"))
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']!r}, not {_FORMAT}")
        for exchange in document["exchanges"]:
            if "context_overflow" not in exchange:
                _load_response(exchange["response"])
        return {digest(exchange["request"]): exchange for exchange in document["exchanges"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} cannot be read as a recording ({type(error).__name__}: {error}). Delete it "
            "to record again, or give another path."
        ) from error


def _dump_request(request: ModelRequest) -> dict[str, Any]:
    data: dict[str, Any] = to_data(_set_fields(dataclasses.replace(request, on_reasoning=None)))
    if "settings" in data:
        data["settings"] = _without_credentials(data["settings"])
    return data


def _dump_response(response: ModelResponse) -> Any:
    # The kernel gives a random id to a call that has none of its own. That id would be in the
    # next request, which could then never match again, so it is chosen here and recorded.
    calls: dict[str, ToolCall] = {}
    for call in response.tool_calls or ():
        call_id = call.id if call.id and call.id not in calls else f"call_{new_id()}"
        calls[call_id] = dataclasses.replace(call, id=call_id)
    return to_data(_set_fields(dataclasses.replace(response, tool_calls=list(calls.values()))))


def _load_response(data: Mapping[str, Any]) -> ModelResponse:
    response = load_dataclass(ModelResponse, data)
    response.tool_calls = [load_dataclass(ToolCall, call) for call in data.get("tool_calls", ())]
    response.usage = load_dataclass(Usage, data["usage"]) if "usage" in data else None
    return response


def _set_fields(value: Any) -> Any:
    """Turn dataclasses into dicts of the fields that differ from their defaults.

    This keeps the file short, and keeps it valid when a release adds a field.
    """
    if isinstance(value, list | tuple):
        return [_set_fields(item) for item in value]
    if isinstance(value, File):  # The id of its content is enough to recognise it.
        return {name: item for name, item in value.to_data().items() if name != "data"}
    if not dataclasses.is_dataclass(value):
        return value
    fields = [field for field in dataclasses.fields(value) if field.init]
    return {
        field.name: item
        for field in fields
        if (item := _set_fields(getattr(value, field.name))) != _set_fields(field.default)
    }


def _without_credentials(settings: Any) -> Any:
    """Blank the settings whose names suggest a credential or a header."""
    if isinstance(settings, list):
        return [_without_credentials(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        name: "(not saved)" if _CREDENTIAL.search(name) else _without_credentials(value)
        for name, value in settings.items()
    }
