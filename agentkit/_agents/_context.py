"""The context, through which an agent does everything that is guarded, recorded or traced."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, Unpack, cast, overload

from opentelemetry.trace import Span, SpanKind
from typing_extensions import TypeVar

from agentkit._calls._clearance import name_for_policy
from agentkit._calls._delegation import Delegation
from agentkit._calls._gathering import gather
from agentkit._calls._handoffs import hand_back, hand_off
from agentkit._calls._interruption import InterruptibleWork, abandon, abandonment_note
from agentkit._calls._messaging import Sending
from agentkit._calls._middleware import Middleware
from agentkit._calls._model_chain import ModelInvocation
from agentkit._calls._questions import ask
from agentkit._calls._steps import (
    Charge,
    RecordedValue,
    RecordedWait,
    Spend,
    Step,
    patched,
    report_decision,
)
from agentkit._calls._store_access import RunStore, Transaction, TransactionFunction, recorded_read
from agentkit._calls._tool_chain import Arguments, ToolInvocation
from agentkit._calls._tool_files import load_files
from agentkit._calls._waits import SignalWait, Sleep, check_can_pause
from agentkit._guards._budget import Budget
from agentkit._guards._policy import allows_tool
from agentkit._ports._model import Embedder, ModelChoice, model_name
from agentkit._ports._store import Store, Write
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._config import Recheck
from agentkit._runs._options import RunOptions, apply_options
from agentkit._runs._scope import Scope
from agentkit._tools._signature import InjectedContext
from agentkit._tools._tool import Tool
from agentkit._tracing._attributes import client_attributes
from agentkit._tracing._telemetry import OperationSpan
from agentkit._values._chat import ModelRequest, ModelResponse
from agentkit._values._errors import Conflict, Rejected, StoreError, UsageError
from agentkit._values._events import Observer
from agentkit._values._files import has_files
from agentkit._values._message import Message
from agentkit._values._pending import Decision
from agentkit._values._result import CallRecord, Result
from agentkit._values._task import Task, as_task
from agentkit._values._trust import Trust
from agentkit._values._usage import Usage

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._agents._runtime import Runtime

T = TypeVar("T")
DepsT = TypeVar("DepsT", default=Any)


class Context(InjectedContext, Generic[DepsT]):
    """An agent's or a tool's way to act within a run.

    Whatever goes through the context is checked against the run's policy and budget, recorded in
    its journal, and traced. When a run is resumed, its code runs again from the top, and the
    context answers each call that was already made from the journal. That is called a replay.

    The kernel makes contexts. Annotate one as `Context[MyDeps]` to give `deps` a type.
    """

    __slots__ = ("_scope", "_token")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    # About the run

    @property
    def run_id(self) -> str:
        """The id of this run. A retry has another, so `record` it before passing it to a call."""
        return self._scope.run.id

    @property
    def root_id(self) -> str:
        """The id of the run that a caller began. In a remote child it differs from `run_id`."""
        return self._scope.run.root_id

    @property
    def retry_of(self) -> str | None:
        """The id of the failed run that this one continues, if `Runtime.retry` began it."""
        return self._scope.run.retry_of

    @property
    def user_id(self) -> str | None:
        """The user that the run is for."""
        return self._scope.config.user_id

    @property
    def tenant_id(self) -> str | None:
        """The tenant that the run is for."""
        return self._scope.config.tenant_id

    @property
    def audit_id(self) -> str | None:
        """The `audit_id` that the run was given."""
        return self._scope.config.audit_id

    @property
    def session_id(self) -> str:
        """The session id that the caller gave, or else a new one."""
        return self._scope.config.session_id or ""

    @property
    def session_named(self) -> bool:
        """Whether a caller gave the session id."""
        return self._scope.config.session_named

    @property
    def session_new(self) -> bool:
        """Whether the session id was made for this very agent and task, and so has no history."""
        scope = self._scope
        is_root = scope.state.parent is None and scope.run.root_id == scope.run.id
        return is_root and not scope.config.session_named

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The `metadata` that the run and the delegations above were given."""
        return self._scope.config.metadata or {}

    @property
    def deps(self) -> DepsT:
        """Your own objects, from `run(deps=)` or `Runtime(deps=)`. They are never stored."""
        given = self._scope.config.deps
        deps: DepsT = self._scope.run.services.deps if given is None else given
        return deps

    @property
    def agent(self) -> "BaseAgent[Any]":
        """The agent that is at work."""
        return cast("BaseAgent[Any]", self._scope.state.agent)

    @property
    def runtime(self) -> "Runtime":
        """The runtime that is executing the run."""
        runtime: Runtime = self._scope.run.services.runtime
        return runtime

    @property
    def tools(self) -> list[Tool]:
        """The agent's tools, followed by those of its sources and of the runtime's plugins."""
        own, added = self._scope.state.agent.tools, self._scope.added_tools
        return [*own, *(tool for tool in added if tool.name not in own)] if added else [*own]

    @property
    def trust(self) -> Trust:
        """The lowest trust of anything that the agent has read on this task."""
        return self._scope.state.trust

    @property
    def usage(self) -> Usage:
        """What this agent and its delegates have used on this task so far."""
        return self._scope.state.usage

    @property
    def steps(self) -> int:
        """How many model calls this agent and its delegates have made on this task so far."""
        return self._scope.state.steps

    @property
    def calls(self) -> Sequence[CallRecord]:
        """The tool calls that this agent and its delegates have made on this task so far."""
        return self._scope.state.calls

    @property
    def activity(self) -> int | None:
        """A count that grows whenever a call of the run ends, or None while one is in progress."""
        return self._scope.run.ended_calls(self._scope.enclosing_calls)

    @property
    def budgets(self) -> Sequence[Budget]:
        """The budgets that apply here."""
        return self._scope.config.budgets

    @property
    def idempotency_key(self) -> str:
        """A key that is unique to this call or scope, and the same on every attempt and retry."""
        return self._scope.idempotency_key

    @property
    def replaying(self) -> bool:
        """True until the run has caught up with everything that earlier attempts recorded."""
        journal = self._scope.run.journal
        return journal.has_unreplayed and journal.unreplayed_count > 0

    @property
    def suspending(self) -> bool:
        """True while the run is unwinding in order to go on later. Skip clean-ups then."""
        return self._scope.run.suspending

    # Tools, models and other agents

    async def call_tool(
        self, tool: str | Tool, arguments: Arguments = None, *, call_id: str | None = None
    ) -> Any:
        """Run a tool under the run's guards, and return its output.

        Args:
            tool: A tool, or the name of one of `tools`.
            arguments: A mapping, or the JSON text that a model sent.
            call_id: Identifies the call in events and spans.

        Raises:
            AgentkitError: The call was refused or it failed. The error's `safe_message` is what
                a model may be told.
        """
        scope = self._scope
        output = await scope.perform(call := ToolInvocation(scope, tool, arguments, call_id))
        recorded = call.record["out"]
        return await load_files(scope, tool, recorded) if has_files(recorded) else output

    async def call_model(
        self,
        model: ModelChoice,
        request: ModelRequest,
        *,
        quiet: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> ModelResponse:
        """Call a model under the run's budgets, and return its response.

        A reply that the provider rejected or cut off is returned too, so check its `finish_reason`
        before you use its text or run its tool calls.

        Args:
            model: A model or its name. With a list, the next one is tried when one fails.
            request: What to send.
            quiet: Do not send the text to the run's listeners, for example for a summary.
            on_text: In a streamed run, this is called with each piece of text as it arrives.
                Use it to keep the beginning of an answer that is cut off.

        Raises:
            ModelError: The model failed.
            BudgetExceeded: A budget has no room for the call.
        """
        scope = self._scope
        return await scope.perform(ModelInvocation(scope, model, request, quiet, on_text))

    async def embed(self, embedder: Embedder, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """Embed texts inside a span, and return one vector for each.

        The vectors are not recorded, so record whatever you decide from them.

        Args:
            embedder: The embedder. `Runtime.embedder` makes one from a name.
            texts: The texts to embed.
        """
        if (telemetry := self._scope.run.telemetry) is None:
            return await embedder.embed(texts)
        attributes = client_attributes("embeddings", embedder)
        name = f"embeddings {model_name(embedder)}"
        with OperationSpan(telemetry, name, attributes, SpanKind.CLIENT) as span:
            vectors = await embedder.embed(texts)
            if len(vectors):
                span.set_attribute("gen_ai.embeddings.dimension.count", len(vectors[0]))
            return vectors

    @overload
    async def delegate(
        self,
        agent: "BaseAgent[T]",
        task: str,
        *,
        review: bool = False,
        **options: Unpack[RunOptions],
    ) -> Result[T]: ...
    @overload
    async def delegate(
        self,
        agent: "BaseAgent[Any]",
        task: Task[T],
        *,
        review: bool = False,
        **options: Unpack[RunOptions],
    ) -> Result[T]: ...
    async def delegate(
        self,
        agent: "BaseAgent[Any]",
        task: str | Task[Any],
        *,
        review: bool = False,
        **options: Unpack[RunOptions],
    ) -> Result[Any]:
        """Have another agent do a task as part of this run.

        Args:
            agent: Any agent, including one from `Runtime.remote`.
            task: A prompt or a `Task`.
            review: The agent is a critic, so its result counts as verified whatever it has read.
            **options: The options of a run, except `run_id`. They can only narrow this run's.

        Returns:
            The agent's result. If the agent fails, that is a failed `Result`, not an exception.
        """
        scope = self._scope
        return await scope.perform(Delegation(scope, agent, as_task(task), options, review=review))

    async def gather(
        self, *branches: Callable[["Context[DepsT]"], Awaitable[T]], limit: int | None = None
    ) -> list[T]:
        """Run several functions at the same time, each with a context of its own.

        Args:
            *branches: Async functions that take a context.
            limit: The most that may run at once.

        Returns:
            Their results, in order. If one raises, the others are cancelled, and this raises too.
        """
        return await gather(self._scope, branches, limit)

    async def ask(
        self,
        reason: str,
        *,
        kind: Literal["escalation", "in_doubt"] = "escalation",
        arguments: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Put a question to a person. The run pauses, unless its approver answers.

        A rejection does not raise. The `Decision` is then false, so write `if await ctx.ask(...)`.

        Args:
            reason: The question.
            kind: "in_doubt" asks what became of an effect. An approver never answers that kind.
            arguments: JSON data to show with the question.

        Returns:
            The answer, which says who gave it and why.
        """
        key = self._scope.next_key(f"ask:{kind}")
        return await ask(self._scope, key, kind, reason, arguments=arguments)

    async def confirm(self, reason: str, *, arguments: Mapping[str, Any] | None = None) -> Decision:
        """Put a question to a person as `ask` does, and raise unless the answer is yes.

        Args:
            reason: The question.
            arguments: JSON data to show with the question.

        Returns:
            The approval, which says who gave it.

        Raises:
            Rejected: The answer was no, or nobody answered in time.
            UsageError: This is inside a tool that is not idempotent.
        """
        check_can_pause(self._scope, "ctx.confirm()")
        if decision := await self.ask(reason, arguments=arguments):
            return decision
        why = f" The reason was: {decision.reason}" if decision.reason else ""
        raise Rejected(f"The answer to {reason!r} was no.{why}")

    def report_decision(self, kind: str, choice: str, reason: str = "") -> None:
        """Send a `DecisionEvent` to those who have asked for all events. A replay sends none.

        Args:
            kind: What was decided, such as "route".
            choice: The name of what was chosen.
            reason: Why it was chosen.
        """
        report_decision(self._scope, kind, choice, reason)

    # Handoffs

    @property
    def handed_by(self) -> Sequence[str]:
        """The names of the agents that this one can hand its conversation back to, latest last."""
        return tuple(self._scope.config.handed_by)

    async def hand_off(
        self,
        agent: "BaseAgent[Any]",
        task: str | Task[Any],
        *,
        reason: str = "",
        can_hand_back: bool = True,
        **options: Unpack[RunOptions],
    ) -> Result[Any] | None:
        """Let another agent answer the user. Return its result from `handle`.

        Unlike a delegate, the target gets the caller's external tools, its events have this
        agent's `depth`, and it may hand the conversation back.

        Args:
            agent: Any agent. If it is one of `handed_by`, this does what `hand_back` does.
            task: What the user asked. Put the earlier turns in its `conversation`.
            reason: Why. If it is given, listeners get it in a `DecisionEvent`.
            can_hand_back: Whether the target may hand the conversation back.
            **options: The options of a run, as `delegate` takes them.

        Returns:
            The target's result, or None if the conversation was handed back to this agent.

        Raises:
            DepthExceeded: This task has already been handed back five times.
            HandedBack: The conversation goes back to an agent before this one.
        """
        return await hand_off(
            self._scope, agent, as_task(task), options, reason=reason, can_hand_back=can_hand_back
        )

    def hand_back(self, to: str | None = None, *, reason: str = "") -> NoReturn:
        """End this task, and let an agent that handed the conversation over answer instead.

        Args:
            to: One of `handed_by`. By default it is the last of them.
            reason: Why. If it is given, listeners get it in a `DecisionEvent`.

        Raises:
            HandedBack: This is how the task ends, so do not catch it.
            UsageError: `to` is not one of `handed_by`, or that is empty.
        """
        hand_back(self._scope, to, reason)

    # Timers and signals

    async def sleep(self, duration: float | timedelta | datetime) -> None:
        """Wait for some time, or until a moment. The wait outlasts restarts.

        A sleep that is longer than the runtime's `max_inline_sleep` pauses the run. Any open
        runtime that has the agent started resumes it when the time has come. Time in which all
        branches of the run wait does not count towards its timeouts.

        Args:
            duration: Seconds, a `timedelta`, or a `datetime` that has a time zone.

        Raises:
            UsageError: The duration is negative, the `datetime` has no time zone, or this is
                inside a tool that is not idempotent.
        """
        await self._scope.perform(Sleep(self._scope, duration))

    @overload
    async def wait_for_signal(
        self, name: str, *, timeout: float | timedelta | None = None, output_type: type[T]
    ) -> T: ...
    @overload
    async def wait_for_signal(
        self, name: str, *, timeout: float | timedelta | None = None, output_type: Any = None
    ) -> Any: ...
    async def wait_for_signal(
        self, name: str, *, timeout: float | timedelta | None = None, output_type: Any = None
    ) -> Any:
        """Consume the next signal of this name that `Runtime.signal` sends to the root run.

        The signal may have been sent already. Otherwise the run pauses until it arrives.

        Args:
            name: The signal's name.
            timeout: How long to wait. A signal that is stored before this deadline is returned,
                however late the run resumes. By default there is no limit.
            output_type: A type that pydantic can validate, to which the payload is converted.

        Returns:
            The signal's payload. The run's trust is lowered to that of the signal.

        Raises:
            SignalTimeout: No signal was stored before the deadline.
            InvalidOutput: The payload does not fit `output_type`. The signal counts as consumed.
            UsageError: The timeout is negative, or this is inside a tool that is not idempotent.
        """
        return await self._scope.perform(SignalWait(self._scope, name, timeout, output_type))

    # Guards

    def charge(self, *, tokens: int = 0, usd: float = 0.0) -> Charge:
        """Record spend that happened elsewhere. If it exceeds a budget, the next call is refused.

        The charge is stored before the run's next call. Await the result to store it now.

        Args:
            tokens: The tokens that were used. They are counted as input tokens.
            usd: The money that was spent, in US dollars.

        Returns:
            An object that you may await to store the charge at once.

        Raises:
            UsageError: An amount is negative or infinite.
        """
        self._scope.perform_now(Spend(self._scope, tokens, usd))
        return Charge(self._scope.run)

    def lower_trust(self, trust: Trust) -> None:
        """Say that the agent has read something that has this level of trust.

        Args:
            trust: The level. If the agent's trust is already lower, nothing changes.
        """
        self._scope.state.lower_trust(trust)

    def check_url(self, url: str) -> None:
        """Check a URL that is not among a tool's arguments, such as the target of a redirect.

        Args:
            url: The URL that the tool is about to use.

        Raises:
            PolicyDenied: A policy does not allow the URL's host.
        """
        for policy in self._scope.config.policies:
            policy.check_url(url)

    # Recording values

    @overload
    async def step(
        self, name: str, function: Callable[[], Awaitable[T]], *, copy: bool = True
    ) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[[], T], *, copy: bool = True) -> T: ...
    async def step(self, name: str, function: Callable[[], Any], *, copy: bool = True) -> Any:
        """Call a function once, and give the same value, or raise the same error, on every replay.

        Args:
            name: Identifies the step in the journal.
            function: A sync or async function that does not use the context. It may be called
                again if the process dies while it runs, so put effects in tools.
            copy: Pass False to skip copying a value that is JSON data already and never changes.

        Returns:
            The function's value, as its annotated return type, or else as JSON data.
        """
        return await self._scope.perform(Step(self._scope, name, function, copy))

    def record(
        self, name: str, function: Callable[[], T], *, copy: bool = True, optional: bool = False
    ) -> T:
        """Like `step`, for sync code. The value is stored before the run's next effect.

        Args:
            name: Identifies the value in the journal.
            function: Returns the value, which becomes JSON data.
            copy: Pass False to skip copying a value that is JSON data already and never changes.
            optional: A replay that no longer asks for the value does not count as diverging.
        """
        scope = self._scope
        value: T = scope.perform_now(RecordedValue(scope, name, function, copy, optional))
        return value

    def patched(self, name: str) -> bool:
        """Guard code that is added while runs are open: `if ctx.patched("fraud-check"): ...`.

        Once no open run has passed this line under the older code, you can remove the check and
        keep the new code.

        Args:
            name: Identifies the change.

        Returns:
            False in a run that passed this point under older code, and True in any other. The
            answer is recorded.
        """
        return patched(self._scope, name)

    async def record_wait(self, name: str, wait: Callable[[], Awaitable[T]]) -> T:
        """Like `step`, for a long wait. Unlike a step, it lets another branch pause the run.

        If the run pauses or its process dies first, the wait begins again when it is resumed.

        Args:
            name: Identifies the wait in the journal.
            wait: Waits without using the context, and returns JSON data.
        """
        value: T = await self._scope.perform(RecordedWait(self._scope, name, wait))
        return value

    # The store

    @property
    def store(self) -> Store:
        """The runtime's store. Reads through it are recorded, and writes are made once."""
        return RunStore(self._scope)

    async def transact(self, name: str, transaction: TransactionFunction[T]) -> T:
        """Read the store, decide, and write, exactly once.

        If the store fails, the run stops and stays open. A replay does not call `transaction`.

        Args:
            name: Identifies the transaction in the journal.
            transaction: Reads `runtime.store`, and returns JSON data and a list of writes. They
                are committed together. After a `Conflict` it is called again.

        Returns:
            The JSON data that `transaction` returned.

        Raises:
            Conflict: It conflicted 100 times.
        """
        value: T = await self._scope.perform(Transaction(self._scope, name, transaction))
        return value

    async def record_read(self, name: str, read: Callable[[], Awaitable[T]]) -> T:
        """Like `transact`, for a function that only reads `runtime.store` and returns JSON data.

        If the function finds that what it read has changed meanwhile, it can raise `Conflict`,
        and it is called again.

        Args:
            name: Identifies the read in the journal.
            read: An async function that takes no arguments.

        Returns:
            What `read` returned, in this attempt or an earlier one.
        """
        value: T = await recorded_read(self._scope, name, read)
        return value

    async def suspend(self, error: StoreError) -> NoReturn:
        """Stop the run and leave it open, because a store that it uses directly has failed.

        No agent can catch this. The run's caller gets `error`, and can resume the run later.

        Args:
            error: The error that the store raised.
        """
        await self._scope.run.abort(error, resumable=True)

    def lease(self, name: str) -> AbstractAsyncContextManager[None]:
        """Hold a lock that all runs on the store respect: `async with ctx.lease(name)`.

        Runs get it in the order in which they asked. It is not re-entrant, and a pause releases
        it. If it is lost because the process stalls, the run's writes fail.

        Args:
            name: The name of the lock.
        """
        return self._scope.run.hold_lease(name, self._scope.enclosing_calls)

    def drop_with_run(self, writes: Sequence[Write]) -> None:
        """Commit these deletions, unless they conflict, when `memory://` forgets this run.

        Args:
            writes: The deletions. On any other store they are ignored.
        """
        self._scope.run.services.repository.erase_with_run(self.run_id, writes)

    # Messages

    async def send(self, receiver: str, message: Message) -> None:
        """Send a message to a mailbox. A replay does not send it again.

        The message carries the run's user, policy, budget and trust.

        Args:
            receiver: The name of a started agent, or of another mailbox.
            message: What to send.

        Raises:
            BusError: The message could not be delivered.
        """
        await self._scope.perform(Sending(self._scope, receiver, message, self.runtime.bus.send))

    async def publish(self, topic: str, message: Message) -> None:
        """Publish a message to every subscriber of `topic`. A replay does not publish it again.

        Args:
            topic: The topic's name.
            message: What to publish.

        Raises:
            BusError: The bus failed, or a subscriber has stalled.
        """
        await self._scope.perform(Sending(self._scope, topic, message, self.runtime.bus.publish))

    async def request(self, receiver: str, message: Message) -> Message:
        """Send a message as `send` does, and return the reply. A replay returns the same reply.

        Args:
            receiver: The name of a started agent, or of another mailbox.
            message: What to send.

        Raises:
            BusError: The message could not be delivered.
        """
        sending = Sending(self._scope, receiver, message, self.runtime.request)
        return cast(Message, await self._scope.perform(sending))

    # Scopes

    def scope(
        self,
        name: str,
        *,
        middleware: Middleware | None = None,
        observer: Observer | None = None,
        recheck: Recheck | None = None,
        withhold_text: bool = False,
        **options: Unpack[RunOptions],
    ) -> "Context[DepsT]":
        """Open a branch with records of its own: `with ctx.scope(name) as inner`.

        Args:
            name: Identifies the branch in the journal.
            middleware: Wraps every call in the branch that is made in this process.
            observer: Gets every event of the branch.
            recheck: Is called just before any approved call in the branch. If it raises, the
                approval is void.
            withhold_text: Keep the text of models in the branch from listeners, and from the
                sessions of agents that it hands off to, as an output guard does.
            **options: The options of a run, except `timeout` and `run_id`.

        Returns:
            The context of the branch. Make the branch's calls through it.

        Raises:
            UsageError: `timeout` or `run_id` was given.
        """
        config = self._scope.config
        if options or middleware or observer or recheck or withhold_text:
            if options.get("timeout") or options.get("run_id"):
                raise UsageError(
                    "ctx.scope() does not accept timeout or run_id. To limit the time of some "
                    "work, use ctx.delegate(agent, task, timeout=...)."
                )
            config = config.copy()
            if options:
                apply_options(config, options)
            config.middleware += (middleware,) if middleware else ()
            config.observers += (observer,) if observer else ()
            config.rechecks += (recheck,) if recheck else ()
            config.text_guards += withhold_text
            config.answer_guards += withhold_text
        return Context(self._scope.branch(name, config))

    def __enter__(self) -> Self:
        self._token = CURRENT_CONTEXT.set(self)
        return self

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        CURRENT_CONTEXT.reset(self._token)
        del self._token
        self._scope.leave(error)

    async def interruptible(
        self,
        name: str,
        work: Callable[["Context[DepsT]"], Awaitable[T]],
        *,
        watcher: Callable[[], Awaitable[Exception]],
    ) -> T:
        """Run some work in a scope of its own, and cancel it if a watcher says so.

        A replay would not be cancelled at the same place, so it skips work that was interrupted,
        counts what that work did, and raises the same error.

        Args:
            name: Identifies the scope in the journal.
            work: An async function that takes the new scope's context.
            watcher: Runs beside the work, without using the context. To interrupt the work, it
                returns the error that this method then raises.

        Returns:
            What `work` returned, if it was not interrupted.
        """
        with self.scope(name) as inner:
            scope = scope_of(inner)
            value: T = await scope.perform(InterruptibleWork(scope, partial(work, inner), watcher))
            return value

    def abandon(self, note: object) -> None:
        """Record that you cut this scope short, so that a replay can skip it.

        Args:
            note: JSON data other than None, which `abandoned` returns on a replay.
        """
        abandon(self._scope, note)

    def abandoned(self) -> Any:
        """Return the note if an earlier attempt abandoned this scope, and otherwise None.

        If there is a note, skip the scope's work.
        """
        return abandonment_note(self._scope)

    def after_replay(self, callback: Callable[[], object]) -> None:
        """Have `callback` called just before the next call in this scope that is not replayed.

        It can look at what changed during a pause, and cancel the work before it has an effect.

        Args:
            callback: A sync function that takes no arguments.
        """
        self._scope.run.call_after_replay(self._scope.path, callback)

    def waiting(self) -> AbstractContextManager[None]:
        """Let the run pause during a block, even inside a tool call: `with ctx.waiting()`.

        Use it around a wait for another branch of the run, which may itself wait for a person.
        """
        return self._scope.run.activity.waiting(self._scope.enclosing_calls)

    def span(
        self, name: str, attributes: Mapping[str, Any] | None = None
    ) -> AbstractContextManager[Span]:
        """Open an OpenTelemetry span: `with ctx.span(name)`. It is free if nothing is recording.

        Attributes whose value is None are left out.

        Args:
            name: The span's name.
            attributes: The span's attributes.
        """
        return self._scope.span(name, attributes or {})


def scope_of(ctx: Context[Any]) -> Scope:
    """Return the scope behind a context, which is not part of the public API."""
    return ctx._scope  # noqa: SLF001


def inherited_terms(ctx: Context[Any]) -> dict[str, Any]:
    """Return the user, policies and budgets that a run would inherit from a context, as JSON data.

    Store them with work that begins later. To begin it, give `Runtime.submit` a `cause` that is a
    `Message` with these `terms`.

    Args:
        ctx: The context that caused the work.
    """
    return scope_of(ctx).config.for_submitted_run().dump()


def current_context() -> Context[Any] | None:
    """Return the innermost context of the calling code, or None if it is not part of a run."""
    if (current := CURRENT_CONTEXT.get()) is None:
        return None
    ctx: Context[Any] = current if isinstance(current, Context) else current.ctx
    return ctx if scope_of(ctx).run.status is None else None


@asynccontextmanager
async def suspend_on_store_error() -> AsyncIterator[None]:
    """Leave the current run open if a store fails in this block, so that it can be resumed.

    Use it around direct calls to a store, in code that may or may not be part of a run.
    Outside a run the error is raised as usual, and so is a `Conflict`.
    """
    if (ctx := current_context()) is None:
        yield
        return
    try:
        yield
    except Conflict:
        raise
    except StoreError as error:
        await ctx.suspend(error)


def forbidden_tools(ctx: Context[Any], tools: Iterable[Tool]) -> list[Tool]:
    """Return the tools that a policy forbids by name, which a model should not be offered.

    Args:
        ctx: The context in which they would be called.
        tools: The tools to check.
    """
    if not (policies := scope_of(ctx).config.policies):
        return []
    return [
        tool
        for tool in tools
        if not all(allows_tool(each, name_for_policy(each, tool)) for each in policies)
    ]
