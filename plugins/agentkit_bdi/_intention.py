"""Intentions, through which a plan's code does its work."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, cast, overload

import anyio

from agentkit import Context, Message, Performative, RunTimeout, UsageError
from agentkit.plugin import digest, new_id, redo_on_retry, to_data
from agentkit_bdi._belief import BeliefChange
from agentkit_bdi._beliefs import BeliefBase, Beliefs
from agentkit_bdi._checks import check_sync_function, check_timeout
from agentkit_bdi._execution import Continuation, Execution
from agentkit_bdi._goal import Goal, IntentionState, new_goal
from agentkit_bdi._plan_context import PlanContext
from agentkit_bdi._recorded import RecordedBeliefs
from agentkit_bdi._root import RootGoal
from agentkit_bdi._waits import wait_until

if TYPE_CHECKING:
    from agentkit_bdi._agent import BDIAgent

_EXPECTS_A_REPLY = ("request", "achieve", "query")


class Intention:
    """A plan at work on a goal. Every plan, step, handler and clean-up is given one, as `it`.

    Attributes:
        goal: The goal that the plan is working on. Its `params` are the plan's arguments.
        output: What the previous step returned, in a plan that has several steps.
    """

    output: Any = None
    _ctx: PlanContext | None = None
    _spawn_count = _publish_count = 0

    def __init__(self, execution: Execution) -> None:
        self.goal = execution.goal
        self._execution = execution
        self._beliefs: RecordedBeliefs | None = None

    @property
    def agent(self) -> "BDIAgent":
        """The agent whose plan this is."""
        return cast("BDIAgent", self._execution.run.parts.agent)

    @property
    def ctx(self) -> Context[Any]:
        """The context through which the plan calls tools, models and other agents."""
        if self._ctx is None:
            self._ctx = PlanContext(self._execution.ctx, self._execution)
        return self._ctx

    @property
    def beliefs(self) -> BeliefBase:
        """The agent's beliefs. In a plan, always use these instead of `agent.beliefs`.

        A resumed run reads the same values through them, and does not write again. Reading an
        untrusted belief makes the run untrusted, and what an untrusted run writes is untrusted.
        """
        if self._beliefs is None:
            self._beliefs = RecordedBeliefs(self._execution)
        return self._beliefs

    @property
    def plan(self) -> str:
        """The plan's name."""
        return self._execution.plan.name

    @property
    def state(self) -> IntentionState:
        """It is "pending", "executing" or "waiting", then "completed", "failed" or "dropped"."""
        return self._execution.attempt.state

    @property
    def step(self) -> int:
        """The position of the current step, counted from 0."""
        return self._execution.attempt.step

    @property
    def error(self) -> Exception | None:
        """In a clean-up, why the plan was given up. Otherwise why this plan failed, if it has."""
        return self._execution.error

    @property
    def message(self) -> Message | None:
        """The message that led to this goal or to the goal above it, if one did."""
        return self._execution.run.root.origin.message

    @property
    def change(self) -> BeliefChange | None:
        """In an `on_belief` handler and its sub-goals, the change that it is called for.

        It has the belief's `key`, `value` and `source`, and the `kind` of change.
        """
        return self._execution.run.root.origin.change

    # Goals

    @overload
    async def achieve(self, goal: str | Goal, /, **params: Any) -> Any: ...
    @overload
    async def achieve(self, goal: Sequence[str | Goal], /, **params: Any) -> list[Any]: ...
    async def achieve(self, goal: str | Goal | Sequence[str | Goal], /, **params: Any) -> Any:
        """Pursue a sub-goal, and wait until it is achieved.

        Args:
            goal: A goal or its name. The goals of a list run at the same time, each to its end,
                and may depend on each other.
            **params: Added to the params of each goal.

        Returns:
            The goal's output, or a list of outputs for a list of goals.

        Raises:
            GoalFailed: No plan achieved the goal.
            DepthExceeded: Sub-goals nest more than 128 deep.
        """
        execution = self._execution
        execution.attempt.state = "waiting"
        try:
            if type(goal) is str and not params:
                return await execution.sub_goals.achieve(execution, Goal(goal))
            if isinstance(goal, (str, Goal)) or not isinstance(goal, Iterable):
                return await execution.sub_goals.achieve(execution, new_goal(goal, params))
            goals = [*map(new_goal, goal, repeat(params))]
            return await execution.sub_goals.achieve_all(execution, goals)
        finally:
            execution.attempt.state = "executing"

    def continue_with(self, goal: str | Goal, /, **params: Any) -> Any:
        """Replace the current goal with another: `return it.continue_with("check", slot=2)`.

        The plan ends, and the new goal's outcome becomes the current goal's. Unlike `achieve`, this
        does not nest, so a plan can repeat itself. If the new goal fails, the current goal's other
        plans are not tried. The priority and the deadline stay as they are.

        Args:
            goal: A goal or its name.
            **params: Added to the goal's params.

        Returns:
            A value that the plan must return.

        Raises:
            UsageError: It is called in a clean-up.
        """
        if self._execution.plan.is_cleanup:
            raise UsageError("A clean-up cannot call continue_with(). Use achieve() or spawn().")
        self._execution.continuation = Continuation(new_goal(goal, params))
        return self._execution.continuation

    def spawn(self, goal: str | Goal, /, **params: Any) -> Goal:
        """Add a goal that runs in the background, and do not wait for it.

        It gets a run of its own, with this run's user, policy, budget and trust. A replay does not
        add it again.

        Args:
            goal: A goal or its name.
            **params: Added to the goal's params.

        Returns:
            The new goal, which you can pass to the methods of `agent.goals`.
        """
        ctx, run = self._execution.ctx, self._execution.run
        self._spawn_count += 1
        spawned = new_goal(goal, params, digest([ctx.idempotency_key, self._spawn_count]))
        spawned.prompt = self.goal.prompt
        first_time: list[bool] = []
        ctx.record("spawn", lambda: first_time.append(True))
        # After a crash, the record may be there without the goal. Its id keeps it from repeating.
        if not first_time and not ctx.runtime.durable:
            known = run.parts.agenda.get(spawned.id)
            return spawned if known is None else known.goal
        root = run.parts.agenda.accept_once(RootGoal(spawned, cause=ctx, cascade=run.root.cascade))
        if ctx.runtime.durable:
            run.spawned.append(root)
        return root.goal

    # Messages

    async def send(
        self, receiver: str, content: Any, *, performative: Performative = "inform"
    ) -> str:
        """Send a message to another agent. A replay does not send it again.

        Args:
            receiver: The agent's name.
            content: JSON data, or a whole `Message`.
            performative: What the message means, such as "inform", "request" or "query".

        Returns:
            The id of the conversation, for `wait_for_reply`.

        Raises:
            BusError: The message could not be delivered.
        """
        message = _as_message(content, performative)
        if message.conversation_id is None:
            message = replace(message, conversation_id=self.ctx.record("conversation", new_id))
        await self.ctx.send(receiver, message)
        return message.conversation_id or ""

    async def publish(
        self, topic: str, content: Any, *, performative: Performative = "inform"
    ) -> str | None:
        """Publish a message to every subscriber of a topic. A replay does not publish it again.

        Args:
            topic: The topic.
            content: JSON data, or a whole `Message`.
            performative: What the message means, such as "inform", "request" or "query".

        Returns:
            The id of the conversation, for `wait_for_reply`. A message that expects no reply has
            none, unless you gave it one.

        Raises:
            BusError: The bus failed.
        """
        message = _as_message(content, performative)
        if message.conversation_id is None and message.performative in _EXPECTS_A_REPLY:
            self._publish_count += 1
            conversation_id = digest([self.ctx.idempotency_key, "publish", self._publish_count])
            message = replace(message, conversation_id=conversation_id)
        await self.ctx.publish(topic, message)
        return message.conversation_id

    # Waiting

    async def wait_until(
        self,
        condition: Callable[[Beliefs], object],
        *,
        timeout: float | timedelta | None = None,
        durable: bool = False,
    ) -> None:
        """Wait until a condition on beliefs is true. Other goals can have the place meanwhile.

        Args:
            condition: A function of the beliefs. If it raises, so does this method.
            timeout: The most seconds to wait. The agent's default timeout does not cut this short.
            durable: Pause the run instead of waiting in place. The started agent resumes it when
                the condition is true or the timeout has passed, also after a restart.

        Raises:
            RunTimeout: The timeout passed first.
            UsageError: The condition cannot be called with the beliefs, or the timeout is wrong.
                A durable wait is also refused inside a tool that is not idempotent.
        """
        check_sync_function(condition, "The condition of wait_until", "beliefs")
        if durable:
            return await self._wait_durably(condition, check_timeout(timeout))
        parts = self._execution.run.parts

        async def wait() -> bool:
            self.ctx.lower_trust(await wait_until(parts.beliefs, parts.watches, condition))
            return True

        await self._wait(wait, check_timeout(timeout), "its condition")

    async def wait_for_reply(
        self, conversation_id: str, *, timeout: float | timedelta | None = None
    ) -> Message:
        """Wait for the next reply in a conversation. Other goals can have the place meanwhile.

        Args:
            conversation_id: What `send` or `publish` returned.
            timeout: The most seconds to wait. The agent's default timeout does not cut this short.

        Returns:
            The reply, which is a "confirm", a "failure" or an "inform". If several agents reply,
            each call returns the next.

        Raises:
            RunTimeout: The timeout passed first.
            UsageError: The id is not a string, or the timeout is wrong.
        """
        if not isinstance(conversation_id, str):
            raise UsageError(
                "wait_for_reply() takes the id that `await it.send(...)` returned, "
                f"but got {conversation_id!r:.60}."
            )

        async def wait() -> Any:
            reply = await self._execution.run.parts.replies.take(conversation_id)
            self.ctx.lower_trust(reply.trust)
            return to_data(reply)

        return Message(**await self._wait(wait, check_timeout(timeout), "a reply"))

    async def _wait_durably(
        self, condition: Callable[[Beliefs], object], timeout: float | None
    ) -> None:
        execution, run = self._execution, self._execution.run
        ctx, attempt = execution.ctx, execution.attempt
        attempt.state = "waiting"
        attempt.add_note("began a durable wait for a condition on beliefs")
        try:
            with ctx.span("wait until") as span:
                pause = partial(run.resting, ctx)
                has_held = await run.parts.durable_waits.wait(ctx, condition, timeout, pause)
                span.set_attribute("agentkit.wait.timed_out", not has_held)
        finally:
            attempt.state = "executing"
        attempt.add_note("the condition held" if has_held else "the wait timed out")
        if not has_held:
            raise self._gave_up("wait until", "its condition", timeout)

    async def _wait(
        self, wait: Callable[[], Awaitable[Any]], timeout: float | None, what: str
    ) -> Any:
        """Record a wait. The record is a list, which is empty if the wait timed out."""
        execution, run = self._execution, self._execution.run

        async def wait_in_place() -> list[Any]:
            if execution.condition is not None:
                execution.condition.catch_up()
            async with run.slot.lent():
                with run.limit.outranked_by(timeout), anyio.move_on_after(timeout):
                    return [await wait()]
            return []

        execution.attempt.state = "waiting"
        try:
            outcome = await execution.ctx.record_wait("wait", wait_in_place)
        finally:
            execution.attempt.state = "executing"
        if not outcome:
            raise self._gave_up("wait", what, timeout)
        return outcome[0]

    def _gave_up(self, record: str, what: str, timeout: float | None) -> RunTimeout:
        error = RunTimeout(f"Plan {self.plan!r} gave up waiting for {what} after {timeout:g} s.")
        redo_on_retry(self._execution.ctx, record, error)
        return error

    def __repr__(self) -> str:
        return f"Intention({self.plan!r}, state={self.state!r})"


def _as_message(content: Any, performative: Performative) -> Message:
    return content if isinstance(content, Message) else Message(performative, content=content)
