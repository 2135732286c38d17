"""Tools: functions that an agent may call, with the options that the guards need."""

import copy
import inspect
import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from numbers import Real
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypedDict, Unpack, overload
from weakref import WeakSet

from typing_extensions import TypeVar

from agentkit._tools._data import check_no_secret
from agentkit._tools._function import ToolFunction
from agentkit._tools._signature import (
    InjectedContext,
    docstring_without_parameters,
    open_parameters,
    read_docstring,
    underlying,
)
from agentkit._tools._snapshot import description_hashed_as
from agentkit._tools._threads import run_in_thread
from agentkit._values._chat import ToolSpec
from agentkit._values._durations import check_duration
from agentkit._values._errors import UsageError, suggest
from agentkit._values._limits import RateLimit
from agentkit._values._retry import Retry

P = ParamSpec("P")
T = TypeVar("T")
ContextT = TypeVar("ContextT", bound=InjectedContext)
# One covariant parameter, and not a ParamSpec, so that a list of unlike tools is a list of tools.
FunctionT = TypeVar("FunctionT", covariant=True, default=Any)

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
Approval = bool | Callable[[dict[str, Any], Any], bool | str | Awaitable[bool | str]]


tools_with_undo: "WeakSet[Tool]" = WeakSet()
"""After a restart, this is how a run finds the tools of delegates that it does not enter again."""


class ToolOptions(TypedDict, total=False):
    """The options that `tool`, `Tool` and `Tool.replace` accept."""

    approval: Approval
    """Whether a person must approve a call. The default is False.

    It may be a sync or async function that takes the validated arguments and the `Context`, and
    returns whether this call needs approval. A string that is not empty counts as True, and is
    shown to the person as the `reason` of the pending item.
    """
    idempotent: bool
    """Whether running the tool twice has the same effect as running it once.

    If so, a call that a crash interrupted is made again. Otherwise, which is the default, a
    person is asked what happened.
    """
    untrusted: bool
    """Whether the output comes from outside, so that a call makes the run untrusted."""
    sensitive: bool
    """Whether the tool needs approval when the run is untrusted."""
    timeout: float | timedelta | None
    """How long a call may take, in seconds or as a `timedelta`. By default there is no limit.

    A call that takes longer fails with `OutcomeUnknown`, or with `ToolError` if the tool is
    idempotent. The time of a sync tool starts when it gets a thread. A thread cannot be stopped,
    so such a function keeps running after its timeout.
    """
    rate_limit: RateLimit | None
    """Limits how often the tool is called, in all processes on the runtime's store together."""
    final: bool
    """Whether the tool's output is the answer of a `LoopAgent`'s turn, which then ends."""
    external: bool
    """Whether the tool is run by somebody else, such as a browser. Its body is never called.

    A call pauses the run with a pending item of kind `external`, until `Runtime.resolve` supplies
    the output.
    """
    aliases: Sequence[str]
    """The tool's former names. Open runs that recorded or call one of them still find the tool.

    A policy's patterns apply to these names too.
    """
    retry: Retry | None
    """Says after which errors the call is tried again. By default it is tried once."""
    reconcile: Callable[[dict[str, Any], Any], Any] | None
    """Finds out what became of a call whose outcome is unknown, before a person is asked.

    It is a sync or async function of the arguments and a `Context` that has the call's
    `idempotency_key`. What it returns is the call's output. If it raises `NotExecuted`, the tool
    runs again. Any other error leaves the call in doubt.
    """
    reconcile_after: float | timedelta
    """How long an interrupted attempt may still take effect after it began. The default is 60 s.

    `NotExecuted` counts only once this time has passed, or the attempt is known to have ended.
    """
    undo: Callable[[dict[str, Any], Any, Any], Any] | None
    """Reverses a completed call when an agent or a plan with `undo_on_failure=True` fails.

    It is a sync or async function of the arguments, the output and a `Context` that has an
    `idempotency_key` of its own.
    """
    once: bool | Sequence[str]
    """The arguments for whose values the tool runs at most once in a root run and its retries.

    True means all of them. A later call gets the first one's output, and is refused with
    `PolicyDenied` if its other arguments differ.
    """
    metadata: Mapping[str, Any]
    """Data of your own, which the library does not read."""


