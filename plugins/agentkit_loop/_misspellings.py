"""Point out the right spelling of options that other agent libraries name differently."""

from collections.abc import Iterable

from agentkit import UsageError

_INSTRUCTIONS = "Pass the system prompt as LoopAgent(..., instructions=...)."
_HISTORY = "Pass earlier messages as agent.run(..., history=...), or continue with session_id=."
_ADVICE = {
    "instruction": _INSTRUCTIONS,
    "instructions": _INSTRUCTIONS,
    "system": _INSTRUCTIONS,
    "system_message": _INSTRUCTIONS,
    "system_prompt": _INSTRUCTIONS,
    "chat_history": _HISTORY,
    "history": _HISTORY,
    "message_history": _HISTORY,
    "messages": _HISTORY,
}


def reject_misspelled(subject: str, names: Iterable[str]) -> None:
    """Raise `UsageError` if one of the extra options that `subject` got is a known misspelling."""
    for name in names:
        if name in _ADVICE:
            raise UsageError(f"{subject} has no option {name!r}. {_ADVICE[name]}")
