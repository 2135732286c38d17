"""How well a request fits each class of texts.

Nearness, a blend of cosines, says whether a request belongs here at all. It is poor at telling
neighbours apart, so a small kernel-ridge head for each class puts the nearest few in order.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from agentkit_blackboard._routing._calibration import abstention_lines, confidence

Array = NDArray[np.float32]
Indices = NDArray[np.intp]

_NEAREST = 0.3  # The weight of a class's nearest text, against that of its centroid.
_HEAD = 0.6  # The weight of a head, against that of nearness.
_SHORTLIST = 8
# A head learns from a bounded number of texts, so fitting grows only with the number of classes.
_RIVALS = 128  # The nearest texts of other classes.
_OWN = 256  # The most texts of its own class.
_RIDGE = 0.1
_CONTRAST_RIDGE = 0.3
_SMALL = 4096  # With up to this many texts, rivals are sought among all of them.
_NEARBY = 192  # With more, they are sought among about this many texts of the nearest classes.
_HELD_OUT, _HELD_OUT_IF_LARGE = 2000, 500
_NEAREST_DECOY = 0.6  # The weight of the nearest decoy, against that of their centroid.
# How much nearer than the decoys a class must be, if the embedder can read them and if it cannot.
_MARGIN_IF_READABLE, _MARGIN_IF_UNREADABLE = 0.04, 0.1
_CHUNK = 128  # Rows are multiplied this many at a time, which bounds the memory.


class Contrast:
    """Tells one kind of text from another, by a kernel-ridge fit to some vectors of each."""

    def __init__(self, own: Array, others: Array) -> None:
        self._count = len(own)
        self._vectors = np.concatenate([own, others])
        gram = _kernel(self._vectors @ self._vectors.T)
        gram += _CONTRAST_RIDGE * np.eye(len(gram), dtype=np.float32)
        self._weights = np.linalg.solve(gram, np.arange(len(gram)) < self._count)

    def compare(self, query: Array) -> tuple[float, float]:
        """Return the highest cosine with the first kind, and a score that is about 1 for it."""
        cosines = self._vectors @ query
        return float(cosines[: self._count].max()), float(_kernel(cosines) @ self._weights)


class Decoys:
    """The rows of the meaningless texts that were made from the examples in one script."""

    def __init__(self, vectors: Array, rows: Sequence[int], *, is_readable: bool) -> None:
        self._rows: Indices = np.array(rows)
        self._centroid = normalised(vectors[self._rows].sum(axis=0, keepdims=True))[0]
        self._margin = _MARGIN_IF_READABLE if is_readable else _MARGIN_IF_UNREADABLE

    def highest_scores(self, nearness: Array, query: Array, cosines: Array) -> Array:
        """Return the score that each nearness can justify, which is 0.5 at the margin."""
        own = _NEAREST_DECOY * cosines[self._rows].max()
        own += (1 - _NEAREST_DECOY) * (self._centroid @ query)
        scores: Array = ((nearness - own) / (2 * self._margin)).clip(0, 1)
        return scores


class Scorer:
    """Each class names rows of `vectors`: its description's, then its examples'.

    The vectors have unit length, and are neither copied nor changed.
    """

    def __init__(
        self,
        vectors: Array,
        classes: Sequence[Sequence[int]],
        background: Sequence[int],
        decoys: Sequence[Decoys],
    ) -> None:
        self._vectors = vectors
        self._decoys = decoys
        self._sizes = np.array([len(rows) for rows in classes])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._rows: Indices = np.concatenate(classes)
        self._background: Indices = np.array(background)
        self._centroids = np.empty((len(classes), vectors.shape[1]), np.float32)
        for label in range(len(classes)):
            self._centroids[label] = self._sum(label)
        normalised(self._centroids)
        self._fit_heads()
        unrelated = vectors[self._background]
        self._lines = abstention_lines(
            background=unrelated @ unrelated.T,
            unrelated=self._nearness(unrelated @ self._centroids.T, unrelated @ vectors.T),
            held_out=self._held_out(),
            examples=self._sizes - 1,
        )

    def rank(self, query: Array, row: int | None) -> tuple[Indices, Array]:
        """Return the classes, best first, and their scores in that order.

        Args:
            query: The request's vector.
            row: The row of the very same text, if there is one.
        """
        cosines = self._vectors @ query
        nearness = self._nearness(self._centroids @ query, cosines)
        scores = confidence(nearness, self._lines)
        order = (-scores).argsort()
        descending, short = scores[order], order[:_SHORTLIST]
        heads = np.vecdot(self._weights[short], _kernel(cosines[self._support[short]]))
        merit = _HEAD * heads + (1 - _HEAD) * descending[:_SHORTLIST]
        # The heads move classes and leave the scores in place, so that those still descend.
        order[:_SHORTLIST] = short[(-merit).argsort(kind="stable")]
        if not self._decoys:
            return order, descending

        nearest_first = np.sort(nearness)[::-1]
        for decoys in self._decoys:
            descending = np.minimum(
                descending, decoys.highest_scores(nearest_first, query, cosines)
            )
        # An example still fits its own class, even if the embedder makes nothing of it.
        is_copy = np.logical_or.reduceat(self._rows == row, self._starts)[order]
        copies_first = (~is_copy).argsort(kind="stable")
        return order[copies_first], np.where(is_copy, np.float32(1), descending)[copies_first]

    def _own(self, label: int) -> Indices:
        start = self._starts[label]
        return self._rows[start : start + self._sizes[label]]

    def _sum(self, label: int) -> Array:
        total: Array = self._vectors[self._own(label)].sum(axis=0)
        return total

    def _nearness(self, to_centroids: Array, to_rows: Array) -> Array:
        nearest = np.maximum.reduceat(to_rows.take(self._rows, axis=-1), self._starts, axis=-1)
        blend = (1 - _NEAREST) * to_centroids + _NEAREST * nearest
        # A close copy of one example fits, however unlike the other examples it is.
        nearness: Array = np.maximum(blend, nearest * np.abs(nearest))
        return nearness

    def _fit_heads(self) -> None:
        width = min(int(self._sizes.max()), _OWN) + _RIVALS
        self._support = np.zeros((len(self._sizes), width), np.intp)
        self._weights = np.zeros((len(self._sizes), width), np.float32)
        others = self._all_others() if len(self._rows) <= _SMALL else self._neighbours()
        for label, (rows, cosines) in enumerate(others):
            rivals = rows[_highest(cosines, _RIVALS)]
            support = np.concatenate([rivals, self._own(label)[-_OWN:]])  # Corrections are last.
            vectors = self._vectors[support]
            gram = _kernel(vectors @ vectors.T) + _RIDGE * np.eye(len(support), dtype=np.float32)
            is_own = (np.arange(len(support)) >= len(rivals)).astype(np.float32)
            self._support[label, : len(support)] = support
            self._weights[label, : len(support)] = np.linalg.solve(gram, is_own)

    def _all_others(self) -> Iterator[tuple[Indices, Array]]:
        """Yield, for each class, its possible rivals and their cosines to its centroid."""
        every = np.concatenate([self._rows, self._background])
        for label, cosines in enumerate(_products(self._centroids, self._vectors)):
            start = self._starts[label]
            rows = np.delete(every, slice(start, start + self._sizes[label]))
            yield rows, cosines[rows]

    def _neighbours(self) -> Iterator[tuple[Indices, Array]]:
        """Like `_all_others`, for a large table, in which a class looks only at those near it."""
        for label, cosines in enumerate(_products(self._centroids, self._centroids)):
            near = _highest(cosines, _NEARBY)
            near = near[near != label]
            near = near[(-cosines[near]).argsort()]
            enough = max(_SHORTLIST, int(self._sizes[near].cumsum().searchsorted(_NEARBY)) + 1)
            theirs = [self._own(each)[-_OWN:] for each in near[:enough]]
            rows = np.concatenate([*theirs, self._background])
            yield rows, np.vecdot(self._vectors[rows], self._centroids[label])

    def _held_out(self) -> Array:
        """Return the best nearness that each example would have if it were not in the index."""
        labels = np.repeat(np.arange(len(self._sizes)), self._sizes)
        examples = np.delete(np.arange(len(self._rows)), self._starts)
        most = _HELD_OUT if len(self._rows) <= _SMALL else _HELD_OUT_IF_LARGE
        if len(examples) > most:  # A stride could meet only the first example of each class.
            examples = np.random.default_rng(0).choice(examples, most, replace=False)
        best = np.empty(len(examples), np.float32)
        for first in range(0, len(examples), _CHUNK):
            chunk = examples[first : first + _CHUNK]
            vectors, own = self._vectors[self._rows[chunk]], labels[chunk]
            to_centroids, to_rows = vectors @ self._centroids.T, vectors @ self._vectors.T
            sums = {label: self._sum(label) for label in set(own)}
            without = normalised(np.array([sums[label] for label in own]) - vectors)
            to_centroids[np.arange(len(chunk)), own] = np.vecdot(without, vectors)
            # Nor may a copy of it count, as when two agents list one example.
            to_rows[to_rows > 0.999] = -1
            best[first : first + _CHUNK] = self._nearness(to_centroids, to_rows).max(axis=1)
        return best


def normalised(rows: Array) -> Array:
    """Scale rows to unit length, in place. A row of almost no length stays as it is."""
    rows /= np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-3)[:, None]
    return rows


def _products(left: Array, right: Array) -> Iterator[Array]:
    """Yield the rows of `left @ right.T`, which is never held whole."""
    for first in range(0, len(left), _CHUNK):
        yield from left[first : first + _CHUNK] @ right.T


def _highest(values: Array, count: int) -> Indices:
    """Return the positions of the `count` highest values, or of all, in no order."""
    return np.argpartition(-values, min(count, len(values)) - 1)[:count]


def _kernel(cosines: Array) -> Array:
    return np.exp(cosines - 1)
