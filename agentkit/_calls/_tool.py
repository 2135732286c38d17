"""Tools: functions that an agent may call, with what the guards need to know of them."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack, overload

import anyio

from agentkit._calls._signature import Parameters, TypedParameters, annotated, read_docstring
from agentkit._values._chat import ToolSpec
from agentkit._values._codec import TypeCodec, return_codec
from agentkit._values._errors import UsageError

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
    _returns: TypeCodec | None = None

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
        self._takes_context = len(inspect.signature(handler).parameters) > 1
        self._define(name, description, handler, Parameters.checked(name, schema), options)

    def _define(
        self,
        name: str,
        description: str,
        handler: Callable[..., Any],
        parameters: Parameters,
        options: ToolOptions,
    ) -> None:
        self._handler = handler
        self._parameters = parameters
        self._is_async = inspect.iscoroutinefunction(annotated(handler))
        self._returns = return_codec(annotated(handler))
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
        self.parameters: Mapping[str, Any] = self._parameters.schema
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
        return self._handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    async def invoke(self, arguments: Mapping[str, Any], ctx: Any) -> Any:
        """Validate and run, with no guard or record. It is for a tool that wraps this one."""
        parameters = self._parameters
        return await self._run(parameters.validate(parameters.unquoted(dict(arguments))), ctx)

    def _run(self, values: dict[str, Any], ctx: Any) -> Awaitable[Any]:
        call = self._bind(values, ctx)
        return call() if self._is_async else in_thread(call)

    def _bind(self, values: dict[str, Any], ctx: Any) -> Callable[[], Any]:
        return partial(self._handler, values, *([ctx] if self._takes_context else []))


async def in_thread(call: Callable[[], Any]) -> Any:
    """Call a sync function, which may be a lambda that returns something to await."""
    (output,) = await anyio.to_thread.run_sync(lambda: (call(),), abandon_on_cancel=True)
    return await output if inspect.isawaitable(output) else output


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
        self._context_name = parameters.context_name
        self._define(name, description or summary, function, parameters, options)

    def _bind(self, values: dict[str, Any], ctx: Any) -> Callable[[], Any]:
        if self._context_name is not None:
            values = {**values, self._context_name: ctx}
        return partial(self._handler, **values)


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
