"""The topics, mailboxes and message keys of one net, and the sending of its messages.

docs/guides/contract-net.md describes the messages that any participant may use. A `Coordinator`
and its `Worker`s mark theirs with `PROTOCOL`, and add these fields:

- A call for bids has `call`, with the rest of the task. In it, `queue` asks busy workers to bid,
  and `hand_written_only` says that the `Worker`s are being asked through their mailboxes.
- `roll_call` asks the workers to say that they are there: all, or only those in `workers`.
- An answer has the worker's `concurrency`. A bid also has the worker's `output_type`, and `varies`
  if an award may change the bid.
- `presence` is `joining` (with the worker's `card`), `leaving`, `free`, or `begun` (with `task`).
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opentelemetry.trace import INVALID_SPAN, get_current_span, use_span

from agentkit import Bus, BusError, Message, Performative, Task, UnknownReceiver, UsageError
from agentkit.plugin import store_key

log = logging.getLogger("agentkit")
PROTOCOL = "agentkit.contract-net"
"""Marks the messages of a `Coordinator` or a `Worker`. As a tag, it marks a streamed task."""
AWARD_METADATA = "contract-net"
"""The key in a run's metadata under which a worker learns of its award."""
MAX_ID_LENGTH = 256


class NetNames:
    """The names that a coordinator and its workers must agree on.

    Args:
        net: The coordinator's name.
        topics: The topics that are renamed.
        prefixes: The prefixes of message keys that are renamed.
    """

    def __init__(
        self, net: str, topics: Mapping[str, str] | None, prefixes: Mapping[str, str] | None
    ) -> None:
        self.net = net
        default_topics = {
            name: f"{net}.{name}" for name in ("tasks", "claims", "grants", "results")
        }
        default_prefixes = {name: f"{name}." for name in ("task", "claim", "grant", "result")}
        topic_names = _with_overrides("topics", default_topics, topics)
        prefix_names = _with_overrides("prefixes", default_prefixes, prefixes)
        self.tasks_topic, self.claims_topic, self.grants_topic, self.results_topic = topic_names
        self.task_prefix, self.claim_prefix, self.grant_prefix, self.result_prefix = prefix_names
        self.all = [*topic_names, *prefix_names]

    def card_key(self, worker: str = "") -> str:
        """Return the store key of a worker's card. With no worker, it is the prefix of them all."""
        return store_key("worker", self.net, worker)

    def mailbox_of(self, worker: str) -> str:
        """Return a worker's mailbox. It differs from its agent's, which may be started too."""
        return f"{self.net}.{worker}"


def task_items(message: Message, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the task ids in a message, with their values. An id is all that follows the prefix."""
    if isinstance(message.content, dict):
        for key, value in message.content.items():
            if key.startswith(prefix):
                yield key[len(prefix) :], value


def task_from(task_id: str, payload: Any) -> Task[Any]:
    """Make the task for a payload. Text becomes its prompt, and an object becomes its data."""
    if not isinstance(task_id, str) or not task_id.strip() or len(task_id) > MAX_ID_LENGTH:
        raise UsageError(
            f"A task's id must be a string of 1 to {MAX_ID_LENGTH} characters, "
            f"but got {task_id!r:.60}."
        )
    if isinstance(payload, Task):
        return payload
    if isinstance(payload, str):
        return Task(payload)
    data = payload if isinstance(payload, Mapping) else {"payload": payload}
    return Task(data["prompt"] if isinstance(data.get("prompt"), str) else task_id, data=data)


def net_message(performative: Performative, sender: str, content: Any) -> Message:
    """Make a message that is marked as coming from a `Coordinator` or a `Worker`."""
    return Message(performative, sender=sender, content=content, protocol=PROTOCOL)


async def publish(bus: Bus, topic: str, message: Message) -> None:
    """Publish a message. A failure is only logged, since whoever waits for it asks again."""
    try:
        with _outside_trace():
            await bus.publish(topic, message)
    except BusError as error:
        log.warning("%r could not publish on %r: %s", message.sender, topic, error)


async def send(bus: Bus, mailbox: str, message: Message) -> bool:
    """Do as `publish` does, for one mailbox. Return False if there is no such mailbox."""
    try:
        with _outside_trace():
            await bus.send(mailbox, message)
    except UnknownReceiver:
        return False
    except BusError as error:
        log.warning("%r could not send to %r: %s", message.sender, mailbox, error)
    return True


def _outside_trace() -> AbstractContextManager[object]:
    """Keep a message out of the current trace, which would get three spans for each bidder."""
    return nullcontext() if get_current_span() is INVALID_SPAN else use_span(INVALID_SPAN)


def _with_overrides(
    option: str, defaults: dict[str, str], overrides: Mapping[str, str] | None
) -> list[str]:
    merged = {**defaults, **(overrides or {})}
    names = list(merged.values())
    if merged.keys() != defaults.keys() or len(set(names)) < len(names) or not all(names):
        raise UsageError(
            f"{option}= maps any of {', '.join(defaults)} to names that differ from each other, "
            f"but got {overrides!r:.100}."
        )
    return names
