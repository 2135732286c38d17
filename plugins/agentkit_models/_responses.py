"""The OpenAI Responses format."""

from collections.abc import Callable, Iterator

from agentkit import ChatMessage, File, Image, ModelRequest, ModelResponse, Text, ToolCall, Usage
from agentkit_models._failures import (
    AttemptError,
    from_error_body,
    missing_answer,
    stream_cut_short,
)
from agentkit_models._files import data_url, file_name
from agentkit_models._finish import SUCCESSFUL, finish_reason, set_finish
from agentkit_models._history import (
    arguments_text,
    fit_call_id,
    ordered_parts,
    truncated_arguments,
    valid_arguments,
    with_alternating_roles,
)
from agentkit_models._model import GENERAL_CHOICES, HTTPModel, Json, Reader
from agentkit_models._prices import reported_cost
from agentkit_models._providers import Provider
from agentkit_models._schemas import openai_format, tool_parameters

_REASONING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class OpenAIResponses(HTTPModel):
    """A model behind OpenAI's Responses API, which its current models need in order to use tools.

    Requests ask the provider not to store them. The model's reasoning is returned encrypted, and is
    sent back as part of the conversation.

    Args:
        name: The model's name at the provider.
        **options: The address, key, price and so on. See `ModelOptions`.

    Raises:
        UsageError: An option is unknown or has a bad value.
    """

    _format = "openai-responses"
    _path = "/responses"

    def _limit_field(self, rules: Provider, settings: Json) -> str:
        return "max_output_tokens"

    def _tool_choice(self, choice: str) -> object:
        if choice in GENERAL_CHOICES:
            return choice
        return {"type": "function", "name": choice}

    def _prepare(
        self, request: ModelRequest, rules: Provider, extra_tools: list[Json], stream: bool
    ) -> tuple[Json, Callable[[], Reader]]:
        id_style = "portable" if rules.call_ids == "any" else rules.call_ids
        messages = with_alternating_roles(request.messages)
        body: Json = {
            "model": self.name,
            "input": [item for message in messages for item in self._items(message, id_style)],
            "store": False,
        }
        system = request.system
        if (schema := request.output_schema) is not None:
            enforced = openai_format(schema) if rules.accepts_schemas else None
            if enforced is not None:
                body["text"] = {"format": {"type": "json_schema", **enforced}}
            system = self._with_schema(system, schema, rules, is_enforced=enforced is not None)
        if system:
            body["instructions"] = system
        if request.tools or extra_tools:
            # `strict` is on by default, and would make every optional parameter required.
            body["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool_parameters(tool.parameters),
                    "strict": False,
                }
                for tool in request.tools
            ] + extra_tools
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if stream:
            body["stream"] = True
        return body, _ResponsesReader

    def _items(self, message: ChatMessage, id_style: str) -> Iterator[Json]:
        if message.role == "user":
            yield {"type": "message", "role": "user", "content": _content(message)}
        elif message.role == "tool":
            call_id = fit_call_id(message.tool_call_id, id_style)
            yield {"type": "function_call_output", "call_id": call_id, "output": _content(message)}
        else:
            for part in ordered_parts(message, self._provider_data(message).get("layout", ())):
                match part:
                    case "opaque", item:
                        yield item
                    case "text", text, slot:
                        phase = {"phase": slot["phase"]} if "phase" in slot else {}
                        yield {"type": "message", "role": "assistant", "content": text, **phase}
                    case "call", call:
                        yield {
                            "type": "function_call",
                            "call_id": fit_call_id(call.id, id_style),
                            "name": call.name,
                            "arguments": valid_arguments(call.arguments),
                        }


def _content(message: ChatMessage) -> str | list[Json]:
    return message.content if isinstance(message.content, str) else [*map(_part, message.content)]


def _part(part: Text | Image | File) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    return {"type": "input_file", "filename": file_name(part), "file_data": data_url(part)}


class _ResponsesReader:
    """Reads one reply in the Responses format. `Reader` describes the methods."""

    def __init__(self) -> None:
        self.done = False
        self._reply: Json = {}
        self._items: list[Json] = []

    def feed(self, event: Json | None) -> str:
        if event is None:
            return ""
        kind = event.get("type")
        if kind == "error" or event.get("error"):
            raise from_error_body(event)
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            return str(event["delta"])
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _LAST_EVENTS:
            self.done = True
            self._reply = {"status": kind.removeprefix("response."), **event["response"]}
        return ""

    def reasoning_in(self, event: Json) -> str:
        return str(event.get("delta") or "") if event.get("type") in _REASONING_EVENTS else ""

    def assembled(self) -> Json:
        if not self.done:
            raise stream_cut_short()
        return {**self._reply, "output": self._reply.get("output") or self._items}

    def read(self, reply: Json) -> ModelResponse:
        self._reply = reply
        status = reply.get("status")
        if not reply.get("error") and status not in (None, "completed", "incomplete"):
            raise AttemptError(f"the response ended with the status {status!r}", transient=True)
        if reply.get("error") or reply.get("output") is None:
            raise missing_answer(reply)
        texts: list[str] = []
        calls: list[ToolCall] = []
        layout: list[Json] = []
        refusal = ""
        for item in reply["output"]:
            if item["type"] == "message":
                parts = item.get("content") or ()
                refusal += "".join(part.get("refusal") or "" for part in parts)
                texts.append("".join(p.get("text") or p.get("refusal") or "" for p in parts))
                phase = {"phase": item["phase"]} if item.get("phase") else {}
                layout.append({"text": len(texts[-1]), **phase})
            elif item["type"] == "function_call":
                call_id, arguments = (
                    str(item.get("call_id") or ""),
                    arguments_text(item.get("arguments")),
                )
                if item.get("status") == "incomplete":
                    arguments = truncated_arguments(arguments)
                calls.append(ToolCall(call_id, str(item["name"]), arguments))
                layout.append({"call": True})
            elif (
                item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
            ):
                # A reasoning item with no content only refers to something that was not stored.
                layout.append({"opaque": {k: v for k, v in item.items() if v is not None}})
        needs_layout = any("opaque" in slot or "phase" in slot for slot in layout)
        response = ModelResponse(
            "".join(texts),
            tool_calls=calls,
            provider_data={"layout": layout} if needs_layout else None,
            id=reply.get("id"),
            model=reply.get("model"),
        )
        if refusal:
            set_finish(response, "refusal", refusal)
        elif status == "incomplete":
            reason = (reply.get("incomplete_details") or {}).get("reason")
            set_finish(response, "incomplete" if finish_reason(reason) in SUCCESSFUL else reason)
        else:
            set_finish(response, "stop")
        return response

    def usage(self) -> Usage | None:
        return _usage(self._reply.get("usage") or {})


def _usage(usage: Json) -> Usage | None:
    if usage.get("input_tokens") is None:
        return None
    cache = usage.get("input_tokens_details") or {}
    output = usage.get("output_tokens_details") or {}
    return Usage(
        int(usage["input_tokens"]),
        int(usage.get("output_tokens") or 0),
        cache_read_tokens=int(cache.get("cached_tokens") or 0),
        cache_write_tokens=int(cache.get("cache_write_tokens") or 0),
        reasoning_tokens=int(output.get("reasoning_tokens") or 0),
        usd=reported_cost(usage),
    )
