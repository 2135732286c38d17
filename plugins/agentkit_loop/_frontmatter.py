"""The head of a SKILL.md: YAML where its author wrote YAML, and otherwise the text as typed."""

import re
from textwrap import dedent
from typing import Any

from agentkit.plugin import require
from agentkit_loop._errors import SkillError

MAX_FRONTMATTER = 32_000
_TEXT_KEYS = ("name", "description")
_OPENING = re.compile(r"\s*---+[^\S\n]*\n")
_CLOSING = re.compile(r"^(?:---+|\.\.\.)[^\S\n]*$", re.MULTILINE)
_ENTRY = re.compile(r"""(["']?)(\w[\w.-]*)\1[ \t]*:(.*)""")
_COMMENT = re.compile(r"(?:^|\s)#(?:\s.*)?$")  # but "ticket #12" is text


def split_frontmatter(text: str) -> tuple[dict[str, Any], str]:
    """The fields and the body. Every scalar stays a string, so `1.10` and `no` are kept."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if (opening := _OPENING.match(text)) is None:
        raise SkillError("It does not begin with frontmatter. Its first line must be `---`.")
    if (closing := _CLOSING.search(text, opening.end())) is None:
        raise SkillError("Its frontmatter never ends. Add a line `---` before the instructions.")
    head = text[opening.end() : closing.start()]
    if len(head) > MAX_FRONTMATTER:
        raise SkillError(f"Its frontmatter is past the limit of {MAX_FRONTMATTER:,} characters.")
    fields = {key: _value(key, lines) for key, lines in _entries(dedent(head)).items()}
    return fields, re.sub(r"\A\s*\n", "", text[closing.end() :]).rstrip()


def _entries(head: str) -> dict[str, list[str]]:
    """Each key is read alone, so that one value which is not YAML cannot spoil the others."""
    entries: dict[str, list[str]] = {}
    lines: list[str] | None = None
    for line in head.split("\n"):
        entry = _ENTRY.fullmatch(line)
        if entry and (entry[2].lower() in _TEXT_KEYS or not entry[3][:1].strip()):
            key = entry[2].lower() if entry[2].lower() in _TEXT_KEYS else entry[2]
            if key in entries and key in _TEXT_KEYS:
                raise SkillError(f"Its frontmatter has `{key}` twice. Remove one.")
            lines = entries[key] = [entry[3].strip()]
        elif line.startswith("#"):
            continue
        elif lines is not None:
            lines.append(line)
        elif line.strip() and not line.lstrip().startswith("#"):
            raise SkillError(f"The line {line!r:.60} of its frontmatter is not `key: value`.")
    return entries


def _value(key: str, lines: list[str]) -> Any:
    plain = [_COMMENT.sub("", line).strip() for line in lines]
    if not plain[0] or plain[0][0] in "\"'>|[{":
        yaml = require("yaml", extra="loop")
        block = "\n".join(re.sub(r"^\t+", "  ", line) for line in lines)
        try:
            value = yaml.load(f"key: {block}", yaml.BaseLoader)["key"]
        except (yaml.YAMLError, RecursionError):
            if re.fullmatch(r"[>|][+-]?", plain[0]):
                plain = [line.strip() for line in lines[1:]]
        else:
            if isinstance(value, str):
                return value.strip()
            if key not in _TEXT_KEYS:
                return value
    return " ".join(line for line in plain if line)
