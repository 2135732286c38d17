"""Stand-ins that reach every agent of a run, however deeply it is nested."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from agentkit import Call, Model, Proceed, Tool, UsageError, tool
from agentkit._calls._middleware import intercept
from agentkit.testing._models import FunctionModel


def override(
    *, model: Model | None = None, tools: Mapping[str, Tool | Callable[..., Any]] | None = None
) -> AbstractContextManager[None]:
    """`with override(model=..., tools={"pay": fake})`, for runs that begin inside the block.

    A replaced tool keeps its guards: policy, approval and trust are those of the real one.
    """
    fakes = {name: tool(fake, name=name) for name, fake in (tools or {}).items()}

    async def swap(call: Call, proceed: Proceed) -> Any:
        if call.kind == "model":
            call.model = model or call.model
        elif (real := call.tool) is not None and call.name in fakes:
            call.tool = fakes[call.name].replace(
                idempotent=real.idempotent, untrusted=real.untrusted
            )
        return await proceed(call)

    return intercept(swap, model=model)


def refuse_real_models() -> AbstractContextManager[None]:
    """Inside the block, a call to any model but a `FunctionModel` or `ScriptedModel` fails."""

    async def refuse(call: Call, proceed: Proceed) -> Any:
        if call.kind == "model" and not isinstance(call.model, FunctionModel):
            raise UsageError(
                f"Real model calls are refused here. Override the model {call.name!r}."
            )
        return await proceed(call)

    return intercept(refuse)
