"""Turns an agent's messages into beliefs, goals, answers and replies."""

import logging
from collections import deque
from functools import partial
from typing import Any

from anyio.lowlevel import checkpoint

from agentkit import BusError, DataError, Message, Performative, Runtime, Trust, UsageError
from agentkit.plugin import Signal, digest, lowest_trust, safe_message, to_data
from agentkit_bdi._agenda import Agenda
from agentkit_bdi._belief import Belief, storable_value
from agentkit_bdi._beliefs import BeliefBase, revise_many
from agentkit_bdi._goal import Goal
from agentkit_bdi._launcher import Launcher
from agentkit_bdi._plans import Plan, PlanIndex
from agentkit_bdi._reactions import CURRENT_MESSAGE
from agentkit_bdi._root import Origin, RootGoal
from agentkit_bdi._watching import Reading

log = logging.getLogger("agentkit")
_PRIORITIES = {"request": 5, "achieve": 8}
_MAX_REMEMBERED = 1000
_DELIVERY_TURNS = 10  # A message that has been sent needs a few turns of the event loop to arrive.


class Replies:
    """The replies that no plan has taken yet, in order for each conversation."""

    def __init__(self) -> None:
        self._by_conversation: dict[str, deque[Message]] = {}
        self._count = 0
        self._arrived = Signal()

    def add(self, conversation_id: str, reply: Message) -> None:
        self._by_conversation.setdefault(conversation_id, deque()).append(reply)
        self._count += 1
        if self._count > _MAX_REMEMBERED:
            self._pop(next(iter(self._by_conversation)))
        self._arrived.notify()

    async def take(self, conversation_id: str) -> Message:
        while conversation_id not in self._by_conversation:
            await self._arrived.wait()
        return self._pop(conversation_id)

    def _pop(self, conversation_id: str) -> Message:
        waiting = self._by_conversation[conversation_id]
        if len(waiting) == 1:
            del self._by_conversation[conversation_id]
        self._count -= 1
        return waiting.popleft()


