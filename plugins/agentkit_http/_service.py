"""What a caller can do with runs and pending items. Every protocol goes through this."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

import anyio

from agentkit import (
    AgentStopped,
    BaseAgent,
    NotFound,
    Pending,
    Result,
    RunConflict,
    RunHandle,
    RunInfo,
    Runtime,
    StoreError,
    Task,
    ToolSpec,
    UsageError,
)
from agentkit.plugin import digest, new_id
from agentkit_http._caller import Caller, MayAnswer, can_see, full_id
from agentkit_http._errors import ApiError, invalid, not_found
from agentkit_http._limits import OpenRuns
from agentkit_http._models import AcceptedRun

Listed = TypeVar("Listed", RunInfo, Pending)
Action = Literal["approve", "reject", "resolve"]
_OPEN_UNDO = ("available", "unknown", "failed")
_CLOCK_ERROR = 60.0
_RESUME_PATIENCE = 2.0
_RECHECK_INTERVAL = 0.5


class RunService:
    """Applies the rules about callers to a runtime. A refusal is raised as `ApiError`.

    Args:
        runtime: The runtime.
        agents: The agents that any caller can start.
        may_answer: Decides whether a caller may answer an item that they can see.
        max_open_runs: How many open runs a caller may have, or None for the default.
    """

    def __init__(
        self,
        runtime: Runtime,
        agents: Sequence[BaseAgent[Any]],
        may_answer: MayAnswer,
        max_open_runs: int | None,
    ) -> None:
        self.runtime = runtime
        self.offered = {agent.name: agent for agent in agents}
        self._may_answer = may_answer
        self._open_runs = OpenRuns(runtime, max_open_runs)

    # Agents

    def agents(self, caller: Caller) -> dict[str, BaseAgent[Any]]:
        """Return the agents that the caller can start, by name."""
        if not caller.operator:
            return self.offered
        return {agent.name: agent for agent in self.runtime.agents} | self.offered

    def agent(self, caller: Caller, name: str) -> BaseAgent[Any]:
        if (agent := self.offered.get(name) or self.agents(caller).get(name)) is None:
            raise not_found("agent", name)
        return agent

    # Starting runs

    async def start(
        self,
        caller: Caller,
        agent: BaseAgent[Any],
        task: Task[Any],
        *,
        run_id: str | None = None,
        session_id: str | None = None,
        external_tools: Iterable[ToolSpec] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> AcceptedRun:
        """Store a run and let it go on in the background. The ids are as the client chose them."""
        if agent.capabilities_only and not caller.operator:
            _check_capability(agent, task)
        is_new, run_id = run_id is None, full_id(caller, run_id or new_id())
        if not is_new and (earlier := await self._same_run(caller, run_id, agent, task)):
            return earlier
        session_id = full_id(caller, session_id or digest(run_id))
        await self._open_runs.add(caller, run_id)
        try:
            handle = self.runtime.submit(
                agent,
                task,
                run_id=run_id,
                session_id=session_id,
                user_id=caller.user_id,
                tenant_id=caller.tenant_id,
                budget=caller.budget,
                policy=caller.policy,
                metadata=metadata,
                external_tools=external_tools,
                record_events=True,
                auto_resume=True,
                stream=False,
            )
        except BaseException:
            self._open_runs.remove(caller, run_id)
            raise
        self.runtime.start_soon(partial(self._count_while_open, caller, handle))
        while not await _is_stored(handle):
            # A repeat of this request may have come first, and then the handle waits for that run.
            if earlier := await self._same_run(caller, run_id, agent, task):
                return earlier
        return AcceptedRun(run_id=run_id, session_id=session_id)

    async def _same_run(
        self, caller: Caller, run_id: str, agent: BaseAgent[Any], task: Task[Any]
    ) -> AcceptedRun | None:
        """Return the run that an earlier request began under this id, if there is one."""
        try:
            info = await self.runtime.inspect(run_id, full=False)
        except NotFound:
            return None
        is_same = info.agent == agent.name and _essentials(info.task) == _essentials(task)
        if not (is_same and can_see(caller, info)):
            raise _id_in_use()
        return AcceptedRun(run_id=run_id, session_id=info.session_id)

    async def _count_while_open(self, caller: Caller, handle: RunHandle[Any]) -> None:
        try:
            result = await handle.result()
        except Exception:  # the request that began the run reports this
            self._open_runs.remove(caller, handle.run_id)
            return
        if result.ok:
            self._open_runs.remove(caller, handle.run_id)
        else:  # It may be paused, blocked, interrupted or being undone.
            self._open_runs.note_stopped(caller, handle.run_id)

    # Reading runs

    async def run(self, caller: Caller, run_id: str, *, full: bool = False) -> RunInfo:
        """Return one of the caller's runs, by its full id or by the id that the caller chose."""
        for candidate in dict.fromkeys([run_id, full_id(caller, run_id)]):
            with suppress(NotFound):
                if can_see(caller, info := await self.runtime.inspect(candidate, full=full)):
                    return info
        raise not_found("run", run_id)

    async def runs(
        self, caller: Caller, *, limit: int, after: str | None = None, **filters: Any
    ) -> list[RunInfo]:
        """List the caller's runs that match the filters of `Runtime.runs`."""
        if (narrowed := _narrowed(caller, filters)) is None:
            return []
        if not caller.operator:
            narrowed["roots_only"] = True
        if after is not None:
            after = (await self.run(caller, after)).run_id
        session_id = narrowed.pop("session_id", None)
        for candidate in dict.fromkeys([session_id, session_id and full_id(caller, session_id)]):
            read = partial(self.runtime.runs, session_id=candidate, **narrowed)
            if found := await _visible_page(caller, read, limit, after):
                return found
        return []

    # Acting on runs

    async def cancel(self, caller: Caller, run_id: str) -> bool:
        info = await self.run(caller, run_id, full=not caller.operator)
        if not caller.operator and await self._has_anything_to_undo(info):
            require_operator(caller, "cancel a run that has something to undo")
        return await self.runtime.cancel(info.run_id)

    async def _has_anything_to_undo(self, root: RunInfo) -> bool:
        if root.has_ended:
            return False
        # A run learns of the calls of a child run only when the child reports back.
        children = [await self.runtime.inspect(id_) for id_ in await self._descendants(root)]
        results = [info.result for info in (root, *children) if info.result is not None]
        return any(call.undo in _OPEN_UNDO for result in results for call in result.calls)

    async def _descendants(self, root: RunInfo) -> list[str]:
        """Look among the user's runs that began since the root did, whatever the clocks' errors."""
        later: list[RunInfo] = []
        read = partial(self.runtime.runs, user_id=root.user_id, tenant_id=root.tenant_id, limit=20)
        while page := await read(after=later[-1].run_id if later else None):
            later += page
            if page[-1].started_at < root.started_at - _CLOCK_ERROR:
                break
        family = [root.run_id]
        for parent_id in family:
            family += [info.run_id for info in later if info.parent_id == parent_id]
        return family[1:]

    async def retry(self, caller: Caller, run_id: str) -> AcceptedRun:
        info = await self.run(caller, run_id)
        require_operator(caller, "retry a run")
        try:
            if (retry_id := info.retried_as) is None:
                retry_id = (await self.runtime.submit_retry(info.run_id, stream=False)).run_id
        except UsageError as error:
            raise ApiError(409, str(error)) from None
        return AcceptedRun(run_id=retry_id, session_id=info.session_id)

    async def signal(
        self, caller: Caller, run_id: str, name: str, payload: object, *, key: str | None
    ) -> RunInfo:
        info = await self.run(caller, run_id)
        require_operator(caller, "send signals")
        try:
            await self.runtime.signal(info.run_id, name, payload, key=key)
        except NotFound:
            raise ApiError(404, f"Run {info.run_id!r} has ended, or is a child run.") from None
        except UsageError as error:
            field = "key" if str(error).startswith("A signal's key") else "name"
            raise invalid(field, str(error)) from None
        return info

    # Pending items

    async def pending(
        self, caller: Caller, *, limit: int, after: str | None = None, **filters: Any
    ) -> list[Pending]:
        """List the caller's unanswered items that match the filters of `Runtime.pending`."""
        if (narrowed := _narrowed(caller, filters)) is None:
            return []
        if after is not None:
            await self.item(caller, after)
        if narrowed.get("run_id") is not None:
            try:
                narrowed["run_id"] = (await self.run(caller, narrowed["run_id"])).run_id
            except ApiError:
                return []
        return await _visible_page(caller, partial(self.runtime.pending, **narrowed), limit, after)

    async def item(self, caller: Caller, item_id: str) -> Pending:
        with suppress(NotFound):
            if can_see(caller, item := await self.runtime.pending_item(item_id)):
                return item
        raise not_found("pending item", item_id)

    async def may_answer(self, caller: Caller, item: Pending) -> bool:
        verdict = self._may_answer(caller, item)
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    async def check_may_answer(self, caller: Caller, item: Pending) -> None:
        if not await self.may_answer(caller, item):
            raise ApiError(403, f"You may not answer this item of kind {item.kind!r}.")

    async def answer(self, caller: Caller, item_id: str, action: Action, **details: Any) -> Pending:
        """Answer an item with the runtime's method `action`, and have its run resumed."""
        item = await self.item(caller, item_id)
        await self.check_may_answer(caller, item)
        try:
            method = getattr(self.runtime, action)
            answered: Pending = await method(item.id, by=caller.user_id or "operator", **details)
        except NotFound:
            raise not_found("pending item", item_id) from None
        except UsageError as error:
            is_open = (await self.runtime.pending_item(item.id)).decision is None
            if is_open and details.get("arguments") is not None:
                raise invalid("arguments", str(error)) from None
            raise ApiError(409, str(error)) from None
        self.runtime.start_soon(partial(self._resume, item.run_id))
        return answered

    async def _resume(self, run_id: str) -> None:
        """Resume a run that the application began without `auto_resume`.

        `wait` does that only if the run is ready and nobody else does, and the run then goes on
        in the background however long it takes.
        """
        with suppress(TimeoutError, NotFound):
            await self.runtime.wait(run_id, timeout=_RESUME_PATIENCE)


