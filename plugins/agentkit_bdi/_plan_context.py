"""The context that a plan is given."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

from agentkit import BaseAgent, Context, Tool
from agentkit.plugin import has_default_timeout
from agentkit_bdi._execution import Execution


class PlanContext(Context[Any]):
    """Wraps a plan's context, so that its calls follow the rules of goals.

    - A call waits while the goal is suspended or pre-empted.
    - A call that has a time limit of its own is not cut off by the agent's default timeout.
    - While the plan sleeps or waits for a signal, another goal can have its place.
    - After a person has answered a question, the plan's condition is checked again.

    Whatever is not overridden here works on the wrapped context's state, through `__getattr__`.
    """

    __slots__ = ("_execution", "_wrapped")

    def __init__(self, wrapped: Context[Any], execution: Execution) -> None:
        self._wrapped = wrapped
        self._execution = execution

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    async def call_tool(self, tool: str | Tool, *args: Any, **options: Any) -> Any:
        found = self.agent.tools.get(tool) if isinstance(tool, str) else tool
        call = partial(self._wrapped.call_tool, tool, *args, **options)
        return await self._in_turn(call, getattr(found, "timeout", None))

    async def call_model(self, *args: Any, **options: Any) -> Any:
        return await self._in_turn(partial(self._wrapped.call_model, *args, **options))

    async def delegate(self, agent: Any, *args: Any, **options: Any) -> Any:
        call = partial(self._wrapped.delegate, agent, *args, **options)
        return await self._in_turn(call, options.get("timeout", _given_timeout(agent)))

    async def hand_off(self, agent: Any, *args: Any, **options: Any) -> Any:
        call = partial(self._wrapped.hand_off, agent, *args, **options)
        return await self._in_turn(call, options.get("timeout", _given_timeout(agent)))

    async def step(self, *args: Any, **options: Any) -> Any:
        return await self._in_turn(partial(self._wrapped.step, *args, **options))

    async def send(self, *args: Any, **options: Any) -> Any:
        return await self._in_turn(partial(self._wrapped.send, *args, **options))

    async def publish(self, *args: Any, **options: Any) -> Any:
        return await self._in_turn(partial(self._wrapped.publish, *args, **options))

    async def request(self, *args: Any, **options: Any) -> Any:
        return await self._in_turn(partial(self._wrapped.request, *args, **options))

    async def ask(self, *args: Any, **options: Any) -> Any:
        decision = await self._in_turn(partial(self._wrapped.ask, *args, **options))
        if decision and self._execution.condition is not None:
            await self._execution.condition.check_answer(self._wrapped)
        return decision

    async def sleep(self, *args: Any, **options: Any) -> None:
        async with self._execution.run.resting(self._wrapped):
            await self._wrapped.sleep(*args, **options)

    async def wait_for_signal(self, *args: Any, **options: Any) -> Any:
        async with self._execution.run.resting(self._wrapped):
            return await self._wrapped.wait_for_signal(*args, **options)

    async def gather(self, *branches: Callable[[Any], Awaitable[Any]], **options: Any) -> Any:
        def wrap(branch: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
            return lambda ctx: branch(PlanContext(ctx, self._execution))

        return await self._wrapped.gather(*map(wrap, branches), **options)

    def scope(self, *args: Any, **options: Any) -> Context[Any]:
        return PlanContext(self._wrapped.scope(*args, **options), self._execution)

    async def _in_turn(
        self, call: Callable[[], Awaitable[Any]], timeout: float | timedelta | None = None
    ) -> Any:
        run = self._execution.run
        if not run.slot.may_act:
            await run.wait_for_turn(self._wrapped)
        with run.limit.outranked_by(timeout):
            return await call()


def _given_timeout(agent: object) -> float | None:
    """Return an agent's timeout, unless that is only the default."""
    return (
        agent.timeout if isinstance(agent, BaseAgent) and not has_default_timeout(agent) else None
    )
