"""The thread in which a `SQLiteStore` does its blocking work.

Each store has a thread of its own, so sync tools that fill a shared pool cannot hold up a journal.
The thread never sleeps inside SQLite. While another process holds the write lock, it keeps the
commits in a queue and tries them again, and it answers reads in between.
"""

import asyncio
import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import anyio
from anyio.lowlevel import current_token

from agentkit._backends._sqlite_database import Database, Import, is_locked
from agentkit._ports._store import Write

# The most commits in one transaction. This limits how long other processes wait for the lock.
_MAX_GROUP = 256
# The seconds between two tries for a lock. The pause doubles from the first value to the second.
_FIRST_PAUSE, _MAX_PAUSE = 0.001, 0.02


class Job:
    """A request that a task makes and the thread answers. It is done even if nobody waits."""

    def __init__(self) -> None:
        self.created_at = time.monotonic()
        self._outcome: Any = None
        loop: Any = current_token().native_token
        self._finished: asyncio.Event | anyio.Event
        self.call_soon: Callable[..., object]
        """Schedules a call on the task's event loop. Any thread may use it."""
        if isinstance(loop, asyncio.AbstractEventLoop):
            self._finished, self.call_soon = asyncio.Event(), loop.call_soon_threadsafe
        else:
            self._finished, self.call_soon = anyio.Event(), loop.run_sync_soon

    def finish(self, outcome: object) -> None:
        """Give the waiting task a result or an exception. Only its event loop may call this."""
        self._outcome = outcome
        self._finished.set()

    async def outcome(self) -> Any:
        """Wait for the job to finish, and return its result or its exception."""
        await self._finished.wait()
        return self._outcome


Answer = tuple[Job, object]


def _send(answers: Iterable[Answer]) -> None:
    """Finish jobs from the thread. Each event loop is woken once, since that is a system call."""
    by_loop: dict[Callable[..., object], list[Answer]] = {}
    for answer in answers:
        by_loop.setdefault(answer[0].call_soon, []).append(answer)
    for call_soon, its_answers in by_loop.items():
        with suppress(RuntimeError):  # The event loop has ended.
            call_soon(_finish_all, its_answers)


def _finish_all(answers: Iterable[Answer]) -> None:
    for job, outcome in answers:
        job.finish(outcome)


class Query(Job):
    """A read, whose result is a list of rows."""

    def __init__(self, sql: str, parameters: Sequence[object]) -> None:
        super().__init__()
        self.sql = sql
        self.parameters = parameters


class Commit(Job):
    """A commit, whose result is its revision."""

    def __init__(self, writes: Sequence[Write] | Import) -> None:
        super().__init__()
        self.writes = writes


J = TypeVar("J", bound=Job)


class _Backlog(Generic[J]):
    """Jobs of one kind, oldest first. Each waits at most `timeout` seconds for a lock."""

    def __init__(
        self, execute: Callable[[list[J]], Sequence[object]], group_size: int, timeout: float
    ) -> None:
        self._execute = execute
        self._group_size = group_size
        self._timeout = timeout
        self._jobs: deque[J] = deque()
        self._jobs_to_run_alone = 0
        self._locked_since: float | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: J) -> None:
        self._jobs.append(job)

    def run(self) -> None:
        """Run the jobs in groups, until none is left or the file is locked."""
        while self._jobs:
            group = list(islice(self._jobs, 1 if self._jobs_to_run_alone else self._group_size))
            try:
                outcomes = self._execute(group)
            except Exception as error:
                if is_locked(error):
                    self._fail_overdue(error)
                    return
                if len(group) > 1:
                    # Any one of the jobs may be at fault, and the others must not fail with it.
                    self._jobs_to_run_alone = len(group)
                    continue
                outcomes = [error]
            self._locked_since = None
            self._finish_oldest(outcomes)

    def _fail_overdue(self, error: Exception) -> None:
        now = time.monotonic()
        if self._locked_since is None:
            self._locked_since = now
        # Time that a job spent behind this process's own work does not count against it.
        while self._jobs:
            if now < max(self._jobs[0].created_at, self._locked_since) + self._timeout:
                return
            self._finish_oldest([error])
        self._locked_since = None

    def _finish_oldest(self, outcomes: Sequence[object]) -> None:
        self._jobs_to_run_alone = max(0, self._jobs_to_run_alone - len(outcomes))
        _send([(self._jobs.popleft(), outcome) for outcome in outcomes])


