"""What a model is sent, and what it answers."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from operator import attrgetter
from typing import Any, Literal

from agentkit._values._json import to_json
from agentkit._values._trust import Trust
from agentkit._values._usage import Usage

_CHARS_PER_TOKEN = 4
_MESSAGE_CHARS = 16
_IMAGE_CHARS = 1000 * _CHARS_PER_TOKEN
_size = attrgetter("_chars")


@dataclass(frozen=True, slots=True)
class Text:
    """The text part of a message that also holds images."""

    text: str


@dataclass(frozen=True, slots=True)
class Image:
    """An image, by an `https:` or `data:` URL. agentkit never fetches it; the provider does."""

    url: str

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> "Image":
        return cls(f"data:{media_type};base64,{b64encode(data).decode()}")


@dataclass(slots=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is JSON text, possibly malformed."""

    id: str
    name: str
    arguments: str = "{}"


@dataclass(slots=True)
class ToolSpec:
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    _chars: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._chars = len(self.name) + len(self.description) + len(to_json(self.parameters))


@dataclass(slots=True)
class ChatMessage:
    """One message of a conversation."""

    role: Literal["user", "assistant", "tool"]
    content: str | Sequence[Text | Image] = ""
    _: KW_ONLY
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    provider_data: Mapping[str, Any] | None = None
    """Opaque JSON (reasoning, signatures), under a key that only its provider reads."""
    trust: Trust = field(default="trusted", compare=False)
    """The trust of the message's source. A run that gets it in `history=` is lowered to this."""
    _chars: int = field(default=0, init=False, repr=False, compare=False)  # 0 until measured

    def _measure(self) -> int:
        content = self.content
        if isinstance(content, str):
            chars = len(content)
        else:
            chars = sum(len(p.text) if isinstance(p, Text) else _IMAGE_CHARS for p in content)
        for call in self.tool_calls:
            chars += len(call.name) + len(call.arguments or "")
        self._chars = chars + _MESSAGE_CHARS
        return self._chars

    @property
    def text(self) -> str:
        """The content without its images."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if isinstance(part, Text))

    def to_data(self) -> dict[str, Any]:
        """The message as JSON data, without its empty fields."""
        content: Any = self.content
        if not isinstance(content, str):
            content = [{"text": p.text} if isinstance(p, Text) else {"url": p.url} for p in content]
        data = {"role": self.role, "content": content}
        if self.tool_calls:
            data["tool_calls"] = [[c.id, c.name, c.arguments] for c in self.tool_calls]
        if self.tool_call_id is not None:
            data["tool_call_id"] = self.tool_call_id
        if self.is_error:
            data["is_error"] = True
        if self.provider_data:
            data["provider_data"] = self.provider_data
        if self.trust != "trusted":
            data["trust"] = self.trust
        return data

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "ChatMessage":
        content = data["content"]
        if not isinstance(content, str):
            content = [Text(p["text"]) if "text" in p else Image(p["url"]) for p in content]
        return cls(
            data["role"],
            content,
            tool_calls=[ToolCall(*call) for call in data.get("tool_calls", ())] or (),
            tool_call_id=data.get("tool_call_id"),
            is_error=data.get("is_error", False),
            provider_data=data.get("provider_data"),
            trust=data.get("trust", "trusted"),
        )


@dataclass(slots=True, kw_only=True)
class ModelRequest:
    """One call to a model. `settings` goes into the provider's request body as it is."""

    messages: Sequence[ChatMessage] = ()
    system: str = ""
    tools: Sequence[ToolSpec] = ()
    max_tokens: int | None = None
    temperature: float | None = None
    output_schema: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] | None = None

    def estimate_tokens(self) -> int:
        """The input's size, at four characters a token and 1,000 tokens an image."""
        chars = len(self.system or "") + sum([m._chars or m._measure() for m in self.messages])
        return (chars + sum(map(_size, self.tools))) // _CHARS_PER_TOKEN + 1


@dataclass(slots=True)
class ModelResponse:
    """A model's whole answer. Leave `usage` out if it is unknown, and the kernel estimates it."""

    text: str = ""
    _: KW_ONLY
    tool_calls: Sequence[ToolCall] = ()
    usage: Usage | None = None
    finish_reason: str | None = None
    """`stop`, `tool_calls`, `length`, `content_filter`, or the provider's own word."""
    provider_data: Mapping[str, Any] | None = None
    id: str | None = None
    model: str | None = None

    def to_message(self) -> ChatMessage:
        """The answer as the next message of its conversation."""
        return ChatMessage(
            "assistant", self.text, tool_calls=self.tool_calls, provider_data=self.provider_data
        )
