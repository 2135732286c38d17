"""Replaces the models and tools of every agent in a run, however deeply it is nested."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from agentkit import Call, Model, Proceed, Tool, UsageError, tool
from agentkit._runs._interceptors import intercept
from agentkit._tools._function import ToolFunction
from agentkit._tools._parameters import TypedParameters
from agentkit._tools._signature import annotation_of, bound_keywords, is_context, open_parameters
from agentkit._tools._tool import FunctionTool, ToolOptions, function_of
from agentkit._values._errors import suggest
from agentkit.testing._models import FunctionModel
from agentkit.testing._recorded import RecordedModel


def override(
    *, model: Model | None = None, tools: Mapping[str, Tool | Callable[..., Any]] | None = None
) -> AbstractContextManager[None]:
    """Replace models and tools in every run that this process begins inside a `with` block.

    A replaced tool keeps the validation, policy, approval, trust, `retry` and `once` of the real
    one. It has an `undo`, a `reconcile` or a timeout only if the fake is a `Tool` that has its own.
    When the block ends, a warning names each key of `tools` that matched no tool.

    Args:
        model: The model to use in place of every other.
        tools: A fake for each tool to replace, by the tool's name. A fake gets the values that
            the real function would get. It may leave out a parameter that the call does not use.

    Returns:
        The context manager.

    Raises:
        UsageError: A fake is not callable.
    """
    fakes = dict(tools or {})
    for name, fake in fakes.items():
        if not callable(fake):
            raise UsageError(
                f"The fake for tool {name!r} must be a function or a Tool, but got {fake!r}."
            )
    return _overriding(model, fakes)


@contextmanager
def _overriding(model: Model | None, fakes: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    known_tools: set[str] = set()

    async def swap(call: Call, proceed: Proceed) -> Any:
        known_tools.update(call.ctx.agent.tools.names())
        if call.kind == "model":
            known_tools.update(spec.name for spec in (call.request.tools if call.request else ()))
            call.model = model or call.model
        elif call.tool is not None:
            known_tools.add(call.name)
            if call.name in fakes:
                call.tool = _fake_tool(call.tool, fakes[call.name], call.arguments)
        return await proceed(call)

    try:
        with intercept(swap, model=model):
            yield
    finally:
        for name in sorted(fakes.keys() - known_tools):
            hint = suggest(name, known_tools) if known_tools else "No tool was offered or called."
            warnings.warn(
                f"The override for tool {name!r} was not used, because no agent that made a call "
                f"in the block has a tool of that name. {hint}",
                stacklevel=3,  # This generator, then contextlib, then the user's `with`.
            )


def _fake_tool(real: Tool, fake: Callable[..., Any], arguments: Mapping[str, Any]) -> Tool:
    """Make the tool that runs `fake` in place of one call of `real`."""
    # The real `undo` and `reconcile` are left out, because they would reach the real service.
    options = ToolOptions(
        idempotent=real.idempotent,
        untrusted=real.untrusted,
        aliases=real.aliases,
        retry=real.retry,
        once=real.once,
    )
    function = function_of(real)
    if isinstance(fake, Tool):
        if not isinstance(function_of(fake).parameters, TypedParameters):
            return fake.replace(name=real.name, **options)
        options |= ToolOptions(timeout=fake.timeout, undo=fake.undo, reconcile=fake.reconcile)
        fake = function_of(fake).handler

    parameters = open_parameters(fake)
    names = {parameter.name for parameter in parameters}
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    context_names = {name for name in names if _asks_for_context(fake, name)}
    if isinstance(function.parameters, TypedParameters):
        context_names |= names.intersection(function.parameters.context_names)
        bound = bound_keywords(function.handler)
    elif takes_any_name:
        bound = {}
    else:  # The real tool has only a schema, so the fake's annotations are the only types.
        return tool(fake, name=real.name, **options)

    def bind(values: dict[str, Any], ctx: Any) -> Callable[[], Any]:
        given = {name: value for name, value in bound.items() if name in names}
        for name, value in values.items():
            if takes_any_name or name in names or arguments.get(name) is not None:
                given[name] = value
        return partial(fake, **given, **dict.fromkeys(context_names, ctx))

    fake_function = ToolFunction(fake, function.parameters, bind)
    return FunctionTool(fake_function, real.name, real.description, options)


def _asks_for_context(fake: Callable[..., Any], name: str) -> bool:
    try:
        return is_context(annotation_of(fake, name))
    except NameError:
        return False


def refuse_real_models() -> AbstractContextManager[None]:
    """Make every call to a real model fail, in the runs that begin inside a `with` block.

    The call fails with `UsageError`. A `FunctionModel`, a `ScriptedModel` and a `recorded` model
    whose file exists are allowed. Embedders are not affected.

    Returns:
        The context manager.
    """

    async def refuse(call: Call, proceed: Proceed) -> Any:
        model = call.model
        while isinstance(model, RecordedModel) and model.is_recording:
            model = model.real_model
        if call.kind == "model" and not isinstance(model, FunctionModel):
            raise UsageError(
                f"The model {call.name!r} was called inside refuse_real_models(). Replace it with "
                "override(model=...), or record it outside the block."
            )
        return await proceed(call)

    return intercept(refuse)
