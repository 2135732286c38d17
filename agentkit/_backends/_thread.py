"""A thread of one's own, to which any event loop can hand blocking jobs."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import RunVar, current_token

T = TypeVar("T")
_Job = tuple[Callable[[], Any], "asyncio.Future[Any]"]


class OwnThread:
    """Jobs run in order, and are waited for even in a cancelled scope. It ends when dropped.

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
        await token.backend_class.checkpoint_if_cancelled()
        if (jobs := self._jobs) is None:
            jobs = self._jobs = SimpleQueue()
            weakref.finalize(self, jobs.put, None)
            threading.Thread(target=_serve, args=[jobs], name=self._name, daemon=True).start()
        outcome: asyncio.Future[T] = loop.create_future()
        with token.backend_class.create_cancel_scope(shield=True):
            jobs.put((job, outcome))
            await outcome
        return outcome.result()


def _serve(jobs: "SimpleQueue[_Job | None]") -> None:
    while (item := jobs.get()) is not None:
        _perform(*item)
        del item  # it would keep the thread's owner alive


def _perform(job: Callable[[], Any], outcome: "asyncio.Future[Any]") -> None:
    result, error = None, None
    try:
        result = job()
    except BaseException as raised:
        error = raised
    with suppress(RuntimeError):  # the loop has closed
        outcome.get_loop().call_soon_threadsafe(_settle, outcome, result, error)


def _settle(outcome: "asyncio.Future[Any]", result: Any, error: BaseException | None) -> None:
    if outcome.cancelled():
        return
    if error is None:
        outcome.set_result(result)
    else:
        outcome.set_exception(error)
