"""Lets an agent that passes on the work of others keep the types of their outputs."""

from collections.abc import Callable
from typing import Any

from agentkit._agents._base import BaseAgent
from agentkit._agents._context import Context, scope_of
from agentkit._tools._signature import annotated
from agentkit._tools._tool import Tool, function_of
from agentkit._values._codec import codec_for_return_type, type_hints
from agentkit._values._task import Task
from agentkit._values._type_names import describe_type


def describe_output_type(source: BaseAgent[Any] | Task[Any] | Callable[..., Any]) -> Any:
    """Describe a declared output type as JSON data, which can be stored or sent.

    Args:
        source: An agent or a task, for its `output_type`, or a function or a tool, for its
            return annotation. For an agent with no `output_type`, that of its `handle` is used.

    Returns:
        A description for `load_output` or `set_output_type`. It is None if no type is declared,
        or if JSON data has that type already.
    """
    if isinstance(source, Tool):
        source = function_of(source).handler
    if isinstance(source, BaseAgent) and source.output_type is None:
        source = type(source).handle
    if isinstance(source, BaseAgent | Task):
        kind = source.output_type
    else:
        try:
            kind = type_hints(annotated(source)).get("return")
        except (NameError, TypeError):
            return None
    return None if codec_for_return_type(kind) is None else describe_type(kind)


def set_output_type(ctx: Context[Any], description: Any) -> None:
    """Declare the type of the output that the current agent is about to return.

    The description is stored with the output, so the caller gets the same type from a replay. A
    type that the task or the agent declares takes precedence.

    Args:
        ctx: The agent's context.
        description: What `describe_output_type` returned, in any process.
    """
    scope_of(ctx).state.output_type = description
