"""An in-memory search index that ranks texts by their words and, given vectors, by meaning."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from agentkit._recall._tokenize import split_terms
from agentkit._values._errors import UsageError
from agentkit._values._extras import require

# The usual parameters of BM25: how fast repeats of a term stop counting, and how much a text's
# length counts against it.
_BM25_K1 = 1.2
_BM25_B = 0.75
# Each term of a query brings in at most this many texts, so a common word costs no full scan.
_MAX_CANDIDATES_PER_TERM = 256
# The share of a score that comes from the vectors. The rest comes from the words.
_VECTOR_WEIGHT = 0.7


@dataclass(frozen=True, slots=True)
class Hit:
    """A text that matches a query.

    Attributes:
        key: The key that the text was added under.
        score: How well it matches, from 0 to 1.
    """

    key: str
    score: float


class _Document(NamedTuple):
    length: int
    distinct_terms: tuple[str, ...]


class SearchIndex:
    """Finds texts by their words, ranked by BM25.

    Words match in any script, regardless of case and accents. If the texts and the query have
    vectors, their cosine similarity is blended into the score.
    """

    def __init__(self) -> None:
        # For each term, how often it occurs in each text that has it. The oldest text is first.
        self._postings: dict[str, dict[str, int]] = {}
        self._documents: dict[str, _Document] = {}
        self._total_length = 0
        self._vectors: _VectorIndex | None = None

    def __len__(self) -> int:
        return len(self._documents)

    def __contains__(self, key: object) -> bool:
        return key in self._documents

    def add(self, key: str, text: str, vector: Sequence[float] | None = None) -> None:
        """Index a text, replacing any that has the same key.

        Args:
            key: Identifies the text in search results.
            text: The text to index.
            vector: The text's embedding. Vectors need numpy.

        Raises:
            UsageError: The vector's size differs from that of earlier vectors.
        """
        self.remove(key)
        if vector is not None:
            if self._vectors is None:
                self._vectors = _VectorIndex(len(vector))
            self._vectors.add(key, vector)
        counts = Counter(split_terms(text))
        for term, count in counts.items():
            self._postings.setdefault(term, {})[key] = count
        document = self._documents[key] = _Document(counts.total(), tuple(counts))
        self._total_length += document.length

    def remove(self, key: str) -> None:
        """Remove a text from the index.

        Args:
            key: The key that the text was added under. An unknown key is ignored.
        """
        if (document := self._documents.pop(key, None)) is None:
            return
        self._total_length -= document.length
        for term in document.distinct_terms:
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
        """Find the texts that best match a query.

        If more than 256 texts contain a word, that word finds only the newest 256 of them. It
        still adds to the score of any text that another word finds.

        Args:
            query: The words to look for.
            vector: The query's embedding. Without it, a text must share a word with the query.
            limit: The most hits to return.
            where: Takes a text's key, and returns whether the text may be a hit.

        Returns:
            The hits, best first.

        Raises:
            UsageError: The vector's size differs from that of the indexed vectors.
        """
        scores = self._word_scores(query, where)
        if vector is not None and self._vectors is not None:
            # A filter may reject all of the nearest texts, so then every text is compared.
            similarities = self._vectors.similarities(
                vector, nearest=None if where else limit, including=scores
            )
            scores = {
                key: _VECTOR_WEIGHT * max(0.0, similarities.get(key, 0.0))
                + (1 - _VECTOR_WEIGHT) * scores.get(key, 0.0)
                for key in scores.keys() | similarities.keys()
            }
        matches = [(-s, key) for key, s in scores.items() if s > 0 and (not where or where(key))]
        heapq.heapify(matches)
        best = [heapq.heappop(matches)[1] for _ in range(min(limit, len(matches)))]
        return [Hit(key, scores[key]) for key in best]

    def _word_scores(self, query: str, where: Callable[[str], bool] | None) -> dict[str, float]:
        """Return the BM25 score of each candidate, scaled to lie between 0 and 1.

        A text of average length that contains each term of the query once scores 1, unless
        another text scores higher still.
        """
        terms = dict.fromkeys(split_terms(query, is_query=True))
        term_postings = [self._postings.get(term, {}) for term in terms]
        scores: dict[str, float] = {}
        for postings in term_postings:
            newest = filter(where, reversed(postings)) if where else reversed(postings)
            scores.update(dict.fromkeys(islice(newest, _MAX_CANDIDATES_PER_TERM), 0.0))
        if not scores:
            return scores

        average_length = self._total_length / len(self._documents)
        full_score = 0.0
        for postings in term_postings:
            # A term that no text contains is weighted like one that a single text contains.
            frequency = len(postings) or 1
            weight = math.log(1 + (len(self._documents) - frequency + 0.5) / (frequency + 0.5))
            full_score += weight
            for key in scores.keys() & postings.keys():
                relative_length = self._documents[key].length / average_length
                damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * relative_length)
                scores[key] += weight * (_BM25_K1 + 1) / (1 + damping / postings[key])
        full_score = max(full_score, *scores.values())
        return {key: score / full_score for key, score in scores.items()}


class _VectorIndex:
    """Keeps unit vectors as the rows of one matrix, which doubles in size when it is full."""

    def __init__(self, dimensions: int) -> None:
        self._numpy = require("numpy", extra="loop")
        self._matrix = self._numpy.zeros((8, dimensions), "float32")
        self._keys: list[str] = []
        self._rows: dict[str, int] = {}

    def add(self, key: str, vector: Sequence[float]) -> None:
        unit_vector, row = self._normalize(vector), len(self._keys)
        if row == len(self._matrix):
            empty_rows = self._numpy.zeros_like(self._matrix)
            self._matrix = self._numpy.concatenate([self._matrix, empty_rows])
        self._matrix[row] = unit_vector
        self._rows[key] = row
        self._keys.append(key)

    def remove(self, key: str) -> None:
        if (row := self._rows.pop(key, None)) is None:
            return
        last_key = self._keys.pop()
        if last_key != key:  # Move the last row into the gap.
            self._matrix[row] = self._matrix[len(self._keys)]
            self._keys[row] = last_key
            self._rows[last_key] = row

    def similarities(
        self, vector: Sequence[float], *, nearest: int | None, including: Iterable[str]
    ) -> dict[str, float]:
        """Return cosine similarities to `vector`, by key.

        Args:
            vector: The vector to compare with.
            nearest: How many of the most similar vectors to return, or None for all of them.
            including: Keys to return even if they are not among the nearest.
        """
        cosines = self._matrix[: len(self._keys)] @ self._normalize(vector)
        if nearest is not None and nearest < len(self._keys):
            rows = self._numpy.argpartition(-cosines, nearest)[:nearest].tolist()
            rows += [self._rows[key] for key in including if key in self._rows]
        else:
            rows = list(range(len(self._keys)))
        values = cosines[rows].tolist()
        return {self._keys[row]: min(1.0, value) for row, value in zip(rows, values, strict=True)}

    def _normalize(self, vector: Sequence[float]) -> Any:
        dimensions = self._matrix.shape[1]
        if len(vector) != dimensions:
            raise UsageError(
                f"This vector has {len(vector)} dimensions, but the indexed vectors have "
                f"{dimensions}. Use the same embedder for all texts and queries."
            )
        array = self._numpy.asarray(vector, "float32")
        return array / (self._numpy.linalg.norm(array) or 1.0)
