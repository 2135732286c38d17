"""Tells a change of subject from a follow-up that happens to resemble another agent's work.

"Tuesday at 3" is near to a scheduling agent, but it may answer a question about a delivery. So the
other agent's score is weighed against how much the message looks like a reply, and how near it is
to the last turn. The weights come from a logistic regression on model-labelled conversations.
"""

import re
from typing import NamedTuple

_NEAREST_REPLY_WEIGHT = 0.26
_REPLY_SCORE_WEIGHT = 0.2
_LAST_TURN_WEIGHT = 0.47
_LENGTH_WEIGHT = 0.18
_EVIDENCE_NEEDED = 0.4
_WORDS_OF_A_REQUEST = 6  # A message that is shorter than this is more likely to be a reply.
_BYTES_PER_WORD = 6  # For scripts that put no spaces between words.
_TRANSITIONS = (
    "also|now|next|another (?:thing|question)|different (?:question|topic)|something else"
    "|by the way|unrelated|separately|one more thing"
)
_WEIGHTS_OF_WORDS = {
    re.compile(r"\b(?:it|that|them|they|those|one|she|he|there)\b", re.I): -0.07,
    re.compile(r"^\W*(?:yes|no|yeah|yep|nope|sure|well|sorry|but|not|only|just)\b", re.I): -0.06,
    re.compile(r"\b(?:my|our|this)\b", re.I): 0.06,
    re.compile(rf"\b(?:{_TRANSITIONS})\b", re.I): 0.04,
}

REPLIES = (
    "yes",
    "no",
    "okay",
    "no thanks",
    "thank you",
    "sure, go ahead",
    "that is right",
    "that is wrong",
    "I am not sure",
    "good, thanks",
    "wait a moment",
    "forget it",
    "the other one",
    "the last one",
    "all of them",
    "do that",
    "do not do that",
    "do it again",
    "why is that?",
    "what do you mean?",
    "how long does that take?",
    "how much is that?",
    "is that all?",
    "can you change that?",
    "what about the rest?",
    "that did not work",
    "I have tried that",
    "it is still the same",
    "say more about that",
    "make it smaller",
    "add one more",
    "leave that out",
    "use this one instead",
    "12345",
    "the number is 12345",
    "it is X42",
    "my order number is 12345",
    "my name is Alex Smith",
    "my email is alex@example.com",
    "my phone number is 555 0100",
    "my address is 1 High Street",
    "on Monday at 10",
    "tomorrow morning",
    "last week",
    "on 1 March",
    "about 20 dollars",
    "ten minutes",
    "send it to me",
    "let me know when it is done",
)
"""Things that people say in reply, whatever the subject is."""


class Likeness(NamedTuple):
    """How much a message resembles a follow-up."""

    nearest_reply: float
    """Its highest cosine with any of `REPLIES`."""
    reply_score: float
    """About 1 for a reply and 0 for a request that stands alone, by a fit to examples of both."""
    last_turn: float
    """Its highest cosine with the previous prompt or answer."""


def changes_subject(text: str, score: float, likeness: Likeness) -> bool:
    """Return whether a message should go to another agent, whose routing score is `score`."""
    words = max(len(text.split()), len(text.encode()) // _BYTES_PER_WORD * (not text.isascii()))
    evidence = (
        score
        + _LENGTH_WEIGHT * min(1.0, words / _WORDS_OF_A_REQUEST)
        - _NEAREST_REPLY_WEIGHT * likeness.nearest_reply
        - _REPLY_SCORE_WEIGHT * likeness.reply_score
        - _LAST_TURN_WEIGHT * likeness.last_turn
        + sum(weight for pattern, weight in _WEIGHTS_OF_WORDS.items() if pattern.search(text))
    )
    return evidence > _EVIDENCE_NEEDED
