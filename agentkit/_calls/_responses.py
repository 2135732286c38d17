"""A model's answer: made fit to store, and as the journal holds it."""

from typing import Any

from agentkit._journal._journal import Record
from agentkit._values._chat import ModelResponse, ToolCall
from agentkit._values._errors import ModelError
from agentkit._values._json import new_id, to_data, to_json
from agentkit._values._usage import load_usage


def tidied(response: ModelResponse) -> ModelResponse:
    """A copy in which text is a string, and each call has an id of its own and JSON text."""
    if not isinstance(response, ModelResponse):
        raise ModelError(f"A model must return a ModelResponse, not a {type(response).__name__}.")
    calls: list[ToolCall] = []
    seen = set()
    for call in response.tool_calls or ():
        call_id = call.id if call.id and call.id not in seen else f"call_{new_id()}"
        seen.add(call_id)
        arguments: Any = call.arguments or "{}"
        text = to_data(arguments) if isinstance(arguments, str) else to_json(arguments).decode()
        calls.append(ToolCall(call_id, call.name, text))
    copy = ModelResponse(to_data(response.text or ""))
    copy.tool_calls, copy.usage = calls or (), response.usage
    copy.finish_reason, copy.id, copy.model = response.finish_reason, response.id, response.model
    copy.provider_data = response.provider_data and to_data(response.provider_data)
    return copy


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
