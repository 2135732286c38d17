"""What an agent is asked to do, and what agents say they can do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from agentkit._values._chat import Image
from agentkit._values._codec import codec_for
from agentkit._values._errors import InvalidOutput, UsageError
from agentkit._values._json import stable_data, to_data
from agentkit._values._schema import check_schema, schema_errors

T = TypeVar("T", default=Any)


def string_tuple(value: Iterable[str], option: str) -> tuple[str, ...]:
    """A collection of strings. A bare string would silently be read as its letters."""
    if isinstance(value, str):
        raise UsageError(f"{option} takes a collection of strings. Write [{value!r}].")
    return tuple(sorted(value) if isinstance(value, set | frozenset) else value)


@dataclass(slots=True)
class Task(Generic[T]):
    """A request to an agent. `data` is copied, as JSON data, when the task is made."""

    prompt: str
    _: KW_ONLY
    data: Mapping[str, Any] = field(default_factory=dict)
    tags: Iterable[str] = ()
    capability: str | None = None
    images: Sequence[Image] = ()
    output_schema: Mapping[str, Any] | None = None
    output_type: type[T] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):
            raise UsageError(f"A task's prompt is a string, not a {type(self.prompt).__name__}.")
        if not (self.prompt.strip() or self.data or self.capability or self.images):
            raise UsageError("The task is empty. Give it a prompt, data or a capability.")
        to_data(self.prompt)
        self.data = stable_data(self.data, sort_numbers=False) if self.data else {}
        if type(self.data) is not dict:
            raise UsageError(f"A task's data is a mapping, not a {type(self.data).__name__}.")
        self.tags = string_tuple(self.tags, "tags") if self.tags else ()
        if self.output_schema is not None:
            check_schema(self.output_schema)
        if self.output_type is not None:
            codec_for(self.output_type)

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """The JSON Schema that the output must fit: `output_schema`, or that of `output_type`."""
        if self.output_schema is None and self.output_type is not None:
            return codec_for(self.output_type).schema
        return self.output_schema

    def parse(self, output: object) -> T:
        """`output` as the type that was asked for. It raises `InvalidOutput` if it does not fit."""
        shape = None if self.output_type is None else codec_for(self.output_type)
        data = to_data(output) if shape is None else shape.dump(output)
        if self.output_schema is not None and (found := schema_errors(self.output_schema, data)):
            raise InvalidOutput(f"The output does not fit its schema: {'; '.join(found)}")
        parsed: T = data if shape is None else shape.load(data)
        return parsed

    def to_data(self) -> dict[str, Any]:
        """The task as JSON data. A type cannot travel, so `output_type` becomes its schema."""
        data: dict[str, Any] = {"prompt": self.prompt}
        if self.data:
            data["data"] = to_data(self.data)
        if self.tags:
            data["tags"] = list(self.tags)
        if self.capability is not None:
            data["capability"] = self.capability
        if self.images:
            data["images"] = [image.url for image in self.images]
        if (schema := self.schema) is not None:
            data["output_schema"] = to_data(schema)
        return data

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Task[Any]":
        return Task(
            data["prompt"],
            data=data.get("data", {}),
            tags=data.get("tags", ()),
            capability=data.get("capability"),
            images=[Image(url) for url in data.get("images", ())] or (),
            output_schema=data.get("output_schema"),
        )


def as_task(task: "str | Task[Any]") -> Task[Any]:
    return task if isinstance(task, Task) else Task(task)


@dataclass(frozen=True, slots=True)
class Capability:
    """Something that an agent can do, in the words that routers and auctions match."""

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
