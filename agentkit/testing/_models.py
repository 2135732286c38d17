"""Models that need no provider."""

import dataclasses
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable

from agentkit import ModelError, ModelRequest, ModelResponse, Price, Tier, ToolCall

Reply = ModelResponse | ToolCall | str


class FunctionModel:
    """A model whose answers come from a function of the request, sync or async.

    A string stands for a text answer, and a `ToolCall` for an answer with that one call.
    """

    provider = "agentkit.testing"

    def __init__(
        self,
        function: Callable[[ModelRequest], Reply | Awaitable[Reply]],
        *,
        name: str = "function",
        price: Price | None = None,
        tier: Tier | None = None,
        latency: float | None = None,
        context_window: int | None = None,
    ) -> None:
        self._function = function
        self.name = name
        self.price = price
        self.tier = tier
        self.latency = latency
        self.context_window = context_window

    async def complete(self, request: ModelRequest, /) -> ModelResponse:
        reply = self._function(request)
        if type(reply) is not ModelResponse and inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, str):
            return ModelResponse(reply)
        return ModelResponse(tool_calls=[reply]) if isinstance(reply, ToolCall) else reply

    async def stream(
        self, request: ModelRequest, on_text: Callable[[str], None], /
    ) -> ModelResponse:
        """The answer, a word at a time."""
        response = await self.complete(request)
        for word in re.findall(r"\S+\s*|\s+", response.text or ""):
            on_text(word)
        return response


class ScriptedModel(FunctionModel):
    """A model that gives its replies in order, and raises any that is an exception."""

    def __init__(
        self,
        replies: Iterable[Reply | Exception],
        *,
        name: str = "scripted",
        price: Price | None = None,
        tier: Tier | None = None,
        context_window: int | None = None,
    ) -> None:
        super().__init__(
            self._next, name=name, price=price, tier=tier, context_window=context_window
        )
        self._replies = iter([replies] if isinstance(replies, str) else replies)
        self.requests: list[ModelRequest] = []
        """What it has been sent."""

    def _next(self, request: ModelRequest) -> Reply:
        self.requests.append(dataclasses.replace(request, messages=list(request.messages)))
        reply = next(self._replies, None)
        if reply is None:
            raise ModelError(f"The script has no reply for request {len(self.requests)}.")
        if isinstance(reply, Exception):
            raise reply
        return reply
