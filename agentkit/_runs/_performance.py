"""One agent performing one task: the part that a root run and a delegation share."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import anyio
from anyio.lowlevel import checkpoint
from opentelemetry.trace import Span, SpanKind

from agentkit._calls._state import CURRENT, Frame
from agentkit._journal._journal import Record
from agentkit._tracing._attributes import as_text, message_attribute, total_attributes
from agentkit._tracing._telemetry import OperationSpan, Telemetry
from agentkit._values._codec import TypeCodec, codec_for, return_codec
from agentkit._values._error_codec import dump_error
from agentkit._values._errors import (
    AgentkitError,
    DataError,
    InvalidOutput,
    RunTimeout,
    first_error,
)
from agentkit._values._events import Event
from agentkit._values._json import to_data
from agentkit._values._result import Result
from agentkit._values._task import Task

log = logging.getLogger("agentkit")
_UNBOUNDED = nullcontext()
_declared: Callable[[Any], TypeCodec | None] = lru_cache(maxsize=1024)(return_codec)


class Performance:
    """`frame` is the agent's own scope. Its terms are narrowed by the agent's defaults."""

    __slots__ = ("_plain", "by", "data", "duration", "error", "frame", "output", "task", "trace_id")

    def __init__(self, frame: Frame, task: Task[Any]) -> None:
        self.frame = frame
        self.task = task
        agent = frame._work.agent
        self.by = agent.name
        self.output: Any = None  # as `handle` returned it
        self.data: Any = None  # as the journal holds it
        self.error: Exception | None = None
        self._plain = False  # it is known that the output has no declared type
        self.duration = 0.0
        self.trace_id: str | None = None
        if not (agent.policy or agent.budget or agent.approver is not None or agent.debug):
            return
        terms = frame._terms = frame._terms.copy()
        if agent.policy is not None:
            terms.add_policies(agent.policy)
        if agent.budget is not None:
            terms.add_default_budgets(agent.budget)
        if terms.approver is None:
            terms.approver = agent.approver
        if agent.debug and _log_event not in terms.observers:
            terms.observers += (_log_event,)

    async def play(
        self, scope: anyio.CancelScope | None, timeout: float | None, began: float
    ) -> None:
        """Run `handle`. A failure is kept in `error`; only cancellation passes through."""
        frame: Any = self.frame
        run, agent = frame._run, frame._work.agent
        token = CURRENT.set(frame)
        try:
            with scope or _UNBOUNDED:
                if run.scope.cancel_called:
                    await checkpoint()
                if not agent._agentkit.ready:
                    await agent._agentkit.initialize(agent, run.core)
                self._keep(await agent.handle(self.task, frame))
            if scope is not None and scope.cancelled_caught:
                raise RunTimeout(f"Agent {agent.name!r} did not finish in {timeout or 0:g} s.")
        except Exception as raised:
            error = first_error(raised)
            self.error = error if isinstance(error, Exception) else raised
            if isinstance(error, AgentkitError):
                self._keep_partial(error)
            elif not run.scope.cancel_called:
                log.error("Agent %r raised", agent.name, exc_info=raised)
        finally:
            CURRENT.reset(token)
            self.duration = run.backend.current_time() - began

    def _keep(self, output: Any) -> None:
        agent, task = self.frame._work.agent, self.task
        if isinstance(output, Result):  # the agent passes on the work of another
            self.by = output.agent
            if output.error is not None:
                self.data = to_data(output.output)
            output = output.unwrap()
        if task.output_type is not None or task.output_schema is not None:
            output = task.parse(output)
        shape = output_shape(agent, task)
        self._plain = shape is None
        try:
            self.data = to_data(output) if shape is None else shape.dump(output)
        except DataError as error:
            raise InvalidOutput(f"The output of agent {agent.name!r} is lost. {error}") from None
        self.output = output

    def _keep_partial(self, error: AgentkitError) -> None:
        if error.partial_output is not None:
            try:
                self.data = to_data(error.partial_output)
            except DataError:
                log.warning("The partial output of %r cannot be stored", self.by)

    def outcome(self) -> Record:
        """How it ended, for the journal."""
        record: Record = {"out": self.data}
        if self.error is not None:
            record["error"] = dump_error(self.error)
        if self.by != self.frame._work.agent.name:
            record["by"] = self.by
        if self.frame._work.trust != "trusted":
            record["trust"] = self.frame._work.trust
        return record

    def result(self) -> Result[Any]:
        frame = self.frame
        work = frame._work
        if self.error is None and not self._plain:
            output = typed_output(work.agent, self.task, self.data)
        else:
            output = to_data(self.data)
        status: Any = "completed" if self.error is None else "failed"
        result = Result(
            status=status, output=output, agent=self.by, run_id=frame._run.run_id, usage=work.usage
        )
        result.error, result.session_id = self.error, frame._terms.session_id
        result.steps, result.calls, result.trust = work.steps, work.calls, work.trust
        result.duration, result.trace_id = self.duration, self.trace_id
        return result

    def operation(
        self, telemetry: Telemetry, *, parent: str | None = None, link: str | None = None
    ) -> OperationSpan:
        frame = self.frame
        agent, terms = frame._work.agent, frame._terms
        name = "invoke_workflow" if agent.workflow else "invoke_agent"
        attributes = {
            "gen_ai.operation.name": name,
            "gen_ai.agent.name": agent.name,
            "gen_ai.agent.version": agent.version,
            "gen_ai.conversation.id": terms.session_id,
            "agentkit.agent.snapshot_id": agent.snapshot_id,
            "agentkit.run.id": frame._run.run_id,
        }
        if not frame._path:
            attributes["agentkit.run.root"] = frame._run.root_id
        if agent.workflow:
            attributes["gen_ai.workflow.name"] = agent.name
        if agent._agentkit.remote:
            attributes["gen_ai.provider.name"] = "agentkit"
        if terms.user_id is not None:
            attributes["user.id"] = terms.user_id
        if terms.tenant_id is not None:
            attributes["agentkit.tenant.id"] = terms.tenant_id
        if terms.audit_id is not None:
            attributes["agentkit.audit.id"] = terms.audit_id
        if telemetry.capture:
            attributes["gen_ai.input.messages"] = message_attribute("user", self.task.prompt)
        kind = SpanKind.CLIENT if agent._agentkit.remote else SpanKind.INTERNAL
        label = f"{name} {agent.name}"
        operation = OperationSpan(telemetry, label, attributes, kind, parent=parent, link=link)
        if (span := operation.span.get_span_context()).is_valid:
            self.trace_id = f"{span.trace_id:032x}"
        return operation

    def report(self, operation: OperationSpan, status: str) -> None:
        span: Span = operation.span
        work, telemetry = self.frame._work, self.frame._run.telemetry
        span.set_attributes(
            {"agentkit.status": status, "agentkit.trust": work.trust} | total_attributes(work.usage)
        )
        if self.error is not None:
            operation.fail(self.error)
        elif status == "completed" and telemetry is not None and telemetry.capture:
            span.set_attribute(
                "gen_ai.output.messages", message_attribute("assistant", as_text(self.data))
            )


def output_shape(agent: Any, task: Task[Any]) -> TypeCodec | None:
    """The declared type: the task's, or the agent's, or the one that `handle` is annotated with."""
    if task.output_type is not None:
        return codec_for(task.output_type)
    if task.output_schema is not None:
        return None
    if agent.output_type is not None:
        return codec_for(agent.output_type)
    return _declared(type(agent).handle)


def typed_output(agent: Any, task: Task[Any], data: object) -> Any:
    shape = output_shape(agent, task)
    return to_data(data) if shape is None else shape.load_or_keep(data)


def _log_event(event: Event) -> None:
    log.debug("%s", event.to_json())
