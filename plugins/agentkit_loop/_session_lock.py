"""Makes the turns of a session run one at a time.

Different runs queue for the session's lease. The turns of one run share the lease instead. If one
of them queued behind another that waits for a person, their run could never pause.
"""

from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any

from agentkit import Context, DepthExceeded
from agentkit_loop._lock import Lock

_ENCLOSING_TURNS: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("agentkit_turns", default=())
"""The root run's id and the session's key, for each turn that the running code is inside."""


class _SharedLease:
    """One run's lease on one session, which all of the run's turns in that session use."""

    __slots__ = ("exit_stack", "lock", "users", "was_shared")

    def __init__(self) -> None:
        self.users = 0
        self.exit_stack: AsyncExitStack | None = None
        """Closing it releases the lease. It is None until the lease is acquired."""
        self.was_shared = False
        self.lock = Lock()


_shared_leases: dict[tuple[int, str, str], _SharedLease] = {}


class SessionLock:
    """One turn's claim on its session. The turn must call `release`, even if it never acquires.

    Raises:
        DepthExceeded: The running code is already inside a turn of this session.
    """

    __slots__ = ("_ctx", "_key", "_lease", "_token")

    def __init__(self, ctx: Context[Any], key: str) -> None:
        this_turn, enclosing = (ctx.root_id, key), _ENCLOSING_TURNS.get()
        if this_turn in enclosing:
            raise DepthExceeded(
                f"Agent {ctx.agent.name!r} was called from inside its own turn of this session. "
                "Do agents call each other in a cycle? To recurse, pass another session_id."
            )
        self._ctx = ctx
        self._key = key
        self._lease: _SharedLease | None = None
        if enclosing and enclosing[0][0] != this_turn[0]:
            enclosing = ()  # Those turns belong to another run, which started this one.
        self._token = _ENCLOSING_TURNS.set((*enclosing, this_turn))

    @property
    def was_shared(self) -> bool:
        """Whether another turn of the same run has been in the session at the same time."""
        return self._lease is not None and self._lease.was_shared

    @property
    def write_lock(self) -> Lock:
        """The lock that makes the turns which share the lease write one at a time."""
        return Lock() if self._lease is None else self._lease.lock

    async def acquire(self) -> None:
        """Wait until no other run has a turn in progress in the session. It may be called twice."""
        if (lease := self._lease) is None:
            lease = self._lease = _shared_leases.setdefault(self._lease_id(), _SharedLease())
            lease.was_shared |= lease.users > 0
            lease.users += 1
        async with lease.lock:
            if lease.exit_stack is None:
                exit_stack = AsyncExitStack()
                await exit_stack.enter_async_context(self._ctx.lease(self._key))
                lease.exit_stack = exit_stack

    async def release(self) -> None:
        """End the claim. The last of a run's turns to do so releases the lease."""
        _ENCLOSING_TURNS.reset(self._token)
        if (lease := self._lease) is not None:
            lease.users -= 1
            if not lease.users:
                del _shared_leases[self._lease_id()]
                if lease.exit_stack is not None:
                    await lease.exit_stack.aclose()

    def _lease_id(self) -> tuple[int, str, str]:
        return id(self._ctx.runtime), self._ctx.run_id, self._key
