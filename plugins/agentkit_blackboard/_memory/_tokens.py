"""Cuts text into the words, numbers and identifiers that procedures compare."""

import re

# These scripts have no spaces between words, so a change of script has to end a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
WORD_CHARACTER = rf"[^\W{_UNSPACED}]"
TOKEN = re.compile(rf"[{_UNSPACED}]+|{WORD_CHARACTER}+(?:[-.@/:+]{WORD_CHARACTER}+)*|\S")
NUMBER = re.compile(r"\d+(?:\.\d+)?")


def number_in(token: str) -> int | float | None:
    """Return the number that a token spells. One with a leading zero, such as 007, is a name."""
    if not NUMBER.fullmatch(token) or re.match(r"0\d", token) or len(token) > 30:
        return None
    return float(token) if "." in token else int(token)
