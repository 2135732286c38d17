"""Describes how a request differs from the recorded request that is most like it."""

import json
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

_MAX_DIFFERENCES = 10
_CHARS_BEFORE = 40
_CHARS_AFTER = 160


def describe_nearest(request: Any, recorded: Sequence[Any]) -> str:
    """Return lines that show where `request` differs from the nearest one in `recorded`."""
    if not recorded:
        return "The recording has no requests."
    now = dict(_leaves(request, ""))
    candidates = [dict(_leaves(each, "")) for each in recorded]
    nearest = min(candidates, key=lambda candidate: _distance(candidate, now))
    paths = _differing_paths(nearest, now)
    number = candidates.index(nearest) + 1
    lines = [f"The nearest recorded request is number {number} of {len(recorded)}. It differs in:"]
    for path in paths[:_MAX_DIFFERENCES]:
        old, new = nearest.get(path, "(absent)"), now.get(path, "(absent)")
        at = next(index for index, (a, b) in enumerate(zip_longest(old, new)) if a != b)
        lines += [f"  {path}", f"    recorded: {_near(old, at)}", f"    now:      {_near(new, at)}"]
    if len(paths) > _MAX_DIFFERENCES:
        lines.append(f"  and {len(paths) - _MAX_DIFFERENCES} more")
    return "\n".join(lines)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the JSON text of each scalar in `value`."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, f"{path}.{name}" if path else name)
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    else:
        yield path, json.dumps(value, ensure_ascii=False)


def _differing_paths(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [path for path in new | old if old.get(path) != new.get(path)]


def _distance(old: dict[str, str], new: dict[str, str]) -> float:
    """Add up, over the values that differ, the share of their words that differ."""
    return sum(
        1 - SequenceMatcher(None, old.get(path, "").split(), new.get(path, "").split()).ratio()
        for path in _differing_paths(old, new)
    )


def _near(text: str, position: int) -> str:
    """Return the part of `text` around `position`."""
    start, end = max(0, position - _CHARS_BEFORE), position + _CHARS_AFTER
    return ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")
