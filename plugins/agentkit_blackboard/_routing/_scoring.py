"""How well a request fits each class of texts.

Nearness, a blend of cosines, says whether a request belongs here at all. It is poor at telling
neighbours apart, so a small kernel-ridge head for each class puts the nearest few in order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentkit_blackboard._routing._calibration import abstention_lines, confidence

Array = NDArray[np.float32]

_NEAREST = 0.3  # the weight of a class's nearest text, against that of its centroid
_HEAD = 0.6  # the weight of the head, against that of nearness
_SHORTLIST = 8
_RIVALS = 128  # a head learns from this many of the nearest texts of other classes
_OWN = 256  # and from at most this many of its own, so fitting grows with the number of classes
_RIDGE = 0.1
_HELD_OUT = 2000
_CHUNK = 128  # rows at a time, which bounds the size of a product with every text


class Scorer:
    """Each class is its description's vector, then its examples'. All vectors have unit length."""

    def __init__(self, classes: Sequence[Sequence[Array]], background: Sequence[Array]) -> None:
        self._sizes = np.array([len(vectors) for vectors in classes])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._count = int(self._sizes.sum())
        # What all texts share says nothing about any of them, so it is taken out.
        self._origin: Array = np.mean(background, axis=0)
        rows = np.array([vector for vectors in (*classes, background) for vector in vectors])
        rows -= self._origin
        self._rows = normalised(rows)
        self._sums = np.add.reduceat(self._rows[: self._count], self._starts)
        self._centroids = normalised(self._sums.copy())
        self._fit_heads()
        unrelated = self._rows[self._count :]
        self._lines = abstention_lines(
            background=unrelated @ unrelated.T,
            unrelated=self._nearness(unrelated @ self._centroids.T, unrelated @ self._rows.T),
            held_out=self._held_out(),
            examples=self._sizes - 1,
        )

    def rank(self, vector: Array) -> tuple[NDArray[np.intp], Array]:
        """The classes, best first, and their scores in that order."""
        query = vector - self._origin
        query /= max(float(query @ query) ** 0.5, 1e-3)
        cosines = self._rows @ query
        scores = confidence(self._nearness(self._centroids @ query, cosines), self._lines)
        order = (-scores).argsort()
        descending, short = scores[order], order[:_SHORTLIST]
        heads = np.vecdot(self._weights[short], _kernel(cosines[self._support[short]]))
        merit = _HEAD * heads + (1 - _HEAD) * descending[:_SHORTLIST]
        # The heads move classes and leave the scores in place, so that those still descend.
        order[:_SHORTLIST] = short[(-merit).argsort(kind="stable")]
        return order, descending

    def _nearness(self, to_centroids: Array, to_rows: Array) -> Array:
        nearest = np.maximum.reduceat(to_rows[..., : self._count], self._starts, axis=-1)
        blend = (1 - _NEAREST) * to_centroids + _NEAREST * nearest
        # A close copy of one example fits, however unlike the other examples it is.
        nearness: Array = np.maximum(blend, nearest * np.abs(nearest))
        return nearness

    def _fit_heads(self) -> None:
        width = min(int(self._sizes.max()), _OWN) + _RIVALS
        self._support = np.zeros((len(self._sizes), width), np.intp)
        self._weights = np.zeros((len(self._sizes), width), np.float32)
        for first in range(0, len(self._sizes), _CHUNK):
            distances = -(self._centroids[first : first + _CHUNK] @ self._rows.T)
            for label, distance in enumerate(distances, first):
                own = np.arange(self._sizes[label]) + self._starts[label]
                distance[own] = np.inf
                count = min(_RIVALS, len(distance) - len(own))
                rivals = np.argpartition(distance, count - 1)[:count]
                support = np.concatenate([rivals, own[-_OWN:]])  # corrections come last
                rows = self._rows[support]
                gram = _kernel(rows @ rows.T) + _RIDGE * np.eye(len(rows), dtype=np.float32)
                is_own = (np.arange(len(rows)) >= count).astype(np.float32)
                self._support[label, : len(rows)] = support
                self._weights[label, : len(rows)] = np.linalg.solve(gram, is_own)

    def _held_out(self) -> Array:
        """The best nearness that each example would have if it were not in the index."""
        labels = np.repeat(np.arange(len(self._sizes)), self._sizes)
        examples = np.delete(np.arange(self._count), self._starts)
        examples = examples[:: len(examples) // _HELD_OUT + 1]
        best: list[Any] = []
        for first in range(0, len(examples), _CHUNK):
            chunk = examples[first : first + _CHUNK]
            rows, each = self._rows[chunk], np.arange(len(chunk))
            to_centroids, to_rows = rows @ self._centroids.T, rows @ self._rows.T
            without = normalised(self._sums[labels[chunk]] - rows)
            to_centroids[each, labels[chunk]] = np.vecdot(without, rows)
            # Nor may a copy of it count, as when two agents list one example.
            to_rows[to_rows > 0.999] = -1
            best.extend(self._nearness(to_centroids, to_rows).max(axis=1))
        return np.array(best, np.float32)


def normalised(rows: Array) -> Array:
    """Scale rows to unit length, in place. One of next to no length stays so."""
    rows /= np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-3)[:, None]
    return rows


def _kernel(cosines: Array) -> Array:
    return np.exp(cosines - 1)