class Tool(Generic[FunctionT]):
    """A function that an agent may call. To make one from a typed function, use `tool`.

    The constructor makes a tool from a JSON Schema and a handler. The type parameter is the type
    of the function, which `call` uses. A plain `Tool` annotation accepts every tool.

    Args:
        name: The name that a model calls it by: 1 to 64 letters, digits, `_` and `-`.
        handler: A sync or async function that takes the validated arguments as a dict. If it has
            a second parameter, that gets the `Context`.
        parameters: The JSON Schema of the arguments. By default there are none.
        description: Tells a model what the tool does.
        **options: The same options as `tool` accepts. See `agentkit.plugin.ToolOptions`.

    Attributes:
        name: The name that a model calls it by.
        description: The text that tells a model what the tool does.
        parameters: The JSON Schema of the arguments.
        spec: The name, description and schema together, as they are sent to a model.
        approval: Whether a person must approve a call, or the function that decides it.
        idempotent: Whether the tool may be run again after a crash.
        untrusted: Whether a call makes the run untrusted.
        sensitive: Whether the tool needs approval when the run is untrusted.
        timeout: How many seconds a call may take, or None if there is no limit.
        rate_limit: The limit on how often it is called, if there is one.
        final: Whether its output is the answer of the turn.
        external: Whether somebody else runs it.
        aliases: Its former names.
        retry: When a failed call is tried again.
        reconcile: The function that finds out what became of an interrupted call.
        reconcile_after: How many seconds an interrupted attempt may still take effect.
        undo: The function that reverses a call.
        once: The arguments for whose values it runs at most once, or True for all of them.
        metadata: Data of your own, which the library does not read.

    Raises:
        UsageError: The name, the schema, the handler or an option is not valid.
    """

    approval: Approval = False
    idempotent = False
    untrusted = False
    sensitive = False
    final = False
    external = False
    timeout: float | None = None
    rate_limit: RateLimit | None = None
    aliases: Sequence[str] = ()
    retry: Retry | None = None
    reconcile: Callable[[dict[str, Any], Any], Any] | None = None
    reconcile_after = 60.0
    undo: Callable[[dict[str, Any], Any, Any], Any] | None = None
    once: bool | Sequence[str] = False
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
        self._function = ToolFunction.from_schema(name, handler, schema)
        self._configure(name, description, options)

    def _configure(self, name: str, description: str, options: ToolOptions) -> None:
        if not isinstance(name, str) or not _VALID_NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot be the name of a tool, because providers accept only 1 to 64 "
                "letters, digits, _ and -. Pass another name with name=."
            )
        if unknown := sorted(options.keys() - ToolOptions.__optional_keys__):
            hint = suggest(unknown[0], ToolOptions.__optional_keys__)
            raise UsageError(f"Tool {name!r} has no option {unknown[0]!r}. {hint}")
        vars(self).update(options)
        if "timeout" in options:
            self.timeout = _timeout_in_seconds(name, options["timeout"])
        if not isinstance(self.rate_limit, RateLimit | None):
            raise UsageError(f"rate_limit= takes a RateLimit, but got {self.rate_limit!r}.")
        self.name = name
        self.description = description
        self.parameters: Mapping[str, Any] = self._function.parameters.schema
        self.spec = ToolSpec(name, description, self.parameters)
        if "reconcile_after" in options:
            self.reconcile_after = check_duration(options["reconcile_after"], "reconcile_after")
        if options:
            _check_names(self)
            _check_failure_options(self)
        if self.undo is not None:
            tools_with_undo.add(self)

    def replace(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Self:
        """Copy the tool with some changes.

        Args:
            name: The copy's name, if it should differ.
            description: The copy's description, if it should differ.
            **options: The options that should differ.

        Returns:
            A tool that runs the same function.

        Raises:
            UsageError: The name or an option is not valid.
        """
        other = copy.copy(self)
        Tool._configure(other, name or self.name, description or self.description, options)
        return other

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function directly, outside any run, with no validation, guard or record.

        Args:
            *args: The function's positional arguments.
            **kwargs: The function's keyword arguments.

        Returns:
            What the function returns. For an async function that is a coroutine, so await it.
        """
        return self._function.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    # The overloads cover async and sync functions, with and without a leading `Context`.
    @overload
    async def call(
        self: "Tool[Callable[Concatenate[ContextT, P], Awaitable[T]]]",
        ctx: ContextT,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def call(
        self: "Tool[Callable[P, Awaitable[T]]]",
        ctx: InjectedContext,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def call(
        self: "Tool[Callable[Concatenate[ContextT, P], T]]",
        ctx: ContextT,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def call(
        self: "Tool[Callable[P, T]]", ctx: InjectedContext, /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def call(self, ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the tool in a run, in a way that a type checker can check.

        `await pay.call(ctx, cents=5)` does the same as `await ctx.call_tool(pay, {"cents": 5})`.
        It passes the same guards, and has the same record in the journal.

        Args:
            ctx: The context of the calling agent or tool.
            *args: The function's arguments, without its `Context`.
            **kwargs: The function's arguments by name. A type checker can leave out a `Context`
                parameter only if it comes first. Otherwise pass that one too, as `ctx=ctx`.

        Returns:
            The tool's output, as the type that the function declares.

        Raises:
            UsageError: `ctx` is not a `Context`.
            InvalidArguments: The arguments do not fit the function.
            AgentkitError: A guard refused the call or the tool failed, as in `Context.call_tool`.
        """
        if not hasattr(ctx, "call_tool"):
            raise UsageError(
                f"The first argument of {self.name}.call() must be the run's Context, but got a "
                f"value of type {type(ctx).__name__}. Write `await {self.name}.call(ctx, ...)`."
            )
        return await ctx.call_tool(self, self._function.parameters.name_arguments(args, kwargs))

    async def invoke(self, arguments: Mapping[str, Any], ctx: Any) -> Any:
        """Validate the arguments and run the function, with no guard and no record.

        This is for a tool that wraps this one, since the wrapper's own call has both.

        Args:
            arguments: The arguments by name.
            ctx: The `Context` to give the function, if it takes one.

        Returns:
            What the function returns.

        Raises:
            InvalidArguments: The arguments do not fit the tool's parameters.
            DataError: The arguments hold a secret, or are not JSON data.
        """
        function = self._function
        check_no_secret(arguments := dict(arguments))
        values = function.parameters.validate(function.parameters.decode_strings(arguments))
        call = function.bind(values, ctx)
        return await (call() if function.is_async else run_in_thread(f"tool {self.name!r}", call))


class FunctionTool(Tool[FunctionT]):
    """A tool whose `ToolFunction` is already made. It is what `tool` returns."""

    def __init__(
        self, function: ToolFunction, name: str, description: str, options: ToolOptions
    ) -> None:
        self._function = function
        self._configure(name, description, options)


def external_tool(spec: Mapping[str, Any]) -> Tool:
    """Make a tool that a run's caller runs, from a `ToolSpec` as JSON data."""
    if not isinstance(spec, Mapping) or spec.keys() != {"name", "description", "parameters"}:
        raise UsageError(f"external_tools must be ToolSpec objects, but one is {spec!r:.80}.")
    return Tool(**spec, handler=_no_body, external=True, untrusted=True)


def _no_body(arguments: object) -> None:
    raise UsageError("An external tool has no function to call.")


def function_of(tool: Tool) -> ToolFunction:
    """Return the function behind a tool."""
    return tool._function  # noqa: SLF001 - The kernel needs it, but it is not public API.


def copy_with_function(tool: Tool, function: ToolFunction) -> Tool:
    """Return a copy of a tool, of the same class, that calls another function."""
    other = copy.copy(tool)
    other._function = function  # noqa: SLF001 - The copy is not complete until this is set.
    return other


def _check_names(tool: Tool) -> None:
    """Check the options that are lists of names."""
    once = () if isinstance(tool.once, bool) else tool.once
    for option, names in (("aliases", tool.aliases), ("once", once)):
        if not (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)):
            raise UsageError(
                f"{option}= of tool {tool.name!r} takes a list of names, but got {names!r:.60}."
            )
    if tool.name in tool.aliases:
        raise UsageError(f"Tool {tool.name!r} has its own name among its aliases. Remove it.")
    known = tool.parameters.get("properties", {})
    if unknown := [name for name in once if name not in known]:
        raise UsageError(
            f"once= names {unknown[0]!r}, but tool {tool.name!r} has no such parameter. "
            f"{suggest(unknown[0], known)}"
        )


