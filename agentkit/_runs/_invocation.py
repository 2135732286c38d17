"""One agent working on one task, either as the root of a run or as a delegate."""

import logging
import math
from collections.abc import Awaitable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled
from opentelemetry.trace import SpanKind

from agentkit._runs._agent import DEFAULT_TIMEOUT, Agent, agent_state
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._config import RunConfig
from agentkit._runs._failures import as_failure
from agentkit._runs._guarding import InputGuarding, OutputGuarding, drop_partial_output
from agentkit._runs._output import output_as_data, typed_output
from agentkit._runs._scope import Scope
from agentkit._runs._source_tools import add_external_tools, source_tools
from agentkit._runs._undo_scope import UndoScope
from agentkit._storage._headers import FINAL_STATUSES, TRACE_RECORD, RunStatus
from agentkit._storage._records import Record
from agentkit._storage._retry_journal import EARLIER_USAGE
from agentkit._tracing._attributes import as_text, message_attribute, total_attributes
from agentkit._tracing._telemetry import OperationSpan, Telemetry
from agentkit._values._error_codec import dump_error, error_trail, load_error
from agentkit._values._errors import (
    AgentkitError,
    DataError,
    HandedBack,
    RunTimeout,
    safe_message,
)
from agentkit._values._events import (
    AgentFinishedEvent,
    AgentStartedEvent,
    Event,
    RunStartedEvent,
    task_id_of,
)
from agentkit._values._files import has_files
from agentkit._values._json import to_data
from agentkit._values._message import traceparent
from agentkit._values._result import Result
from agentkit._values._task import Task

log = logging.getLogger("agentkit")


def with_agent_defaults(config: RunConfig, agent: Agent) -> RunConfig:
    """Return `config` narrowed by the agent's own policy, budget, approver and other settings."""
    has_guard = agent_state(agent).output_guard is not None
    if not (agent.policy or agent.budget or agent.approver is not None or agent.debug or has_guard):
        return config
    config = config.copy()
    config.text_guards += has_guard
    config.answer_guards += has_guard
    if agent.policy is not None:
        config.add_policies(agent.policy)
    if agent.budget is not None:
        config.add_default_budgets(agent.budget)
    if config.approver is None:
        config.approver = agent.approver
    if agent.debug and _log_event not in config.observers:
        config.observers += (_log_event,)
    return config


