"""The coordinator."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from types import MappingProxyType
from typing import Any, Self, Unpack

import anyio
from anyio.abc import TaskGroup

from agentkit import (
    AgentkitError,
    AgentOptions,
    BaseAgent,
    BusError,
    Capability,
    Context,
    Message,
    Result,
    RunCancelled,
    RunHandle,
    RunOptions,
    StoreError,
    Task,
    UsageError,
)
from agentkit.plugin import ToolLike, key_parts, safe_message
from agentkit_contractnet._allocation import ORDERS, Allocation
from agentkit_contractnet._auction import Auctioneer, NoWorker
from agentkit_contractnet._contract import Contract
from agentkit_contractnet._ledger import Ledger, OnAllComplete
from agentkit_contractnet._mapping import Tasks, mapped
from agentkit_contractnet._roster import Roster
from agentkit_contractnet._wire import PROTOCOL, Wire, check_functions, keyed, task_from

log = logging.getLogger("agentkit")


class Coordinator(BaseAgent[Any]):
    """Auctions each task among the workers whose `net` is its name.

    `tasks` are announced at the start, by id. `workers`, if given, are the only ones that may
    win. A worker that is silent for `lease` seconds is lost. A task is awarded up to `attempts`
    times.
    """

    exclusive = True
    workflow = True
    spawns = True

    def __init__(
        self,
        name: str,
        *,
        allocation: Allocation = "best-bid",
        bid_window: float = 0.2,
        lease: float = 30.0,
        attempts: int = 3,
        workers: Iterable[str] | None = None,
        tasks: Mapping[str, Any] | None = None,
        on_task_assigned: Callable[[str, str], object] | None = None,
        on_all_complete: OnAllComplete | None = None,
        topics: Mapping[str, str] | None = None,
        prefixes: Mapping[str, str] | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, **options)
        if iscoroutinefunction(allocation) or not (callable(allocation) or allocation in [*ORDERS]):
            raise UsageError(f"allocation is a sync function or one of {', '.join(ORDERS)}.")
        if not all(isinstance(n, int | float) and n > 0 for n in (bid_window, lease, attempts)):
            raise UsageError(
                "bid_window, lease and attempts are each a number above 0. Give the first two in "
                f"seconds. Got {bid_window!r}, {lease!r} and {attempts!r}."
            )
        if not isinstance(tasks, Mapping | None):
            raise UsageError('tasks= takes payloads by id, such as {"1": "a parcel"}.')
        check_functions(on_task_assigned=on_task_assigned, on_all_complete=on_all_complete)
        if isinstance(workers, str):
            raise UsageError(f"workers takes a collection of names. Write [{workers!r}].")
        self._wire = Wire(name, topics, prefixes)
        self.topics |= {self._wire.tasks, self._wire.claims, self._wire.results}
        self._allocation, self._window = allocation, bid_window
        self._lease, self._attempts = lease, attempts
        self._listed = None if workers is None else frozenset(workers)
        self._seeds = {key: task_from(key, payload) for key, payload in (tasks or {}).items()}
        self._on_task_assigned, self._on_all_complete = on_task_assigned, on_all_complete
        self._furnish()

    def _furnish(self) -> None:
        self._roster = roster = Roster(self._listed)
        self._auctioneer = Auctioneer(
            self, self._wire, roster, self._allocation, self._window, self._lease
        )
        self._ledger = Ledger(self._on_all_complete)
        self._contracts: dict[str, Contract] = {}

    @property
    def workers(self) -> list[str]:
        """The workers that have joined."""
        return list(self._roster.members)

    @property
    def owners(self) -> Mapping[str, str]:
        """The worker that each task was last awarded to, by task id."""
        return MappingProxyType(self._ledger.owners)

    @property
    def results(self) -> Mapping[str, Result[Any]]:
        """How each task ended, by task id. This and `owners` hold the last 10,000."""
        return MappingProxyType(self._ledger.results)

    @property
    def complete(self) -> bool:
        """Whether there have been tasks, and each has its result."""
        return bool(self._ledger.results) and not self._ledger.open

    @property
    def capabilities(self) -> list[Capability]:
        """Its own, and those of its workers."""
        own = {each.name: each for each in super().capabilities}
        return list((self._roster.capabilities | own).values())

    def map(
        self, tasks: Tasks, *, limit: int = 256, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Result[Any]]]:
        """`async with pool.map(tasks) as results`: a run for each, with results in order.

        At most `limit` are taken from `tasks` ahead of the reader. Leaving cancels the rest.
        """
        if "run_id" in options:
            raise UsageError("Each task of map() is a run of its own, so it takes no run_id.")
        return mapped(partial(self.run, **options), tasks, limit)

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Result[Any]:
        if self.state == "stopped":
            raise NoWorker(f"Coordinator {self.name!r} has no workers, as it is not started.")
        if ctx.record("standby", lambda: self.state == "standby"):
            return await ctx.delegate(self.runtime.remote(self.name, lease=self._lease), task)
        if announced := PROTOCOL in task.tags:  # nobody waits for it, so it can wait for workers
            task_id = ctx.run_id.removeprefix(f"{self.name}/")
            task = replace(task, tags=[tag for tag in task.tags if tag != PROTOCOL])
        else:
            task_id = f"run/{ctx.run_id if ctx.session_new else ctx.idempotency_key}"
        self._ledger.open[task_id] = None
        contract = self._contracts[task_id] = Contract(self, ctx, task_id, task, announced)
        try:
            result = await contract.fulfil()
        except BaseException as error:
            if ctx.suspending:
                self._ledger.open[task_id] = ctx.run_id
                raise
            cause = (
                error if isinstance(error, Exception) else RunCancelled("The task was cut short.")
            )
            with anyio.move_on_after(self._lease, shield=True):
                await self._close(task_id, self._failed(ctx.run_id, cause), announced)
            raise
        finally:
            del self._contracts[task_id]
        await self._close(task_id, result, announced)
        return result

    async def on_start(self, tasks: TaskGroup) -> None:
        runtime = self.runtime
        self._auctioneer.unsettle()
        for worker in self.workers:
            self._auctioneer.dismiss(worker)
        for entry in await runtime.store.list(self._wire.roster_key()):
            self._roster.join(key_parts(entry.key)[-1] or "", entry.value)
        await tasks.start(self._auctioneer.preside)
        await self._auctioneer.call_roll()
        tasks.start_soon(self._doubt_the_full)
        if runtime.durable:
            for run in await runtime.runs(status="running", agent=self.name, limit=None):
                if run.parent_id is None:
                    ids: Any = {
                        "run_id": run.run_id,
                        "user_id": run.user_id,
                        "tenant_id": run.tenant_id,
                    }
                    self._take_up(run.task, None, ids)
        if seeds := {k: v for k, v in self._seeds.items() if k not in self._ledger.results}:
            self._ledger.open |= dict.fromkeys(seeds)
            runtime.start_soon(partial(self._sow, seeds))

    async def on_message(self, message: Message) -> None:
        wire, sender, ours = self._wire, message.sender, message.protocol == PROTOCOL
        if ours and isinstance(message.content, dict) and "presence" in message.content:
            await self._on_presence(message)
        elif message.topic == wire.claims:
            for task_id in await self._auctioneer.hear(message):
                contract = self._contracts.get(task_id)
                if contract is not None and contract.owner == sender:
                    contract.heard.notify()
                elif ours or task_id in self._ledger.owners:
                    owner = self._ledger.owners.get(task_id)
                    tell = partial(self._auctioneer.turn_away, sender, ours, task_id, owner)
                    self.runtime.start_soon(tell)  # waiting for it would make the next bid late too
        elif message.topic == wire.results:
            for task_id, _ in keyed(message, wire.result):
                contract = self._contracts.get(task_id)
                if contract is not None and contract.owner == sender and contract.report is None:
                    contract.report = message
                    contract.heard.notify()
        elif not ours and message.performative != "failure":
            await self._on_tasks(message)

    async def on_cancelled(self, run_id: str) -> None:
        for task_id in [key for key, paused in self._ledger.open.items() if paused == run_id]:
            result = self._failed(run_id, RunCancelled(f"Run {run_id!r} was cancelled."))
            await self._close(task_id, result, run_id == f"{self.name}/{task_id}")

    def settings(self) -> Mapping[str, Any]:
        allocation = getattr(self._allocation, "__qualname__", self._allocation)
        listed = self._listed and sorted(self._listed)
        return {"auction": [allocation, self._window, self._lease, self._attempts, listed]}

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        other = super().clone(tools=tools)
        other._furnish()
        return other

    async def _on_tasks(self, message: Message) -> None:
        payloads, prefix = dict(keyed(message, self._wire.task)), self._wire.task
        if not payloads and message.topic is None:
            raise UsageError(f'A coordinator takes {{"{prefix}ID": PAYLOAD}}.')
        handles, refused = [], []
        for task_id, payload in payloads.items():
            try:
                if task_id not in self._ledger.open:
                    handles.append(self._open(task_id, task_from(task_id, payload), message))
            except UsageError as error:
                refused.append(f"{prefix}{task_id:.60} is refused. {error}")
        for handle in handles:
            await handle
        if refused:
            raise UsageError(" ".join(refused[:10]))

    async def _on_presence(self, message: Message) -> None:
        worker, presence = message.sender, message.content["presence"]
        if message.content.get("names", self._wire.names) != self._wire.names:
            log.warning("Worker %r has other topics or prefixes than net %r", worker, self.name)
        elif presence == "joining":
            self._roster.join(worker, message.content["card"])
        elif presence == "leaving":
            self._auctioneer.dismiss(worker)
        else:
            self._roster.heard(worker, full=False)
        if message.reply_to is not None:
            with suppress(BusError):
                answer = message.reply("confirm", {"names": self._wire.names})
                await self.runtime.bus.send(message.reply_to, answer)

    async def _sow(self, seeds: Mapping[str, Task[Any]]) -> None:
        await anyio.sleep(self._window)  # for the workers that are started with the coordinator
        for task_id, task in seeds.items():
            if self.state == "running":
                self._open(task_id, task, None)

    def _open(self, task_id: str, task: Task[Any], cause: Message | None) -> RunHandle[Any]:
        """The id is the run's too, so a task that is announced twice is done once."""
        task = replace(task, tags=[*task.tags, PROTOCOL])
        return self._take_up(task, cause, {"run_id": f"{self.name}/{task_id}"})

    def _take_up(self, task: Task[Any], cause: Message | None, ids: Any) -> RunHandle[Any]:
        runtime, announced = self.runtime, PROTOCOL in task.tags
        task_id = ids["run_id"].removeprefix(f"{self.name}/")
        begin = partial(
            runtime.submit, self, task, cause=cause, auto_resume=announced, stream=False, **ids
        )

        async def follow(handle: RunHandle[Any]) -> None:
            try:
                result = await handle.result()
                while isinstance(result.error, StoreError) and self.state == "running":
                    await anyio.sleep(1)  # the run is still open
                    result = await begin().result()
            except AgentkitError as error:
                log.warning("Coordinator %r refused task %r: %s", self.name, task_id, error)
                if task_id in self._ledger.results:
                    result = self._ledger.results[task_id]
                else:
                    result = self._failed(ids["run_id"], error)
            if announced and result.status != "paused" and self.state == "running":
                again = task_id in self._ledger.results
                await self._close(task_id, result, announced, again)  # unless `handle` has

        if announced:
            self._ledger.open.setdefault(task_id)
        runtime.start_soon(partial(follow, handle := begin()))
        return handle

    async def _close(
        self, task_id: str, result: Result[Any], announced: bool, again: bool = False
    ) -> None:
        if await self._ledger.close(task_id, result, self.runtime, again=again) and announced:
            said = safe_message(result.error) if result.error else result.output
            message = Message(
                "failure" if result.error else "inform",
                sender=self.name,
                content={self._wire.result + task_id: said},
                protocol=PROTOCOL,
                trust=result.trust,
            )
            try:
                await self.runtime.bus.publish(self._wire.results, message)
            except AgentkitError as error:
                log.warning("The result of task %r was not published: %s", task_id, error)

    def _failed(self, run_id: str, error: Exception) -> Result[Any]:
        return Result(status="failed", output=None, error=error, agent=self.name, run_id=run_id)

    async def _doubt_the_full(self) -> None:
        """A worker that said it was full may have died since, or its word of room been lost."""
        roster = self._roster
        while True:
            while not any(member.full for member in roster.members.values()):
                await roster.changed.wait()
            await anyio.sleep(self._lease / 3)
            for member in roster.members.values():
                member.full = False
            roster.wake()
