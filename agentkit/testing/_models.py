"""Models that need no provider."""

import dataclasses
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta

from agentkit import ModelError, ModelRequest, ModelResponse, Price, Tier, ToolCall
from agentkit._values._durations import in_seconds

Reply = ModelResponse | ToolCall | str


class FunctionModel:
    """A model whose answers come from a function.

    Args:
        function: A sync or async function of the request. It returns a `ModelResponse`, a string
            for a text answer, or a `ToolCall` for an answer with that one call.
        name: The model's name in traces and errors.
        price: What its tokens cost, which a budget in dollars needs.
        tier: Its tier, for agents that choose among models.
        latency: The seconds that a call is said to take. It does not delay the answer.
        context_window: The size of its context window, in tokens.
    """

    provider = "agentkit.testing"
    """The provider's name in traces."""

    def __init__(
        self,
        function: Callable[[ModelRequest], Reply | Awaitable[Reply]],
        *,
        name: str = "function",
        price: Price | None = None,
        tier: Tier | None = None,
        latency: float | timedelta | None = None,
        context_window: int | None = None,
    ) -> None:
        self._function = function
        self.name = name
        self.price = price
        self.tier = tier
        self.latency = in_seconds(latency)
        self.context_window = context_window

    async def complete(self, request: ModelRequest, /) -> ModelResponse:
        """Answer a request.

        Args:
            request: The request, which is passed to the function.

        Returns:
            The function's reply, as a `ModelResponse`.
        """
        reply = self._function(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, str):
            return ModelResponse(reply)
        return ModelResponse(tool_calls=[reply]) if isinstance(reply, ToolCall) else reply

    async def stream(
        self, request: ModelRequest, on_text: Callable[[str], None], /
    ) -> ModelResponse:
        """Answer a request, and deliver its text one word at a time.

        Args:
            request: The request, which is passed to the function.
            on_text: Is called with each word and the space after it.

        Returns:
            The whole answer.
        """
        response = await self.complete(request)
        for word in re.findall(r"\S+\s*|\s+", response.text or ""):
            on_text(word)
        return response


class ScriptedModel(FunctionModel):
    """A model that gives a fixed list of replies in order, and then raises `ModelError`.

    Args:
        replies: Each is a `ModelResponse`, a string, a `ToolCall`, or an exception to raise.
        name: The model's name in traces and errors.
        price: What its tokens cost, which a budget in dollars needs.
        tier: Its tier, for agents that choose among models.
        context_window: The size of its context window, in tokens.

    Attributes:
        requests: The requests that it has received, in order.
    """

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
            self._next_reply, name=name, price=price, tier=tier, context_window=context_window
        )
        self._replies = iter([replies] if isinstance(replies, str) else replies)
        self.requests: list[ModelRequest] = []

    def _next_reply(self, request: ModelRequest) -> Reply:
        self.requests.append(dataclasses.replace(request, messages=list(request.messages)))
        reply = next(self._replies, None)
        if reply is None:
            raise ModelError(
                f"The script has no reply for request {len(self.requests)}. Add one to the "
                "ScriptedModel's list."
            )
        if isinstance(reply, Exception):
            raise reply
        return reply
