"""The recorded events of a run.

- `events/RUN/NUMBER` is one event. Storing it again after a lost reply does no harm.
- `event-state/RUN` says how many there are, what they have left unfinished, and how many events of
  each unfinished child run have been copied to them.
- `changed/TIME-RUN` is in an index from which one read shows which runs have new events.

They are written with the run's journal, so no record is stored without the events before it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NotRequired, TypedDict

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

EVENTS_PER_READ = 200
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


class EventBatch(TypedDict):
    """Consecutive events of a child run."""

    log: str
    """The id of their log. A child that begins afresh on another store has a second log."""
    count: int
    """How many events the log has."""
    after: int
    """How many of those come before the batch."""
    events: list[dict[str, Any] | None]
    """None stands for an event that was too large to send, or that has been deleted."""


class _Child(TypedDict):
    copied: dict[str, int]
    """How many events have been copied, by the id of their log."""
    messages: dict[str, Any]
    """The `UnfinishedMessages.resets` of the copied events."""


class _State(TypedDict):
    id: str
    count: int
    index_key: str | None
    messages: dict[str, Any]
    begun: list[str]
    """The calls and tasks whose beginning is recorded, and whose end is not.

    A name can occur more than once, since models may give parallel calls the same id.
    """
    children: NotRequired[dict[str, _Child]]


class EventLog:
    """Collects the events of one attempt, and makes the writes that store them.

    Args:
        run_id: The run.
        started_at: When the run began.
        state: What `read_state` returned.
        clock: The store's clock.
        on_stored: Called whenever events have been stored.
        is_root: False for a child run. Its log also says where replies end, for its caller.
    """

    def __init__(
        self,
        run_id: str,
        started_at: float,
        state: _State | None,
        clock: StoreClock,
        on_stored: Callable[[], None],
        *,
        is_root: bool,
    ) -> None:
        self.id = digest([run_id, started_at])
        state = state or _State(id=self.id, count=0, index_key=None, messages={}, begun=[])
        self.run_id = run_id
        self._is_root = is_root
        self._clock = clock
        self._on_stored = on_stored
        self._count = state["count"]
        self._index_keys = [state["index_key"]] if state["index_key"] else []
        self._messages = UnfinishedMessages(state["messages"])
        self._begun = Counter(state["begun"])
        self._begun_earlier = self._begun.copy()  # those that this attempt has not reported yet
        self._children = state.get("children", {})  # their replies outlive this run's attempts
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
        if self._note_progress(event):
            self._collect(event)

    def _collect(self, event: Event | MessageEnded) -> None:
        if isinstance(event, MessageEnded) and self._is_root:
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

    def _note_progress(self, event: Event | MessageEnded) -> bool:
        """Keep track of what has begun and ended, and return whether the event is new.

        A resumed run reports again that it has begun, and so does whatever it had paused in.
        """
        if isinstance(event, RunStartedEvent):
            return self._count == 0
        if isinstance(event, ToolCallEvent | ToolResultEvent):
            name = digest([event.agent, event.call_id, event.tool])
        elif isinstance(event, AgentStartedEvent | AgentFinishedEvent):
            name = event.task_id
        else:
            return True
        if isinstance(event, ToolResultEvent | AgentFinishedEvent):
            self._begun[name] -= 1
            if self._begun[name] <= 0:
                del self._begun[name]
        elif self._begun_earlier[name] > 0:
            self._begun_earlier[name] -= 1
            return False
        else:
            self._begun[name] += 1
        return True

    # The events of child runs

    def begin_child(self, child_id: str) -> None:
        if child_id not in self._children:
            self._children[child_id] = _Child(copied={}, messages={})
            self._has_changed = True

    def has_child(self, child_id: str) -> bool:
        return child_id in self._children

    def copied_from(self, child_id: str) -> Mapping[str, int]:
        """Return how many events have been copied for a child, by the id of their log."""
        return self._children[child_id]["copied"] if child_id in self._children else {}

    def skip_copied(self, child_id: str, copied: Mapping[str, int]) -> None:
        """Note how many events of its descendants' logs have come by way of the child's own."""
        own = self._children[child_id]["copied"]
        own |= {log: max(count, own.get(log, 0)) for log, count in copied.items()}

    def copy(self, child_id: str, batch: EventBatch) -> None:
        """Add the events of a batch that come next. If some before it are missing, add none."""
        if (child := self._children.get(child_id)) is None:
            return
        copied, after = child["copied"].get(batch["log"], 0), batch["after"]
        if copied < after or not (events := batch["events"][copied - after :]):
            return
        messages = UnfinishedMessages(child["messages"])
        for event in map(load_event, filter(None, events)):
            messages.note(event)
            self._collect(event)
        child["copied"][batch["log"]], child["messages"] = copied + len(events), messages.resets
        self._has_changed = True

    def reset_child_messages(self, child_id: str) -> None:
        """Add a reset for each reply that a child has begun, and can no longer finish."""
        if (child := self._children.get(child_id)) is not None:
            for reset in UnfinishedMessages(child["messages"]).take_resets():
                self.add(reset)
            child["messages"] = {}

    def end_child(self, child_id: str) -> None:
        self.reset_child_messages(child_id)
        self._has_changed |= self._children.pop(child_id, None) is not None

    # Storing

    def writes(self) -> list[Write]:
        """Return the writes for every event that is not known to be stored."""
        if not self.has_unstored:
            return []
        for data in self._collected:
            self._count += 1
            self._unconfirmed.append(Put(event_key(self.run_id, self._count), data))
        self._collected, self._mergeable, self._has_changed = [], {}, False
        index_key = f"{CHANGED}{time_key(self._clock.estimate())}-{digest([self.run_id])}"
        outdated = [key for key in self._index_keys if key != index_key]
        self._index_keys = [*outdated, index_key]
        state = _State(
            id=self.id,
            count=self._count,
            index_key=index_key,
            messages=self._messages.resets,
            begun=[*self._begun.elements()],
            children=self._children,
        )
        index: list[Write] = [*map(Delete, outdated), Put(index_key, self.run_id)]
        return [*self._unconfirmed, Put(_state_key(self.run_id), state), *index]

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


async def read_batch(store: Store, run_id: str, copied: Mapping[str, int]) -> EventBatch | None:
    """Return the events that follow those in `copied`, or None if the store has no such log."""
    if (state := await read_state(store, run_id)) is None:
        return None
    after = copied.get(state["id"], 0)
    batch = EventBatch(log=state["id"], count=state["count"], after=after, events=[])
    if (limit := min(EVENTS_PER_READ, state["count"] - after)) > 0:
        prefix, last_key = events_prefix(run_id), event_key(run_id, after)
        entries = await store.list(prefix, after=last_key, limit=limit)
        # Events are copied by position, so any that `delete_events` has reached must keep theirs.
        found = {entry.key: entry.value for entry in entries}
        batch["events"] = [found.get(event_key(run_id, after + 1 + n)) for n in range(limit)]
    return batch


async def delete_events(store: Store, run_id: str) -> None:
    """Delete the events of a finished run. If this is interrupted, it can be called again."""
    if (state := await read_state(store, run_id)) is None:
        return
    keys = [event_key(run_id, number + 1) for number in range(state["count"])]
    keys += filter(None, [state["index_key"], _state_key(run_id)])
    for start in range(0, len(keys), _DELETIONS_PER_COMMIT):
        await store.commit([*map(Delete, keys[start : start + _DELETIONS_PER_COMMIT])])
