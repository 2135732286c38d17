"""Scopes that cost little until their code needs a context."""

from functools import partial
from typing import Any, TypeVar, Unpack

from agentkit._agents._context import Context, scope_of
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._config import Recheck
from agentkit._runs._options import RunOptions, apply_options
from agentkit._runs._run import Run
from agentkit._runs._scope import InvocationState, Scope
from agentkit._values._trust import Trust, lowest_trust

T = TypeVar("T")
_set_current, _reset_current = CURRENT_CONTEXT.set, CURRENT_CONTEXT.reset


class InlineScope:
    """Like `Context.scope`, for an agent that opens very many scopes, most of which make no call.

    It is only a place in the journal until somebody asks for `ctx`, or calls `current_context`
    inside it. Its records are those that `Context.scope` would give, so either can replay them.

    Args:
        outer: The inline scope around it. The outermost one is given a context instead, and is
            then another way to use that context's own scope, which it need not enter.
        name: Identifies the scope in the journal. It is not used with a context.

    Attributes:
        is_quiet: The run has nothing to replay, and nobody listens for all of its events.
            `Context.abandoned` and `Context.report_decision` would then do nothing.
    """

    __slots__ = ("_counts", "_ctx", "_outer", "_path", "_run", "_state", "_token", "is_quiet")
    _counts: dict[str, int]
    _ctx: Context[Any] | None
    _outer: "InlineScope"
    _path: str
    _run: Run
    _state: InvocationState
    is_quiet: bool

    def __init__(self, outer: "InlineScope | Context[Any]", name: str = "") -> None:
        if not isinstance(outer, InlineScope):
            self._stand_for(outer)
            return
        if "/" in name:
            name = name.replace("/", "%2F")
        counts = outer._counts  # noqa: SLF001 - it is of this class
        counts[name] = (occurrence := counts.get(name, 0)) + 1
        self._path = f"{outer._path}/{name}#{occurrence}"  # noqa: SLF001
        self._run, self._state = outer._run, outer._state  # noqa: SLF001
        self._outer, self._counts, self._ctx = outer, {}, None
        self.is_quiet = outer.is_quiet
        if not self.is_quiet:
            self._run.journal.enter_scope(self._path)

    def _stand_for(self, ctx: Context[Any]) -> None:
        scope = scope_of(ctx)
        run, config = scope.run, scope.config
        self._ctx, self._path, self._counts = ctx, scope.path, scope.counts
        self._run, self._state = run, scope.state
        is_watched = config.observers and config.wants_all_events
        self.is_quiet = not (run.journal.has_unreplayed or is_watched or config.is_aside)

    @property
    def ctx(self) -> Context[Any]:
        """The scope's context, which `open` makes when it is first needed."""
        if self._ctx is not None:
            return self._ctx
        unopened, scope = [], self._outer
        while scope._ctx is None:  # noqa: SLF001 - recursion could overflow the stack
            unopened.append(scope)
            scope = scope._outer  # noqa: SLF001
        for scope in reversed(unopened):
            scope.open()
        return self.open()

    def open(
        self, *, recheck: Recheck | None = None, **options: Unpack[RunOptions]
    ) -> Context[Any]:
        """Make the scope's context. Override this to give it options.

        Args:
            recheck: As for `Context.scope`.
            **options: As for `Context.scope`.

        Returns:
            The context, which is `ctx` from now on.
        """
        outer = scope_of(self._outer.ctx)
        config = outer.config
        if recheck or options:
            apply_options(config := config.copy(), options)
            config.rechecks += (recheck,) if recheck else ()
        scope = Scope(
            self._run, self._path, config, self._state, outer.enclosing_calls, outer.inside_tool
        )
        scope.counts = self._counts
        self._ctx = Context(scope)
        return self._ctx

    def enter(self) -> None:
        """Make this the scope of the calling code, until that code calls `leave`."""
        self._token = _set_current(self)

    def leave(self, error: BaseException | None = None) -> None:
        """Close the scope.

        Args:
            error: What its work raised, if anything.
        """
        _reset_current(self._token)
        if error is not None or self._ctx is not None or not self.is_quiet:
            scope_of(self.ctx).leave(error)

    def note(self, name: str, value: T) -> T:
        """Record a value as `Context.record` does, unless the run completes with no further call.

        Args:
            name: Identifies the value in the journal.
            value: JSON data that nobody changes afterwards.

        Returns:
            The value. In a replay it is the one that was recorded.
        """
        if self.is_quiet and self._state.trust == "trusted" and "/" not in name:
            occurrence = self._counts.get(name, 0)
            if self._run.journal.add_note(self._path, name, occurrence, value):
                self._counts[name] = occurrence + 1
                return value
        return self.ctx.record(name, partial(_same, value), copy=False)

    def admit_now(self) -> bool:
        """Ask to change something in this process's memory, and then to `note` the outcome.

        Unlike a step, this never lets other tasks run, so do that yourself now and then.

        Returns:
            False if the change has to be made with `Context.step` this time, because the run is
            durable, stopping or not quiet.
        """
        return self.is_quiet and self._run.admit_now()

    def limit_trust(self, trust: Trust) -> Trust:
        """Return how far something that the agent writes can be trusted.

        Args:
            trust: How far it could be trusted if the agent had read nothing.

        Returns:
            The lower of that and `Context.trust`.
        """
        return self._state.trust if trust == "trusted" else lowest_trust(trust, self._state.trust)


def _same(value: T) -> T:
    return value
