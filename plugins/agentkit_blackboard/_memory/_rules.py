"""Rules say where a value came from. Each keeps every explanation that no run has ruled out.

A rule mirrors a JSON value. It has `fields` or `items`, or else it is a leaf with any of these:

- `from`: the paths of the known values that were equal to it.
- `text`: literal pieces of text, alternating with the paths of the values that were put between.
- `value`: the value itself, for as long as it has never varied.

A leaf with none of them explains nothing and expects nothing. In a rule that several users share,
`value_digest` and `text_digest` stand in for a value and for literal pieces that may not be stored.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from agentkit.plugin import digest
from agentkit_blackboard._memory._tokens import WORD_CHARACTER

Rule = dict[str, Any]
Known = Mapping[str, Any]
"""The scalars of the task's input and of the outputs so far, by path."""
_MAX_TEXT = 2000


class Unexplained(Exception):
    """The rule's explanations are missing, or they disagree."""


def child_path(path: str, key: object) -> str:
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"


def scalars(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each scalar in JSON data, with its path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from scalars(item, child_path(path, key))
    else:
        yield path, value


def leaves_by_path(rule: Rule, path: str) -> Iterator[tuple[str, Rule]]:
    """Yield each leaf, with the path that `scalars` gives to its value."""
    if "fields" in rule or "items" in rule:
        children = rule["fields"].items() if "fields" in rule else enumerate(rule["items"])
        for key, child in children:
            yield from leaves_by_path(child, child_path(path, key))
    else:
        yield path, rule


def sources(leaf: Rule) -> list[list[str]]:
    """Return the groups of paths that a leaf copies from. The paths in a group were all equal."""
    return [paths for paths in (leaf.get("from"), *leaf.get("text", ())[1::2]) if paths]


def leaves(rule: Rule, name: str = "") -> Iterator[tuple[str, Rule]]:
    """Yield each leaf, with the name of the field that holds it."""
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
    """Return the rule that holds every explanation of `value`."""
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
    """Return the part of `rule` that also explains `value`."""
    if "fields" in rule and isinstance(value, dict):
        old = rule["fields"]
        fields = {key: refine(old[key], value[key], known) for key in old if key in value}
        return {"fields": fields, "open": rule.get("open", False) or old.keys() != value.keys()}
    if "items" in rule and isinstance(value, list) and len(value) == len(rule["items"]):
        return {"items": [refine(r, v, known) for r, v in zip(rule["items"], value, strict=True)]}
    kept: Rule = {}
    is_hidden_value = "value_digest" in rule and rule["value_digest"] == value_digest(value)
    if is_hidden_value or ("value" in rule and _same(rule["value"], value)):
        kept["value"] = value
    if paths := [p for p in rule.get("from", ()) if p in known and _same(known[p], value)]:
        kept["from"] = paths
    if "text" in rule and isinstance(value, str):
        now = _spliced(value, known, {p for paths in rule["text"][1::2] for p in paths})
        if digest(now[::2]) == rule.get("text_digest", digest(rule["text"][::2])):
            pairs = zip(rule["text"][1::2], now[1::2], strict=True)
            now[1::2] = [[path for path in old if path in new] for old, new in pairs]
            if all(now[1::2]):
                kept["text"] = now
    return kept


def fits(rule: Rule, value: Any, known: Known) -> bool:
    """Return whether nothing in `value` differs that has always been the same."""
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
    """Return the value on which all of the rule's explanations agree."""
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


def is_complete(rule: Rule) -> bool:
    """Return whether `produce` has something to go on for every part of the value."""
    return all(leaf and not _is_hidden(leaf) for _, leaf in leaves(rule))


def hide(rule: Rule) -> None:
    """Replace the values and the literal text in a rule with digests. `refine` reveals them."""
    for _, leaf in leaves(rule):
        if "value" in leaf:
            leaf["value_digest"] = value_digest(leaf.pop("value"))
        if "text" in leaf and "text_digest" not in leaf:
            leaf["text_digest"] = digest(leaf["text"][::2])
            leaf["text"][::2] = [""] * len(leaf["text"][::2])


def value_digest(value: Any) -> str:
    return digest(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_distinctive(value: Any) -> bool:
    """Return whether an equal value is hardly chance, as with `A17` but not `1` or `yes`."""
    return len(text := str(value)) > 1 and any(map(str.isdigit, text))


def _is_hidden(leaf: Rule) -> bool:
    return "value_digest" in leaf or "text_digest" in leaf


def _same(first: Any, second: Any) -> bool:
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def _spliced(text: str, known: Known, among: Collection[str] | None = None) -> list[Any]:
    """Return literal pieces alternating with lists of paths, or [] if `text` quotes nothing."""
    quoted: dict[str, list[str]] = {}
    for path, value in known.items():
        is_letter = isinstance(value, str) and len(value) < 2
        wanted = not is_letter if among is None else path in among
        if wanted and type(value) in (str, int, float) and value != "" and str(value) in text:
            quoted.setdefault(str(value), []).append(path)
    if not quoted:
        return []
    choices = "|".join(map(re.escape, sorted(quoted, key=len, reverse=True)))
    pieces: list[Any] = re.split(rf"(?<!{WORD_CHARACTER})({choices})(?!{WORD_CHARACTER})", text)
    pieces[1::2] = [quoted[piece] for piece in pieces[1::2]]
    return pieces if len(pieces) > 1 else []
