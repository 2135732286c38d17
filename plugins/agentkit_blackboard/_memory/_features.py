"""Describes a task or an output by what an agent could have based a decision on.

The description holds digests and numbers, and none of the text.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from agentkit import Task
from agentkit.plugin import digest
from agentkit_blackboard._memory._rules import child_path
from agentkit_blackboard._memory._tokens import TOKEN, number_in

PROMPT = "in/prompt"
STATUS_FIELDS = ("status", "state", "error", "ok", "success", "found")
_ID_FIELD = re.compile(r"(?:^|_)(?:id|ref|reference|number)$|[a-z]Id$")
_MAX_PARTS_OF_AN_ID = 3
_DIGEST_LENGTH = 10


class Feature(NamedTuple):
    """One value of JSON data. A stored one is a plain list of these fields."""

    kind: str
    """The value's type, with the sign of a number and the value of a boolean."""
    shape: str
    """A digest of its words, and of where its identifiers have letters and digits."""
    form: str
    """The same, but with the letters of the identifiers. `A17` and `B17` differ only in this."""
    numbers: list[list[float]]
    """A lower and an upper bound for each number in it. A date counts as its age in days."""


Features = dict[str, Feature]


def task_features(task: Task[Any], *, with_words: bool, shared: bool) -> Features:
    """Describe a task. Without words, all wordings that hold the same values look alike."""
    features = features_of(task.data, "in/data", shared=shared)
    return features | {PROMPT: _text_feature(task.prompt, with_words=with_words)}


def features_of(value: Any, path: str, *, shared: bool) -> Features:
    """Describe each part of JSON data, under the path that a recipe knows it by."""
    return dict(_walk(value, path, "", shared))


def rounded(features: Features) -> Features:
    """Widen each number to its first digit, such as 300 to 400 for 347, for sharing it."""
    return {
        path: feature._replace(numbers=[_first_digit(low) for low, _ in feature.numbers])
        for path, feature in features.items()
    }


def anonymized(value: Any) -> Any:
    """Replace the keys of objects with digests, since a key too can be a user's data."""
    if isinstance(value, dict):
        return {_anonymous_key(key): anonymized(item) for key, item in value.items()}
    return [*map(anonymized, value)] if isinstance(value, list) else value


def _anonymous_key(key: str) -> str:
    return key if key in STATUS_FIELDS else _digest(key)


def _walk(value: Any, path: str, field: str, shared: bool) -> Iterator[tuple[str, Feature]]:
    if isinstance(value, dict):
        yield path, _plain("object", sorted(value))
        for key, item in value.items():
            name = _anonymous_key(key) if shared else key
            yield from _walk(item, child_path(path, name), key, shared)
    elif isinstance(value, list):
        yield path, _plain("list", len(value))
        for index, item in enumerate(value):
            yield from _walk(item, child_path(path, index), field, shared)
    else:
        feature = _scalar_feature(value)
        yield path, feature._replace(numbers=[]) if _ID_FIELD.search(field) else feature


def _scalar_feature(value: Any) -> Feature:
    if isinstance(value, str):
        return _text_feature(value, with_words=True)
    if (
        value is None
        or isinstance(value, bool)
        or (type(value) is float and not math.isfinite(value))
    ):
        return _plain(str(value), str(value))
    sign = "positive" if value > 0 else "negative" if value < 0 else "zero"
    return _plain(sign, sign)._replace(numbers=[[value, value]])


def _plain(kind: str, detail: object) -> Feature:
    return Feature(kind, _digest([kind, detail]), _digest([kind, detail]), [])


def _text_feature(text: str, *, with_words: bool) -> Feature:
    shapes, forms, numbers = [], [], []
    for token in TOKEN.findall(text.casefold()):
        if (number := _quantity(token)) is not None:
            numbers.append([number, number])
            shape = form = "<number>"
        elif "@" in token[1:]:
            shape = form = "@" + token.rpartition("@")[2]
        elif any(map(str.isdigit, token)):
            shape, form = _describe_id(token)
        elif with_words:
            shape = form = token
        else:
            continue
        shapes.append(shape)
        forms.append(form)
    return Feature("text" if text.strip() else "empty", _digest(shapes), _digest(forms), numbers)


def _quantity(token: str) -> float | None:
    with suppress(ValueError):
        if re.match(r"\d{4}-\d\d-\d\d", token):
            return (date.today() - date.fromisoformat(token[:10])).days
    return number_in(token)


def _describe_id(token: str) -> tuple[str, str]:
    form = re.sub(r"\d+", "9", token)
    shape = re.sub(r"[^\W\d_]+", "a", form)
    is_random = shape.count("a") + shape.count("9") > _MAX_PARTS_OF_AN_ID
    return ("<random>", "<random>") if is_random else (shape, form)


def _first_digit(number: float) -> list[float]:
    if not number:
        return [0, 0]
    unit = 10 ** math.floor(math.log10(abs(number)))
    return [math.floor(number / unit) * unit, math.ceil(number / unit) * unit]


def _digest(data: object) -> str:
    return digest(data)[:_DIGEST_LENGTH]
