"""Requests in the OpenAI Chat Completions format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentkit import ChatMessage, Image, ModelRequest, Text
from agentkit_models._chat_reader import ChatReader
from agentkit_models._history import portable_id, sendable
from agentkit_models._model import Json, Reader, WireModel
from agentkit_models._schemas import instructed, openai_format

# What Gemini documents for a call that it did not make itself, and so did not sign.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAICompatible(WireModel):
    """A model on any server that speaks OpenAI's Chat Completions.

    `OpenAICompatible("qwen3", base_url="http://localhost:8000/v1")`, or by a preset:
    `OpenAICompatible("deepseek-flash", provider="deepseek")`.
    """

    _format = "openai-chat"
    _path = "/chat/completions"

    @property
    def _limit_field(self) -> str:
        renamed = self.provider == "openai" or "max_completion_tokens" in self._settings
        return "max_completion_tokens" if renamed else "max_tokens"

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[Json, Callable[[], Reader]]:
        body: Json = {"model": self.name}
        system = request.system
        if (schema := request.output_schema) is not None:
            enforced = self._json_schema(schema, bool(request.tools))
            if enforced is not None:
                body["response_format"] = {"type": "json_schema", "json_schema": enforced}
            elif self.provider == "deepseek" and schema.get("type") == "object":
                body["response_format"] = {"type": "json_object"}
            if enforced is None or self.provider != "openai":  # a grammar is not shown to a model
                system = instructed(system, schema)
        body["messages"] = [{"role": "system", "content": system}] if system else []
        body["messages"] += self._messages(request.messages)
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {
                        "name": tool.name,
                        "description": tool.description,
                        "parameters": tool.parameters,
                    },
                }
                for tool in request.tools
            ]
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body, ChatReader

    def _json_schema(self, schema: Mapping[str, Any], has_tools: bool) -> Json | None:
        if self.provider == "openai":
            return openai_format(schema)
        # Other servers hold every reply to the schema, which leaves no way to call a tool.
        if has_tools or self.provider == "deepseek" or schema.get("type") != "object":
            return None
        return {"name": "output", "schema": schema}

    def _messages(self, messages: Sequence[ChatMessage]) -> list[Json]:
        sent: list[Json] = []
        images: list[Image] = []
        for at, message in enumerate(messages, 1):
            if message.role == "assistant":
                sent.append(self._answer(message))
            elif message.role == "user":
                sent.append({"role": "user", "content": _content(message.content)})
            else:
                call_id = self._id(message.tool_call_id)
                sent.append({"role": "tool", "tool_call_id": call_id, "content": message.text})
                if not isinstance(message.content, str):
                    images += [part for part in message.content if isinstance(part, Image)]
                # A result holds only text, and nothing may come between a batch's results.
                if images and (at == len(messages) or messages[at].role != "tool"):
                    sent.append({"role": "user", "content": _content(images)})
                    images = []
        return sent

    def _answer(self, message: ChatMessage) -> Json:
        kept = self._kept(message) or {}
        answer: Json = {"role": "assistant", "content": message.text, **kept.get("fields", {})}
        if self.provider == "deepseek":
            answer.setdefault("reasoning_content", "")
        if not message.tool_calls:
            return answer
        answer["content"] = message.text or None
        calls = answer["tool_calls"] = [
            {
                "id": self._id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": sendable(call.arguments)},
            }
            for call in message.tool_calls
        ]
        extras = kept.get("calls") or ([_UNSIGNED] if self.provider == "gemini" else ())
        for call, extra in zip(calls, extras, strict=False):
            if extra:
                call["extra_content"] = extra
        return answer

    def _id(self, call_id: str | None) -> Any:
        # Some open models read the tool's name from the id, so theirs go back as they came.
        return portable_id(call_id) if self.provider == "openai" else call_id


def _content(content: str | Sequence[Text | Image]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for part in content
    ]
