"""Split text into the terms that a search matches, in any script and without a dictionary."""

import re
import unicodedata
from collections.abc import Iterator

# Ranges of code points, for use in character classes.
_CHINESE_AND_JAPANESE = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_KOREAN = "\uac00-\ud7a3"
# Thai, Lao, Tibetan, Myanmar and Khmer, which put no spaces between words.
_UNSPACED = "\u0e01-\u0e4e\u0e81-\u0ece\u0f40-\u0fbc\u1000-\u103f\u1780-\u17d3"
_ARABIC_AND_HEBREW = "\u05d0-\u05ea\u0621-\u064a\u066e-\u06d3"
# The scripts of India and Sri Lanka. `\w` leaves out their vowel signs, so it would split words.
_INDIC = "\u0900-\u0963\u0966-\u0df3"

_TOKEN = re.compile(
    f"(?P<character>[{_CHINESE_AND_JAPANESE}])"
    f"|(?P<korean>[{_KOREAN}]+)"
    f"|(?P<unspaced>[{_UNSPACED}]+)"
    f"|(?P<semitic>[{_ARABIC_AND_HEBREW}]+)"
    f"|[{_INDIC}]+"
    rf"|[^\W_{_CHINESE_AND_JAPANESE}{_KOREAN}{_UNSPACED}{_ARABIC_AND_HEBREW}{_INDIC}]+"
)

# Marks that people often do not type: accents, and the vowel points of Hebrew and Arabic.
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u0640\u064b-\u065f\u0670]")
# Letters that people replace with a plainer one, although Unicode does not decompose them.
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"}
    | {"ة": "\u0647", "ى": "ي", "ی": "ي", "ک": "ك"}
)

_ENGLISH_SUFFIX = re.compile(r"(?<=\w{3})(?:ing|ed|ies|es|(?<!s)s|e|y)$")
_KOREAN_PARTICLE = re.compile(
    "[은는이가을를에의도만과와로]|에서|에는|에게|으로|이랑|까지|부터|입니다"
)
# Arabic and Hebrew join articles, conjunctions, prepositions and pronouns to a word.
_SEMITIC_PREFIXES = (
    re.compile("[وف]?(?:[بك]?ال|لل)(?=..)"),
    re.compile("[وفبكل](?=...)"),
    re.compile("[وف][بكل](?=...)"),
    re.compile("[והבלמשכ](?=...)"),
    re.compile("[וש][הבלמכ](?=...)"),
)
_SEMITIC_SUFFIX = re.compile("(?<=..)(?:ت?(?:ها|هم|نا|[هيك])|ات|ون|ين|ان|يه|ים|ות)$")  # noqa: RUF001


def split_terms(text: str, *, is_query: bool = False) -> list[str]:
    """Return the terms of a text, ignoring case, accents and common affixes.

    Args:
        text: The text to split.
        is_query: Whether the text is searched for, as opposed to indexed.
    """
    terms: list[str] = []
    for match in _TOKEN.finditer(_normalize(text)):
        token, script = match[0], match.lastgroup
        if script == "korean":
            terms += _korean_terms(token)
        elif script == "unspaced":
            terms += _unspaced_terms(token, is_query)
        elif script == "semitic":
            terms += dict.fromkeys(_semitic_forms(token))
        else:
            terms.append(_ENGLISH_SUFFIX.sub("", token) if len(token) > 3 else token)
    return terms


def _normalize(text: str) -> str:
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    plain = _OPTIONAL_MARKS.sub("", decomposed).translate(_PLAIN_LETTERS)
    return unicodedata.normalize("NFC", plain)


def _ngrams(token: str, size: int) -> list[str]:
    return [token[start : start + size] for start in range(len(token) - size + 1)]


def _korean_terms(word: str) -> list[str]:
    """Return pairs of syllables, which match a word whatever ending is joined to it.

    A word of one syllable has no pair, so it is a term by itself, with or without a particle.
    """
    terms = _ngrams(word, 2)
    if len(word) == 1 or _KOREAN_PARTICLE.fullmatch(word, 1):
        terms.append(word[0])
    return terms


def _unspaced_terms(phrase: str, is_query: bool) -> list[str]:
    """Return runs of three letters, since we cannot tell where the words begin.

    Pairs are indexed too, so that a word of two letters can be found. A longer query does not use
    them, because they would match almost any text.
    """
    if len(phrase) < 3:
        return [phrase]
    return _ngrams(phrase, 3) if is_query else _ngrams(phrase, 3) + _ngrams(phrase, 2)


def _semitic_forms(word: str) -> Iterator[str]:
    """Yield the word with and without each possible affix, which may be part of its stem."""
    prefixes = (pattern.match(word) for pattern in _SEMITIC_PREFIXES)
    for form in (word, *(word[prefix.end() :] for prefix in prefixes if prefix)):
        yield form
        yield _SEMITIC_SUFFIX.sub("", form)
