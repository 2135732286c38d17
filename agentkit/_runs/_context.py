"""The context: an agent's only way to act on the world."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, Unpack, overload

from anyio.lowlevel import current_token
from opentelemetry.trace import Span, SpanKind
from typing_extensions import TypeVar

from agentkit._calls._asking import ask, waiting
from agentkit._calls._middleware import Middleware
from agentkit._calls._model_chain import call_model
from agentkit._calls._state import CURRENT
from agentkit._calls._terms import Recheck
from agentkit._calls._tool_chain import call_tool
from agentkit._journal._journal import too_large
from agentkit._journal._lease import lost
from agentkit._ports._model import Embedder, model_name
from agentkit._ports._store import Store, Write
from agentkit._runs._delegation import delegate
from agentkit._runs._gathering import gather
from agentkit._runs._messaging import deliver
from agentkit._runs._options import RunOptions, narrow
from agentkit._runs._recording import RunStore, step, transact
from agentkit._runs._situation import DepsT, Situation
from agentkit._runs._spending import Charge, charge
from agentkit._tracing._attributes import client_attributes, without_none
from agentkit._tracing._telemetry import UNTRACED, OperationSpan
from agentkit._values._errors import StoreError, UsageError
from agentkit._values._events import Observer
from agentkit._values._json import to_data
from agentkit._values._message import Message
from agentkit._values._pending import Decision
from agentkit._values._result import Result
from agentkit._values._task import Task, as_task
from agentkit._values._trust import Trust

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent

T = TypeVar("T")


class Context(Situation[DepsT]):
    """A scope of a run. All that goes through it is guarded, recorded and traced."""

    __slots__ = ()

    @property
    def store(self) -> Store:
        """The runtime's store. Reads through it are recorded, and writes happen once."""
        return RunStore(self)

    # These are not wrapped, since every waiting run would hold one more frame.
    call_tool = call_tool
    call_model = call_model
    transact = transact

    async def embed(self, embedder: Embedder, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """Embed texts in a span. Vectors are not recorded: record what you decide from them."""
        if (telemetry := self._run.telemetry) is None:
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
        """Have another agent do a task as part of this run. Its failure is a `Result`.

        With `review`, the agent is a critic: whatever it read, its result counts as verified.
        """
        return await delegate(self, agent, as_task(task), options, review=review)

    def charge(self, *, tokens: int = 0, usd: float = 0.0) -> Charge:
        """Record spend made elsewhere. Once it exceeds a budget, the next call is refused."""
        return charge(self, tokens, usd)

    def lower_trust(self, trust: Trust) -> None:
        """Say that the agent has read something of this trust."""
        self._work.lower_trust(trust)

    def check_url(self, url: str) -> None:
        """Raise `PolicyDenied` unless every policy allows the URL's host, say after a redirect."""
        for policy in self._terms.policies:
            policy.check_url(url)

    @overload
    async def step(self, name: str, function: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[[], T]) -> T: ...
    async def step(self, name: str, function: Callable[[], Any]) -> Any:
        """Call `function` once, and give the same value on every replay.

        It may run again if the process dies meanwhile, and must not use the context.
        """
        return await step(self, name, function)

    def record(self, name: str, function: Callable[[], T], *, copy: bool = True) -> T:
        """`step` for sync code. The value is JSON data, stored before the run's next effect.

        Without `copy` it is kept as it is, so it must be JSON data already, and never change.
        """
        journal, key = self._run.journal, self._key(name)
        if journal.earlier and (record := journal.earlier.pop(key, None)) is not None:
            return record["value"]  # type: ignore[no-any-return]
        kept = given = function()
        if copy:
            kept = to_data(given)
            given = to_data(kept)
        journal.add(key, {"value": kept})
        if len(journal.queued) > journal.room:
            self._run.stop(too_large(), resumable=False)
        return given

    def drop_with_run(self, writes: Sequence[Write]) -> None:
        """Commit these deletions, unless they conflict, when `memory://` forgets this run."""
        if self._run.core.private:
            self._run.core.leftovers.setdefault(self._run.run_id, []).append(writes)

    async def send(self, receiver: str, message: Message) -> None:
        """Send a message that carries this run's terms and trust. A replay does not resend it."""
        await deliver(self, receiver, message, self.runtime.bus.send)

    async def publish(self, topic: str, message: Message) -> None:
        """`send`, to a topic."""
        await deliver(self, topic, message, self.runtime.bus.publish)

    async def request(self, receiver: str, message: Message) -> Message:
        """`send`, then wait for the reply."""
        return await deliver(self, receiver, message, self.runtime.request)  # type: ignore[return-value]

    async def ask(
        self,
        reason: str,
        *,
        kind: Literal["escalation", "in_doubt"] = "escalation",
        arguments: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Put a question to a person. Unless an approver answers it, the run pauses."""
        return await ask(self, self._key(f"ask:{kind}"), kind, reason, arguments=arguments)

    async def suspend(self, error: StoreError) -> NoReturn:
        """Unwind the run and leave it open, since a store that it reads directly has failed.

        No agent can catch this. The caller gets `error`, and can resume the run.
        """
        await self._run.abort(error, resumable=True)

    def span(
        self, name: str, attributes: Mapping[str, Any] | None = None
    ) -> AbstractContextManager[Span]:
        """An OpenTelemetry span, or one that costs nothing when nothing records."""
        telemetry = self._run.telemetry
        return (
            UNTRACED
            if telemetry is None
            else OperationSpan(telemetry, name, without_none(attributes or {}))
        )

    def scope(
        self,
        name: str,
        *,
        middleware: Middleware | None = None,
        observer: Observer | None = None,
        recheck: Recheck | None = None,
        **options: Unpack[RunOptions],
    ) -> "Context[DepsT]":
        """`with ctx.scope(name) as inner`: a branch with records of its own, and narrower terms.

        `middleware` and `observer` see all that happens below, in this process. `recheck` is
        called just before any approved call below, and voids the approval by raising.
        """
        terms = self._terms
        if options or middleware or observer:
            terms = terms.copy()
            if options:
                if options.get("timeout") or options.get("run_id"):
                    raise UsageError(
                        "A scope takes no timeout or run_id. Give a delegate the time."
                    )
                narrow(terms, options)
            terms.middleware += (middleware,) if middleware else ()
            terms.observers += (observer,) if observer else ()
        rechecks = self._rechecks if recheck is None else (*self._rechecks, recheck)
        inner: Context[DepsT] = Context(
            self._run, terms, self._work, self._key(name), self._enclosing, rechecks
        )
        if self._run.journal.earlier:
            self._run.journal.open_scopes[inner._path] = None
        return inner

    def after_replay(self, callback: Callable[[], object]) -> None:
        """Call `callback` just before the next call in this scope that is made and not replayed.

        There it can look at what changed meanwhile, and cancel the work before it has an effect.
        """
        run, path = self._run, self._path
        run.after_replay = run.after_replay or {}
        run.after_replay.setdefault(path, []).append(callback)

    def abandon(self, note: object) -> None:
        """Record that this scope was cut short, since a replay would not be cut at that place."""
        if self._run.journal.earlier:  # it was cut in the middle of its replay
            self._recount(self._run.journal.take_under(self._path))
        self._run.journal.add(self._path, {"abandoned": to_data(note), "trust": self.trust})

    def abandoned(self) -> Any:
        """On a replay, the note given to `abandon`: then skip the scope's work. Otherwise None."""
        journal = self._run.journal
        if not journal.earlier or (record := journal.earlier.pop(self._path, None)) is None:
            return None
        self._recount(journal.take_under(self._path))
        self._work.lower_trust(record["trust"])
        return record["abandoned"]

    def __enter__(self) -> Self:
        self._token = CURRENT.set(self)
        return self

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        CURRENT.reset(self._token)
        del self._token
        run = self._run
        if run.journal.open_scopes or run.after_replay:
            run.journal.open_scopes.pop(self._path, None)
            run.after_replay.pop(self._path, None)

    async def gather(
        self, *branches: Callable[["Context[DepsT]"], Awaitable[T]], limit: int | None = None
    ) -> list[T]:
        """Run functions of a context at once, each in its own scope. One's error cancels all."""
        if len(branches) == 1:
            with self.scope("slot") as inner:
                return [await branches[0](inner)]
        return await gather(self, branches, limit)

    def waiting(self) -> AbstractContextManager[None]:
        """`with ctx.waiting()`: a wait that another branch of the run may have to end.

        If that branch waits for a person, the run pauses, even when this is inside a tool.
        """
        return waiting(self)

    @asynccontextmanager
    async def lease(self, name: str) -> AsyncIterator[None]:
        """Hold `name` against all other runs on the store, which queue for it.

        The run's writes fail if it is lost. It is not re-entrant, and a pause gives it up.
        """
        run = self._run
        leases = run.core.leases
        try:
            run.active += 1
            try:
                lease = await leases.try_acquire(name)
            finally:
                run.leave()
            if lease is None:
                with waiting(self):
                    lease = await leases.acquire(name)
        except StoreError as error:
            await self.suspend(error)
        if lease is None:
            raise lost(name)
        run.journal.fences.append(lease)
        try:
            yield
        finally:
            run.journal.fences.remove(lease)
            if run.journal.durable and current_token() == self.runtime._token:
                leases.let_go(lease)  # if the run ends before it waits again, one commit does both
                run.core.start_soon(leases.sweep)
            else:
                await leases.release(lease)


def current_context() -> Context[Any] | None:
    """The innermost scope of the run that the calling code is part of, if there is one."""
    ctx: Context[Any] | None = CURRENT.get()
    return None if ctx is None or ctx._run.ended else ctx
