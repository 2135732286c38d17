"""The type of an agent's output, and its conversion to and from the JSON data that is stored."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from agentkit._runs._agent import Agent
from agentkit._values._codec import TypeCodec, codec_for, return_codec
from agentkit._values._errors import DataError, InvalidOutput
from agentkit._values._json import to_data
from agentkit._values._task import Task
from agentkit._values._type_names import described_codec

_cached_return_codec: Callable[[Any], TypeCodec | None] = lru_cache(maxsize=1024)(return_codec)


def output_as_data(agent: Agent, task: Task[Any], output: object, described: Any) -> Any:
    """Return an output as JSON data, or raise `InvalidOutput`."""
    codec = _output_codec(agent, task, described)
    try:
        return to_data(output) if codec is None else codec.dump(output)
    except DataError as error:
        raise InvalidOutput(f"The output of agent {agent.name!r} is lost. {error}") from None


def typed_output(agent: Agent, task: Task[Any], data: object, described: Any = None) -> Any:
    """Return a stored output as its declared type, or as a copy if it has none."""
    codec = _output_codec(agent, task, described)
    return to_data(data) if codec is None else codec.load_or_keep(data)


def _output_codec(agent: Agent, task: Task[Any], described: Any) -> TypeCodec | None:
    """Return the output's codec. Try the task, the agent, `handle`, and then `described`."""
    if task.output_type is not None:
        return codec_for(task.output_type)
    if task.output_schema is not None:
        return None
    if agent.output_type is not None:
        return codec_for(agent.output_type)
    return _cached_return_codec(type(agent).handle) or described_codec(described)
