"""The user's function behind a tool, with what the kernel needs in order to call it."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from agentkit._tools._data import dump_tool_output, load_tool_output
from agentkit._tools._parameters import Parameters, TypedParameters
from agentkit._tools._signature import annotated, annotation_of, open_parameters
from agentkit._values._codec import TypeCodec, codec_for_return_type
from agentkit._values._errors import UsageError
from agentkit._values._schema import check_schema

Bind = Callable[[dict[str, Any], Any], Callable[[], Any]]


class ToolFunction:
    """A function, its parameters, and the way to call it.

    Args:
        handler: The user's function.
        parameters: Describes and validates the arguments.
        bind: Takes validated arguments and the context, and returns a function that makes the call.

    Attributes:
        is_async: Whether the function runs on the event loop, and not in a thread.
        return_codec: The codec of the declared return type, or None if JSON data has that type.

    Raises:
        UsageError: The function is a generator.
    """

    def __init__(self, handler: Callable[..., Any], parameters: Parameters, bind: Bind) -> None:
        target = annotated(handler)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise UsageError(
                f"Cannot make a tool of {parameters.tool!r}: it is a generator, but a tool has "
                "one output. Collect the items in a list and return that, instead of using yield."
            )
        self.handler = handler
        self.parameters = parameters
        self.bind = bind
        self.is_async = inspect.iscoroutinefunction(target)
        self.return_codec = _return_codec(handler)

    @classmethod
    def from_signature(cls, name: str, function: Callable[..., Any]) -> Self:
        """Wrap a function that takes each argument as a typed parameter.

        Raises:
            UsageError: The function cannot be a tool.
        """
        parameters = TypedParameters(name, function)

        def bind(values: dict[str, Any], ctx: Any) -> Callable[[], Any]:
            if parameters.context_names:
                values = values | dict.fromkeys(parameters.context_names, ctx)
            return partial(function, **values)

        return cls(function, parameters, bind)

    @classmethod
    def from_schema(cls, name: str, handler: Callable[..., Any], schema: Mapping[str, Any]) -> Self:
        """Wrap a handler that takes the arguments as one dict, and perhaps the context.

        Raises:
            UsageError: The schema is not valid, or the handler has other parameters.
        """
        check_schema(schema)
        takes_context = _takes_context(name, handler)

        def bind(values: dict[str, Any], ctx: Any) -> Callable[[], Any]:
            return partial(handler, values, ctx) if takes_context else partial(handler, values)

        return cls(handler, Parameters(name, schema), bind)

    def with_handler(self, handler: Callable[..., Any]) -> Self:
        """Wrap another function that is called in the same way."""
        if isinstance(self.parameters, TypedParameters):
            return self.from_signature(self.parameters.tool, handler)
        return self.from_schema(self.parameters.tool, handler, self.parameters.schema)

    def dump_output(self, output: object) -> Any:
        """Convert what the function returned to JSON data, which is what a run stores.

        Raises:
            DataError: The output holds a secret, or a value that has no JSON form.
        """
        return dump_tool_output(output, self.return_codec)

    def load_output(self, data: object) -> Any:
        """Convert a stored output to the function's return type, or copy it if it does not fit."""
        return load_tool_output(data, self.return_codec)


def _return_codec(handler: Callable[..., Any]) -> TypeCodec | None:
    try:
        return codec_for_return_type(annotation_of(handler, "return"))
    except (NameError, TypeError, AttributeError, SyntaxError):
        return None  # The tool works without its return type, and its output stays JSON data.


def _takes_context(name: str, handler: Callable[..., Any]) -> bool:
    """Return whether a handler has a second parameter, and check that it can be called at all."""
    try:
        signature = inspect.Signature(open_parameters(handler))
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        takes_context = len(kinds) > 1 and kinds[1] < inspect.Parameter.KEYWORD_ONLY
        takes_context |= len(kinds) > 1 and kinds[0] is inspect.Parameter.VAR_POSITIONAL
        signature.bind(*(["arguments", "ctx"] if takes_context else ["arguments"]))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The handler of tool {name!r} must be a function of (arguments) or (arguments, ctx), "
            f"but got {handler!r}. For a function with a parameter for each argument, use tool()."
        ) from error
    return takes_context
