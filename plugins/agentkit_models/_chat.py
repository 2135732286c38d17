"""Requests in the OpenAI Chat Completions format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentkit import ChatMessage, File, Image, ModelRequest, Text
from agentkit_models._chat_reader import ChatReader
from agentkit_models._files import data_url, file_name
from agentkit_models._history import NO_REPLY, fit_call_id, valid_arguments, with_alternating_roles
from agentkit_models._model import GENERAL_CHOICES, HTTPModel, Json, Reader
from agentkit_models._providers import Provider
from agentkit_models._schemas import openai_format, tool_parameters


class OpenAICompatible(HTTPModel):
    """A model on any server that speaks OpenAI's Chat Completions.

    Give it an address, as in `OpenAICompatible("qwen3", base_url="http://localhost:8000/v1")`,
    or a known provider, as in `OpenAICompatible("deepseek-flash", provider="deepseek")`.

    Args:
        name: The model's name at the provider.
        **options: The address, key, price and so on. See `ModelOptions`.

    Raises:
        UsageError: An option is unknown or has a bad value.
    """

    _format = "openai-chat"
    _path = "/chat/completions"

    def _limit_field(self, rules: Provider, settings: Json) -> str:
        preferred = "max_completion_tokens" if "max_completion_tokens" in settings else "max_tokens"
        return rules.chat_limit_field or preferred

    def _tool_choice(self, choice: str) -> object:
        if choice in GENERAL_CHOICES:
            return choice
        return {"type": "function", "function": {"name": choice}}

    def _prepare(
        self, request: ModelRequest, rules: Provider, extra_tools: list[Json], stream: bool
    ) -> tuple[Json, Callable[[], Reader]]:
        body: Json = {"model": self.name}
        tools: list[Json] = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool_parameters(tool.parameters),
                },
            }
            for tool in request.tools
        ]
        tools += extra_tools
        system = request.system
        if (schema := request.output_schema) is not None:
            if (enforced := _response_format(schema, rules, bool(tools))) is not None:
                body["response_format"] = enforced
            system = self._with_schema(system, schema, rules, is_enforced=enforced is not None)
        body["messages"] = [{"role": "system", "content": system}] if system else []
        body["messages"] += self._messages(with_alternating_roles(request.messages), rules)
        if tools:
            body["tools"] = tools
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if stream:
            body["stream"] = True
            if rules.stream_options:
                body["stream_options"] = {"include_usage": True}
        return body, ChatReader

    def _messages(self, messages: Sequence[ChatMessage], rules: Provider) -> list[Json]:
        sent: list[Json] = []
        attachments: list[Image | File] = []
        for count, message in enumerate(messages, 1):
            if message.role == "assistant":
                sent.append(self._assistant_message(message, rules))
            elif message.role == "user":
                sent.append({"role": "user", "content": _content(message.content)})
            else:
                call_id = fit_call_id(message.tool_call_id, rules.call_ids)
                sent.append({"role": "tool", "tool_call_id": call_id, "content": message.text})
                if not isinstance(message.content, str):
                    attachments += [part for part in message.content if not isinstance(part, Text)]
                # A result can hold only text, and nothing may come between the results of one
                # reply. So their images and files follow the last result, in a user message.
                if attachments and (count == len(messages) or messages[count].role != "tool"):
                    if rules.strict_roles:
                        sent.append({"role": "assistant", "content": NO_REPLY})
                    sent.append({"role": "user", "content": _content(attachments)})
                    attachments = []
        return sent

    def _assistant_message(self, message: ChatMessage, rules: Provider) -> Json:
        stored = self._provider_data(message)
        sent: Json = {
            "role": "assistant",
            "content": stored.get("thinking", "") + message.text,
            **(rules.assistant_fields or {}),
            **stored.get("fields", {}),
        }
        if not message.tool_calls:
            return sent
        calls = sent["tool_calls"] = [
            {
                "id": fit_call_id(call.id, rules.call_ids),
                "type": "function",
                "function": {"name": call.name, "arguments": valid_arguments(call.arguments)},
            }
            for call in message.tool_calls
        ]
        for call, extra in zip(calls, stored.get("calls") or [rules.unsigned_call], strict=False):
            if extra:
                call["extra_content"] = extra
        return sent


def _response_format(schema: Mapping[str, Any], rules: Provider, has_tools: bool) -> Json | None:
    if not rules.accepts_schemas or schema.get("type") != "object":
        return None
    match rules.chat_output_format:
        case "strict" if (enforced := openai_format(schema)) is not None:
            return {"type": "json_schema", "json_schema": enforced}
        case "grammar" if not has_tools:
            return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
        case "json_object":
            return {"type": "json_object"}
    return None


def _content(content: str | Sequence[Text | Image | File]) -> str | list[Json]:
    return content if isinstance(content, str) else [*map(_part, content)]


def _part(part: Text | Image | File) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"filename": file_name(part), "file_data": data_url(part)}}
