"""The topics and message keys of one net."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opentelemetry.trace import INVALID_SPAN, use_span

from agentkit import BaseAgent, BusError, Message, Performative, Task, UsageError
from agentkit.plugin import store_key

log = logging.getLogger("agentkit")
PROTOCOL = "agentkit.contract-net"
"""Marks what a `Coordinator` or a `Worker` sends, as opposed to a hand-written participant."""
AWARD = "contract-net"
"""The key in a run's metadata under which a worker learns of its award."""
MAX_ID = 256
KEPT = 10_000


class Wire:
    def __init__(
        self, net: str, topics: Mapping[str, str] | None, prefixes: Mapping[str, str] | None
    ) -> None:
        self.net = net
        named = {name: f"{net}.{name}" for name in ("tasks", "claims", "grants", "results")}
        starts = {name: f"{name}." for name in ("task", "claim", "grant", "result")}
        self.names = [*_over(named, topics, "topics"), *_over(starts, prefixes, "prefixes")]
        self.tasks, self.claims, self.grants, self.results = self.names[:4]
        self.task, self.claim, self.grant, self.result = self.names[4:]

    def roster_key(self, worker: str = "") -> str:
        return store_key("worker", self.net, worker)

    def address(self, worker: str) -> str:
        """A worker's mailbox. It is not its agent's, which may be started as well."""
        return f"{self.net}.{worker}"


def keyed(message: Message, prefix: str) -> Iterator[tuple[str, Any]]:
    """The task ids in a message, each with its value. An id is all that follows the prefix."""
    if isinstance(message.content, dict):
        for key, value in message.content.items():
            if key.startswith(prefix):
                yield key[len(prefix) :], value


def task_from(task_id: str, payload: Any) -> Task[Any]:
    """The task for a payload: text is its prompt, and an object is its data."""
    if not isinstance(task_id, str) or not task_id.strip() or len(task_id) > MAX_ID:
        raise UsageError(f"A task's id is 1 to {MAX_ID} characters, not {task_id!r:.60}.")
    if isinstance(payload, Task):
        return payload
    if isinstance(payload, str):
        return Task(payload)
    data = payload if isinstance(payload, Mapping) else {"payload": payload}
    return Task(data["prompt"] if isinstance(data.get("prompt"), str) else task_id, data=data)


async def post(
    agent: BaseAgent[Any], sender: str, topic: str, performative: Performative, content: Any
) -> None:
    """Publish. What is lost is made up for by a later announcement, or by a lease."""
    message = Message(performative, sender=sender, content=content, protocol=PROTOCOL)
    try:
        with use_span(INVALID_SPAN):  # or a trace would have three spans for every worker asked
            await agent.runtime.bus.publish(topic, message)
    except BusError as error:
        log.warning("%r could not publish on %r: %s", agent.name, topic, error)


def check_functions(**options: object) -> None:
    for option, value in options.items():
        if value is not None and not callable(value):
            raise UsageError(f"{option}= takes a function, not {value!r:.60}.")


async def call_back(callback: Callable[..., object] | None, *arguments: object) -> None:
    """A user's callback, sync or async, which cannot fail the task."""
    try:
        if callback is not None and inspect.isawaitable(pending := callback(*arguments)):
            await pending
    except Exception:
        log.exception("The callback %r failed", callback)


def remember(recent: dict[str, Any], key: str, value: object) -> None:
    recent[key] = value
    if len(recent) > KEPT:
        del recent[next(iter(recent))]


def _over(defaults: dict[str, str], given: Mapping[str, str] | None, option: str) -> list[str]:
    merged = {**defaults, **(given or {})}
    values = list(merged.values())
    if merged.keys() != defaults.keys() or len(set(values)) < len(values) or not all(values):
        raise UsageError(f"{option}= maps any of {', '.join(defaults)} to different strings.")
    return values
