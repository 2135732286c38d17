"""How well a request fits each route."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


class Scorer:
    def __init__(self, classes: Sequence[Sequence[Array]]) -> None:
        self._vectors = np.array([vector for vectors in classes for vector in vectors])
        self._starts = np.cumsum([0, *map(len, classes)])[:-1]

    def scores(self, vector: Array) -> Array:
        nearest = np.maximum.reduceat(self._vectors @ vector, self._starts)
        return np.interp(nearest, [0, 0.25, 1], [0, 0.5, 1]).astype(np.float32)
