"""Ranked search: by words always, and by meaning too where there are vectors."""

import heapq
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from agentkit._values._errors import UsageError
from agentkit._values._extras import require

# Scripts that are written without spaces are indexed a character at a time.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ing|ed|ies|es|(?<!s)s|e|y)$")
_K1, _B = 1.2, 0.75
_CANDIDATES = 256  # texts that one word can nominate, so that a common one costs no full scan
_MEANING = 0.7  # the weight of the cosine, against that of the word score


@dataclass(frozen=True, slots=True)
class Hit:
    """A match. Its `score` runs from 0 to 1."""

    key: str
    score: float


def words(text: str) -> list[str]:
    """The terms of a text: case-folded, with common English endings cut."""
    found = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return [_SUFFIX.sub("", word) if len(word) > 3 else word for word in found]


class SearchIndex:
    """Texts by key, ranked by BM25. With vectors, the rank blends in their cosine."""

    def __init__(self) -> None:
        self._postings: dict[str, dict[str, int]] = {}
        self._terms: dict[str, tuple[int, tuple[str, ...]]] = {}  # key: length, distinct terms
        self._length = 0
        self._vectors: _Vectors | None = None

    def __len__(self) -> int:
        return len(self._terms)

    def __contains__(self, key: object) -> bool:
        return key in self._terms

    def add(self, key: str, text: str, vector: Sequence[float] | None = None) -> None:
        """Index a text, in place of any under the same key."""
        self.remove(key)
        if vector is not None:
            self._vectors = self._vectors or _Vectors(len(vector))
            self._vectors.add(key, vector)
        counts = Counter(words(text))
        for term, count in counts.items():
            self._postings.setdefault(term, {})[key] = count
        self._terms[key] = counts.total(), tuple(counts)
        self._length += counts.total()

    def remove(self, key: str) -> None:
        length, terms = self._terms.pop(key, (0, ()))
        self._length -= length
        for term in terms:
            del self._postings[term][key]
            if not self._postings[term]:
                del self._postings[term]
        if self._vectors is not None:
            self._vectors.remove(key)

    def search(
        self,
        query: str,
        vector: Sequence[float] | None = None,
        *,
        limit: int = 5,
        where: Callable[[str], bool] | None = None,
    ) -> list[Hit]:
        """The best matches first. Without a vector, only texts that share a word are matches.

        A word that more than 256 texts hold nominates the newest 256, but counts for any text
        that another word nominates.
        """
        scores = self._word_scores(query, where)
        if vector is not None and self._vectors is not None:
            nearest = self._vectors.cosines(vector, scores, None if where else limit)
            scores = {
                key: _MEANING * max(0.0, nearest.get(key, 0.0))
                + (1 - _MEANING) * scores.get(key, 0.0)
                for key in scores.keys() | nearest.keys()
            }
        ranked = ((-s, key) for key, s in scores.items() if s > 0 and (where is None or where(key)))
        return [Hit(key, -score) for score, key in heapq.nsmallest(limit, ranked)]

    def _word_scores(self, query: str, where: Callable[[str], bool] | None) -> dict[str, float]:
        """BM25, over the score of a text of average length that has each word once."""
        terms = [self._postings.get(term, {}) for term in dict.fromkeys(words(query))]
        scores: dict[str, float] = {}
        for postings in terms:
            newest = filter(where, reversed(postings)) if where else reversed(postings)
            scores.update(dict.fromkeys(islice(newest, _CANDIDATES), 0.0))
        average, ideal = self._length / (len(self._terms) or 1) or 1, 0.0
        for postings in terms:
            held = len(postings) or 1
            weight = math.log(1 + (max(len(self._terms), held) - held + 0.5) / (held + 0.5))
            ideal += weight
            for key in scores.keys() & postings.keys():
                damping = _K1 * (1 - _B + _B * self._terms[key][0] / average)
                scores[key] += weight * (_K1 + 1) / (1 + damping / postings[key])
        ideal = max(ideal, max(scores.values(), default=0.0))
        return {key: score / ideal for key, score in scores.items()}


class _Vectors:
    """Unit vectors as the rows of one matrix, which doubles when it is full."""

    def __init__(self, width: int) -> None:
        self._np = require("numpy", extra="loop")
        self._matrix = self._np.zeros((8, width), "float32")
        self._keys: list[str] = []
        self._rows: dict[str, int] = {}

    def add(self, key: str, vector: Sequence[float]) -> None:
        unit, row = self._unit(vector), len(self._keys)
        if row == len(self._matrix):
            self._matrix = self._np.concatenate([self._matrix, self._np.zeros_like(self._matrix)])
        self._matrix[row], self._rows[key] = unit, row
        self._keys.append(key)

    def remove(self, key: str) -> None:
        if (row := self._rows.pop(key, None)) is not None and (last := self._keys.pop()) != key:
            self._matrix[row] = self._matrix[len(self._keys)]
            self._keys[row], self._rows[last] = last, row

    def cosines(self, vector: Sequence[float], also: Any, limit: int | None) -> dict[str, float]:
        """The cosines of the `limit` nearest, and of the keys in `also`."""
        cosines = self._matrix[: len(self._keys)] @ self._unit(vector)
        rows: Any = range(len(self._keys))
        if limit is not None and limit < len(self._keys):
            rows = self._np.argpartition(-cosines, limit)[:limit].tolist()
            rows += [self._rows[key] for key in also if key in self._rows]
        values = cosines[list(rows)].tolist()
        return {self._keys[row]: min(1.0, value) for row, value in zip(rows, values, strict=True)}

    def _unit(self, vector: Sequence[float]) -> Any:
        if len(vector) != self._matrix.shape[1]:
            raise UsageError(
                f"A vector has {len(vector)} dimensions, and others have {self._matrix.shape[1]}. "
                "Was the embedder changed?"
            )
        array = self._np.asarray(vector, "float32")
        return array / (self._np.linalg.norm(array) or 1.0)