class AgentInvocation:
    """Runs one agent on one task, and owns the outcome.

    Args:
        scope: The agent's own scope, whose configuration includes the agent's defaults.
        task: What the agent is asked to do.
    """

    def __init__(self, scope: Scope, task: Task[Any]) -> None:
        self.scope = scope
        self.output: Any = None
        """What `handle` returned."""
        self.output_data: Any = None
        """The output as JSON data. After a failure, it is the partial output, if there is one."""
        self.error: Exception | None = None
        self.duration = 0.0
        self._task = scope.state.task = task
        self._agent = scope.state.agent
        self._agent_state = agent_state(self._agent)
        self._done_by = self._agent.name
        self._timed_out = False
        self._trace_id: str | None = None
        self._guarded_prompt: str | None = None
        self._undo_scope: UndoScope | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the agent ended with an error. Handing a conversation back is no failure."""
        return self.error is not None and not isinstance(self.error, HandedBack)

    def run_as_root(self) -> Awaitable[RunStatus]:
        """Run the agent inside the run's cancel scope, and return how the attempt stands."""
        telemetry = self.scope.run.telemetry
        return self._run_as_root() if telemetry is None else self._run_as_root_in_span(telemetry)

    async def _run_as_root_in_span(self, telemetry: Telemetry) -> RunStatus:
        run, request = self.scope.run, self.scope.run.request
        # A resumed run continues the trace of its first attempt. A child continues its caller's.
        parent = (run.first_span if request.parent_id is None else None) or request.trace_parent
        operation = self._start_span(telemetry, parent=parent, link=request.trace_link)
        with operation as span:
            if run.first_span is None and (own := traceparent(span.get_span_context())):
                run.journal.add(TRACE_RECORD, {"parent": own})
            status = await self._run_as_root()
            self._describe_outcome(operation, status)
        return status

    async def _run_as_root(self) -> RunStatus:
        run = self.scope.run
        now, timeout = run.now(), self._timeout_to_enforce(run.timeout)
        if timeout is not None:
            run.cancel_scope.deadline = now + timeout - run.elapsed_before
        if run.is_root and (config := self.scope.config).observers and config.wants_all_events:
            source = self.scope.event_source()
            self.scope.emit(RunStartedEvent(**source, session_id=config.session_id))
        if run.journal.has_unreplayed and (earlier := run.journal.take(EARLIER_USAGE)):
            self.scope.restore([earlier])
        await self._call_agent(run.cancel_scope, timeout, now)
        # A root run is undone by an attempt of its own, and so is a child run that was cut short.
        if self._undo_scope is not None and not (run.is_root or run.cancel_scope.cancel_called):
            run.cancel_scope.deadline = math.inf
            with run.linked_cancel_scope():
                await self._undo_if_failed(self._undo_scope)
        status, self.error = run.decide_status(self.error)
        if status == "blocked":
            self.output_data = None
        if self.scope.config.observers and status in FINAL_STATUSES:
            self._report_end()
        return status

    async def run_as_delegate(self, timeout: float | None) -> None:
        """Run the agent inside its caller's task."""
        if (telemetry := self.scope.run.telemetry) is None:
            await self._run_as_delegate(timeout)
            return
        operation = self._start_span(telemetry)
        with operation:
            await self._run_as_delegate(timeout)
            self._describe_outcome(operation, "failed" if self.has_failed else "completed")

    async def _run_as_delegate(self, timeout: float | None) -> None:
        run = self.scope.run
        now, timeout = run.now(), self._timeout_to_enforce(timeout)
        deadline = math.inf if timeout is None else now + timeout
        is_tighter = deadline < anyio.current_effective_deadline()
        time_limit = anyio.CancelScope(deadline=deadline) if is_tighter else None
        await self._call_agent(time_limit, timeout, now)
        if self.error is None and run.journal.has_unreplayed:
            run.block_if_unreplayed(self.scope.path, f"of agent {self._agent.name!r} finished")
        if run.cancel_scope.cancel_called or run.suspending:
            # What the agent returned or raised while the run was unwinding is not its result.
            await checkpoint_if_cancelled()
        if self._timed_out and run.journal.has_unreplayed:
            await run.suspend_on_outage(self.scope.settle_unreplayed())
        if self._undo_scope is not None:
            await (
                self._undo_if_failed(self._undo_scope)
                if self.has_failed
                else self._undo_scope.keep()
            )
        if self.scope.config.observers:
            self._report_end()

    async def _undo_if_failed(self, undo_scope: UndoScope) -> None:
        if self.error is not None and self.has_failed:
            await undo_scope.undo(self.error)

    def _timeout_to_enforce(self, timeout: float | None) -> float | None:
        """Leave a timeout that nobody chose to an agent that has asked to enforce it itself."""
        if self.scope.run.is_undoing and not self.scope.path:
            return None
        state = self._agent_state
        is_default = timeout == self._agent.timeout == DEFAULT_TIMEOUT
        if state.enforces_own_timeout and is_default and not state.is_timeout_given:
            self.scope.state.own_timeout = timeout
            return None
        return timeout

    async def _call_agent(
        self, cancel_scope: anyio.CancelScope | None, timeout: float | None, began: float
    ) -> None:
        """Call `handle`. A failure is kept in `error`, and only a cancellation is raised."""
        run, agent, state = self.scope.run, self._agent, self._agent_state
        time_limit: AbstractContextManager[object] = cancel_scope or nullcontext()
        if self.scope.config.observers and self._is_reported():
            source = self.scope.event_source()
            self.scope.emit(AgentStartedEvent(**source, task_id=self._task_id()))
        if cancel_scope is not None:
            run.activity.add_timeout(cancel_scope)
        try:
            with time_limit:
                # asyncio keeps a cancelled timer for a while, with the context variables that it
                # was set under. If they led to this run, the whole run would stay in memory.
                token = CURRENT_CONTEXT.set(ctx := self.scope.new_context())
                try:
                    if run.cancel_scope.cancel_called:
                        await checkpoint()
                    if not state.is_initialized:
                        await state.initialize(agent, run.services.agents_to_clean_up)
                    if getattr(agent.tools, "sources", None) or run.services.tools.sources:
                        async with source_tools(self.scope):
                            await self._handle(ctx)
                    else:
                        await self._handle(ctx)
                finally:
                    CURRENT_CONTEXT.reset(token)
            if cancel_scope is not None and cancel_scope.cancelled_caught:
                self._timed_out = True
                raise RunTimeout(f"Agent {agent.name!r} did not finish in {timeout or 0:g} s.")
        except BaseException as raised:
            if (error := as_failure(raised)) is None:
                raise
            self.error = error
            if run.journal.has_unreplayed and not (
                self._timed_out or run.cancel_scope.cancel_called
            ):
                run.block_if_unreplayed(self.scope.path, f"raised {error!r:.300}")
                if run.suspending:
                    log.error("Agent %r raised during a replay", agent.name, exc_info=raised)
            if state.output_guard is not None:
                drop_partial_output(error)
            if isinstance(error, AgentkitError):
                self._accept_partial_output(error)
            elif not run.cancel_scope.cancel_called:
                log.error("Agent %r raised", agent.name, exc_info=raised)
        finally:
            if cancel_scope is not None:
                run.activity.remove_timeout(cancel_scope)
            self.duration = run.now() - began

    async def _handle(self, ctx: Any) -> None:
        """Call `handle` between the agent's guards, and keep its output."""
        scope, agent, task, state = self.scope, self._agent, self._task, self.scope.state
        own = self._agent_state
        if not scope.path and scope.run.is_undoing:
            self.output = self.output_data = await scope.run.services.undo_run(scope)
            return
        if own.undo_on_failure:
            self._undo_scope = UndoScope(scope)
            if (error := self._undo_scope.earlier_error) is not None:  # it may have been a timeout
                await scope.run.suspend_on_outage(scope.settle_unreplayed())
                raise error
        if scope.run.task_has_files and not scope.path:
            task = await scope.run.suspend_on_outage(scope.run.files.load_task(task))
        for message in task.conversation:
            state.lower_trust(message.trust)
        if scope.config.external_tools:
            add_external_tools(scope)
        if own.input_guard is not None:
            task = await scope.perform(guarding := InputGuarding(scope, own.input_guard, task))
            if has_files(guarding.record):
                task = await scope.run.suspend_on_outage(scope.run.files.load_task(task))
            self._guarded_prompt = task.prompt
        output = await agent.handle(task, ctx)
        if isinstance(output, Result):  # the agent passes on the work of another agent
            self._done_by = output.agent
            if output.error is not None and own.output_guard is None:
                self.output_data = to_data(output.output)
            output = output.unwrap()
        is_typed = task.output_type is not None or task.output_schema is not None
        if own.output_guard is not None and not (state.guarded and state.guarded[0] is output):
            output = task.parse(output) if is_typed else output
            output = await scope.perform(OutputGuarding(scope, own.output_guard, output))
        if is_typed:
            output = task.parse(output)
        self.output_data = output_as_data(agent, task, output, state.output_type)
        self.output = output

    def _accept_partial_output(self, error: AgentkitError) -> None:
        if error.partial_output is not None:
            try:
                self.output_data = to_data(error.partial_output)
            except DataError:
                log.warning("The partial output of %r cannot be stored", self._done_by)

    def fail(self, error: Exception | None) -> None:
        """Replace the outcome with an error that arose outside the agent's code."""
        self.error = error

    def outcome(self) -> Record:
        """Return the outcome in the form in which it is stored."""
        record: Record = {"out": self.output_data}
        if self.error is not None:
            record["error"] = dump_error(self.error)
            if len(trail := error_trail(self.error)) > 1:
                record["trail"] = trail[1:]
        if self._done_by != self._agent.name:
            record["by"] = self._done_by
        if self.scope.state.output_type is not None:
            record["output_type"] = self.scope.state.output_type
        if self.scope.state.trust != "trusted":
            record["trust"] = self.scope.state.trust
        return record

    def last_records(self) -> dict[str, Record]:
        """Return the records that must be stored in the same commit as the run's final status."""
        if self._undo_scope is None or self.has_failed:
            return {}
        return self._undo_scope.record_of_success()

    def restore_outcome(self, record: Record) -> None:
        """Take the outcome from what `outcome` returned in an earlier attempt."""
        self.output_data, self._done_by = record.get("out"), record.get("by", self._agent.name)
        self.error = load_error(record["error"]) if "error" in record else None
        self.scope.state.output_type = record.get("output_type")

    def result(self) -> Result[Any]:
        scope, state = self.scope, self.scope.state
        if self.error is None and (scope.path or not scope.run.is_undoing):
            output = typed_output(self._agent, self._task, self.output_data, state.output_type)
        else:
            output = to_data(self.output_data)
        return Result(
            status="completed" if self.error is None else "failed",
            output=output,
            agent=self._done_by,
            run_id=scope.run.id,
            session_id=scope.config.session_id,
            error=self.error,
            usage=state.usage,
            steps=state.steps,
            calls=state.calls,
            duration=self.duration,
            trust=state.trust,
            trace_id=self._trace_id,
        )

    # Events and tracing

    def _is_reported(self) -> bool:
        """A stand-in for a remote agent is left out, since that agent reports itself."""
        is_hidden = self._agent_state.is_remote or self.scope.run.is_undoing
        return self.scope.config.wants_all_events and not is_hidden

    def _task_id(self) -> str:
        return task_id_of(self.scope.run.id, self.scope.path)

    def _report_end(self) -> None:
        if self._is_reported():
            error = safe_message(self.error) if self.error and self.has_failed else None
            source = self.scope.event_source()
            self.scope.emit(AgentFinishedEvent(**source, task_id=self._task_id(), error=error))

    def _start_span(
        self, telemetry: Telemetry, *, parent: str | None = None, link: str | None = None
    ) -> OperationSpan:
        agent, config, run = self._agent, self.scope.config, self.scope.run
        is_remote = self._agent_state.is_remote
        name = "invoke_workflow" if agent.workflow else "invoke_agent"
        attributes = {
            "gen_ai.operation.name": name,
            "gen_ai.agent.name": agent.name,
            "gen_ai.agent.version": agent.version,
            "gen_ai.conversation.id": config.session_id,
            "agentkit.agent.snapshot_id": agent.snapshot_id,
            "agentkit.run.id": run.id,
        }
        if not self.scope.path:
            attributes["agentkit.run.root"] = run.root_id
            if run.retry_of is not None:
                attributes["agentkit.run.retry_of"] = run.retry_of
        if agent.workflow:
            attributes["gen_ai.workflow.name"] = agent.name
        if is_remote:
            attributes["gen_ai.provider.name"] = "agentkit"
        if config.user_id is not None:
            attributes["user.id"] = config.user_id
        if config.tenant_id is not None:
            attributes["agentkit.tenant.id"] = config.tenant_id
        if config.audit_id is not None:
            attributes["agentkit.audit.id"] = config.audit_id
        if telemetry.capture and self._agent_state.input_guard is None:
            attributes["gen_ai.input.messages"] = message_attribute("user", self._task.prompt)
        kind = SpanKind.CLIENT if is_remote else SpanKind.INTERNAL
        title = f"{name} {agent.name}"
        operation = OperationSpan(telemetry, title, attributes, kind, parent=parent, link=link)
        if (span := operation.span.get_span_context()).is_valid:
            self._trace_id = f"{span.trace_id:032x}"
        return operation

    def _describe_outcome(self, operation: OperationSpan, status: str) -> None:
        span, state, telemetry = operation.span, self.scope.state, self.scope.run.telemetry
        attributes = {"agentkit.status": status, "agentkit.trust": state.trust}
        span.set_attributes(attributes | total_attributes(state.usage))
        if telemetry is not None and telemetry.capture and self._guarded_prompt is not None:
            prompt = message_attribute("user", self._guarded_prompt)
            span.set_attribute("gen_ai.input.messages", prompt)
        if self.has_failed and self.error is not None:
            operation.fail(self.error)
        elif status == "completed" and telemetry is not None and telemetry.capture:
            answer = message_attribute("assistant", as_text(self.output_data))
            span.set_attribute("gen_ai.output.messages", answer)


def _log_event(event: Event) -> None:
    log.debug("%s", event.to_json())
