"""Users' own links in the chain."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from agentkit._ports._model import Model, ModelChoice
from agentkit._tools._tool import Tool
from agentkit._values._chat import ModelRequest

if TYPE_CHECKING:
    from agentkit._runs._context import Context


@dataclass(slots=True, kw_only=True)
class Call:
    """A call that the guards have allowed. If middleware changes it, they check it again."""

    kind: Literal["tool", "model"]
    name: str
    ctx: "Context[Any]"
    tool: Tool | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    model: Model | None = None
    request: ModelRequest | None = None


Proceed = Callable[[Call], Awaitable[Any]]
Middleware = Callable[[Call, Proceed], Awaitable[Any]]
"""`async def middleware(call, proceed)` returns `await proceed(call)`, or something else."""

AMBIENT: list[tuple[Middleware, ModelChoice | None]] = []


@contextmanager
def intercept(middleware: Middleware, *, model: ModelChoice | None = None) -> Iterator[None]:
    """Give every run that this process begins meanwhile this middleware, and this `model=`."""
    entry = middleware, model
    AMBIENT.append(entry)
    try:
        yield
    finally:
        AMBIENT.remove(entry)


def through(middleware: Sequence[Middleware], last: Proceed) -> Proceed:
    for link in reversed(middleware):
        last = partial(_step, link, last)
    return last


def _step(link: Middleware, proceed: Proceed, call: Call) -> Awaitable[Any]:
    return link(call, proceed)