class Mail:
    """Handles one agent's messages, and tells those who asked for a goal how it ended."""

    def __init__(
        self, beliefs: BeliefBase, plans: PlanIndex, agenda: Agenda, launcher: Launcher
    ) -> None:
        self.replies = Replies()
        self._beliefs = beliefs
        self._plans = plans
        self._agenda = agenda
        self._launcher = launcher
        self._times_seen: dict[str, int] = {}
        self._begun = self._finished = 0
        self._message_finished = Signal()
        agenda.add_end_listener(self._report_outcome)

    async def receive(self, message: Message, runtime: Runtime) -> None:
        self._begun += 1
        try:
            await self._handle(message, runtime)
        finally:
            self._finished += 1
            self._message_finished.notify()

    async def wait_until_handled(self) -> None:
        """Wait until the messages that have reached this process have been handled."""
        finished = None
        while finished != self._begun:
            while self._finished < self._begun:
                await self._message_finished.wait()
            finished = self._finished
            for _ in range(_DELIVERY_TURNS):
                await checkpoint()

    async def _handle(self, message: Message, runtime: Runtime) -> None:
        kind = message.performative
        handlers = [plan for plan in self._plans.for_topic(message.topic) if _fits(plan, message)]
        wanted: list[tuple[str, dict[str, Any], float | None, Origin]] = [
            (plan.name, {}, plan.priority, Origin(reaction=plan.name, message=message))
            for plan in handlers
        ]
        try:
            if kind == "inform":
                await self._believe(message)
            elif kind == "query":
                await self._answer(message, runtime)
            elif kind in _PRIORITIES:
                origin = Origin(message=message, owes_reply=True)
                wanted.append((*_requested_goal(message), _PRIORITIES[kind], origin))
        except (UsageError, DataError) as error:
            if not handlers:  # A handler that takes the message knows its shape better.
                log.warning("Agent %r refused a message: %s", self._launcher.agent_name, error)
                await self._reply(runtime, message, "failure", {"error": str(error)})
        if message.conversation_id and kind in ("confirm", "failure", "inform"):
            self.replies.add(message.conversation_id, message)
        delivery = self._delivery_id(message, runtime) if wanted else None
        roots = []
        for number, (name, params, priority, origin) in enumerate(wanted):
            goal_id = delivery and f"{delivery}-{number}"
            goal = Goal(name, params=params, priority=priority, id=goal_id)
            roots.append(self._agenda.accept_once(RootGoal(goal, origin, cause=message)))
        for root in roots:
            await root.goal  # The bus counts the message as handled when this method returns.

    def _delivery_id(self, message: Message, runtime: Runtime) -> str | None:
        """Return an id that is the same for a redelivery, and differs for a second sending."""
        if message.topic is not None or not runtime.durable:
            return None
        name = digest(to_data(message))
        count = self._times_seen[name] = self._times_seen.get(name, 0) + 1
        if len(self._times_seen) > _MAX_REMEMBERED:
            del self._times_seen[next(iter(self._times_seen))]
        return f"{name}-{count}"

    async def _believe(self, message: Message) -> None:
        """Write all that a message says as one change."""
        if not isinstance(message.content, dict):
            raise UsageError(
                'The content of an inform must be an object, such as {"temperature": 35}, '
                f"but got a {type(message.content).__name__}."
            )
        source, trust = message.sender, message.trust
        values = {f"msg.{k}": storable_value(f"msg.{k}", v) for k, v in message.content.items()}
        token = CURRENT_MESSAGE.set(message)
        try:
            if len(values) == 1:  # This conflicts only with writes to the same key.
                await self._beliefs.set(*values.popitem(), source=source, trust=trust)
            elif values:
                beliefs = {key: Belief(value, source, trust) for key, value in values.items()}
                await revise_many(self._beliefs, lambda _: beliefs)
        finally:
            CURRENT_MESSAGE.reset(token)

    async def _answer(self, message: Message, runtime: Runtime) -> None:
        await self._beliefs.refresh()
        reading = Reading(self._beliefs)
        match message.content:
            case {"key": str(key)} | str(key):
                found = {key: reading[key]} if key in reading else {}
            case {"prefix": str(prefix)}:
                found = reading.query(prefix)
            case _:
                raise UsageError('The content of a query must be {"key": KEY} or {"prefix": TEXT}.')
        await self._reply(runtime, message, "inform", found, reading.trust)

    def _report_outcome(self, root: RootGoal, error: Exception | None, trust: Trust) -> None:
        goal, request, runtime = root.goal, root.origin.message, self._launcher.home
        if not root.origin.owes_reply or request is None or runtime is None:
            return
        kind: Performative = "confirm" if goal.status == "achieved" else "failure"
        why = goal.reason if error is None else safe_message(error)
        outcome = {"output": goal.output} if kind == "confirm" else {"error": why}
        content = {"goal": goal.name, **outcome}
        self._launcher.start_soon(partial(self._reply, runtime, request, kind, content, trust))

    async def _reply(
        self,
        runtime: Runtime,
        message: Message,
        performative: Performative,
        content: Any,
        trust: Trust = "trusted",
    ) -> None:
        answer = message.reply(performative, content, sender=self._launcher.agent_name)
        answer.trust = lowest_trust(trust, message.trust)
        try:
            if answer.receiver:
                await runtime.bus.send(answer.receiver, answer)
        except BusError as error:  # The sender may have no mailbox, or be gone.
            log.info("A reply to %r was not delivered: %s", answer.receiver, error)
        except DataError as error:
            await self._reply(
                runtime, message, "failure", {"error": f"The answer is lost. {error}"}
            )


def _requested_goal(message: Message) -> tuple[str, dict[str, Any]]:
    """Return the name and the params of the goal that a message asks for."""
    match message.content:
        case {"goal": str(name), **rest} if name:
            params = rest.pop("params", {})
            if isinstance(params, dict):
                return name, {**rest, **params}
    raise UsageError(
        f'The content of a message of kind "{message.performative}" must be '
        '{"goal": NAME, "params": {...}}.'
    )


def _fits(plan: Plan, message: Message) -> bool:
    try:
        return bool(plan.accepts and plan.accepts(message))
    except Exception:
        log.warning("The condition of %r raised, so it counts as false", plan.name, exc_info=True)
        return False
