"""Starts, resumes and cancels the runs of one runtime."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import anyio

from agentkit._runs._agent import Agent, agent_state
from agentkit._runs._claiming import NeedsPlace
from agentkit._runs._config import RunConfig
from agentkit._runs._interceptors import interceptors
from agentkit._runs._invocation import AgentInvocation, with_agent_defaults
from agentkit._runs._options import ResumeOptions, RunOptions, apply_options, timeout_seconds
from agentkit._runs._output import typed_output
from agentkit._runs._request import RunRequest
from agentkit._runs._results import announce, is_result_only_in_store, live_result, typed_result
from agentkit._runs._run import Run
from agentkit._runs._scope import InvocationState, Scope
from agentkit._runs._services import Services
from agentkit._runs._waiting_line import WaitingLine
from agentkit._storage._header_store import StoredHeader
from agentkit._storage._headers import (
    FINAL_STATUSES,
    RESTING_STATUSES,
    RunHeader,
    RunStatus,
    StoredRun,
    run_info,
)
from agentkit._storage._undo import LEFT_TO_UNDO
from agentkit._values._errors import (
    AgentStopped,
    NotFound,
    StoreError,
    UsageError,
    run_cancelled,
)
from agentkit._values._events import Observer, ResultEvent
from agentkit._values._result import Result, failed_result
from agentkit._values._task import Task

_MAX_REMEMBERED = 10_000


@dataclass(frozen=True, slots=True)
class _OpenRun:
    """What a resume in this process can use, and the store cannot hold."""

    agent: Agent
    task: Task[Any]
    config: RunConfig
    is_essential: bool
    """The run cannot go on in the background, or its agent cannot hear of its end, without this."""


class RunManager:
    """Starts, resumes and cancels runs, and knows which of them are live in this process.

    Args:
        services: What the runs share.
        remote_agent: Makes the stand-in for the agent of a name on the bus.
    """

    def __init__(self, services: Services, remote_agent: Callable[[str], Agent]) -> None:
        self.services = services
        self.waiting_line = WaitingLine(services)
        self._remote_agent = remote_agent
        self._agents: dict[str, list[Agent]] = {}
        self._attempts: dict[Run, None] = {}  # including those that have no lease yet
        self._live: dict[str, Run] = {}
        self._open_runs: dict[str, _OpenRun] = {}
        self._agents_with_open_runs: dict[str, Agent] = {}  # so that `resume` works after a stop
        self._attempt_listeners: list[Callable[[Run], None]] = []
        self._shutdown_error: AgentStopped | None = None
        self._is_closing = False
        services.repository.add_cancel_listener(self.note_cancelled)

    # The started agents

    @property
    def agents(self) -> list[Agent]:
        return [agent for same_name in self._agents.values() for agent in same_name]

    @property
    def is_in_use(self) -> bool:
        """Whether any agent is started here, or any open run is remembered."""
        return bool(self._agents or self._open_runs)

    def agents_named(self, name: str) -> Sequence[Agent]:
        return self._agents.get(name, ())

    def add_agent(self, agent: Agent) -> None:
        self._agents.setdefault(agent.name, []).append(agent)

    def remove_agent(self, agent: Agent) -> None:
        self._agents[agent.name].remove(agent)
        if not self._agents[agent.name]:
            del self._agents[agent.name]

    # Starting a run

    def new_request(
        self,
        agent: Agent,
        task: Task[Any],
        options: RunOptions,
        config: RunConfig,
        listener: Observer | None = None,
    ) -> RunRequest:
        """Apply a caller's options and the runtime's defaults to `config`.

        `listener` gets the run's events, and makes its models stream.
        """
        if options:
            apply_options(config, options)
        config.middleware, config.observers = self.services.middleware, self.services.observers
        for middleware, model in interceptors:
            config.middleware = (middleware, *config.middleware)
            config.model = model or config.model
        if listener is not None:
            config.observers += (listener,)
            config.streaming = True
        timeout = timeout_seconds(options["timeout"]) if "timeout" in options else agent.timeout
        return RunRequest(agent, task, config, options.get("run_id"), timeout)

    def new_run(self, request: RunRequest) -> Run:
        return Run(self.services, request)

    async def execute(
        self, run: Run, *, wait: bool = True, is_counted: bool = False
    ) -> Result[Any]:
        """Make one attempt at a run: run it, or wait for whoever does, or read its result.

        If the store fails or the runtime closes, the result has that error and the run stays open.

        Args:
            run: The attempt.
            wait: Whether to wait if another process is running it. If not, the result's error
                is `LeaseLost`.
            is_counted: The calling task already counts as work in progress.

        Raises:
            RunConflict: The id belongs to a run with another agent, task, user or tenant.
        """
        tasks, request = self.services.tasks, run.request
        if request.agent.spawns and not tasks.can_start:
            return await tasks.run_with_own_group(partial(self.execute, run, wait=wait))
        try:
            result = await self._attempt(run, wait, is_counted)
        except BaseException:
            if run.undo_follows and run.queue_lane is None:  # the caller was cancelled
                with anyio.CancelScope(shield=True):
                    await self._undo(run)
            raise
        if run.undo_follows and run.left_open_by is None:
            undone = await self._undo(run)
            if undone.status == "paused":
                result = undone
            else:
                result.calls = undone.calls or result.calls
        was_given_up = request.only_if is not None and run.status is None
        if request.config.observers and run.is_root and not was_given_up:
            announce(run, result)
        return result

    async def _undo(self, ended: Run) -> Result[Any]:
        """Make the attempt that undoes the calls of a run which has just ended."""
        request = replace(
            ended.request, run_id=ended.id, is_resume=True, config=ended.request.config.copy()
        )
        request.only_if = request.on_stored = None
        return await self._attempt(self.new_run(request), True, False)

    async def _attempt(self, run: Run, wait: bool, is_counted: bool) -> Result[Any]:
        tasks, request = self.services.tasks, run.request
        # Once a runtime has closed, its agents are stopped, and could only fail a resumed run.
        if self._shutdown_error and (
            self._is_closing or (request.is_resume and self.services.durable)
        ):
            run.stop_for_shutdown(self._shutdown_error)
        self._attempts[run] = None
        if not is_counted:
            tasks.begin_work()
        try:
            if request.in_background:
                # A plain cancellation would make the agent clean up as if the run were over.
                with anyio.CancelScope(shield=True):
                    result = await self._claim_and_invoke(run, wait)
            else:
                result = await self._claim_and_invoke(run, wait)
        finally:
            del self._attempts[run]
            for listener in self._attempt_listeners:
                listener(run)
            if not is_counted:
                tasks.end_work()
        return result

    def add_attempt_listener(self, listener: Callable[[Run], None]) -> None:
        """Have `listener` called whenever an attempt is over, however it went."""
        self._attempt_listeners.append(listener)

    async def _claim_and_invoke(self, run: Run, wait: bool) -> Result[Any]:
        request = run.request
        try:
            try:
                finished = await run.claim(wait=wait)
            except NeedsPlace as queued:
                finished = await self._claim_in_turn(run, queued.stored)
        except (StoreError, AgentStopped) as error:
            run.leave_open(error)
            return failed_result(request.agent.name, run.id, error)
        if finished is None or finished.is_finished:
            self._open_runs.pop(run.id, None)
        if finished is not None:
            return typed_result(finished, request)
        config = with_agent_defaults(request.config, request.agent)
        scope = Scope(
            run,
            "",
            config,
            InvocationState(request.agent, run.trust, None),
            (),
            request.inside_tool,
        )
        invocation = AgentInvocation(scope, request.task)
        self._live[run.id] = run
        try:
            if request.on_stored is not None:
                request.on_stored()
            status = await invocation.run_as_root()
        except BaseException:
            status, error_or_none = run.decide_status_when_cancelled()
            invocation.fail(error_or_none)
            with anyio.CancelScope(shield=True):
                await self._close(run, invocation, status)
            raise
        await self._close(run, invocation, status)
        if is_result_only_in_store(run, invocation):
            try:
                if (stored := await self._load_if_ended(run.id)) is not None:
                    return typed_result(stored, request)
            except StoreError as error:
                # "completed" describes only the undo, so it must not be returned as the result.
                if status == "completed" and invocation.error is None:
                    return failed_result(request.agent.name, run.id, error)
        return live_result(run, invocation, status)

    async def _load_if_ended(self, run_id: str) -> StoredRun | None:
        header = await self.services.repository.find_header(run_id)
        if header is None or "end" not in header:
            return None
        if header["status"] in FINAL_STATUSES:
            self._open_runs.pop(run_id, None)
        return await self.services.repository.load(run_id, header)

    async def _claim_in_turn(self, run: Run, stored: StoredHeader) -> StoredRun | None:
        """Claim a run when its queue has a place for it, or return how it went elsewhere."""
        repository = self.services.repository
        self._remember(run)
        while True:
            has_queued = await self.waiting_line.wait_for_place(run, stored)
            if run.suspending and run.stop_error is not None:
                raise run.stop_error
            if run.stop_error is not None:
                await repository.cancel(run.id, run.stop_error)
            try:
                return await run.claim(wait=True)
            except NeedsPlace as queued:
                stored = queued.stored
            if has_queued and stored.header["status"] in RESTING_STATUSES:
                return await repository.load(run.id, stored.header)

    async def _close(self, run: Run, invocation: AgentInvocation, status: RunStatus) -> None:
        """Store how the attempt ended. If the store fails, that becomes the attempt's error."""
        request = run.request
        try:
            if status in FINAL_STATUSES and run.journal.has_unreplayed:
                try:
                    await invocation.scope.settle_unreplayed()
                except StoreError as error:
                    run.leave_open(error)
                    status = "running"
            can_undo = any(call.undo in LEFT_TO_UNDO for call in invocation.scope.state.calls)
            outcome, last_records = invocation.outcome(), invocation.last_records()
            await run.close(status, outcome, last_records, invocation.duration, can_undo=can_undo)
        except StoreError as error:
            run.leave_open(error)
        finally:
            if self._live.get(run.id) is run:
                del self._live[run.id]
        if run.left_open_by is not None:
            invocation.fail(run.left_open_by)
        if self.services.is_read_only:
            return
        has_ended = status in FINAL_STATUSES and run.left_open_by is None
        if has_ended and not run.is_undoing:
            succeeded = status == "completed"
            agent_state(request.agent).count_run(succeeded=succeeded, duration=invocation.duration)
        if run.is_root and (run.undo_follows or not has_ended):
            self._remember(run)
        elif run.is_root and status == "failed":
            self._agents_with_open_runs[request.agent.name] = request.agent  # for a retry

    # Resuming

    async def resume(
        self, run_id: str, options: ResumeOptions, listener: Observer | None = None
    ) -> Result[Any]:
        """Go on with an open run, or return the result of a finished one."""
        run_id, header = await self.find_run_to_resume(run_id, options)
        if header["status"] not in FINAL_STATUSES or self.agent_for(run_id, header) is not None:
            request = self.resume_request(run_id, header, options, listener)
            return await self.execute(self.new_run(request))
        result = (await self.services.repository.load(run_id, header)).result()
        if listener is not None:
            listener(ResultEvent(agent=header["agent"], run_id=run_id, result=result))
        return result

    async def find_run_to_resume(
        self, run_id: str, options: ResumeOptions
    ) -> tuple[str, RunHeader]:
        """Check the options of a resume, and return the id and the header of the run's root."""
        if unknown := options.keys() - ResumeOptions.__optional_keys__:
            raise UsageError(
                f"A resume has no option {min(unknown)!r}, because a run keeps the options that "
                "it began with. It takes deps, approver and model."
            )
        if isinstance(model := options.get("model"), str):
            self.services.find_model(model)  # a misspelling must not fail the run
        # A child run can only be resumed by its caller.
        run_id, header, _ = await self.services.repository.headers.get_root(run_id)
        return run_id, header

    def resume_request(
        self,
        run_id: str,
        header: RunHeader,
        options: ResumeOptions | None = None,
        listener: Observer | None = None,
    ) -> RunRequest:
        """Return the request that resumes a stored run, or raise `NotFound` if it has no agent."""
        agent = self.agent_for(run_id, header)
        if agent is None and not self.agents_named(header["agent"]):
            agent = self._agents_with_open_runs.get(header["agent"])
        if agent is None:
            advice = "Start it on this runtime."
            if self.agents_named(header["agent"]):
                advice = "It only stands by here, so use the process in which it leads."
            raise NotFound(f"Run {run_id!r} needs the agent {header['agent']!r}. {advice}")
        known = self._open_runs.get(run_id)
        task = known.task if known else Task.from_data(header["task"])
        config = known.config.copy() if known else RunConfig()
        config.user_id = header["terms"].get("user_id")
        config.tenant_id = header["terms"].get("tenant_id")
        if options and options.get("model"):
            config.model = None  # otherwise the old model would outrank a function that picks one
        given: Any = {**(options or {}), "run_id": run_id}
        request = self.new_request(agent, task, given, config, listener)
        request.is_resume = True
        return request

    async def unattended_request(
        self, run_id: str, header: RunHeader, options: ResumeOptions | None = None
    ) -> RunRequest:
        """Return the request for a resume whose `deps` are built, unless this process has them."""
        request = self.resume_request(run_id, header, options)
        await self.build_deps(request, header)
        return request

    async def build_deps(self, request: RunRequest, header: RunHeader) -> None:
        """Give a stored run the `deps` that `deps_factory` builds, if it needs them."""
        factory = self.services.deps_factory
        needs_deps = "deps" in header.get("needs", ()) or self.services.deps is None
        if factory is not None and needs_deps and request.config.deps is None:
            deps = factory(run_info(request.run_id or "", header))
            request.config.deps = await deps if inspect.isawaitable(deps) else deps
            request.has_built_deps = True

    def missing_objects(self, run_id: str, needs: Sequence[str]) -> list[str]:
        """Return which of the objects that a run was given this process cannot supply."""
        config = known.config if (known := self._open_runs.get(run_id)) else RunConfig()
        is_supplied = {
            "deps": config.deps is not None or self.services.deps_factory is not None,
            "model": config.model is not None or any(model for _, model in interceptors),
        }
        return [name for name in needs if not is_supplied[name]]

    async def stored_result(
        self, run_id: str, header: RunHeader, task: Task[Any] | None
    ) -> Result[Any]:
        """Return a run's result from the store, with a typed output if its agent is here."""
        result = (await self.services.repository.load(run_id, header)).result()
        if result.ok and (agent := self.agent_for(run_id, header)) is not None:
            task = task or Task.from_data(header["task"])
            result.output = typed_output(agent, task, result.output)
        return result

    def agent_for(self, run_id: str, header: RunHeader) -> Agent | None:
        """Return the agent of this runtime that can go on with a stored run, if there is one."""
        known = self._open_runs.get(run_id)
        if header.get("remote"):
            return known.agent if known else self._remote_agent(header["agent"])
        started = self.agents_named(header["agent"])
        if known is not None and (known.agent in started or not started):
            return known.agent
        return next((agent for agent in started if agent.state != "standby"), None)

    # The open runs that are remembered here

    @property
    def remembers_any(self) -> bool:
        return bool(self._open_runs)

    def remembers(self, run_id: str) -> bool:
        return run_id in self._open_runs

    def remembered_task(self, run_id: str) -> Task[Any] | None:
        known = self._open_runs.get(run_id)
        return None if known is None else known.task

    def inherit_open_runs(self, parent: Self) -> None:
        """After a fork, remember the paused runs that the parent process could resume."""
        self._open_runs = parent._open_runs
        self._agents_with_open_runs = parent._agents_with_open_runs

    def _remember(self, run: Run) -> None:
        """Keep what a resume could not get from the store or the started agents, if anything."""
        request, config = run.request, run.request.config
        agent, state = request.agent, agent_state(request.agent)
        wants_news = state.has_on_cancelled or "on_cancelled" in vars(agent)
        is_essential = bool(request.objects_given()) or wants_news or state.is_remote
        is_useful = (
            any(budget.key is None for budget in config.budgets)
            or request.task.output_type is not None
            or self.agents_named(agent.name) != [agent]
        )
        if not (is_essential or is_useful):
            self._agents_with_open_runs[agent.name] = agent
            return
        deps = None if request.has_built_deps else config.deps
        kept = RunConfig(deps=deps, budgets=config.budgets, model=config.model)
        self._open_runs[run.id] = _OpenRun(agent, request.task, kept, is_essential)
        if self.services.durable and len(self._open_runs) > _MAX_REMEMBERED:
            ids = (each_id for each_id, each in self._open_runs.items() if not each.is_essential)
            self._open_runs.pop(next(ids, ""), None)

    # Stopping

    def live_run(self, run_id: str) -> Run | None:
        """Return the attempt that is running here under this id, if there is one."""
        return self._live.get(run_id)

    def live_runs_of(self, agent: Agent) -> list[Run]:
        return [run for run in self._live.values() if run.request.agent is agent]

    async def cancel(self, run_id: str, *, undo: bool = True) -> bool:
        """End a run for good, wherever it is. Return False if it had already ended."""
        repository, error = self.services.repository, run_cancelled(run_id)
        if (live := self._live.get(run_id)) is not None:
            if not undo:
                live.forgo_undo()
            elif live.is_undoing and live.is_root:
                return False
            live.stop(error, resumable=False)
            await self.services.tasks.wait_until(lambda: self._live.get(run_id) is not live)
        if await repository.cancel(run_id, error, undo=undo) or live is not None:
            return True
        await repository.get_header(run_id)  # raises if there is no such run
        return False

    async def note_cancelled(self, run_id: str, error: Exception) -> None:
        """Act on the news that a run has been cancelled in the store."""
        if (live := self._live.get(run_id)) is not None and not (live.is_undoing and live.is_root):
            live.stop(error, resumable=False)
        if (known := self._open_runs.get(run_id)) is not None:
            header = await self.services.repository.find_header(run_id)
            if header is None or "undoing" not in header:  # an undo needs the run's deps
                self._open_runs.pop(run_id, None)
            await known.agent.on_cancelled(run_id)

    async def note_ended_elsewhere(self, run_id: str) -> None:
        """Act on the news that a run has ended, perhaps in another process."""
        self.waiting_line.note_change(run_id)
        if run_id not in self._open_runs:
            return
        header = await self.services.repository.find_header(run_id)
        if header is None or header["status"] == "cancelled":
            await self.note_cancelled(run_id, run_cancelled(run_id))
        elif header["status"] in FINAL_STATUSES:
            self._open_runs.pop(run_id, None)

    def open(self) -> None:
        self._shutdown_error = None

    def begin_closing(self) -> None:
        """Interrupt every run, and any that begins from now on. They all stay open."""
        self._shutdown_error = AgentStopped("The runtime closed. The run can be resumed.")
        self._is_closing = True
        for run in [*self._attempts]:
            run.stop_for_shutdown(self._shutdown_error)

    async def close_when_cancelled(self) -> None:
        """Pass on a cancellation of the whole runtime to the runs that are shielded from it."""
        try:
            await anyio.sleep_forever()
        finally:
            self.begin_closing()

    async def wait_for_attempts(self) -> None:
        await self.services.tasks.wait_until(lambda: not self._attempts)

    def finish_closing(self) -> None:
        self._is_closing = False
