"""Let a run that release 0.1 paused replay the way that it first ran.

That release accepted replies which are now refused, and found typed answers by a simpler rule.
A replay has to make the same decisions again, or it would diverge from its journal.
"""

import re
from typing import Any

from agentkit import Context

_FENCED = re.compile(r"```[a-zA-Z]*(.*)```", re.DOTALL)


class ReplyRules:
    """Tells whether the latest reply of a turn is judged by today's rules or by those of 0.1."""

    __slots__ = ("_caught_up", "_ctx")

    def __init__(self, ctx: Context[Any]) -> None:
        self._ctx = ctx
        self._caught_up = not ctx.replaying
        if not self._caught_up:
            ctx.after_replay(self._note_caught_up)

    def are_current(self) -> bool:
        """Call this only where the two sets of rules differ, since the answer is recorded.

        If no answer was recorded here although the journal goes on, then 0.1 wrote the journal.
        """
        return self._ctx.record("reply-rules", lambda: self._caught_up or not self._ctx.replaying)

    def _note_caught_up(self) -> None:
        self._caught_up = True


def json_text_in_0_1(text: str) -> str:
    """Return the part of an answer that 0.1 parsed as JSON."""
    text = text.strip()
    fenced = _FENCED.search(text) if text.count("```") == 2 and text[0] not in '{["' else None
    return fenced[1].strip() if fenced else text
