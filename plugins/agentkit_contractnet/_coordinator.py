"""The coordinator, which auctions tasks among the workers of its net."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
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
    NotFound,
    ReplayDiverged,
    Result,
    RunCancelled,
    RunConflict,
    RunHandle,
    RunOptions,
    StoreError,
    Task,
    UsageError,
)
from agentkit.plugin import (
    DataOwner,
    ToolLike,
    describe_output_type,
    digest,
    is_checking_runs,
    key_parts,
    load_output,
    positive_seconds,
    safe_message,
    set_output_type,
)
from agentkit_contractnet._allocation import Allocation
from agentkit_contractnet._auction import Auctioneer, not_started
from agentkit_contractnet._contract import Contract, Net
from agentkit_contractnet._ledger import Ledger, OnAllComplete
from agentkit_contractnet._mapping import Tasks, map_tasks
from agentkit_contractnet._options import AuctionConfig, check_optional_function
from agentkit_contractnet._protocol import PROTOCOL, NetNames, net_message, task_from, task_items
from agentkit_contractnet._roster import Roster

log = logging.getLogger("agentkit")
_SECONDS_BETWEEN_STORE_RETRIES = 1.0
_MAX_REFUSALS_IN_A_REPLY = 10
_PAUSED_TASKS_CHECKED_A_SECOND = 10


class Coordinator(BaseAgent[Any]):
    """An agent that auctions each task among its workers, and returns the winner's result.

    Its workers are the started `Worker`s whose `net` is its name, in any process on the same bus.
    It must be started too. If several instances are started on one bus, one leads and the others
    stand by.

    Args:
        name: The name of the coordinator, and of its net.
        allocation: Which bid wins. "best-bid" is the lowest, "first-claim" the first to arrive,
            "no-repeat" that of the worker who has gone longest without a task, and "least-loaded"
            that of the worker with the fewest tasks now. A sync function gets the task and the
            `Bid`s, and returns one of them or its worker's id. It is called again if that worker
            then changes its bid.
        bid_window: The seconds to wait for bids. The window closes early once every worker that
            was asked has answered. If there is no bid by its end, the coordinator waits up to
            `lease` for the workers that have not answered.
        lease: The seconds after which a silent worker counts as lost.
        attempts: How many times a task may be awarded, if its workers fail.
        max_bidders: Ask at most this many workers about a task, and more only if none of them
            bids. The workers that have the capability and room take turns. By default every
            worker is asked.
        wait_for_best: Let busy workers bid too, and have a task wait until its winner has room.
            By default a task goes to the best of the workers that have room now.
        workers: The ids of the only workers that may win. By default any worker may.
        tasks: Payloads by task id, which are auctioned when the coordinator starts. A payload is
            a prompt, a dict of data or a `Task`.
        on_task_assigned: A sync or async function that is called with a task's id and its
            worker's id at each award.
        on_all_complete: A function that is called whenever no task is left open, with the results
            since its last call, by task id. An async function runs in the background.
        topics: New names for any of the topics "tasks", "claims", "grants" and "results". Give
            the workers the same.
        prefixes: New prefixes for any of the message keys "task", "claim", "grant" and "result".
            Give the workers the same.
        **options: The options of any agent. There is no timeout by default.

    Raises:
        UsageError: An option is unknown or has a bad value.
    """

    exclusive = "per-bus"
    workflow = True
    spawns = True

    def __init__(
        self,
        name: str,
        *,
        allocation: Allocation = "best-bid",
        bid_window: float | timedelta = 0.2,
        lease: float | timedelta = 30.0,
        attempts: int = 3,
        max_bidders: int | None = None,
        wait_for_best: bool = False,
        workers: Iterable[str] | None = None,
        tasks: Mapping[str, Any] | None = None,
        on_task_assigned: Callable[[str, str], object] | None = None,
        on_all_complete: OnAllComplete | None = None,
        topics: Mapping[str, str] | None = None,
        prefixes: Mapping[str, str] | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, **options)
        if not isinstance(tasks, Mapping | None):
            raise UsageError(
                f'tasks= takes payloads by id, such as {{"1": "a parcel"}}, but got {tasks!r:.60}.'
            )
        if isinstance(workers, str):
            raise UsageError(f"workers= takes a collection of names. Write [{workers!r}].")
        check_optional_function(on_task_assigned, "on_task_assigned=", "task_id", "worker_id")
        check_optional_function(on_all_complete, "on_all_complete=", "results")
        config = AuctionConfig(
            allocation=allocation,
            bid_window=positive_seconds(bid_window, "bid_window"),
            lease=positive_seconds(lease, "lease"),
            attempts=attempts,
            max_bidders=max_bidders,
            wait_for_best=wait_for_best,
            workers=None if workers is None else frozenset(workers),
        )
        names = NetNames(name, topics, prefixes)
        self.topics |= {names.tasks_topic, names.claims_topic, names.results_topic}
        self._initial_tasks = {
            key: task_from(key, payload) for key, payload in (tasks or {}).items()
        }
        self._on_task_assigned = on_task_assigned
        self._on_all_complete = on_all_complete
        self._reset_net(config, names)

    def _reset_net(self, config: AuctionConfig, names: NetNames) -> None:
        roster = Roster(config)
        self._contracts: dict[str, Contract] = {}
        self._contract_net = Net(
            config=config,
            names=names,
            roster=roster,
            auctioneer=Auctioneer(self, config, names, roster),
            ledger=Ledger(self._on_all_complete),
            on_task_assigned=self._on_task_assigned,
        )

    @property
    def workers(self) -> list[str]:
        """The ids of the workers that have joined."""
        return list(self._contract_net.roster.members)

    @property
    def owners(self) -> Mapping[str, str]:
        """The worker that each of the last 10,000 tasks was most recently awarded to, by task id.

        A task that is given to `run` or `map` has the id `run/RUN_ID`.
        """
        return self._contract_net.ledger.owners

    @property
    def results(self) -> Mapping[str, Result[Any]]:
        """The newest results, by task id: at most 10,000, and at most 32 MiB of them.

        For an older one, use `Runtime.inspect`. A streamed task's run has the id `NAME/TASK_ID`.
        """
        return self._contract_net.ledger.results

    @property
    def complete(self) -> bool:
        """Whether there has been at least one task, and no task is open."""
        return self._contract_net.ledger.is_complete

    @property
    def capabilities(self) -> list[Capability]:
        """The coordinator's own capabilities, and those of its workers."""
        own = {each.name: each for each in super().capabilities}
        return list((self._contract_net.roster.capabilities | own).values())

    def map(
        self, tasks: Tasks, *, limit: int = 256, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Result[Any]]]:
        """Auction many tasks at once: `async with pool.map(tasks) as results`.

        Each task is a run of its own. Leaving the block cancels those that have not ended.

        Args:
            tasks: Prompts or `Task`s, from a sync or an async iterable.
            limit: The most tasks that may have begun without their results having been read.
            **options: The options of any run, except `run_id`. They apply to each task.

        Returns:
            A context manager that gives an async iterator of results, in the order of the tasks.

        Raises:
            UsageError: `run_id` was given, `limit` is below 1, or `tasks` is a single string.
        """
        if "run_id" in options:
            raise UsageError(
                "map() takes no run_id, because each of its tasks is a run of its own. "
                "To choose the ids, call run() for each task."
            )
        return map_tasks(partial(self.run, **options), tasks, limit)

    def settings(self) -> Mapping[str, Any]:
        """Return the options that are part of `snapshot_id`."""
        config = self._contract_net.config
        allocation = getattr(config.allocation, "__qualname__", config.allocation)
        workers = config.workers and sorted(config.workers)
        return {
            "auction": [allocation, config.bid_window, config.lease, config.attempts, workers],
            "max_bidders": config.max_bidders,
            "wait_for_best": config.wait_for_best or None,
        }

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """Return an unstarted copy that has the same options, and no workers or results.

        Args:
            tools: The copy's tools, if they are to be different.
        """
        other = super().clone(tools=tools)
        Coordinator._reset_net(other, self._contract_net.config, self._contract_net.names)
        return other

    def _forget(self, owner: DataOwner) -> None:
        self._contract_net.ledger.forget(owner)

    # Doing a task

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Result[Any]:
        """Auction a task, and return the result of its worker. Call `run` instead of this.

        Args:
            task: What to do.
            ctx: The context of the run.

        Raises:
            NoWorker: No worker takes the task, or the coordinator is not started.
        """
        net = self._contract_net
        if self.state == "stopped" and not is_checking_runs(ctx):
            raise not_started(self.name)
        if ctx.record("standby", lambda: self.state == "standby"):
            contract = Contract(net, self.runtime, ctx, ctx.run_id, task, is_streamed=False)
            return _with_output_type(ctx, task, await contract.forward_to_leader(), contract)
        user = ctx.tenant_id, ctx.user_id
        if is_streamed := PROTOCOL in task.tags:
            # It is recorded, because a retry has another run id and is still the same task.
            run_id = ctx.record("run", lambda: ctx.run_id, optional=True)
            task_id = run_id.removeprefix(f"{self.name}/")
            task = _without_mark(task)
            net.ledger.open(task_id, _fingerprint(task, ctx.user_id, ctx.tenant_id), user)
        else:
            task_id = f"run/{ctx.run_id if ctx.session_new else ctx.idempotency_key}"
            net.ledger.open(task_id, None, user)
        contract = Contract(net, self.runtime, ctx, task_id, task, is_streamed=is_streamed)
        self._contracts[task_id] = contract
        try:
            result = _with_output_type(ctx, task, await contract.fulfil(), contract)
        except BaseException as error:
            if ctx.suspending:
                net.ledger.note_paused(task_id, ctx.run_id)
                raise
            cancelled = RunCancelled("The task was cancelled, or it ran out of time.")
            failure = self._failure(
                ctx.run_id, error if isinstance(error, Exception) else cancelled
            )
            with anyio.move_on_after(net.config.lease, shield=True):
                await self._close_task(task_id, failure, is_streamed=is_streamed)
            raise
        finally:
            del self._contracts[task_id]
        output_type = describe_output_type(task) or contract.output_type
        await self._close_task(task_id, result, is_streamed=is_streamed, output_type=output_type)
        return result

    async def on_cancelled(self, run_id: str) -> None:
        """Close the tasks of a paused run that has been cancelled.

        Args:
            run_id: The run.
        """
        for task_id, paused_run_id in self._contract_net.ledger.paused_tasks().items():
            if paused_run_id == run_id:
                failure = self._failure(run_id, RunCancelled(f"Run {run_id!r} was cancelled."))
                await self._close_paused_task(task_id, failure)

    async def _close_paused_task(self, task_id: str, result: Result[Any]) -> None:
        if self._contract_net.ledger.is_paused(task_id):
            is_streamed = self._contract_net.ledger.is_streamed(task_id)
            await self._close_task(task_id, result, is_streamed=is_streamed)

    async def _watch_paused_tasks(self) -> None:
        """Close the paused tasks that a coordinator in another process has resumed and finished."""
        net = self._contract_net
        while True:
            while not (paused := net.ledger.paused_tasks()):
                await net.ledger.task_paused.wait()
            await anyio.sleep(max(net.config.lease, len(paused) / _PAUSED_TASKS_CHECKED_A_SECOND))
            for task_id, run_id in net.ledger.paused_tasks().items():
                # A task that was delegated here is only a part of its run, with no stored result.
                if task_id == f"run/{run_id}" or net.ledger.is_streamed(task_id):
                    with suppress(NotFound, StoreError):
                        run = await self.runtime.inspect(run_id)
                        if run.result is not None and run.has_ended:
                            await self._close_paused_task(task_id, run.result)

    async def _close_task(
        self, task_id: str, result: Result[Any], *, is_streamed: bool, **details: Any
    ) -> None:
        """Record the result of a task that is still open, and publish that of a streamed one."""
        if (ledger := self._contract_net.ledger).is_open(task_id):
            await ledger.close(task_id, result, self.runtime, **details)
            if is_streamed:
                value = safe_message(result.error) if result.error else result.output
                await self._publish_result(task_id, result, value)

    async def _publish_result(self, task_id: str, result: Result[Any], value: object) -> None:
        names = self._contract_net.names
        content = {names.result_prefix + task_id: value}
        message = net_message("failure" if result.error else "inform", self.name, content)
        message.trust = result.trust
        try:
            await self.runtime.bus.publish(names.results_topic, message)
        except AgentkitError as error:
            log.warning("The result of task %r was not published: %s", task_id, error)

    def _failure(self, run_id: str, error: Exception) -> Result[Any]:
        return Result(status="failed", output=None, error=error, agent=self.name, run_id=run_id)

    # Starting, and reading messages

    async def on_start(self, tasks: TaskGroup) -> None:
        """Find the workers, go on with interrupted runs, and auction the `tasks` that were given.

        Args:
            tasks: The task group that ends when the coordinator stops leading.
        """
        net, runtime = self._contract_net, self.runtime
        for worker in self.workers:
            net.auctioneer.dismiss(worker)
        for entry in await runtime.store.list(net.names.card_key()):
            net.auctioneer.admit(key_parts(entry.key)[-1] or "", entry.value)
        await tasks.start(net.auctioneer.stay_open)
        await net.auctioneer.call_roll()
        tasks.start_soon(net.roster.recheck_full_workers)
        if runtime.durable:
            tasks.start_soon(self._watch_paused_tasks)
            for run in await runtime.runs(status="running", agent=self.name, limit=None):
                if run.parent_id is None:
                    self._submit(run.run_id, run.task, run.user_id, run.tenant_id)
        if task_ids := [
            task_id for task_id in self._initial_tasks if not net.ledger.has_finished(task_id)
        ]:
            for task_id in task_ids:
                if not net.ledger.is_open(task_id):
                    net.ledger.open(task_id, _fingerprint(self._initial_tasks[task_id]))
            runtime.start_soon(partial(self._submit_initial_tasks, task_ids))

    async def on_message(self, message: Message) -> None:
        """Take in a bid, a result, news of a worker, or new tasks.

        Args:
            message: A message from the coordinator's mailbox or from one of its topics.

        Raises:
            UsageError: The message has no task, or a task that cannot be accepted.
        """
        names, is_ours = self._contract_net.names, message.protocol == PROTOCOL
        if is_ours and isinstance(message.content, dict) and "presence" in message.content:
            await self._on_presence(message)
        elif message.topic == names.claims_topic:
            await self._on_answers(message)
        elif message.topic == names.results_topic:
            for task_id, _ in task_items(message, names.result_prefix):
                if (contract := self._contracts.get(task_id)) is not None:
                    contract.receive_report(message)
        elif not is_ours and message.performative != "failure":
            await self._on_tasks(message)

    async def _on_presence(self, message: Message) -> None:
        net, worker, content = self._contract_net, message.sender, message.content
        if content.get("names", net.names.all) != net.names.all:
            log.warning("Worker %r and net %r have different topics or prefixes", worker, self.name)
        elif content["presence"] == "joining":
            net.auctioneer.admit(worker, content["card"])
        elif content["presence"] == "leaving":
            net.auctioneer.note_leaving(worker)
        elif content["presence"] == "begun":
            net.roster.note_begun(worker, content["task"])
        else:
            net.roster.note_heard(worker, is_full=False)
        if message.reply_to is not None:
            with suppress(BusError):
                answer = message.reply("confirm", {"names": net.names.all})
                await self.runtime.bus.send(message.reply_to, answer)

    async def _on_answers(self, message: Message) -> None:
        net = self._contract_net
        for task_id in await net.auctioneer.receive_answers(message):
            contract, owner = self._contracts.get(task_id), net.ledger.owners.get(task_id)
            if contract is not None and contract.is_owned_by(message.sender):
                contract.renew_lease()
            elif message.protocol == PROTOCOL or owner is not None:
                # Waiting for this to be sent would make the next bid late too.
                reject = partial(net.auctioneer.reject_late_bid, message, task_id, owner)
                self.runtime.start_soon(reject)

    # Streamed tasks, which come in messages or from `tasks=`, and have no caller

    async def _on_tasks(self, message: Message) -> None:
        ledger, prefix = self._contract_net.ledger, self._contract_net.names.task_prefix
        payloads = dict(task_items(message, prefix))
        if not payloads and message.topic is None:
            raise UsageError(
                f'A message to a coordinator must have the content {{"{prefix}ID": PAYLOAD}}, '
                f"but got {message.content!r:.60}."
            )
        terms = message.terms or {}
        user_id, tenant_id = terms.get("user_id"), terms.get("tenant_id")
        submitted, refusals = [], []
        for task_id, payload in payloads.items():
            try:
                task = task_from(task_id, payload)
                fingerprint = _fingerprint(task, user_id, tenant_id)
                if not ledger.is_open(task_id):
                    handle = self._submit_streamed(task_id, task, user_id, tenant_id, message)
                    submitted.append((task_id, fingerprint, handle))
                elif not ledger.is_open_as(task_id, fingerprint):
                    await self._publish_id_in_use(task_id)
                    raise _id_in_use(task_id)
            except UsageError as error:
                refusals.append(f"{prefix}{task_id:.60} is refused. {error}")
        for task_id, fingerprint, handle in submitted:
            try:
                await handle
            except RunConflict:
                await self._refuse_reused_id(task_id, fingerprint)
                refusals.append(f"{prefix}{task_id:.60} is refused. {_id_in_use(task_id)}")
        if refusals:
            raise UsageError(" ".join(refusals[:_MAX_REFUSALS_IN_A_REPLY]))

    async def _submit_initial_tasks(self, task_ids: list[str]) -> None:
        # Give the workers that are started along with the coordinator a moment to join.
        await anyio.sleep(self._contract_net.config.bid_window)
        ledger = self._contract_net.ledger
        for task_id in task_ids:
            if self.state != "running":
                return
            task = self._initial_tasks[task_id]
            if ledger.is_open(task_id) and not ledger.is_open_as(task_id, _fingerprint(task)):
                await self._publish_id_in_use(task_id)
            else:
                self._submit_streamed(task_id, task, None, None, None)

    def _submit_streamed(
        self,
        task_id: str,
        task: Task[Any],
        user_id: str | None,
        tenant_id: str | None,
        cause: Message | None,
    ) -> RunHandle[Any]:
        """The run's id is made from the task's, so a task that comes twice is done once."""
        marked = replace(task, tags=[*task.tags, PROTOCOL])
        return self._submit(f"{self.name}/{task_id}", marked, user_id, tenant_id, cause)

    def _submit(
        self,
        run_id: str,
        task: Task[Any],
        user_id: str | None,
        tenant_id: str | None,
        cause: Message | None = None,
    ) -> RunHandle[Any]:
        """Begin or resume a run in the background, and keep at it through outages of the store."""
        ledger, is_streamed = self._contract_net.ledger, PROTOCOL in task.tags
        task_id = run_id.removeprefix(f"{self.name}/")
        fingerprint = _fingerprint(_without_mark(task), user_id, tenant_id)
        options = RunOptions(run_id=run_id, user_id=user_id, tenant_id=tenant_id)

        def submit() -> RunHandle[Any]:
            return self.runtime.submit(
                self, task, cause=cause, auto_resume=is_streamed, stream=False, **options
            )

        async def follow(handle: RunHandle[Any]) -> None:
            try:
                result = await handle.result()
                while isinstance(result.error, StoreError) and self.state == "running":
                    await anyio.sleep(_SECONDS_BETWEEN_STORE_RETRIES)
                    result = await submit().result()
            except RunConflict:
                await self._refuse_reused_id(task_id, fingerprint)
                return
            except AgentkitError as error:
                log.warning("Coordinator %r refused task %r: %s", self.name, task_id, error)
                result = self._failure(run_id, error)
            # The task is still open if its result was read from the store, without `handle`.
            is_open = result.status == "paused" or isinstance(result.error, ReplayDiverged)
            has_ended = not is_open and self.state == "running"
            if is_streamed and has_ended and ledger.is_open_as(task_id, fingerprint):
                is_repeat = ledger.has_finished(task_id)
                await self._close_task(task_id, result, is_streamed=True, is_repeat=is_repeat)

        handle = submit()
        if is_streamed and not ledger.is_open(task_id):
            ledger.open(task_id, fingerprint, (tenant_id, user_id))
        self.runtime.start_soon(partial(follow, handle))
        return handle

    async def _refuse_reused_id(self, task_id: str, fingerprint: str) -> None:
        """Fail a task whose id is that of another in the store, unless that has been done."""
        if (ledger := self._contract_net.ledger).is_open_as(task_id, fingerprint):
            failure = self._failure(f"{self.name}/{task_id}", _id_in_use(task_id))
            keeps_old_result = ledger.has_finished(task_id)
            await ledger.close(task_id, None if keeps_old_result else failure, self.runtime)
            await self._publish_id_in_use(task_id)

    async def _publish_id_in_use(self, task_id: str) -> None:
        error = _id_in_use(task_id)
        failure = self._failure(f"{self.name}/{task_id}", error)
        await self._publish_result(task_id, failure, str(error))


def _with_output_type(
    ctx: Context[Any], task: Task[Any], result: Result[Any], contract: Contract
) -> Result[Any]:
    """Give a result the type that its worker declared, unless the task asks for its own."""
    if result.ok and contract.output_type is not None and task.schema is None:
        set_output_type(ctx, contract.output_type)
        result.output = load_output(result.output, contract.output_type)
    return result


def _without_mark(task: Task[Any]) -> Task[Any]:
    return replace(task, tags=[tag for tag in task.tags if tag != PROTOCOL])


def _fingerprint(task: Task[Any], user_id: str | None = None, tenant_id: str | None = None) -> str:
    """Return what tells a task that is sent again from another task with the same id."""
    return digest([task.to_data(), user_id, tenant_id])


def _id_in_use(task_id: str) -> RunConflict:
    return RunConflict(
        f"The id {task_id!r} is in use by a task with another payload, user or tenant. "
        "Give this task a new id."
    )
