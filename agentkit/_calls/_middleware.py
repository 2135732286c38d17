"""Middleware: the user's own code around every tool call and model call."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from agentkit._ports._model import Model
from agentkit._runs._failures import as_failure
from agentkit._tools._tool import Tool
from agentkit._values._chat import ModelRequest
from agentkit._values._errors import AgentkitError, PolicyDenied

if TYPE_CHECKING:
    from agentkit._agents._context import Context


@dataclass(slots=True, kw_only=True)
class Call:
    """A call that the guards have allowed. If middleware changes it, they check it again.

    Attributes:
        kind: Whether this is a call to a tool or to a model.
        name: The name of the tool or the model.
        ctx: The context of the agent that makes the call.
        tool: The tool, or None for a model call.
        arguments: The arguments of a tool call.
        model: The model, or None for a tool call.
        request: The request of a model call, or None for a tool call.
    """

    kind: Literal["tool", "model"]
    name: str
    ctx: "Context[Any]"
    tool: Tool | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    model: Model | None = None
    request: ModelRequest | None = None


Proceed = Callable[[Call], Awaitable[Any]]
"""Passes a call on to the next middleware, and returns the tool's output or a `ModelResponse`."""
Middleware = Callable[[Call, Proceed], Awaitable[Any]]
"""`async def middleware(call, proceed)` returns `await proceed(call)`, or an answer of its own."""


async def run_middleware(stack: Sequence[Middleware], call: Call, innermost: Proceed) -> Any:
    """Pass a call through the middleware, outermost first, and then to `innermost`.

    Raises:
        PolicyDenied: The middleware raised an error that is not one of agentkit's.
    """
    proceed = innermost
    for middleware in reversed(stack):
        proceed = partial(_call_middleware, middleware, proceed)
    target = repr(call.name) if call.kind == "tool" else "a model call"
    try:
        return await proceed(call)
    except BaseException as raised:
        if isinstance(raised, AgentkitError) or as_failure(raised) is None:
            raise
        raise PolicyDenied(f"Middleware raised {type(raised).__name__} on {target}.") from raised


def _call_middleware(middleware: Middleware, proceed: Proceed, call: Call) -> Awaitable[Any]:
    return middleware(call, proceed)