class _Worker:
    """One thread and its connection, from the first job until the thread is told to stop."""

    def __init__(self, database: Database, timeout: float) -> None:
        self._database = database
        self._database_lock = threading.Lock()
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._commits = _Backlog(self._commit, _MAX_GROUP, timeout)
        self._queries = _Backlog(self._select, 1, timeout)
        self._stopping = False
        self._stop_job: Job | None = None
        threading.Thread(target=self._serve, name="agentkit-sqlite", daemon=True).start()

    def submit(self, job: Query | Commit) -> None:
        self._inbox.put(job)

    def stop(self, job: Job | None = None) -> None:
        """Have the thread finish its jobs, close the connection, finish `job` and end."""
        self._inbox.put(job)

    def suspend(self) -> None:
        """Wait for the work in progress, close the connection, and allow no more until `resume`."""
        self._database_lock.acquire()
        self._database.close()

    def resume(self) -> None:
        self._database_lock.release()

    def _serve(self) -> None:
        pause = None  # None means that no job is waiting for a lock.
        while pause is not None or not self._stopping:
            self._collect_jobs(pause)
            with self._database_lock:
                # Commits go first, so a read sees an earlier commit whose task was cancelled.
                self._commits.run()
                self._queries.run()
            if self._commits or self._queries:
                pause = _FIRST_PAUSE if pause is None else min(2 * pause, _MAX_PAUSE)
            else:
                pause = None
        with self._database_lock:
            self._database.close()
        with _workers_lock:
            _workers.discard(self)
        if self._stop_job is not None:
            _send([(self._stop_job, None)])

    def _collect_jobs(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for a job, then take every job that has arrived."""
        try:
            jobs = [self._inbox.get(timeout=timeout)]
        except Empty:
            return
        jobs += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for job in jobs:
            if isinstance(job, Commit):
                self._commits.add(job)
            elif isinstance(job, Query):
                self._queries.add(job)
            else:
                self._stopping, self._stop_job = True, job

    def _commit(self, group: list[Commit]) -> Sequence[object]:
        return self._database.commit([job.writes for job in group])

    def _select(self, group: list[Query]) -> Sequence[object]:
        return [self._database.select(job.sql, job.parameters) for job in group]


class DatabaseThread:
    """Runs jobs for any event loop. It starts on first use, and again after a stop or a fork."""

    def __init__(self, path: str, synchronous: str, timeout: float) -> None:
        self._path = path
        self._synchronous = synchronous
        self._timeout = timeout
        self._worker: _Worker | None = None
        self._stop_when_dropped: Any = None

    def submit(self, job: Query | Commit) -> None:
        """Queue a job for the thread."""
        with _workers_lock:
            if self._worker is None or self._worker not in _workers:
                _register_process_hooks()
                self._worker = _Worker(Database(self._path, self._synchronous), self._timeout)
                _workers.add(self._worker)
                self._stop_when_dropped = weakref.finalize(self, self._worker.stop)
                self._stop_when_dropped.atexit = False  # Other exit handlers may use the store.
            self._worker.submit(job)

    async def stop(self) -> None:
        """Wait for the queued jobs to finish, then close the connection and end the thread."""
        with _workers_lock:
            worker, self._worker = self._worker, None
            if worker is None or worker not in _workers:
                return
            self._stop_when_dropped.detach()
            worker.stop(job := Job())
        await job.outcome()


_workers: set[_Worker] = set()
"""The workers whose threads are running in this process."""
_workers_lock = threading.Lock()


@cache
def _register_process_hooks() -> None:
    """Close every connection before the process forks or exits.

    A child must neither use nor close a connection that it inherits. It cannot safely open a new
    one beside it either, since SQLite would believe that the child holds the parent's file locks.
    So no connection is open during a fork, and each process then opens its own.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_suspend_workers, after_in_parent=_resume_workers, after_in_child=_forget_workers
        )
    atexit.register(_close_connections)


def _suspend_workers() -> None:
    _workers_lock.acquire()
    for worker in _workers:
        worker.suspend()


def _resume_workers() -> None:
    for worker in _workers:
        worker.resume()
    _workers_lock.release()


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    _workers.clear()
    _workers_lock.release()


def _close_connections() -> None:
    """Closing the last connection moves the write-ahead log into the database file."""
    _suspend_workers()
    _resume_workers()
