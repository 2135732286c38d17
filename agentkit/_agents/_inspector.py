"""What a console needs to read from a runtime, beyond the runtime's own methods."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from anyio import to_thread

from agentkit._agents._base import BaseAgent, manager_of
from agentkit._agents._runtime import Runtime, plugins_of
from agentkit._storage._headers import TRACE_RECORD, StoredRun
from agentkit._storage._journal_tree import tree_of_journal
from agentkit._tracing._step_tree import spans_of_run, tree_of_spans
from agentkit._tracing._store import TraceStore
from agentkit._values._errors import NotFound
from agentkit._values._panels import Panel
from agentkit._values._steps import StepTree
from agentkit._values._usage import Usage, load_usage

_MAX_CHILD_RUNS = 500


class Inspector:
    """Reads the data behind the pages of a console. It checks no permissions.

    Args:
        runtime: The runtime to read.
        traces: Where the runtime's spans are kept, if anywhere.
    """

    def __init__(self, runtime: Runtime, *, traces: TraceStore | None = None) -> None:
        self._runtime = runtime
        self._traces = traces

    def panels(self, agent: BaseAgent[Any]) -> list[Panel]:
        """Return the panels that plugins supply for an agent.

        Args:
            agent: Any agent.
        """
        answers = plugins_of(self._runtime).manager.hook.register_panels(agent=agent)
        return [panel for answer in reversed(answers) for panel in answer]

    async def steps(self, run_id: str) -> StepTree:
        """Return a run's agents, calls and decisions, as JSON data for the trace viewer.

        They come from the run's journal, which has times and reasons if the run records its events.
        For any other run, its trace is used if there is one.

        Args:
            run_id: The run.

        Raises:
            NotFound: There is no such run.
        """
        run = await self._load(run_id)
        if self._traces and TRACE_RECORD in run.records and not run.header.get("events"):
            trace_id = run.records[TRACE_RECORD]["parent"].split("-")[1]
            with suppress(NotFound):
                trace = await to_thread.run_sync(self._traces.trace, trace_id)
                if spans := spans_of_run(trace, run_id):
                    return tree_of_spans(spans)
        return tree_of_journal(run, await self._load_children(run))

    async def usage(
        self, *, since: float, tenant_id: str | None = None
    ) -> AsyncIterator[tuple[float, str, str | None, Usage]]:
        """Yield the time, the agent, the model and the usage of each model call and charge.

        Args:
            since: The earliest time, in seconds since the epoch.
            tenant_id: Yield only this tenant's usage.
        """
        repository = manager_of(self._runtime).services.repository
        await repository.headers.make_current()
        async for row in repository.usage.rows(since, None):
            if tenant_id in (None, row.tenant_id):
                yield row.at, row.agent, row.model, load_usage(row.usage)

    async def _load(self, run_id: str) -> StoredRun:
        manager = manager_of(self._runtime)
        repository = manager.services.repository
        await repository.headers.make_current()
        if (live := manager.live_run(run_id)) is not None:
            await live.show_progress()
        return await repository.load(run_id, await repository.get_header(run_id))

    async def _load_children(self, root: StoredRun) -> dict[str, StoredRun]:
        children: dict[str, StoredRun] = {}
        unread = [root]
        while unread:
            for record in unread.pop(0).records.values():
                child_id = record.get("child")
                if child_id and child_id not in children and len(children) < _MAX_CHILD_RUNS:
                    with suppress(NotFound):  # it has yet to begin, or is in another store
                        children[child_id] = await self._load(child_id)
                        unread.append(children[child_id])
        return children
