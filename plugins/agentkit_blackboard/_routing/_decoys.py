"""Makes decoys of the examples that are not in English, and tells if an embedder can read them.

To an English model, all German sentences look alike, and all Thai ones are the same. Any request in
such a language would therefore fit. A decoy is an example whose longer words have been scrambled,
so it has the look of the language and no meaning. A request must be nearer to an agent than to the
decoys. If an embedder finds the examples near to each other's decoys, it sees only that look.
"""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from zlib import crc32

from agentkit_blackboard._routing._background import BACKGROUND
from agentkit_blackboard._routing._follow_ups import REPLIES
from agentkit_blackboard._routing._space import Space

_MAX_TEXTS_OF_A_SCRIPT = 64
_DECOYS_OF_A_TEXT = 2
_MAX_KEPT_WORD = 3  # Short words carry the grammar, which off-topic requests share.
_SHARE_OF_IDEOGRAPHS_CHANGED = 0.7
_UNREADABLE_FROM = 0.3  # The mean cosine between texts and the decoys of other texts.
_UNREADABLE_ALONE_FROM = 0.8  # The same for the only text of a script, and its own decoys.
_MIN_WORDS = 3  # Fewer words in plain ASCII do not show which language they are in.
_MIN_SHARE_IN_ASCII = 0.2  # Some English examples have no common word either.
_MIN_TEXTS_WITH_ACCENTS = 2
_WORD = re.compile(r"[^\s\d!-@\[-`{-~\u3000-\u303f\uff00-\uff20]+")
_ALSO_IN_OTHER_LANGUAGES = {"will", "was", "die", "are", "for", "have", "has", "name", "email"}
_ENGLISH = {
    *(word for text in (*BACKGROUND, *REPLIES) for word in _WORD.findall(text.lower())),
    *("your", "our", "cancel", "refund", "track", "book", "find", "write", "create", "help"),
} - _ALSO_IN_OTHER_LANGUAGES
_SHORT_ENGLISH = {"my", "of", "it", "to"}


@dataclass(frozen=True, slots=True)
class ScriptSample:
    """Texts in one script, such as Latin or Thai, that do not look like English."""

    script: str
    texts: Sequence[str]
    decoys: Sequence[str]
    """Those of the first text, then those of the second, and so on."""

    @property
    def may_be_english(self) -> bool:
        """Whether these could be terse English, or English with a few foreign names."""
        return sum(not text.isascii() for text in self.texts) < _MIN_TEXTS_WITH_ACCENTS

    def is_unreadable(self, space: Space) -> bool:
        count = len(self.texts)
        texts, decoys = (space.vectors[space.rows(each)] for each in (self.texts, self.decoys))
        cosines = (texts @ decoys.T).reshape(count, count, -1).mean(axis=2)
        if count == 1:
            return bool(cosines[0, 0] >= _UNREADABLE_ALONE_FROM)
        return bool((cosines.sum() - cosines.trace()) / (count * (count - 1)) >= _UNREADABLE_FROM)


def foreign_samples(texts: Iterable[str]) -> list[ScriptSample]:
    """Return a sample for each script. English texts give none, so they cost no embedding."""
    by_script: dict[str, list[str]] = {}
    in_ascii, english_count = [], 0
    for text in texts:
        words = _WORD.findall(text.lower())
        letters = "".join(filter(str.isalpha, "".join(words))) if not text.isascii() else ""
        script = _script_of(letters) if not letters.isascii() else "Latin"
        if script == "Latin" and any(map(_is_english, words)):
            english_count += 1
        elif not letters.isascii():
            by_script.setdefault(script, []).append(text)
        elif len(words) >= _MIN_WORDS:
            in_ascii.append(text)
    if in_ascii and len(in_ascii) >= _MIN_SHARE_IN_ASCII * english_count:
        by_script.setdefault("Latin", []).extend(in_ascii)

    samples = []
    for script, found in sorted(by_script.items()):
        # In this order, a new text changes the sample little, so few decoys are embedded again.
        chosen = sorted(found, key=_checksum)[:_MAX_TEXTS_OF_A_SCRIPT]
        decoys = [_decoy(text, n) for text in chosen for n in range(_DECOYS_OF_A_TEXT)]
        samples.append(ScriptSample(script, chosen, decoys))
    return samples


def _is_english(word: str) -> bool:
    return word in _SHORT_ENGLISH or (len(word) > 2 and word in _ENGLISH)


def _script_of(letters: str) -> str:
    names = Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in letters[:100])
    [(name, _)] = names.most_common(1)
    return "CJK" if name in ("CJK", "HIRAGANA", "KATAKANA") else name.title()


def _checksum(text: str) -> int:
    return crc32(text.encode(errors="replace"))


def _decoy(text: str, number: int) -> str:
    chance = random.Random(_checksum(text) + number)

    def scrambled(match: re.Match[str]) -> str:
        word = match[0]
        if any(unicodedata.east_asian_width(letter) == "W" for letter in word):
            return "".join(_replaced(letter, chance) for letter in word)
        return word if len(word) <= _MAX_KEPT_WORD else "".join(chance.sample(word, len(word)))

    return _WORD.sub(scrambled, text)


def _replaced(letter: str, chance: random.Random) -> str:
    """An ideograph or a syllable means much the same in any place, so another takes its place."""
    other = chr(ord(letter) + chance.randint(1, 12))
    kinds = {unicodedata.name(each, "").partition(" ")[0] for each in (letter, other)}
    is_meaningful = kinds in ({"CJK"}, {"HANGUL"}, {"KATAKANA"})
    return other if is_meaningful and chance.random() < _SHARE_OF_IDEOGRAPHS_CHANGED else letter
