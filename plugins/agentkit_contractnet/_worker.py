"""The worker, which lets any agent bid for tasks and do those that it wins."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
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
    RunOptions,
    RunTimeout,
    StoreError,
    Task,
    UsageError,
)
from agentkit.plugin import (
    DataOwner,
    Signal,
    ToolLike,
    describe_output_type,
    has_default_timeout,
    safe_message,
    set_output_type,
    to_data,
)
from agentkit_contractnet._callbacks import run_callback
from agentkit_contractnet._options import check_optional_function
from agentkit_contractnet._protocol import (
    AWARD_METADATA,
    PROTOCOL,
    NetNames,
    net_message,
    publish,
    task_from,
    task_items,
)
from agentkit_contractnet._recent import RecentItems, size_of

log = logging.getLogger("agentkit")
Step = Callable[[Task[Any], dict[str, Any]], Any]
_SECONDS_TO_JOIN_OR_LEAVE = 2.0  # A coordinator's mailbox may outlive it, so nobody may answer.
_MAX_RESULT_BYTES = 2 * 2**20  # One process may have hundreds of workers.


class Worker(BaseAgent[Any]):
    """Lets an agent bid for the tasks of a coordinator, and do those that it wins.

    A worker joins its net when it is started, and leaves when it is stopped. It does not start
    its agent, so start that too if it has rules or a mailbox of its own.

    Args:
        agent: The agent that does the tasks. Give either this, or `step` and `name`.
        net: The name of the coordinator.
        name: The worker's id in the net. By default it is the agent's name.
        step: A sync or async function that does the tasks instead of an agent. It is called as
            `step(task, state)` until it returns something other than None, which is the output.
            `state` is a dict that begins empty for each task.
        bid: A sync or async function that takes a task and returns a number, such as a price.
            Returning None refuses the task, and so does raising. It may be called more than once
            for a task. By default the worker bids 0.
        can_claim: A sync function that takes a task and is called before `bid`. If it returns
            False, the worker refuses the task.
        concurrency: How many tasks the worker does at once.
        on_rejected: A sync or async function that is called with a task's id and a reason when a
            bid does not win. The reason is "outbid", "late" or "withdrawn".
        topics: The coordinator's `topics`, if it has renamed any.
        prefixes: The coordinator's `prefixes`, if it has renamed any.
        **options: The options of any agent. A `timeout` replaces the default of 60 seconds that
            the agent or `step` has. If the agent was given a timeout too, both apply.

    Attributes:
        agent: The agent that does the tasks.
        id: The worker's id in the net. Its `name`, which is also its mailbox, is `NET.ID`.

    Raises:
        UsageError: Neither or both of `agent` and `step` are given, or an option has a bad value.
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
            raise UsageError(
                f"A worker takes either an agent, or both step= and name=, but got {agent=!r:.60}, "
                f"{step=!r:.60} and {name=}. To use a function, write FunctionAgent(function)."
            )
        if not isinstance(net, str):
            raise UsageError(f"net= takes the name of a coordinator, but got {net!r:.60}.")
        if not isinstance(concurrency, int | float) or concurrency < 1:
            raise UsageError(f"concurrency must be at least 1, but got {concurrency!r:.60}.")
        check_optional_function(step, "step=", "task", "state")
        check_optional_function(bid, "bid=", "task")
        check_optional_function(can_claim, "can_claim=", "task")
        check_optional_function(on_rejected, "on_rejected=", "task_id", "reason")
        if inspect.iscoroutinefunction(can_claim):
            raise UsageError(
                "can_claim must be a sync function, but got an async one. To refuse a task after "
                "a wait, return None from an async bid function."
            )
        self._net_names = names = NetNames(net, topics, prefixes)
        self.agent = agent
        self.id = name or agent.name
        self._was_given_timeout = "timeout" in options or hasattr(self, "timeout")
        # A subclass may give these defaults as class attributes.
        options.setdefault("timeout", getattr(self, "timeout", None))
        options.setdefault("description", getattr(self, "description", agent.description))
        super().__init__(names.mailbox_of(self.id), **options)
        self.topics |= {names.tasks_topic, names.grants_topic}
        self._bid = bid
        self._can_claim = can_claim
        self._on_rejected = on_rejected
        self._concurrency = concurrency
        self._declared_output_type = describe_output_type(step or agent)
        self._reset_work()

    def _reset_work(self) -> None:
        self._claimed: RecentItems[Task[Any]] = RecentItems()
        self._bids_in_progress: set[str] = set()
        self._active: list[str] = []
        self._results: RecentItems[Result[Any]] = RecentItems(_MAX_RESULT_BYTES)
        self._room = Signal()
        self._said_busy = False
        self._has_coordinator = False  # If it has none, it answers producers' tasks directly.
        self._tasks: TaskGroup | None = None

    @property
    def claimed(self) -> list[str]:
        """The ids of the tasks that the worker has bid for, and has not yet heard about."""
        return list(self._claimed)

    @property
    def active(self) -> list[str]:
        """The ids of the tasks that the worker is doing. A paused task is not among them."""
        return list(self._active)

    @property
    def results(self) -> Mapping[str, Result[Any]]:
        """The worker's newest results, by task id: at most 10,000, and at most 2 MiB of them."""
        return self._results.view()

    @property
    def capabilities(self) -> list[Capability]:
        """The worker's own capabilities, and those that its agent has the tools for."""
        agent = self.agent
        return [*super().capabilities, *(c for c in agent.capabilities if agent.has_capability(c))]

    def settings(self) -> Mapping[str, Any]:
        """Return the options that are part of `snapshot_id`."""
        return {"agent": self.agent.snapshot_id, "concurrency": self._concurrency}

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """Return an unstarted copy, with a copy of the agent.

        Args:
            tools: The tools of the agent's copy, if they are to be different.
        """
        other = super().clone()
        other.agent = self.agent.clone(tools=tools)
        Worker._reset_work(other)
        return other

    def _forget(self, owner: DataOwner) -> None:
        self._results.forget(owner)

    # Doing a task

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Result[Any]:
        """Wait for room, and have the agent do a task.

        Args:
            task: What to do.
            ctx: The context of the run.

        Returns:
            The agent's result.
        """
        award, names = ctx.metadata.get(AWARD_METADATA) or {}, self._net_names
        task_id = award.get("task", ctx.run_id)
        self._claimed.discard(task_id)
        while len(self._active) >= self._concurrency:
            await self._room.wait()
        self._active.append(task_id)
        try:
            if self._bid_varies and self._has_coordinator:
                self._report_soon("begun", task=task_id)
            result = await ctx.delegate(self.agent, task, **self._delegation_options())
        finally:
            self._active.remove(task_id)
            self._room.notify()
            if self._said_busy:
                self._said_busy = False
                self._report_soon("free")
        set_output_type(ctx, self._declared_output_type)
        self._results.add(task_id, result, size_of(result), (ctx.tenant_id, ctx.user_id))
        if award.get("by_topic"):
            value = safe_message(result.error) if result.error else result.output
            content = {names.result_prefix + task_id: value}
            report = Message("failure" if result.error else "inform", content=content)
            report.sender = self.id
            await ctx.publish(names.results_topic, report)
        return result

    def _delegation_options(self) -> RunOptions:
        """A timeout that the user gave the worker outranks the default one of its agent."""
        has_timeout = self._was_given_timeout or self.timeout is not None
        return {"timeout": None} if has_timeout and has_default_timeout(self.agent) else {}

    # Joining and leaving

    async def on_start(self, tasks: TaskGroup) -> None:
        """Join the net.

        Args:
            tasks: The task group that ends when the worker stops.

        Raises:
            UsageError: The coordinator has other topics or prefixes.
        """
        self._tasks, self._has_coordinator = tasks, False
        runtime, names, card = self.runtime, self._net_names, self._card()
        await runtime.store.commit([Put(names.card_key(self.id), card)])
        content = {"presence": "joining", "card": card, "names": names.all}
        greeting = net_message("confirm", self.id, content)
        try:
            reply = await runtime.request(names.net, greeting, timeout=_SECONDS_TO_JOIN_OR_LEAVE)
        except (BusError, RunTimeout):
            return  # A coordinator that starts later reads the card from the store.
        self._has_coordinator |= reply.performative == "confirm"
        expected = reply.content.get("names") if isinstance(reply.content, dict) else None
        if expected not in (None, names.all):
            await runtime.store.commit([Delete(names.card_key(self.id))])
            raise UsageError(
                f"Give worker {self.id!r} its coordinator's topics= and prefixes=. "
                f"The coordinator has {expected}, but the worker has {names.all}."
            )

    async def on_stop(self) -> None:
        """Leave the net."""
        self._tasks, self._claimed = None, RecentItems()
        with anyio.move_on_after(_SECONDS_TO_JOIN_OR_LEAVE), suppress(StoreError):
            await self._report("leaving")
            await self.runtime.store.commit([Delete(self._net_names.card_key(self.id))])

    def _card(self) -> dict[str, Any]:
        """Return what a coordinator needs to know about this worker."""
        return {
            "concurrency": self._concurrency,
            "capabilities": to_data(self.capabilities),
            "agent": self.agent.name,
            "output_type": self._declared_output_type,
        }

    async def _report(self, presence: str, **details: object) -> None:
        message = net_message("confirm", self.id, {"presence": presence, **details})
        await publish(self.runtime.bus, self._net_names.claims_topic, message)

    def _report_soon(self, presence: str, **details: object) -> None:
        if self._tasks is not None:
            self._tasks.start_soon(partial(self._report, presence, **details))

    # Bidding

    async def on_message(self, message: Message) -> None:
        """Answer a call for bids or a roll call, or take note of an award.

        Args:
            message: A message from the worker's mailbox or from one of its topics.
        """
        names, content = self._net_names, message.content
        is_ours = message.protocol == PROTOCOL and isinstance(content, dict)
        if message.topic != names.tasks_topic and not (is_ours and "call" in content):
            for task_id, winner in task_items(message, names.grant_prefix):
                await self._on_grant(task_id, winner, message)
        elif self.state == "draining":
            await self._report("leaving")
        elif is_ours:
            self._has_coordinator = True
            await (self._on_roll_call if "roll_call" in content else self._on_call)(message)
        elif not self._has_coordinator and message.performative == "inform":
            for task_id, payload in task_items(message, names.task_prefix):
                await self._consider(task_id, task_from(task_id, payload), even_if_busy=True)

    async def _on_roll_call(self, message: Message) -> None:
        if self.id in message.content.get("workers", [self.id]):
            await self._report("joining", card=self._card())

    async def _on_call(self, message: Message) -> None:
        if "hand_written_only" not in (call := message.content["call"]):
            for task_id, data in task_items(message, self._net_names.task_prefix):
                task = Task(data=data, **call["task"])
                await self._consider(task_id, task, even_if_busy="queue" in call)

    @property
    def _bid_varies(self) -> bool:
        return self._bid is not None or self._can_claim is not None

    async def _consider(self, task_id: str, task: Task[Any], *, even_if_busy: bool) -> None:
        if task_id in self._bids_in_progress:
            return
        value: object = None
        refusal = "refused"
        try:
            if self._can_claim is None or self._can_claim(task):
                if even_if_busy or len(self._active) < self._concurrency:
                    value = 0.0 if self._bid is None else self._bid(task)
                else:
                    self._said_busy, refusal = True, "busy"
        except Exception:
            log.exception("Worker %r could not bid, so it refuses the task", self.id)
        if not inspect.isawaitable(value):
            await self._answer(task_id, task, value, refusal)
        elif self._tasks is not None:  # A slow bid must not hold up the next message.
            self._bids_in_progress.add(task_id)
            self._tasks.start_soon(self._answer_when_ready, task_id, task, value)

    async def _answer_when_ready(self, task_id: str, task: Task[Any], bid: Awaitable[Any]) -> None:
        try:
            value = await bid
        except Exception:
            log.exception("Worker %r could not bid, so it refuses the task", self.id)
            value = None
        finally:
            self._bids_in_progress.discard(task_id)
        await self._answer(task_id, task, value, "refused")

    async def _answer(self, task_id: str, task: Task[Any], value: object, refusal: str) -> None:
        answer: dict[str, Any] = {"concurrency": self._concurrency}
        if (number := _finite_number(value)) is not None:
            answer["bid"] = number
            if self._bid_varies and self._has_coordinator:
                answer["varies"] = True
            if self._declared_output_type is not None:
                answer["output_type"] = self._declared_output_type
            self._claimed.add(task_id, task)
        else:
            answer["reason"] = refusal
            self._claimed.discard(task_id)
            if value is not None:
                log.warning(
                    "Worker %r refuses the task, because its bid is %.60r and not a finite number",
                    self.id,
                    value,
                )
        names = self._net_names
        content = {f"{names.claim_prefix}{self.id}.{task_id}": answer}
        message = net_message("inform" if "bid" in answer else "failure", self.id, content)
        await publish(self.runtime.bus, names.claims_topic, message)

    async def _on_grant(self, task_id: str, winner: object, message: Message) -> None:
        if (task := self._claimed.get(task_id)) is None:
            return
        self._claimed.discard(task_id)
        is_ours, is_in_mailbox = message.protocol == PROTOCOL, message.topic is None
        if winner == self.id:
            if not is_ours:  # A `Coordinator` sends the task itself.
                award = {AWARD_METADATA: {"task": task_id, "by_topic": True}}
                self.runtime.submit(
                    self, task, cause=message, auto_resume=True, stream=False, metadata=award
                )
        elif self._on_rejected is not None:
            is_late = is_in_mailbox and (message.performative == "failure" or not is_ours)
            reason = "late" if is_late else "outbid" if winner else "withdrawn"
            tell = partial(run_callback, self._on_rejected, task_id, reason)
            if is_in_mailbox:  # A slow callback must not hold up the calls and awards behind it.
                self.runtime.start_soon(tell)
            else:
                await tell()


def _finite_number(value: object) -> float | None:
    """Return a bid as a number that JSON can hold, or None if it is not a finite number."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return None
    try:
        number = float(value)
    except (OverflowError, ValueError):
        return None
    if not math.isfinite(number):
        return None
    return int(value) if isinstance(value, Integral) else number


# The name of this class is part of a worker's snapshot id, so it must not change.
class _Stepping(BaseAgent[Any]):
    """The agent of a worker that was given `step`."""

    def __init__(self, name: str, step: Step) -> None:
        super().__init__(name)
        self._step = step

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        state: dict[str, Any] = {}
        while True:
            output = self._step(task, state)
            if inspect.isawaitable(output):
                output = await output
            if output is not None:
                return output
            await checkpoint()
