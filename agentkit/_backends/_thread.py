"""A thread of one's own, to which any event loop can hand blocking jobs."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import RunVar, current_token

T = TypeVar("T")
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class OwnThread:
    """Jobs run in order, and to their end even if the wait is cancelled. It ends when dropped.

    On asyncio, anyio's threads and an executor both take more turns of the loop for each job.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._limiter: RunVar[anyio.CapacityLimiter] = RunVar(name)
        self._jobs: SimpleQueue[_Job | None] | None = None

    async def run(self, job: Callable[[], T]) -> T:
        token = current_token()
        if not isinstance(loop := token.native_token, asyncio.AbstractEventLoop):
            if (limiter := self._limiter.get(None)) is None:
                self._limiter.set(limiter := anyio.CapacityLimiter(1))
            return await anyio.to_thread.run_sync(job, limiter=limiter)
        if (jobs := self._jobs) is None:
            jobs = self._jobs = SimpleQueue()
            weakref.finalize(self, jobs.put, None)
            threading.Thread(target=_serve, args=[jobs], name=self._name, daemon=True).start()
        done: asyncio.Future[T] = loop.create_future()
        jobs.put((job, done))
        return await done


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while (job := jobs.get()) is not None:
        _do(*job)
        del job  # it would keep the thread's owner alive


def _do(work: Callable[[], Any], done: asyncio.Future[Any]) -> None:
    try:
        report = partial(done.set_result, work())
    except BaseException as error:
        report = partial(done.set_exception, error)
    with suppress(RuntimeError):  # the loop has closed
        done.get_loop().call_soon_threadsafe(lambda: done.cancelled() or report())