def _check_failure_options(tool: Tool) -> None:
    if not isinstance(tool.retry, Retry | None):
        raise UsageError(f"retry= takes a Retry(attempts=..., on=...), but got {tool.retry!r:.60}.")
    if tool.retry is not None and tool.retry.on is None and not tool.idempotent:
        raise UsageError(
            f"Tool {tool.name!r} is not idempotent, so another attempt could repeat its effect. "
            "Name the errors after which that is safe, as in Retry(on=ConnectionError)."
        )
    for option, function, parameters in (
        ("reconcile", tool.reconcile, ("arguments", "ctx")),
        ("undo", tool.undo, ("arguments", "output", "ctx")),
    ):
        try:
            if function is not None:
                inspect.Signature(open_parameters(function)).bind(*parameters)
        except (TypeError, ValueError):
            raise UsageError(
                f"{option}= of tool {tool.name!r} must be a function of "
                f"({', '.join(parameters)}), but got {function!r:.80}."
            ) from None
    if tool.external and (tool.retry or tool.reconcile or tool.undo or tool.once):
        raise UsageError(
            f"Tool {tool.name!r} is external, so it takes no retry, reconcile, undo or once."
        )


def _timeout_in_seconds(name: str, timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if isinstance(timeout, Real) and not math.isnan(timeout):
        return float(timeout)
    raise UsageError(
        f"The timeout of tool {name!r} must be a number of seconds, a timedelta or None, but got "
        f"{timeout!r}."
    )


class _ToolDecorator(Protocol):
    @overload
    def __call__(self, function: Tool[T], /) -> Tool[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, T], /) -> Tool[Callable[P, T]]: ...


