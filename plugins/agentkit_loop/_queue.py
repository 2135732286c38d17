"""Whose turn it is in a session.

Runs queue on the session's lease. The calls of one run share it instead: one that queued behind
a sibling which waits for a person would keep their run from ever pausing.
"""

from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any

from agentkit import Context, DepthExceeded, NotFound
from agentkit_loop._storage import Gate

_ENCLOSING: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("agentkit_turns", default=())


class _Hold:
    __slots__ = ("gate", "lease", "shared", "users")

    def __init__(self) -> None:
        self.users = 0
        self.lease: AsyncExitStack | None = None
        self.shared = False
        self.gate = Gate()


_holds: dict[tuple[int, str, str], _Hold] = {}


class Place:
    """A turn's place in its session, from when it is made until `leave`."""

    __slots__ = ("_ctx", "_hold", "_key", "_token")

    def __init__(self, ctx: Context[Any], key: str) -> None:
        mine, enclosing = (ctx.root_id, key), _ENCLOSING.get()
        if mine in enclosing:
            raise DepthExceeded(
                f"Agent {ctx.agent.name!r} was called from inside its own turn of this session. "
                "Do agents call each other in a cycle? To recurse, pass another session_id."
            )
        self._ctx = ctx
        self._key = key
        self._hold: _Hold | None = None
        if enclosing and enclosing[0][0] != mine[0]:  # they are of the run that caused this one
            enclosing = ()
        self._token = _ENCLOSING.set((*enclosing, mine))

    @property
    def shared(self) -> bool:
        """Whether another call of the run has been in the session at the same time."""
        return self._hold is not None and self._hold.shared

    @property
    def gate(self) -> Gate:
        """Lets the calls that share the session write one at a time."""
        return Gate() if self._hold is None else self._hold.gate

    async def wait(self) -> None:
        """Return once no other run has a turn under way in the session."""
        if (hold := self._hold) is None:
            hold = self._hold = _holds.setdefault(self._name(), _Hold())
            hold.shared |= hold.users > 0
            hold.users += 1
        async with hold.gate:
            if hold.lease is None:
                lease = AsyncExitStack()
                await lease.enter_async_context(self._ctx.lease(self._key))
                hold.lease = lease

    async def leave(self) -> None:
        _ENCLOSING.reset(self._token)
        if (hold := self._hold) is not None:
            hold.users -= 1
            if not hold.users:
                del _holds[self._name()]
                if hold.lease is not None:
                    await hold.lease.aclose()

    def _name(self) -> tuple[int, str, str]:
        return id(self._ctx.runtime), self._ctx.run_id, self._key


async def standing(ctx: Context[Any], run_id: str) -> str:
    """`paused` if the run waits for a person, `open` if it can go on, and otherwise `over`."""
    try:
        run = await ctx.runtime.inspect(run_id)
    except NotFound:
        return "over"
    if run.status == "running":  # a run gives up its sessions just before it is stored as paused
        return "paused" if any(item.decision is None for item in run.questions) else "open"
    return "paused" if run.status == "paused" else "over"
