"""The recorded events of a run.

- `events/RUN/NUMBER` is one event. Storing it again after a lost reply does no harm.
- `event-state/RUN` says how many there are, and what they have left unfinished.
- `changed/TIME-RUN` is in an index from which one read shows which runs have new events.

They are written with the run's journal, so no record is stored without the events before it.
"""

from collections.abc import Callable
from typing import Any, TypedDict

from agentkit._ports._store import Delete, Put, Store, Write, store_key
from agentkit._storage._index import CHANGED, time_key
from agentkit._storage._liveness import StoreClock
from agentkit._values._events import (
    MESSAGE_PARTS,
    AgentFinishedEvent,
    AgentStartedEvent,
    Event,
    MessageEnded,
    RunStartedEvent,
    TextResetEvent,
    ToolCallEvent,
    ToolResultEvent,
    load_event,
)
from agentkit._values._json import digest, to_data

_DELETIONS_PER_COMMIT = 1000


class UnfinishedMessages:
    """Keeps track of the replies that listeners have seen only a part of.

    Args:
        resets: What `resets` was in an earlier attempt.
    """

    def __init__(self, resets: dict[str, Any] | None = None) -> None:
        self.resets = resets or {}
        """The `TextResetEvent` for each of them as JSON data, by the id of the message."""

    def note(self, event: Event | MessageEnded) -> None:
        if isinstance(event, MessageEnded | TextResetEvent):
            self.resets.pop(event.message_id, None)
        elif (
            isinstance(event, MESSAGE_PARTS)
            and (id_ := event.message_id) is not None
            and id_ not in self.resets
        ):
            self.resets[id_] = TextResetEvent(
                agent=event.agent, run_id=event.run_id, depth=event.depth, message_id=id_
            ).to_data()

    def take_resets(self) -> list[TextResetEvent]:
        resets, self.resets = self.resets, {}
        return [*map(load_event, resets.values())]


class _State(TypedDict):
    count: int
    index_key: str | None
    messages: dict[str, Any]
    begun: list[str]
    """The calls and tasks whose beginning is recorded, and whose end is not."""


class EventLog:
    """Collects the events of one attempt, and makes the writes that store them.

    Args:
        run_id: The run.
        state: What `read_state` returned.
        clock: The store's clock.
        on_stored: Called whenever events have been stored.
    """

    def __init__(
        self, run_id: str, state: _State | None, clock: StoreClock, on_stored: Callable[[], None]
    ) -> None:
        state = state or _State(count=0, index_key=None, messages={}, begun=[])
        self._run_id = run_id
        self._clock = clock
        self._on_stored = on_stored
        self._count = state["count"]
        self._index_keys = [state["index_key"]] if state["index_key"] else []
        self._messages = UnfinishedMessages(state["messages"])
        self._begun = dict.fromkeys(state["begun"])
        self._collected: list[dict[str, Any]] = []
        self._mergeable: dict[tuple[str, str | None], dict[str, Any]] = {}  # by type and message
        self._unconfirmed: list[Write] = []  # events that have their numbers
        self._has_changed = False
        for reset in self._messages.take_resets():  # the process died in the middle of a reply
            self.add(reset)

    @property
    def has_unstored(self) -> bool:
        return bool(self._has_changed or self._unconfirmed)

    def add(self, event: Event | MessageEnded) -> None:
        self._messages.note(event)
        self._has_changed = True
        if isinstance(event, MessageEnded) or self._is_repeated(event):
            return
        if not isinstance(event, MESSAGE_PARTS):
            self._mergeable.clear()
            self._collected.append(event.to_data())
        elif (earlier := self._mergeable.get(key := (event.type, event.message_id))) is None:
            self._mergeable[key] = event.to_data()
            self._collected.append(self._mergeable[key])
        elif event.type == "partial_output":
            earlier |= event.to_data()
        else:
            earlier["text"] += to_data(event.text)

    def _is_repeated(self, event: Event) -> bool:
        """A resumed run reports again that it has begun, and so does whatever it had paused in."""
        if isinstance(event, RunStartedEvent):
            return self._count > 0
        if isinstance(event, ToolCallEvent | ToolResultEvent):
            name = digest([event.agent, event.call_id, event.tool])
        elif isinstance(event, AgentStartedEvent | AgentFinishedEvent):
            name = event.task_id
        else:
            return False
        was_begun = name in self._begun
        if isinstance(event, ToolCallEvent | AgentStartedEvent):
            self._begun[name] = None
            return was_begun
        self._begun.pop(name, None)
        return False

    def writes(self) -> list[Write]:
        """Return the writes for every event that is not known to be stored."""
        if not self.has_unstored:
            return []
        for data in self._collected:
            self._count += 1
            self._unconfirmed.append(Put(event_key(self._run_id, self._count), data))
        self._collected, self._mergeable, self._has_changed = [], {}, False
        index_key = f"{CHANGED}{time_key(self._clock.estimate())}-{digest([self._run_id])}"
        outdated = [key for key in self._index_keys if key != index_key]
        self._index_keys = [*outdated, index_key]
        state = _State(
            count=self._count,
            index_key=index_key,
            messages=self._messages.resets,
            begun=[*self._begun],
        )
        index: list[Write] = [*map(Delete, outdated), Put(index_key, self._run_id)]
        return [*self._unconfirmed, Put(_state_key(self._run_id), state), *index]

    def note_commit(self, *, was_made: bool) -> None:
        """Say what became of the latest `writes`."""
        if not was_made:
            self._has_changed = True
            return
        self._unconfirmed, self._index_keys = [], self._index_keys[-1:]
        self._on_stored()


def events_prefix(run_id: str) -> str:
    return store_key("events", run_id) + "/"


def event_key(run_id: str, number: int) -> str:
    return f"{events_prefix(run_id)}{number:012d}"


def _state_key(run_id: str) -> str:
    return "event-state/" + store_key(run_id)


async def read_state(store: Store, run_id: str) -> _State | None:
    entry = await store.get(_state_key(run_id))
    return None if entry is None else entry.value


async def delete_events(store: Store, run_id: str) -> None:
    """Delete the events of a finished run. If this is interrupted, it can be called again."""
    if (state := await read_state(store, run_id)) is None:
        return
    keys = [event_key(run_id, number + 1) for number in range(state["count"])]
    keys += filter(None, [state["index_key"], _state_key(run_id)])
    for start in range(0, len(keys), _DELETIONS_PER_COMMIT):
        await store.commit([*map(Delete, keys[start : start + _DELETIONS_PER_COMMIT])])
