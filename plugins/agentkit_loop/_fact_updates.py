"""Decide how an open session learns what has changed in the user's memory since its last turn."""

from collections.abc import Sequence

from agentkit import ChatMessage
from agentkit.plugin import from_json
from agentkit_loop._fact_store import INDEX_FACTS, IndexEntry, preview
from agentkit_loop._window import Window


def fact_update(window: Window, newest: Sequence[IndexEntry]) -> dict[str, Sequence[IndexEntry]]:
    """Compare the facts that a session's model has seen with the user's newest facts.

    A new fact is announced at the end of the conversation, which keeps the prefix that the provider
    has cached. If a fact that the model has seen is no longer true, the index in the system prompt
    is replaced instead, so that the old value goes.

    Returns:
        The fields to record for the turn: `memory` with a new index, `new_facts` with the facts to
        announce, or neither.
    """
    index, shown = newest[:INDEX_FACTS], window.shown_facts()
    if any(entry not in newest for entry in shown):
        return {"memory": index}
    if not (unseen := [entry for entry in index if entry not in shown]):
        return {}
    remembered = _remembered_in(window.messages)
    if any(remembered.get(key, value) != value for key, value, _ in unseen):
        return {"memory": index}
    new_facts = [entry for entry in unseen if entry[0] not in remembered]
    return {"new_facts": new_facts} if new_facts else {}


def _remembered_in(messages: Sequence[ChatMessage]) -> dict[str, str]:
    """Return the facts that the model itself asked to remember, as the index would show them."""
    remembered = {}
    for message in messages:
        for call in message.tool_calls:
            if call.name == "remember":
                match from_json(call.arguments):
                    case {"key": str(key), "value": str(value)}:
                        remembered[key.strip()] = preview(value)
    return remembered
