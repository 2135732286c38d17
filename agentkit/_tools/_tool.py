"""Tools: functions that an agent may call, with what the guards need to know of them."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack, overload

from agentkit._tools._signature import Parameters, TypedParameters, annotated, read_docstring
from agentkit._tools._threads import run_in_thread
from agentkit._values._chat import ToolSpec
from agentkit._values._codec import TypeCodec, return_codec
from agentkit._values._errors import UsageError
from agentkit._values._json import to_data

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
Approval = bool | Callable[[dict[str, Any], Any], bool | Awaitable[bool]]


class ToolOptions(TypedDict, total=False):
    approval: Approval
    """Ask a person first: always, or when this function of the arguments and context says so."""
    idempotent: bool
    """Running it twice is as good as once, so it is run again after a crash."""
    untrusted: bool
    """Its output comes from outside, and lowers the run's trust."""
    sensitive: bool
    """It needs approval in an untrusted run."""
    timeout: float | None
    metadata: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ToolFunction:
    """The user's function behind a tool, with what the kernel needs in order to call it."""

    handler: Callable[..., Any]
    parameters: Parameters
    bind: Callable[[dict[str, Any], Any], Callable[[], Any]]
    """Takes validated arguments and the context, and returns a function that makes the call."""
    is_async: bool
    return_codec: TypeCodec | None

    @classmethod
    def create(
        cls,
        handler: Callable[..., Any],
        parameters: Parameters,
        bind: Callable[[dict[str, Any], Any], Callable[[], Any]],
    ) -> "ToolFunction":
        """Read from `handler` whether it is async, and what type it returns."""
        target = annotated(handler)
        return cls(
            handler, parameters, bind, inspect.iscoroutinefunction(target), return_codec(target)
        )

    def dump_output(self, output: object) -> Any:
        """Convert what the function returned to JSON data, which is what a run stores.

        Raises:
            DataError: The output has no JSON form.
        """
        return to_data(output) if self.return_codec is None else self.return_codec.dump(output)

    def load_output(self, data: object) -> Any:
        """Convert a stored output to the function's return type, or copy it if it does not fit."""
        return to_data(data) if self.return_codec is None else self.return_codec.load_or_keep(data)


class Tool:
    """A tool made from a JSON Schema and a handler. For a typed function, use `tool`.

    The handler, sync or async, takes the validated arguments as a dict, and the `Context` too
    if it has a second parameter.
    """

    approval: Approval = False
    idempotent = False
    untrusted = False
    sensitive = False
    timeout: float | None = None
    metadata: Mapping[str, Any] = {}

    def __init__(
        self,
        name: str,
        *,
        handler: Callable[..., Any],
        parameters: Mapping[str, Any] | None = None,
        description: str = "",
        **options: Unpack[ToolOptions],
    ) -> None:
        schema = parameters or {"type": "object", "properties": {}}
        takes_context = len(inspect.signature(handler).parameters) > 1

        def bind(values: dict[str, Any], ctx: Any) -> Callable[[], Any]:
            return partial(handler, values, ctx) if takes_context else partial(handler, values)

        self._function = ToolFunction.create(handler, Parameters.checked(name, schema), bind)
        self._describe(name, description, options)

    def _describe(self, name: str, description: str, options: ToolOptions) -> None:
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot name a tool: providers take 1 to 64 letters, digits, _ and -. "
                "Pass name=."
            )
        if unknown := options.keys() - ToolOptions.__optional_keys__:
            raise UsageError(f"Tool {name!r} has no option {min(unknown)!r}.")
        vars(self).update(options)
        self.name = name
        self.description = description
        self.parameters: Mapping[str, Any] = self._function.parameters.schema
        self.spec = ToolSpec(name, description, self.parameters)
        """The tool as a model sees it."""

    def replace(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """A copy with another name, description or options."""
        other = copy.copy(self)
        other._describe(name or self.name, description or self.description, options)
        return other

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, outside any run and its guards."""
        return self._function.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    async def invoke(self, arguments: Mapping[str, Any], ctx: Any) -> Any:
        """Validate and run, with no guard or record. It is for a tool that wraps this one."""
        function = self._function
        values = function.parameters.validate(function.parameters.decode_strings(dict(arguments)))
        call = function.bind(values, ctx)
        return await (call() if function.is_async else run_in_thread(f"tool {self.name!r}", call))


def function_of(tool: Tool) -> ToolFunction:
    """Return the function behind a tool. It is for the kernel, so it is not a public attribute."""
    return tool._function


class _FunctionTool(Tool):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        description: str | None,
        options: ToolOptions,
    ) -> None:
        if not callable(function):
            raise UsageError(f"A tool is a function or a Tool, not {function!r}.")
        named = getattr(function, "func", function)
        name = name or str(getattr(named, "__name__", type(named).__name__))
        summary, notes = read_docstring(function)
        parameters = TypedParameters(name, function, notes)

        def bind(values: dict[str, Any], ctx: Any) -> Callable[[], Any]:
            if parameters.context_name is not None:
                values = {**values, parameters.context_name: ctx}
            return partial(function, **values)

        self._function = ToolFunction.create(function, parameters, bind)
        self._describe(name, description or summary, options)


@overload
def tool(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool of a typed function. A `Context` parameter is injected, not shown to a model.

    A sync function runs in a thread.
    """
    if function is None:
        return partial(tool, name=name, description=description, **options)
    if isinstance(function, Tool):
        return function.replace(name=name, description=description, **options)
    return _FunctionTool(function, name, description, options)
