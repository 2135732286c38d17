"""The requests that are sent to a model, and its responses."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from agentkit._values._files import IMAGE_KEY, File
from agentkit._values._json import to_json
from agentkit._values._trust import Trust
from agentkit._values._usage import Usage

_BYTES_PER_TOKEN = 4
_MESSAGE_BYTES = 16
_IMAGE_BYTES = 1000 * _BYTES_PER_TOKEN


@dataclass(frozen=True, slots=True)
class Text:
    """The text part of a message that also holds images or files.

    Args:
        text: The text.
    """

    text: str


@dataclass(frozen=True, slots=True)
class Image:
    """An image for a model to look at. Only the model's provider fetches it.

    Args:
        url: An `https:` or `data:` URL.
    """

    url: str

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> "Image":
        """Create an image from the contents of a file.

        Args:
            data: The file's bytes.
            media_type: The file's format, such as `"image/png"` or `"image/jpeg"`.

        Returns:
            An image with a `data:` URL.
        """
        return cls(f"data:{media_type};base64,{b64encode(data).decode()}")


def dump_image(image: Image) -> dict[str, Any]:
    """Return an image of a tool as JSON data, whose content a store keeps as it does a file's."""
    return {IMAGE_KEY: True, "url": image.url}


def load_attachment(data: Mapping[str, Any]) -> Image | File:
    return Image(data["url"]) if "url" in data else File(data)


@dataclass(slots=True)
class ToolCall:
    """A model's request to run a tool.

    Args:
        id: Identifies the call. The message that answers it has this as its `tool_call_id`.
        name: The tool's name.
        arguments: The arguments as JSON text, which may be malformed.
    """

    id: str
    name: str
    arguments: str = "{}"


@dataclass(slots=True)
class ToolSpec:
    """The description of a tool that a model is given.

    Args:
        name: The name that the model calls the tool by.
        description: What the tool does.
        parameters: The JSON Schema of the tool's arguments.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(slots=True)
class ChatMessage:
    """One message of a conversation with a model.

    Args:
        role: Who wrote the message.
        content: The text, or a sequence of text parts, images and files.
        tool_calls: The tools that an assistant's message asks to run.
        tool_call_id: The id of the call that a tool's message answers.
        is_error: Whether a tool's message reports a failure.
        provider_data: JSON data, such as reasoning or signatures, that must go back to the
            provider unchanged. Each provider reads only its own key.
        trust: The trust of the message's source. A run that gets the message in `history=` has
            its trust lowered to this.
    """

    role: Literal["user", "assistant", "tool"]
    content: str | Sequence[Text | Image | File] = ""
    _: KW_ONLY
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    provider_data: Mapping[str, Any] | None = None
    trust: Trust = field(default="trusted", compare=False)

    @property
    def text(self) -> str:
        """The content without its images and files."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if isinstance(part, Text))

    def to_data(self) -> dict[str, Any]:
        """Return the message as JSON data, without its empty fields."""
        content: Any = self.content
        if not isinstance(content, str):
            content = [*map(self._dump_part, content)]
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

    def _dump_part(self, part: Text | Image | File) -> dict[str, Any]:
        if isinstance(part, Image):
            return dump_image(part) if self.role == "tool" else {"url": part.url}
        return {"text": part.text} if isinstance(part, Text) else part.to_data()

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "ChatMessage":
        """Rebuild a message from JSON data.

        Args:
            data: What `to_data` returned.
        """
        content = data["content"]
        if not isinstance(content, str):
            content = [Text(p["text"]) if "text" in p else load_attachment(p) for p in content]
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
    """The input of one call to a model.

    Args:
        messages: The conversation so far.
        system: The system prompt.
        tools: The tools that the model may call.
        max_tokens: The most tokens that the model may generate.
        temperature: The sampling temperature. None leaves it to the provider.
        output_schema: A JSON Schema that the answer should fit.
        settings: Further fields for the provider's request body.
        tool_choice: `"auto"`, `"required"`, `"none"`, or the name of the tool that must be called.
            None leaves it to the provider.
        hosted_tools: Tools that the provider runs itself, in its own format. A request that has
            any makes the run untrusted, and is refused under a policy that restricts tools or
            domains.
        on_reasoning: The kernel sets this when somebody listens to the model's reasoning. A model
            that streams may call it with each new piece.
    """

    messages: Sequence[ChatMessage] = ()
    system: str = ""
    tools: Sequence[ToolSpec] = ()
    max_tokens: int | None = None
    temperature: float | None = None
    output_schema: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] | None = None
    tool_choice: str | None = None
    hosted_tools: Sequence[Mapping[str, Any]] = ()
    on_reasoning: Callable[[str], None] | None = field(default=None, compare=False, repr=False)

    def estimate_tokens(self) -> int:
        """Estimate the input's tokens, at four bytes of UTF-8 per token and 1,000 per image.

        Counting bytes allows for scripts such as Chinese, which take more tokens per character.
        """
        size = _utf8_size(self.system or "") + _MESSAGE_BYTES * len(self.messages)
        for message in self.messages:
            if isinstance(content := message.content, str):
                size += len(content) if content.isascii() else _utf8_size(content)
            else:
                for part in content:
                    size += _size_of(part)
            for call in message.tool_calls:
                size += len(call.name) + _utf8_size(call.arguments or "")
        for tool in self.tools:
            size += len(tool.name) + _utf8_size(tool.description) + len(to_json(tool.parameters))
        return size // _BYTES_PER_TOKEN + 1


def _size_of(part: Text | Image | File) -> int:
    if not isinstance(part, File):
        return _utf8_size(part.text) if isinstance(part, Text) else _IMAGE_BYTES
    if part.media_type.startswith("text/") or part.media_type.endswith(("json", "xml", "yaml")):
        return part.size
    return _IMAGE_BYTES + part.size // 100  # Most of a document's bytes are fonts and pictures.


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


@dataclass(slots=True)
class ModelResponse:
    """A model's complete answer.

    Args:
        text: The answer's text.
        tool_calls: The tools that the model asks to run.
        usage: The tokens that the call used. If it is None, the kernel estimates them.
        finish_reason: Why the model stopped: `stop`, `tool_calls`, `length`, `content_filter`,
            or the provider's own word.
        provider_data: JSON data that must go back to the provider with this message.
        id: The provider's id for the response.
        model: The name of the model that answered, as the provider reports it.
    """

    text: str = ""
    _: KW_ONLY
    tool_calls: Sequence[ToolCall] = ()
    usage: Usage | None = None
    finish_reason: str | None = None
    provider_data: Mapping[str, Any] | None = None
    id: str | None = None
    model: str | None = None

    def to_message(self) -> ChatMessage:
        """Return the answer as the next message of its conversation."""
        return ChatMessage(
            "assistant", self.text, tool_calls=self.tool_calls, provider_data=self.provider_data
        )
