"""Where a value came from: every explanation that the runs seen so far have left standing.

A rule mirrors a JSON value. It has `fields` or `items`, or else it is a leaf with any of:

- `from`: the paths of the known values that were equal to it
- `text`: literal pieces, between lists of the paths whose values were spliced in
- `value`: the value itself, for as long as it has never varied

A leaf with none of them explains nothing, and expects nothing.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

Rule = dict[str, Any]
Known = Mapping[str, Any]
"""Scalars by path: the task's input, and the outputs so far."""
_MAX_TEXT = 2000


class Unexplained(Exception):
    """The rule's explanations are missing, or they disagree."""


def scalars(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from scalars(item, f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}")
    else:
        yield path, value


def leaves(rule: Rule, name: str = "") -> Iterator[tuple[str, Rule]]:
    """Each leaf, with the name of the field that holds it."""
    if "fields" in rule:
        for key, child in rule["fields"].items():
            yield from leaves(child, key)
        if rule.get("open"):
            yield name, {}
    elif "items" in rule:
        for child in rule["items"]:
            yield from leaves(child, name)
    else:
        yield name, rule


def trace(value: Any, known: Known) -> Rule:
    if isinstance(value, dict):
        return {"fields": {key: trace(item, known) for key, item in value.items()}}
    if isinstance(value, list):
        return {"items": [trace(item, known) for item in value]}
    if paths := [path for path, other in known.items() if _same(value, other)]:
        return {"value": value, "from": paths}
    if isinstance(value, str) and len(value) <= _MAX_TEXT and (pieces := _spliced(value, known)):
        return {"value": value, "text": pieces}
    return {"value": value}


def refine(rule: Rule, value: Any, known: Known) -> Rule:
    """The part of `rule` that also explains `value`."""
    if "fields" in rule and isinstance(value, dict):
        old = rule["fields"]
        fields = {key: refine(old[key], value[key], known) for key in old if key in value}
        return {"fields": fields, "open": rule.get("open", False) or old.keys() != value.keys()}
    if "items" in rule and isinstance(value, list) and len(value) == len(rule["items"]):
        return {"items": [refine(r, v, known) for r, v in zip(rule["items"], value, strict=True)]}
    kept: Rule = {}
    if "value" in rule and _same(rule["value"], value):
        kept["value"] = value
    if paths := [p for p in rule.get("from", ()) if p in known and _same(known[p], value)]:
        kept["from"] = paths
    if "text" in rule and isinstance(value, str):
        now = _spliced(value, known, {p for paths in rule["text"][1::2] for p in paths})
        if now[::2] == rule["text"][::2]:
            pairs = zip(rule["text"][1::2], now[1::2], strict=True)
            now[1::2] = [[path for path in old if path in new] for old, new in pairs]
            if all(now[1::2]):
                kept["text"] = now
    return kept


def fits(rule: Rule, value: Any, known: Known) -> bool:
    """Whether `value` is as expected: nothing differs that has always been the same."""
    if "fields" in rule:
        fields = rule["fields"]
        return (
            isinstance(value, dict)
            and (fields.keys() <= value.keys() if rule.get("open") else fields.keys() == set(value))
            and all(fits(child, value[key], known) for key, child in fields.items())
        )
    if "items" in rule:
        return (
            isinstance(value, list)
            and len(value) == len(rule["items"])
            and all(fits(r, v, known) for r, v in zip(rule["items"], value, strict=True))
        )
    return not rule or bool(refine(rule, value, known))


def produce(rule: Rule, known: Known) -> Any:
    """The value on which all of the rule's explanations agree."""
    if "fields" in rule and not rule.get("open"):
        return {key: produce(child, known) for key, child in rule["fields"].items()}
    if "items" in rule:
        return [produce(child, known) for child in rule["items"]]
    if any(path not in known for path in rule.get("from", ())):
        raise Unexplained
    values = [known[path] for path in rule.get("from", ())]
    if "value" in rule:
        values.append(rule["value"])
    if "text" in rule:
        pieces = list(rule["text"])
        pieces[1::2] = [str(produce({"from": paths}, known)) for paths in pieces[1::2]]
        values.append("".join(pieces))
    if not values or not all(_same(values[0], other) for other in values):
        raise Unexplained
    return values[0]


def complete(rule: Rule) -> bool:
    return all(leaf for _, leaf in leaves(rule))


def distinctive(value: Any) -> bool:
    """Whether an equal value is unlikely to be chance, as with `A17` but not `1` or `yes`."""
    return len(text := str(value)) > 1 and any(map(str.isdigit, text))


def _same(first: Any, second: Any) -> bool:
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def _spliced(text: str, known: Known, among: Collection[str] | None = None) -> list[Any]:
    """Literal pieces and lists of paths, in turn. It is empty if `text` quotes nothing known."""
    quoted: dict[str, list[str]] = {}
    for path, value in known.items():
        letter = isinstance(value, str) and len(value) < 2
        wanted = not letter if among is None else path in among
        if wanted and type(value) in (str, int, float) and value != "" and str(value) in text:
            quoted.setdefault(str(value), []).append(path)
    if not quoted:
        return []
    choices = "|".join(map(re.escape, sorted(quoted, key=len, reverse=True)))
    pieces: list[Any] = re.split(rf"(?<!\w)({choices})(?!\w)", text)
    pieces[1::2] = [quoted[piece] for piece in pieces[1::2]]
    return pieces if len(pieces) > 1 else []
