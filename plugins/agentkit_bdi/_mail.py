"""What an agent makes of its messages: beliefs, goals, answers and replies."""

import logging
from typing import TYPE_CHECKING, Any

from anyio.lowlevel import checkpoint

from agentkit import BusError, DataError, Message, Performative, Runtime, Trust, UsageError
from agentkit.plugin import Signal, digest, lowest_trust, to_data
from agentkit_bdi._beliefs import checked
from agentkit_bdi._goal import Goal
from agentkit_bdi._plans import Plan
from agentkit_bdi._rules import PERCEIVING
from agentkit_bdi._watching import Reading

if TYPE_CHECKING:
    from agentkit_bdi._agent import BDIAgent

log = logging.getLogger("agentkit")
_PRIORITY = {"request": 5, "achieve": 8}
_REMEMBERED = 1000
_DELIVERY_TURNS = 10


class Mail:
    __slots__ = ("_agent", "_arrival", "_begun", "_done", "_replies", "_seen")

    def __init__(self, agent: "BDIAgent") -> None:
        self._agent = agent
        self._replies: dict[str, Message] = {}
        self._seen: dict[str, int] = {}
        self._arrival = Signal()
        self._begun = self._done = 0

    async def perceive(self, message: Message) -> None:
        self._begun += 1
        try:
            await self._take_in(message)
        finally:
            self._done += 1
            self._arrival.notify()

    async def settled(self) -> None:
        """Wait until the messages that have reached this process are taken in."""
        done = None
        while done != self._begun:
            while self._done < self._begun:
                await self._arrival.wait()
            done = self._done
            for _ in range(_DELIVERY_TURNS):
                await checkpoint()

    async def _take_in(self, message: Message) -> None:
        agent, kind = self._agent, message.performative
        plans = [p for p in agent.plans._listening(message.topic) if _fits(p, message)]
        goals = [Goal(plan.name, priority=plan.priority) for plan in plans]
        for goal in goals:
            goal._reaction = goal.name
        token = PERCEIVING.set(message)
        try:
            if kind == "inform":
                await self._believe(message)
            elif kind == "query":
                await self._answer(message)
            elif kind in _PRIORITY:
                goals.append(_requested(message))
        except (UsageError, DataError) as error:
            if not plans:  # a plan that takes the message knows its shape better
                log.warning("Agent %r refused a message: %s", agent.name, error)
                await reply(agent.runtime, agent.name, message, "failure", {"error": str(error)})
        finally:
            PERCEIVING.reset(token)
        if message.conversation_id and kind in ("confirm", "failure", "inform"):
            _remember(self._replies, message.conversation_id, message)
        occasion = self._occasion(message) if goals else None
        for number, goal in enumerate(goals):
            goal._message, goal._id = message, occasion and f"{occasion}-{number}"
            agent.goals._adopt(goal, message)
        for goal in goals:
            await goal  # the message counts as handled when this returns

    async def reply_in(self, conversation_id: str) -> Message:
        while conversation_id not in self._replies:
            await self._arrival.wait()
        return self._replies.pop(conversation_id)

    def _occasion(self, message: Message) -> str | None:
        """An id that a redelivery after a crash gets again, and a second sending does not."""
        if message.topic is not None or not self._agent.runtime.durable:
            return None
        name = digest(to_data(message))
        _remember(self._seen, name, self._seen.get(name, 0) + 1)
        return f"{name}-{self._seen[name]}"

    async def _believe(self, message: Message) -> None:
        if not isinstance(message.content, dict):
            raise UsageError('An inform holds an object, such as {"temperature": 35}.')
        facts = {f"msg.{k}": checked(f"msg.{k}", v) for k, v in message.content.items()}
        for key, value in facts.items():
            await self._agent.beliefs.set(key, value, source=message.sender, trust=message.trust)

    async def _answer(self, message: Message) -> None:
        agent = self._agent
        await agent.beliefs.refresh()
        reading = Reading(agent.beliefs)
        match message.content:
            case {"key": str(key)} | str(key):
                found = {key: reading[key]} if key in reading else {}
            case {"prefix": str(prefix)}:
                found = reading.query(prefix)
            case _:
                raise UsageError('A query holds {"key": NAME} or {"prefix": START}.')
        await reply(agent.runtime, agent.name, message, "inform", found, reading.trust)


async def reply(
    runtime: Runtime,
    sender: str,
    message: Message,
    performative: Performative,
    content: Any,
    trust: Trust = "trusted",
) -> None:
    """The asker may have no mailbox, or be gone."""

    async def send(performative: Performative, content: Any, trust: Trust) -> None:
        answer = message.reply(performative, content, sender=sender)
        answer.trust = lowest_trust(trust, message.trust)
        try:
            if answer.receiver:
                await runtime.bus.send(answer.receiver, answer)
        except BusError as error:
            log.info("A reply to %r was not delivered: %s", answer.receiver, error)

    try:
        await send(performative, content, trust)
    except DataError as error:
        await send("failure", {"error": f"The answer is lost. {error}"}, "trusted")


def _requested(message: Message) -> Goal:
    match message.content:
        case {"goal": str(name), **rest}:
            given = rest.pop("params", {})
            if not isinstance(given, dict):
                raise UsageError("A goal's params are an object.")
            params: Any = rest | given
            goal = Goal(name, params=params, priority=_PRIORITY[message.performative])
            goal._owes_reply = True
            return goal
    raise UsageError(f'A {message.performative} holds {{"goal": NAME, "params": {{...}}}}.')


def _fits(plan: Plan, message: Message) -> bool:
    try:
        return bool(plan.accepts and plan.accepts(message))
    except Exception as error:
        log.warning("The test of plan %r raised %r, so it is false", plan.name, error)
        return False


def _remember(recent: dict[str, Any], key: str, value: object) -> None:
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]