def require_operator(caller: Caller, action: str) -> None:
    """Refuse with status 403 unless the caller is an operator."""
    if not caller.operator:
        raise ApiError(403, f"Only an operator may {action}.")


def _check_capability(agent: BaseAgent[Any], task: Task[Any]) -> None:
    names = [capability.name for capability in agent.capabilities]
    if (task.capability or task.prompt.strip()) not in names:
        known = ", ".join(names) or "none"
        raise ApiError(403, f"The prompt must name one of this agent's capabilities: {known}.")


def _essentials(task: Task[Any]) -> object:
    """A stored task has no file contents, but its files still compare equal."""
    return task.prompt, task.data, [*task.images], [*task.files]


def _id_in_use() -> ApiError:
    return ApiError(409, "This run_id was used for another agent or task. Choose a new one.")


def _was_interrupted(result: Result[Any]) -> bool:
    return isinstance(result.error, StoreError | AgentStopped)


async def _is_stored(handle: RunHandle[Any]) -> bool:
    """Wait a short time for a run to be stored, and raise the error if that has failed."""
    with anyio.move_on_after(_RECHECK_INTERVAL) as waiting:
        try:
            await handle
        except RunConflict:
            raise _id_in_use() from None
    if waiting.cancelled_caught:
        return False
    with anyio.move_on_after(0):  # there is a result only if the attempt is already over
        if _was_interrupted(result := await handle.result()):
            result.unwrap()
    return True


def _narrowed(caller: Caller, filters: Mapping[str, Any]) -> dict[str, Any] | None:
    """Add the caller's own ids to the filters. Return None if they ask for somebody else's."""
    own = {"tenant_id": caller.tenant_id, "user_id": None if caller.operator else caller.user_id}
    own = {name: value for name, value in own.items() if value is not None}
    if any(filters.get(name) not in (None, value) for name, value in own.items()):
        return None
    return {**filters, **own}


async def _visible_page(
    caller: Caller, read: Callable[..., Awaitable[list[Listed]]], limit: int, after: str | None
) -> list[Listed]:
    """Fill a page. No filter asks for "no tenant", so such a user's namesakes are dropped here."""
    found: list[Listed] = []
    while len(found) < limit:
        page = await read(limit=limit, after=after)
        found += [each for each in page if can_see(caller, each)]
        if len(page) < limit:
            break
        after = page[-1].run_id if isinstance(page[-1], RunInfo) else page[-1].id
    return found[:limit]
