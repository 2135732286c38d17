"""The OpenAI Responses format."""

from collections.abc import Callable, Iterator

from agentkit import ChatMessage, ModelRequest, ModelResponse, Text, ToolCall, Usage
from agentkit_models._failures import cut_short, reported, unanswered
from agentkit_models._history import as_text, in_order, portable_id, sendable
from agentkit_models._model import Json, Reader, WireModel
from agentkit_models._schemas import instructed, openai_format

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class OpenAIResponses(WireModel):
    """A model behind OpenAI's Responses API, which its current models need in order to use tools.

    Nothing is stored at the provider: reasoning comes back encrypted and travels in the history.
    """

    _format = "openai-responses"
    _path = "/responses"
    _limit_field = "max_output_tokens"

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[Json, Callable[[], Reader]]:
        body: Json = {
            "model": self.name,
            "input": [item for message in request.messages for item in self._items(message)],
            "store": False,
        }
        system = request.system
        if (schema := request.output_schema) is not None:
            if (enforced := openai_format(schema)) is not None:
                body["text"] = {"format": {"type": "json_schema", **enforced}}
            if enforced is None or self.provider != "openai":  # other servers may ignore `text`
                system = instructed(system, schema)
        if system:
            body["instructions"] = system
        if request.tools:
            # Left out, `strict` is on, and makes every optional parameter required.
            body["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "strict": False,
                }
                for tool in request.tools
            ]
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if stream:
            body["stream"] = True
        return body, _ResponsesReader

    def _items(self, message: ChatMessage) -> Iterator[Json]:
        if message.role == "user":
            yield {"type": "message", "role": "user", "content": _content(message)}
        elif message.role == "tool":
            call_id = portable_id(message.tool_call_id)
            yield {"type": "function_call_output", "call_id": call_id, "output": _content(message)}
        elif message.text.strip() or message.tool_calls:  # reasoning may not stand alone
            for part in in_order(message, (self._kept(message) or {}).get("layout", ())):
                match part:
                    case "opaque", item:
                        yield item
                    case "text", text, slot:
                        phase = {"phase": slot["phase"]} if "phase" in slot else {}
                        yield {"type": "message", "role": "assistant", "content": text, **phase}
                    case "call", call:
                        yield {
                            "type": "function_call",
                            "call_id": portable_id(call.id),
                            "name": call.name,
                            "arguments": sendable(call.arguments),
                        }


def _content(message: ChatMessage) -> str | list[Json]:
    if isinstance(message.content, str):
        return message.content
    return [
        {"type": "input_text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "input_image", "image_url": part.url, "detail": "auto"}
        for part in message.content
    ]


class _ResponsesReader:
    def __init__(self) -> None:
        self.done = False
        self._reply: Json = {}
        self._items: list[Json] = []

    def feed(self, event: Json | None) -> str:
        if event is None:
            return ""
        kind = event.get("type")
        if kind == "error" or event.get("error"):
            raise reported(event)
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            return str(event["delta"])
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _LAST_EVENTS:
            self.done = True
            self._reply = {"status": kind.removeprefix("response."), **event["response"]}
        return ""

    def assembled(self) -> Json:
        if not self.done:
            raise cut_short()
        return {**self._reply, "output": self._reply.get("output") or self._items}

    def read(self, reply: Json) -> ModelResponse:
        ended = reply.get("status") in (None, "completed", "incomplete")
        if reply.get("error") or reply.get("output") is None or not ended:
            raise unanswered(reply)
        texts: list[str] = []
        calls: list[ToolCall] = []
        layout: list[Json] = []
        refused = False
        for item in reply["output"]:
            if item["type"] == "message":
                parts = item.get("content") or ()
                refused = refused or any(part.get("refusal") for part in parts)
                texts.append("".join(p.get("text") or p.get("refusal") or "" for p in parts))
                phase = {"phase": item["phase"]} if item.get("phase") else {}
                layout.append({"text": len(texts[-1]), **phase})
            elif item["type"] == "function_call":
                call_id, arguments = str(item.get("call_id") or ""), as_text(item.get("arguments"))
                calls.append(ToolCall(call_id, str(item["name"]), arguments))
                layout.append({"call": True})
            elif (
                item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
            ):
                # Reasoning with neither is only a reference to something that was not stored.
                layout.append({"opaque": {k: v for k, v in item.items() if v is not None}})
        finish = "content_filter" if refused else "tool_calls" if calls else "stop"
        if reply.get("status") == "incomplete":
            reason = (reply.get("incomplete_details") or {}).get("reason")
            finish = "length" if reason in (None, "max_output_tokens") else reason
        needed = any("opaque" in slot or "phase" in slot for slot in layout)
        return ModelResponse(
            "".join(texts),
            tool_calls=calls,
            usage=_usage(reply.get("usage") or {}),
            finish_reason=finish,
            provider_data={"layout": layout} if needed else None,
            id=reply.get("id"),
            model=reply.get("model"),
        )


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
    )
