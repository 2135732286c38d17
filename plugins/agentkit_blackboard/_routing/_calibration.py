"""Works out where to abstain, from the examples and from requests that fit nothing."""

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[np.float32]

_KEEP = 0.94  # The line lets through at least this share of the examples that are held out.
_REFUSE = 0.95  # It aims to stop this share of unrelated requests.
_REFUSE_UNAIDED = 0.9  # This is that aim for a class that has only a description.
_REACH = 0.8  # The line may move this far from the second aim towards the first.
_FEW = 10  # With this many examples in all, it moves half of that way.


def abstention_lines(
    *, background: _Array, unrelated: _Array, held_out: _Array, examples: NDArray[np.intp]
) -> _Array:
    """Return, for each class, the nearness below which a request does not belong to it.

    `background` has the cosines between unrelated requests, `unrelated` their nearness to each
    class, `held_out` the nearness of examples that were left out, and `examples` a count by class.
    """
    low, high = np.quantile(background[np.triu_indices(len(background), 1)], [0.25, 0.75])
    noise = float(high - low) / 1.35  # This is a standard deviation that ignores outliers.
    floor = min(max(2 * noise, 0.08), 0.3)
    lines = np.full(len(examples), floor, np.float32)
    if (bare := examples == 0).any():
        # Among many classes, some background request does fit one. The cap discounts those.
        stop = float(np.quantile(unrelated[:, bare].max(axis=1), _REFUSE_UNAIDED))
        lines[bare] = max(floor, min(stop, 4 * noise))
    if count := len(held_out):
        keep = float(np.quantile(held_out, 1 - _KEEP))
        stop = float(np.quantile(unrelated.max(axis=1), _REFUSE))
        line = stop + (keep - stop) * _REACH * count / (count + _FEW)
        lines[~bare] = max(floor, min(keep, line))
    return lines


def confidence(nearness: _Array, lines: _Array) -> _Array:
    """Return nearness as a score from 0 to 1, stretched so that each class's line lies at 0.5."""
    margin = nearness - lines
    scaled: _Array = (0.5 + 0.5 * margin / np.where(margin < 0, lines, 1 - lines)).clip(0, 1)
    return scaled
