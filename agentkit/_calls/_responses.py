"""A model's response, in the form in which it is used and in the form in which it is recorded."""

from collections.abc import Sequence
from typing import Any

from agentkit._storage._records import Record
from agentkit._values._chat import ModelResponse, ToolCall
from agentkit._values._errors import ModelError
from agentkit._values._json import new_id, to_data, to_json
from agentkit._values._usage import load_usage


def normalize_response(response: object) -> ModelResponse:
    """Return a copy that can be stored, in which each tool call has its own id and JSON text."""
    if not isinstance(response, ModelResponse):
        raise ModelError(f"A model must return a ModelResponse, not a {type(response).__name__}.")
    return ModelResponse(
        to_data(response.text or ""),
        tool_calls=_normalize_calls(response.tool_calls) if response.tool_calls else (),
        usage=response.usage,
        finish_reason=response.finish_reason,
        provider_data=response.provider_data and to_data(response.provider_data),
        id=response.id,
        model=response.model,
    )


def _normalize_calls(calls: Sequence[ToolCall]) -> list[ToolCall]:
    by_id: dict[str, ToolCall] = {}
    for call in calls:
        call_id = call.id if call.id and call.id not in by_id else f"call_{new_id()}"
        arguments: Any = call.arguments or "{}"
        text = to_data(arguments) if isinstance(arguments, str) else to_json(arguments).decode()
        by_id[call_id] = ToolCall(call_id, call.name, text)
    return [*by_id.values()]


def dump_response(response: ModelResponse) -> Record:
    record: Record = {"text": response.text}
    if response.tool_calls:
        record["asks"] = [[call.id, call.name, call.arguments] for call in response.tool_calls]
    if response.provider_data:
        record["provider"] = response.provider_data
    if response.finish_reason is not None:
        record["finish"] = response.finish_reason
    return record


def load_response(record: Record) -> ModelResponse:
    return ModelResponse(
        record["text"],
        tool_calls=[ToolCall(*call) for call in record.get("asks", ())] or (),
        usage=load_usage(record["usage"]),
        finish_reason=record.get("finish"),
        provider_data=record.get("provider"),
    )
