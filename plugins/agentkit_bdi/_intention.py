"""An intention: a plan at work on a goal, and all that its code can do."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import anyio

from agentkit import Context, DepthExceeded, Message, Performative, RunTimeout
from agentkit.plugin import Signal, digest, new_id, to_data
from agentkit_bdi import _pursuit
from agentkit_bdi._beliefs import BeliefBase, Beliefs
from agentkit_bdi._condition import Condition
from agentkit_bdi._goal import Goal, link, seconds
from agentkit_bdi._plans import Plan, check_predicate
from agentkit_bdi._recorded import RecordedBeliefs
from agentkit_bdi._watching import Reading, Watch

if TYPE_CHECKING:
    from agentkit_bdi._agent import BDIAgent

MAX_DEPTH = 128
_SHOWN = 100  # of a plan's sub-goals, at least this many of the latest are kept for `explain`
IntentionState = Literal["pending", "executing", "waiting", "completed", "failed", "dropped"]


class Intention:
    """What a plan's function is given."""

    state: IntentionState
    step = 0
    """The position of the current step, from 0."""
    output: Any
    """What the last step returned."""
    error: Exception | None = None
    """Why it failed. In a clean-up, why the plan did."""

    _forgotten = 0
    _spawned = 0
    _scope: anyio.CancelScope | None = None

    def __init__(self, agent: "BDIAgent", goal: Goal, plan: Plan, ctx: Context[Any]) -> None:
        self.agent = agent
        self.goal = goal
        self.state, self.output = "pending", None
        self._plan = plan
        self._children: Sequence[Goal] = ()
        self._beliefs: RecordedBeliefs | None = None
        above = None if goal._parent is None else goal._parent._condition
        if plan.when is None:
            self._condition: Condition | None = above
            self.ctx = ctx.scope(plan.name)
        else:
            self._condition = Condition(agent, goal, plan, above)
            self.ctx = ctx.scope(plan.name, recheck=self._condition.recheck)

    @property
    def plan(self) -> str:
        return self._plan.name

    @property
    def beliefs(self) -> BeliefBase:
        """The agent's beliefs. Use these in a plan: they replay, and carry trust both ways."""
        if self._beliefs is None:
            self._beliefs = RecordedBeliefs(self)
        return self._beliefs

    @property
    def message(self) -> Message | None:
        """The message that this goal, or the one above it, came from."""
        return self.goal._top._message

    @overload
    async def achieve(self, goal: str | Goal, /, **params: Any) -> Any: ...
    @overload
    async def achieve(self, goal: Sequence[str | Goal], /, **params: Any) -> list[Any]: ...
    async def achieve(self, goal: str | Goal | Sequence[str | Goal], /, **params: Any) -> Any:
        """Achieve a sub-goal and return its output, or raise `GoalFailed`.

        The goals of a list run in parallel, each to its end, and give a list.
        """
        self.state = "waiting"
        try:
            if isinstance(goal, (str, Goal)):
                return await _pursuit.pursue(self.agent, self.ctx, self._sub_goal(goal, params))
            goals = [self._sub_goal(each, params, alone=False) for each in goal]
            return await _pursuit.pursue_all(self.agent, self.ctx, goals)
        finally:
            self.state = "executing"

    def spawn(self, goal: str | Goal, /, **params: Any) -> Goal:
        """Add a goal that runs on its own, under this run's user, policy, budget and trust."""
        ctx, spawned = self.ctx, Goal._like(goal, params, None)
        self._spawned += 1
        spawned._id = spawned._id or digest([ctx.idempotency_key, self._spawned])
        spawned.prompt = self.goal.prompt
        fresh: list[None] = []
        ctx.record("spawn", lambda: fresh.append(None))
        # After a crash the record may be there without the run. Its id keeps it from repeating.
        if fresh or ctx.runtime.durable:
            spawned = self.agent.goals._adopt(spawned, ctx)
        if spawned._storing:
            top = self.goal._top
            top._spawned = top._spawned or []
            top._spawned.append(spawned)
        return spawned

    async def send(
        self, receiver: str, content: Any, *, performative: Performative = "inform"
    ) -> str:
        """Send a `Message`, or content for one. It returns the conversation's id."""
        message = _message(content, performative)
        if message.conversation_id is None:
            message = replace(message, conversation_id=self.ctx.record("conversation", new_id))
        await self.ctx.send(receiver, message)
        return message.conversation_id or ""

    async def publish(
        self, topic: str, content: Any, *, performative: Performative = "inform"
    ) -> None:
        """Publish a `Message`, or content for one."""
        await self.ctx.publish(topic, _message(content, performative))

    async def wait_until(
        self, condition: Callable[[Beliefs], object], *, timeout: float | None = None
    ) -> None:
        """Wait until `condition(beliefs)` holds, or raise `RunTimeout`."""
        check_predicate(condition, "The condition of wait_until")
        watches, changed = self.agent._watches, Signal()
        held: list[Reading | Exception] = []

        def look(_: object = None) -> None:  # at each change, so that a brief truth counts too
            reading = Reading(self.agent.beliefs)
            try:
                held.extend([reading] if condition(reading) else ())
            except Exception as error:
                held.append(error)
            watches.follow(watch, None if held else reading)
            changed.notify()

        async def wait() -> bool:
            look()
            try:
                while not held:
                    await changed.wait()
            finally:
                watches.follow(watch, None)
            if isinstance(held[0], Exception):
                raise held[0]
            self.ctx.lower_trust(held[0].trust)
            return True

        watch = Watch(look)
        await self._wait(wait, timeout, "its condition")

    async def wait_for_reply(
        self, conversation_id: str, *, timeout: float | None = None
    ) -> Message:
        """The reply in a conversation, such as `confirm` or `failure`, or else `RunTimeout`."""

        async def wait() -> Any:
            reply = await self.agent._mail.reply_in(conversation_id)
            self.ctx.lower_trust(reply.trust)
            return to_data(reply)

        return Message(**await self._wait(wait, timeout, "a reply"))

    def __repr__(self) -> str:
        return f"Intention({self.plan!r}, state={self.state!r})"

    async def _wait(
        self, wait: Callable[[], Awaitable[Any]], timeout: float | None, what: str
    ) -> Any:
        """Not a `ctx.step`, which would keep a sibling's approval from pausing the run."""
        if timeout:
            seconds(timeout, "A timeout")
        slot, self.state = self.goal._slot, "waiting"
        with self.ctx.scope("wait") as scope, scope.waiting():
            try:
                if (outcome := scope.abandoned()) is None:
                    outcome = []
                    if self._condition is not None:
                        self._condition.catch_up()
                    async with nullcontext() if slot is None else slot.lent():
                        with anyio.move_on_after(timeout):
                            outcome = [await wait()]
                    scope.abandon(outcome)
            finally:
                self.state = "executing"
        if not outcome:
            raise RunTimeout(f"Plan {self.plan!r} waited {timeout:g} s in vain for {what}.")
        return outcome[0]

    def _sub_goal(self, wanted: str | Goal, params: dict[str, Any], alone: bool = True) -> Goal:
        goal = Goal._like(wanted, params, self)
        if goal._depth > MAX_DEPTH:
            raise DepthExceeded(
                f"Sub-goals nest more than {MAX_DEPTH} deep at {goal.name!r}. "
                "Use a loop, or spawn the next goal."
            )
        if alone and goal.depends_on:
            link([goal], {})
        if type(children := self._children) is not list:
            self._children = [goal]
        else:
            children.append(goal)
            if len(children) > 2 * _SHOWN and all(old.ended for old in children[:_SHOWN]):
                del children[:_SHOWN]
                self._forgotten += _SHOWN
        return goal

    def _interrupt(self) -> None:
        """A clean-up that is under way below is let finish, and then calls this again."""
        if self._scope is not None and not self.goal._cleaning:
            self._scope.cancel()


def _message(content: Any, performative: Performative) -> Message:
    return content if isinstance(content, Message) else Message(performative, content=content)
