"""Stored runs: answering, resuming, recovering, listing, cancelling and pruning them."""

import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import anyio

from agentkit._agents._launch import perform, prepare, streamed, submit
from agentkit._calls._terms import Terms
from agentkit._journal._headers import (
    FINAL,
    Header,
    RunInfo,
    RunStatus,
    cancel_tree,
    erasure,
    questions_in,
    run_info,
    run_key,
    stored_result,
)
from agentkit._journal._journal import read_records
from agentkit._journal._questions import answer, find_question, open_questions
from agentkit._ports._store import Entry, key_parts
from agentkit._runs._core import Core, Paused
from agentkit._runs._options import ResumeOptions
from agentkit._runs._root import Run
from agentkit._values._errors import AgentkitError, LeaseLost, NotFound, RunCancelled, UsageError
from agentkit._values._events import Event, Observer, ResultEvent
from agentkit._values._json import to_data
from agentkit._values._pending import Decision, Pending
from agentkit._values._result import Result
from agentkit._values._task import Task

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent

log = logging.getLogger("agentkit")
_PAGE = 500
_POLL = 0.5  # how often a runtime with paused background runs looks for other processes' answers


class Runbook:
    """The half of `Runtime` that works on the store, from any process."""

    _core: Core
    _agents: "dict[str, list[BaseAgent[Any]]]"

    async def pending(self, *, run_id: str | None = None) -> list[Pending]:
        """The items that wait for a person, oldest first."""
        items = await open_questions(self._core.store)
        return [item for item in items if run_id in (None, item.run_id)]

    async def approve(
        self, id: str, *, by: str | None = None, arguments: Mapping[str, Any] | None = None
    ) -> Pending:
        """Let the call go ahead, with other `arguments` if given. One in doubt runs again."""
        decision = Decision(action="approve", at=time.time(), by=by, arguments=to_data(arguments))
        return await self._answer(id, decision)

    async def reject(self, id: str, *, by: str | None = None, reason: str | None = None) -> Pending:
        """Refuse the call. Its caller gets `Rejected`, or `OutcomeUnknown` if it was in doubt."""
        return await self._answer(
            id, Decision(action="reject", at=time.time(), by=by, reason=reason)
        )

    async def resolve(self, id: str, output: object, *, by: str | None = None) -> Pending:
        """Say that a call in doubt did happen, and what it returned."""
        decision = Decision(action="resolve", at=time.time(), by=by, output=to_data(output))
        return await self._answer(id, decision)

    async def resume(self, run_id: str, **options: Unpack[ResumeOptions]) -> Result[Any]:
        """Go on with a paused or interrupted run, or return the result of a finished one."""
        return await self._resume(run_id, options, None)

    def stream(
        self, run_id: str, **options: Unpack[ResumeOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """`resume`, as events. What is replayed makes none."""
        return streamed(partial(self._resume, run_id, options))

    async def recover(self) -> list[Result[Any]]:
        """Resume the started agents' runs that lost their process or got their answers.

        It waits out a dead owner's lease, and leaves alone a run whose owner is alive.
        """
        results: list[Result[Any]] = []

        async def take_over(run: Run) -> None:
            try:
                results.append(await run.execute(wait=False))
            except LeaseLost:
                log.debug("Run %r has a live owner", run.run_id)

        waiting = {item.id for item in await self.pending()}
        runs = [
            self._reopened(run_id, header)
            for run_id, header in await self._unfinished()
            if header["status"] == "running" or not waiting.issuperset(header["pending"])
        ]
        async with anyio.create_task_group() as tasks:
            for run in runs:
                run.owned = True
                tasks.start_soon(take_over, run)
        return results

    async def runs(
        self, *, status: RunStatus | None = None, agent: str | None = None, limit: int | None = 100
    ) -> list[RunInfo]:
        """Stored runs, newest first."""
        found: list[tuple[str, Header]] = []
        async for page in self._pages(only_open=status in ("running", "paused")):
            found += [
                (key_parts(entry.key)[1] or "", entry.value)
                for entry in page
                if status in (None, entry.value["status"]) and agent in (None, entry.value["agent"])
            ]
            if limit is not None and len(found) > limit:
                found = sorted(found, key=lambda run: -run[1]["started"])[:limit]
        return [run_info(*run) for run in sorted(found, key=lambda run: -run[1]["started"])]

    async def inspect(self, run_id: str) -> RunInfo:
        """A run with its result or totals so far, and every question that it asked."""
        store = self._core.store
        if (live := self._core.live.get(run_id)) is not None:
            await live.publish()
        header, records = await self._header(run_id), await read_records(store, run_key(run_id))
        info = run_info(run_id, header)
        info.questions = [
            item if item.decision is not None else await find_question(store, item.id) or item
            for item in questions_in(records)
        ]
        info.result = stored_result(run_id, header, records)
        if header["status"] not in FINAL:
            info.result.pending = [item for item in info.questions if item.decision is None]
        return info

    async def cancel(self, run_id: str) -> bool:
        """End a run for good, wherever it is. It returns False if the run was already over."""
        core, error = self._core, RunCancelled(f"Run {run_id!r} was cancelled.")
        if (live := core.live.get(run_id)) is not None:
            live.stop(error, resumable=False)
            while core.live.get(run_id) is live:
                await core.changed.wait()
        else:
            await self._header(run_id)
        ended = await cancel_tree(core.store, run_id, error)
        await core.cancelled(ended, error)
        return live is not None or bool(ended)

    async def prune(self, *, older_than: float) -> int:
        """Erase runs that ended more than this many seconds ago, and return how many.

        Their ids can then be used again. Sessions, memory and beliefs stay.
        """
        store, count, cutoff = self._core.store, 0, time.time() - older_than
        async for page in self._pages():
            for entry in page:
                header, run_id = entry.value, key_parts(entry.key)[1] or ""
                if header["status"] not in FINAL or header["updated"] > cutoff:
                    continue
                # An open run's replay would begin its child, or the run that it caused, anew.
                above = header.get("parent") or header.get("cause")
                parent = above and await store.get(run_key(above))
                if not parent or parent.value["status"] in FINAL:
                    await store.commit(erasure(run_id, await read_records(store, entry.key)))
                    count += 1
        return count

    async def _answer(self, item_id: str, decision: Decision) -> Pending:
        item = await answer(self._core.store, item_id, decision)
        await self._wake(item.run_id)
        return item

    async def _header(self, run_id: str) -> Header:
        if (entry := await self._core.store.get(run_key(run_id))) is None:
            raise NotFound(f"There is no run {run_id!r} on this store.")
        header: Header = entry.value
        return header

    async def _pages(self, *, only_open: bool = False) -> AsyncIterator[Sequence[Entry]]:
        for live in list(self._core.live.values()):
            await live.publish()
        store, after = self._core.store, None
        while page := await store.list("open/" if only_open else "run/", after=after, limit=_PAGE):
            after = page[-1].key
            if only_open:
                page = [run for mark in page if (run := await store.get(run_key(mark.value)))]
            yield page

    async def _unfinished(self) -> list[tuple[str, Header]]:
        """The open root runs that an agent here can go on with."""
        found = []
        for entry in await self._core.store.list("open/"):
            stored = await self._core.store.get(run_key(entry.value))
            if stored is None or "parent" in (header := stored.value) or header["status"] in FINAL:
                continue
            if self._agent_for(entry.value, header) is not None:
                found.append((entry.value, header))
        return found

    def _agent_for(self, run_id: str, header: Header) -> "BaseAgent[Any] | None":
        paused = self._core.paused.get(run_id)
        if header.get("remote"):
            return paused.agent if paused else self._core.runtime.remote(header["agent"])
        started = self._agents.get(header["agent"], ())
        if paused is not None and (paused.agent in started or not started):
            return paused.agent
        return next((agent for agent in started if agent.state != "standby"), None)

    def _reopened(
        self,
        run_id: str,
        header: Header,
        given: ResumeOptions | None = None,
        listener: Observer | None = None,
    ) -> Run:
        if (agent := self._agent_for(run_id, header)) is None:
            raise NotFound(
                f"Run {run_id!r} needs the agent {header['agent']!r}. Start it on this runtime."
            )
        paused, stored = self._core.paused.get(run_id), header["terms"]
        task = paused.task if paused and paused.task else Task.from_data(header["task"])
        terms = paused.terms.copy() if paused and paused.terms else Terms()
        terms.user_id, terms.tenant_id = stored.get("user_id"), stored.get("tenant_id")
        if given and given.get("model"):
            terms.model = None  # or it would outrank a function
        options: Any = {**(given or {}), "run_id": run_id}
        run = prepare(self._core, agent, task, options, terms, listener)
        run.resuming = True
        return run

    async def _resume(
        self, run_id: str, options: ResumeOptions, listener: Observer | None
    ) -> Result[Any]:
        if kept := options.keys() - ResumeOptions.__optional_keys__:
            raise UsageError(f"A resume has no option {min(kept)!r}: the run keeps its own terms.")
        if isinstance(model := options.get("model"), str):
            self._core.runtime.model(model)  # a misspelling must not end the run
        if (live := self._core.live.get(run_id)) is not None:
            await live.publish()
        header = await self._header(run_id)
        while "parent" in header and header["status"] not in FINAL:  # only its caller can go on
            header = await self._header(run_id := header["parent"])
        if header["status"] not in FINAL or self._agent_for(run_id, header) is not None:
            return await perform(self._reopened(run_id, header, options, listener))
        result = stored_result(
            run_id, header, await read_records(self._core.store, run_key(run_id))
        )
        if listener is not None:
            listener(ResultEvent(agent=header["agent"], run_id=run_id, result=result))
        return result

    async def _adopt_paused(self) -> None:
        """Watch the background runs that started agents paused in an earlier life."""
        for run_id, header in await self._unfinished():
            agent = self._agent_for(run_id, header)
            waits = header.get("auto") and header["status"] == "paused"
            if agent and waits and run_id not in self._core.paused:
                self._core.remember(run_id, Paused(agent, None, None, header["pending"]))
        await self._resume_answered()

    async def _resume_answered(self) -> None:
        if watched := [(k, v) for k, v in self._core.paused.items() if v.watched]:
            waiting = {item.id for item in await self.pending()}
            for run_id, paused in watched:
                if not waiting.issuperset(paused.watched):
                    await self._wake(run_id)

    async def _wake(self, run_id: str) -> None:
        """Resume a watched run in the background, if its agent is running here."""
        core = self._core
        paused = core.paused.get(run_id)
        if paused is None or not paused.watched or core.tasks is None:
            return
        if all(agent.state != "running" for agent in self._agents.get(paused.agent.name, ())):
            return
        entry = await core.store.get(run_key(run_id))
        items, paused.watched = paused.watched, ()
        if entry is None or entry.value["status"] == "cancelled":
            await core.cancelled([run_id], RunCancelled(run_id))
        elif items:  # otherwise another task woke it meanwhile
            submit(self._reopened(run_id, entry.value), stream=False)

    async def _watch_answers(self) -> None:
        """Answers may come from other processes, and items may expire."""
        core = self._core
        while True:
            while not any(paused.watched for paused in core.paused.values()):
                await core.answered.wait()
            try:
                await self._resume_answered()
            except AgentkitError as error:
                log.warning("Could not look for answers: %s", error)
            await anyio.sleep(max(_POLL, len(core.paused) / 1000))
