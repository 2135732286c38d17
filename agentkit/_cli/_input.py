"""A file of tasks, as JSON Lines."""

import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentkit import AgentkitError, RunOptions, Task, UsageError
from agentkit._cli._terminal import brief
from agentkit.plugin import digest, from_json

_IDS = ("run_id", "user_id", "tenant_id", "session_id")
_UNDECODED = re.compile("[\0\udc80-\udcff]")


@dataclass(slots=True)
class Line:
    number: int
    task: Task[Any] | AgentkitError
    """Or what is wrong with the line."""
    options: RunOptions
    id: Any = None
    """The line's own `id`, which comes back with its result."""


def read_lines(path: Path, *, encoding: str, batch: str, defaults: RunOptions) -> list[Line]:
    """The tasks, each with a run id that stays the same when other lines come and go."""
    source = sys.stdin.fileno() if str(path) == "-" else path
    try:
        with open(source, encoding=encoding, errors="surrogateescape") as file:
            texts = [text.lstrip("\ufeff").strip() for text in file]
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (LookupError, UnicodeError) as error:
        raise UsageError(f"Cannot read {path} as {encoding}: {error}.") from None

    if _is_one_array(texts):
        raise UsageError(
            f"{path} is one JSON array. Put an object on each line, as `jq -c '.[]'` does."
        )
    lines = [_line(n, text, encoding, defaults) for n, text in enumerate(texts, 1) if text]
    seen: Counter[str] = Counter()
    for line in lines:
        if isinstance(line.task, Task) and "run_id" not in line.options:
            key = digest([line.task.to_data(), line.id, *map(line.options.get, _IDS)])
            seen[key] += 1
            line.options["run_id"] = digest([batch, key, seen[key]])
    return lines


def _is_one_array(texts: list[str]) -> bool:
    try:
        return next(filter(None, texts), "")[:1] == "[" and from_json("".join(texts)) is not None
    except AgentkitError:
        return False


def _line(number: int, text: str, encoding: str, defaults: RunOptions) -> Line:
    fields: dict[str, Any] = {}
    try:
        if _UNDECODED.search(text):
            raise UsageError(f"Not {encoding} text. Name the file's encoding with --encoding.")
        if not isinstance(value := from_json(text), dict):
            raise UsageError('Not a JSON object. Write one on each line: {"prompt": "..."}')
        fields = value
        ids: Any = {name: _id(fields[name]) for name in _IDS if fields.get(name) is not None}
        return Line(number, _task(fields), defaults | ids, fields.get("id"))
    except AgentkitError as error:
        return Line(number, error, {}, fields.get("id"))


def _id(value: object) -> object:
    return str(value) if type(value) is int else value


def _task(fields: dict[str, Any]) -> Task[Any]:
    if "prompt" not in fields:
        raise UsageError(f'No "prompt" among the fields {brief(list(fields))}.')
    tags, capability = fields.get("tags") or [], fields.get("capability")
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        raise UsageError('"tags" is a list of strings.')
    if not isinstance(capability, str | None):
        raise UsageError('"capability" is a string.')
    return Task(fields["prompt"], data=fields.get("data") or {}, tags=tags, capability=capability)
