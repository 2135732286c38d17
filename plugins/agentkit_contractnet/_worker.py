"""The worker."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, Self, Unpack

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from agentkit import (
    AgentOptions,
    BaseAgent,
    BusError,
    Capability,
    Context,
    Delete,
    Message,
    Put,
    Result,
    RunTimeout,
    StoreError,
    Task,
    UsageError,
)
from agentkit.plugin import Signal, ToolLike, safe_message, to_data
from agentkit_contractnet._wire import (
    AWARD,
    PROTOCOL,
    Wire,
    call_back,
    check_functions,
    keyed,
    post,
    remember,
    task_from,
)

log = logging.getLogger("agentkit")
Step = Callable[[Task[Any], dict[str, Any]], Any]
_JOIN = 2.0  # seconds to wait for a coordinator, whose mailbox may have outlived it


class Worker(BaseAgent[Any]):
    """Has `agent` bid for, and do, the tasks of the coordinator named `net`.

    `bid(task)`, sync or async, gives a number, of which the lowest wins, or None to refuse.
    Instead of an agent, `step(task, state)` is called until it returns something other than None.
    """

    spawns = True

    def __init__(
        self,
        agent: BaseAgent[Any] | None = None,
        *,
        net: str,
        name: str | None = None,
        step: Step | None = None,
        bid: Callable[[Task[Any]], float | Awaitable[float | None] | None] | None = None,
        can_claim: Callable[[Task[Any]], object] | None = None,
        concurrency: int = 1,
        on_rejected: Callable[[str, str], object] | None = None,
        topics: Mapping[str, str] | None = None,
        prefixes: Mapping[str, str] | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        if step is not None and agent is None and name:
            agent = _Stepping(name, step)
        elif step is not None or not isinstance(agent, BaseAgent):
            raise UsageError("A worker takes an agent, or else both step= and name=.")
        if concurrency < 1:
            raise UsageError(f"concurrency is at least 1, not {concurrency!r}.")
        check_functions(step=step, bid=bid, can_claim=can_claim, on_rejected=on_rejected)
        if inspect.iscoroutinefunction(can_claim):
            raise UsageError("can_claim is sync. To refuse after a wait, return None from bid.")
        self._wire = Wire(net, topics, prefixes)
        self.agent = agent
        self.id = name or agent.name
        """What the net calls it. Its own `name`, and so its mailbox, is `NET.ID`."""
        # A subclass may give these defaults as class attributes.
        options.setdefault("timeout", getattr(self, "timeout", None))
        options.setdefault("description", getattr(self, "description", agent.description))
        super().__init__(self._wire.address(self.id), **options)
        self.topics |= {self._wire.tasks, self._wire.grants}
        self._bid, self._can_claim, self._on_rejected = bid, can_claim, on_rejected
        self._concurrency = concurrency
        self._furnish()

    def _furnish(self) -> None:
        self._claimed: dict[str, Task[Any]] = {}
        self._pondering: set[str] = set()
        self._active: list[str] = []
        self._results: dict[str, Result[Any]] = {}
        self._room = Signal()
        self._said_busy = False
        self._led = False  # by a `Coordinator`, which announces producers' tasks itself
        self._tasks: TaskGroup | None = None

    @property
    def claimed(self) -> list[str]:
        """The ids of the tasks that it has bid for, and has yet to hear about."""
        return list(self._claimed)

    @property
    def active(self) -> list[str]:
        """The ids of the tasks that it is doing."""
        return list(self._active)

    @property
    def results(self) -> Mapping[str, Result[Any]]:
        """How its last 10,000 tasks ended, by id."""
        return MappingProxyType(self._results)

    @property
    def capabilities(self) -> list[Capability]:
        """Its own, and those of its agent's that the agent has the tools for."""
        agent = self.agent
        return [*super().capabilities, *(c for c in agent.capabilities if agent.has_capability(c))]

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Result[Any]:
        award, wire = ctx.metadata.get(AWARD) or {}, self._wire
        task_id = award.get("task", ctx.run_id)
        self._claimed.pop(task_id, None)
        while len(self._active) >= self._concurrency:
            await self._room.wait()
        self._active.append(task_id)
        try:
            result = await ctx.delegate(self.agent, task)
        finally:
            self._active.remove(task_id)
            self._room.notify()
            if self._said_busy and self._tasks is not None:
                self._said_busy = False
                self._tasks.start_soon(self._say, "free")
        remember(self._results, task_id, result)
        if award.get("by_topic"):
            said = safe_message(result.error) if result.error else result.output
            kind: Any = "failure" if result.error else "inform"
            report = Message(kind, sender=self.id, content={wire.result + task_id: said})
            await ctx.publish(wire.results, report)
        return result

    async def on_start(self, tasks: TaskGroup) -> None:
        self._tasks, self._led, runtime = tasks, False, self.runtime
        await runtime.store.commit([Put(self._wire.roster_key(self.id), self._card())])
        content = {"presence": "joining", "card": self._card(), "names": self._wire.names}
        hello = Message("confirm", sender=self.id, content=content, protocol=PROTOCOL)
        with suppress(BusError, RunTimeout):  # a coordinator that starts later reads the store
            reply = await runtime.request(self._wire.net, hello, timeout=_JOIN)
            self._led |= reply.performative == "confirm"
            names = reply.content.get("names") if isinstance(reply.content, dict) else None
            if names not in (None, self._wire.names):
                await runtime.store.commit([Delete(self._wire.roster_key(self.id))])
                raise UsageError(
                    f"Give worker {self.id!r} its coordinator's topics= and prefixes=: {names}."
                )

    async def on_stop(self) -> None:
        self._tasks = None
        self._claimed.clear()
        with anyio.move_on_after(_JOIN), suppress(StoreError):
            await self._say("leaving")
            await self.runtime.store.commit([Delete(self._wire.roster_key(self.id))])

    async def on_message(self, message: Message) -> None:
        wire, ours = self._wire, message.protocol == PROTOCOL
        if message.topic != wire.tasks:
            for task_id, winner in keyed(message, wire.grant):
                await self._on_grant(task_id, winner, message)
        elif self.state == "draining":
            await self._say("leaving")
        elif ours and "roll_call" in message.content:
            self._led = True
            await self._say("joining")
        elif ours:
            self._led, about = True, message.content["call"]["task"]
            for task_id, data in keyed(message, wire.task):
                await self._consider(task_id, Task(data=data, **about))
        elif not self._led and message.performative == "inform":
            for task_id, payload in keyed(message, wire.task):
                await self._consider(task_id, task_from(task_id, payload))

    def settings(self) -> Mapping[str, Any]:
        return {"agent": self.agent.snapshot_id, "concurrency": self._concurrency}

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """`tools` go to the clone of its agent."""
        other = super().clone()
        other.agent = self.agent.clone(tools=tools)
        other._furnish()
        return other

    async def _consider(self, task_id: str, task: Task[Any]) -> None:
        if task_id in self._pondering:
            return
        try:
            if self._can_claim is not None and not self._can_claim(task):
                return await self._answer(task_id, task, None)
            if self._led and len(self._active) >= self._concurrency:
                self._said_busy = True
                return await self._answer(task_id, task, None, "busy")
            value = 0.0 if self._bid is None else self._bid(task)
        except Exception:
            log.exception("Worker %r could not bid, so it refuses", self.id)
            value = None
        if not inspect.isawaitable(value):
            await self._answer(task_id, task, value)
        elif self._tasks is not None:  # a slow bid must not hold up the next announcement
            self._pondering.add(task_id)
            self._tasks.start_soon(self._ponder, task_id, task, value)

    async def _ponder(self, task_id: str, task: Task[Any], bid: Awaitable[float | None]) -> None:
        try:
            value = await bid
        except Exception:
            log.exception("Worker %r could not bid, so it refuses", self.id)
            value = None
        finally:
            self._pondering.discard(task_id)
        await self._answer(task_id, task, value)

    async def _answer(
        self, task_id: str, task: Task[Any], value: object, refusal: str = "refused"
    ) -> None:
        answer: dict[str, Any] = {"concurrency": self._concurrency}
        if isinstance(value, int | float) and type(value) is not bool and math.isfinite(value):
            answer["bid"] = value
            remember(self._claimed, task_id, task)
        else:
            answer["reason"] = refusal
            if value is not None:
                log.warning("The bid of %r is %.60r, not a number, so it refuses", self.id, value)
        content = {f"{self._wire.claim}{self.id}.{task_id}": answer}
        await post(
            self, self.id, self._wire.claims, "inform" if "bid" in answer else "failure", content
        )

    async def _on_grant(self, task_id: str, winner: object, message: Message) -> None:
        if (task := self._claimed.pop(task_id, None)) is None:
            return
        if winner != self.id:
            why = "late" if message.topic is None else "outbid" if winner else "withdrawn"
            await call_back(self._on_rejected, task_id, why)
        elif message.protocol != PROTOCOL:  # a `Coordinator` sends the task itself
            award = {AWARD: {"task": task_id, "by_topic": True}}
            self.runtime.submit(
                self, task, cause=message, auto_resume=True, stream=False, metadata=award
            )

    def _card(self) -> dict[str, Any]:
        return {"concurrency": self._concurrency, "capabilities": to_data(self.capabilities)}

    async def _say(self, presence: str) -> None:
        card = {"card": self._card()} if presence == "joining" else {}
        await post(self, self.id, self._wire.claims, "confirm", {"presence": presence, **card})


class _Stepping(BaseAgent[Any]):
    def __init__(self, name: str, step: Step) -> None:
        super().__init__(name)
        self._step = step

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        state: dict[str, Any] = {}
        while True:
            output = self._step(task, state)
            if (output := await output if inspect.isawaitable(output) else output) is not None:
                return output
            await checkpoint()
