"""A thread of one's own, to which any event loop can hand blocking jobs."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import RunVar

from agentkit._values._signal import Tokens, shielded

T = TypeVar("T")
_BY_A_SCOPE = "Cancelled via cancel scope"  # how anyio itself knows its cancellations


class OwnThread:
    """Jobs run in order, and are waited for even in a cancelled scope. It ends when dropped.

    On asyncio, anyio's threads and an executor both take more turns of the loop for each job.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._limiter: RunVar[anyio.CapacityLimiter] = RunVar(name)
        self._tokens = Tokens()
        self._jobs: SimpleQueue[_Job | None] | None = None

    async def run(self, job: Callable[[], T]) -> T:
        token = self._tokens.current()
        if not isinstance(loop := token.native_token, asyncio.AbstractEventLoop):
            if (limiter := self._limiter.get(None)) is None:
                self._limiter.set(limiter := anyio.CapacityLimiter(1))
            return await anyio.to_thread.run_sync(job, limiter=limiter)
        await token.backend_class.checkpoint_if_cancelled()
        if (jobs := self._jobs) is None:
            jobs = self._jobs = SimpleQueue()
            weakref.finalize(self, jobs.put, None)
            threading.Thread(target=_serve, args=[jobs], name=self._name, daemon=True).start()
        task: Any = asyncio.current_task(loop)
        requests, given = task.cancelling(), _Job(job, loop.create_future())
        jobs.put(given)
        try:
            await given.done
        except asyncio.CancelledError as error:
            # This is what a shield does, without its cost to every job. asyncio's own
            # cancellation passes. A scope's comes again, once the caller knows the outcome.
            if task.cancelling() > requests + 1 or not str(error).startswith(_BY_A_SCOPE):
                raise
            jobs.put(after := _Job(lambda: None, loop.create_future()))
            with shielded():
                await after.done
        if given.error is not None:
            raise given.error
        result: T = given.result
        return result


@dataclass(slots=True)
class _Job:
    work: Callable[[], Any]
    done: "asyncio.Future[None]"
    result: Any = None
    error: BaseException | None = None


def _serve(jobs: "SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        try:
            job.result = job.work()
        except BaseException as error:
            job.error = error
        with suppress(RuntimeError):  # the loop has closed
            job.done.get_loop().call_soon_threadsafe(_finish, job.done)
        del job  # it would keep the thread's owner alive


def _finish(done: "asyncio.Future[None]") -> None:
    if not done.cancelled():
        done.set_result(None)
