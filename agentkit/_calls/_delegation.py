"""One agent calling another, inside the caller's run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from agentkit._runs._agent import Agent, agent_state
from agentkit._runs._invocation import AgentInvocation, with_agent_defaults
from agentkit._runs._options import RunOptions, apply_options, timeout_seconds
from agentkit._runs._scope import InvocationState, Operation, Scope
from agentkit._storage._records import Record
from agentkit._values._errors import DepthExceeded, UsageError
from agentkit._values._events import Observer, ResultEvent
from agentkit._values._json import digest
from agentkit._values._result import Result
from agentkit._values._task import Task

MAX_DEPTH = 32


class Delegation(Operation[Result[Any]]):
    """A task that is given to another agent: `Context.delegate`. A failure is a `Result`.

    It is a handoff if it has `handed_by`, which names the agents that it can be handed back to.
    """

    blocks_pause = checks_replay_first = stored_at_once = False
    has_inner_records = has_hooks = True

    def __init__(
        self,
        caller: Scope,
        agent: Agent,
        task: Task[Any],
        options: RunOptions,
        *,
        review: bool = False,
        handed_by: Sequence[str] | None = None,
    ) -> None:
        if options.get("run_id") is not None:
            raise UsageError(
                "Work inside a run is part of that run, and takes no run_id. "
                "For a run of its own, use `runtime.submit`."
            )
        if caller.run.services.is_read_only:
            agent = caller.run.services.copy_for_check(agent)
        config = caller.config.copy()
        apply_options(config, options)
        config.depth += 1
        config.handoffs += handed_by is not None
        config.handed_by = handed_by or ()
        if handed_by is None:
            config.answer_guards = 0
        key = caller.next_key(f"{agent.name}:{digest([task.prompt, task.data, task.capability])}")
        state = InvocationState(agent, caller.state.trust, caller.state)
        config = with_agent_defaults(config, agent)
        scope = Scope(caller.run, key, config, state, caller.enclosing_calls, caller.inside_tool)
        super().__init__(scope, key)
        self._caller = caller
        self._agent = agent
        self._review = review
        self._timeout = timeout_seconds(options.get("timeout", agent.timeout))
        self._invocation = AgentInvocation(self.scope, task)
        self._has_run = False

    async def execute(self) -> Record:
        invocation, state = self._invocation, agent_state(self._agent)
        tasks, run_agent = self.scope.run.services.tasks, invocation.run_as_delegate
        state.delegations.add(self)
        try:
            if self.scope.config.depth > MAX_DEPTH:
                invocation.fail(self._too_deep())
            elif self._agent.spawns and not tasks.can_start:
                await tasks.run_with_own_group(partial(run_agent, self._timeout))
            else:
                await run_agent(self._timeout)
        finally:
            state.delegations.remove(self)
        self._has_run = True
        state.count_run(succeeded=not invocation.has_failed, duration=invocation.duration)
        return invocation.outcome()

    def _too_deep(self) -> DepthExceeded:
        return DepthExceeded(
            f"Delegation is more than {MAX_DEPTH} deep at agent {self._agent.name!r}. "
            "Do agents call each other in a cycle?"
        )

    async def on_end(self, error: BaseException | None) -> None:
        if error is not None:  # the caller may go on with what the agent had read so far
            self._caller.state.lower_trust(self.scope.state.trust)

    def recorded_error(self) -> None:
        return None

    def value(self) -> Result[Any]:
        if not self._has_run:
            self._invocation.restore_outcome(self.record)
        result = self._invocation.result()
        if self._review and result.trust == "untrusted":
            result.trust = "verified"
        self._caller.state.lower_trust(result.trust)
        return result


async def delegate_with_listener(
    caller: Scope, agent: Agent, task: Task[Any], options: RunOptions, listener: Observer
) -> Result[Any]:
    """Delegate, and stream the delegate's events to `listener`, ending with its result."""
    config = caller.config.copy()
    config.observers += (listener,)
    config.streaming = True
    scope = caller.branch("stream", config)
    try:
        result = await scope.perform(Delegation(scope, agent, task, options))
    finally:
        scope.leave()
    listener(ResultEvent(agent=agent.name, run_id=caller.run.id, result=result))
    return result
