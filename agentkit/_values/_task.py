"""Tasks, which ask an agent to do something, and capabilities, which say what it can do."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from agentkit._values._chat import ChatMessage, Image
from agentkit._values._codec import codec_for
from agentkit._values._errors import InvalidOutput, UsageError
from agentkit._values._files import File
from agentkit._values._json import stable_data, to_data
from agentkit._values._schema import check_schema, schema_errors

T = TypeVar("T", default=Any)
_IMAGES_HINT = "Write images=[Image.from_bytes(data, 'image/png')] or images=[Image(url)]."
_FILES_HINT = "Write files=[File.from_bytes(data, 'application/pdf')] or [File.from_path(path)]."


def string_tuple(value: Iterable[str], option: str) -> tuple[str, ...]:
    """Convert an option to a tuple. A bare string is refused, since it would become letters."""
    if isinstance(value, str):
        raise UsageError(
            f"{option} takes a collection of strings, but got a single string. Write [{value!r}]."
        )
    return tuple(sorted(value) if isinstance(value, set | frozenset) else value)


@dataclass(slots=True)
class Task(Generic[T]):
    """A request to an agent. Wherever a task is expected, a string can stand for its prompt.

    Args:
        prompt: What to do, in words. It may be empty if there is data, a capability or a file.
        data: Structured input. It is copied as JSON data when the task is created.
        tags: Labels that routers and auctions match against those of capabilities.
        capability: The name of the capability that an agent must have to get the task.
        images: Images for a model to look at.
        files: Documents for a model to read.
        output_schema: A JSON Schema that the output must fit.
        output_type: A type that the output is converted to. Anything that pydantic can validate
            will do.
        conversation: What has been said so far, oldest first, when the task comes from a handoff.
            It includes this prompt only if tools have already run for it. The agent begins with
            the lowest trust of these messages. A sender that passes on only what the agent has
            missed gives each message `provider_data={"agentkit.unseen": True}`, so that the agent
            does not take it for an earlier message with the same words.

    Raises:
        UsageError: The task is empty, or an argument is not valid.
        DataError: The prompt or the data cannot be written as JSON, or is too large.
    """

    prompt: str
    _: KW_ONLY
    data: Mapping[str, Any] = field(default_factory=dict)
    tags: Iterable[str] = ()
    capability: str | None = None
    images: Sequence[Image] = ()
    output_schema: Mapping[str, Any] | None = None
    output_type: type[T] | None = None
    conversation: Sequence[ChatMessage] = ()
    files: Sequence[File] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):
            raise UsageError(
                f"A task's prompt must be a string, but got a {type(self.prompt).__name__}."
            )
        if not (self.prompt.strip() or self.data or self.capability or self.images or self.files):
            raise UsageError("The task is empty. Give it a prompt, data or a capability.")
        to_data(self.prompt)  # This raises if the prompt could not be stored.
        self.data = stable_data(self.data, sort_numbers=False) if self.data else {}
        if type(self.data) is not dict:
            raise UsageError(
                f"A task's data must be a mapping, but got a {type(self.data).__name__}."
            )
        self.tags = string_tuple(self.tags, "tags") if self.tags else ()
        if self.images:
            _check_items("images", self.images, Image, _IMAGES_HINT)
        if self.files:
            _check_items("files", self.files, File, _FILES_HINT)
        if self.conversation and not all(isinstance(m, ChatMessage) for m in self.conversation):
            raise UsageError("conversation must be a list of ChatMessage objects.")
        if self.output_schema is not None:
            check_schema(self.output_schema)
        if self.output_type is not None:
            codec_for(self.output_type)  # This raises if pydantic cannot validate the type.

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """The JSON Schema that the output must fit: `output_schema`, or that of `output_type`."""
        if self.output_schema is None and self.output_type is not None:
            return codec_for(self.output_type).schema
        return self.output_schema

    def parse(self, output: object) -> T:
        """Check an agent's output against this task, and convert it to the requested type.

        Args:
            output: The output, as JSON data or as a value of `output_type`.

        Returns:
            An instance of `output_type`, or JSON data if the task has no `output_type`.

        Raises:
            InvalidOutput: The output does not fit `output_schema` or `output_type`.
        """
        codec = None if self.output_type is None else codec_for(self.output_type)
        data = to_data(output) if codec is None else codec.dump(output)
        if self.output_schema is not None and (found := schema_errors(self.output_schema, data)):
            raise InvalidOutput(f"The output does not fit its schema: {'; '.join(found)}")
        parsed: T = data if codec is None else codec.load(data)
        return parsed

    def to_data(self) -> dict[str, Any]:
        """Return the task as JSON data, in which `output_type` is replaced by its schema."""
        data: dict[str, Any] = {"prompt": self.prompt}
        if self.data:
            data["data"] = to_data(self.data)
        if self.tags:
            data["tags"] = list(self.tags)
        if self.capability is not None:
            data["capability"] = self.capability
        if self.images:
            data["images"] = [image.url for image in self.images]
        if self.files:
            data["files"] = [file.to_data() for file in self.files]
        if self.conversation:
            data["conversation"] = [message.to_data() for message in self.conversation]
        if (schema := self.schema) is not None:
            data["output_schema"] = to_data(schema)
        return data

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Task[Any]":
        """Rebuild a task from JSON data.

        Args:
            data: What `to_data` returned.

        Returns:
            The task. If the original had an `output_type`, this one has that type's schema.
        """
        return Task(
            data["prompt"],
            data=data.get("data", {}),
            tags=data.get("tags", ()),
            capability=data.get("capability"),
            images=[Image(url) for url in data.get("images", ())] or (),
            files=[*map(File, data.get("files", ()))] or (),
            output_schema=data.get("output_schema"),
            conversation=[*map(ChatMessage.from_data, data.get("conversation", ()))] or (),
        )


def _check_items(option: str, items: object, kind: type, hint: str) -> None:
    wrong: list[object] = [items]
    if isinstance(items, Collection) and not isinstance(items, str | bytes):
        wrong = [item for item in items if not isinstance(item, kind)]
    if wrong:
        raise UsageError(
            f"{option} must be a list of {kind.__name__} objects, but got a value of type "
            f"{type(wrong[0]).__name__}. {hint}"
        )


def as_task(task: "str | Task[Any]") -> Task[Any]:
    """Return the task itself, or a task that has the string as its prompt."""
    return task if isinstance(task, Task) else Task(task)


@dataclass(frozen=True, slots=True)
class Capability:
    """Something that an agent can do. Routers and auctions match tasks against it.

    Args:
        name: The name by which a task can ask for it, with `Task(capability=...)`.
        description: What the agent does, in words that are compared with a task's prompt.
        examples: Prompts that are typical of this capability.
        tags: Labels that are compared with a task's tags.
        cost: The relative cost of using it. Of two agents that fit, the cheaper is preferred.
        required_tools: The names of the tools that the agent needs for it.

    Raises:
        UsageError: A single string was given where a collection of strings is expected.
    """

    name: str
    _: KW_ONLY
    description: str = ""
    examples: Sequence[str] = ()
    tags: Iterable[str] = ()
    cost: float = 0.0
    required_tools: Iterable[str] = ()

    def __post_init__(self) -> None:
        for option in ("examples", "tags", "required_tools"):
            object.__setattr__(self, option, string_tuple(getattr(self, option), option))