@overload
def tool(  # type: ignore[overload-overlap]
    function: Tool[T],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool[T]: ...
@overload
def tool(
    function: Callable[P, T],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool[Callable[P, T]]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> _ToolDecorator: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool from a typed function. Use it as `@tool`, `@tool(...)` or `tool(function)`.

    The schema comes from the signature, and the descriptions from the docstring. A model does not
    see a parameter of type `Context`, which gets the run's context, or one that
    `functools.partial` has bound. A sync function runs in a thread.

    To tell a model why a call failed, raise `ToolError`. Any other exception becomes
    `ToolCrashed`: a model is told only its type, and the traceback is logged.

    Args:
        function: A sync or async function, or a `Tool` to copy with other options.
        name: The name that a model calls it by. The default is the function's name.
        description: Tells a model what the tool does. The default is the docstring.
        **options: Such as `approval`, `idempotent` and `timeout`.
            `agentkit.plugin.ToolOptions` describes them all.

    Returns:
        The tool, or a decorator that makes one if `function` is left out.

    Raises:
        UsageError: The name or an option is not valid, or the function cannot be a tool. That is
            so if it is a generator, or has `*args`, `**kwargs`, a positional-only parameter, or a
            parameter whose type cannot be read from JSON.
    """
    if function is None:
        return partial(tool, name=name, description=description, **options)
    if isinstance(function, Tool):
        return function.replace(name=name, description=description, **options)
    if not callable(function):
        advice = "To name a tool, write @tool(name=...)."
        if hasattr(function, "as_tool"):
            advice = "To use an agent as a tool, pass agent.as_tool()."
        raise UsageError(f"A tool must be a function or a Tool, but got {function!r}. {advice}")
    named = underlying(function)
    name = name or str(getattr(named, "__name__", type(named).__name__))
    description = description or description_hashed_as(
        docstring_without_parameters(function), read_docstring(function)[0]
    )
    return FunctionTool(ToolFunction.from_signature(name, function), name, description, options)
