"""Parses the frontmatter of a SKILL.md. A value that is not valid YAML is kept as plain text."""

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
_COMMENT = re.compile(r"(?:^|\s)#(?:\s.*)?$")  # "ticket #12" is text, and has no comment.


def split_frontmatter(text: str) -> tuple[dict[str, Any], str]:
    """Return the fields and the body of a SKILL.md.

    Every scalar stays a string, so values such as `1.10` and `no` are kept as they were written.

    Raises:
        SkillError: The frontmatter is missing, too long or malformed.
    """
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if (opening := _OPENING.match(text)) is None:
        raise SkillError("It does not begin with frontmatter. Its first line must be `---`.")
    if (closing := _CLOSING.search(text, opening.end())) is None:
        raise SkillError("Its frontmatter never ends. Add a line `---` before the instructions.")
    frontmatter = text[opening.end() : closing.start()]
    if len(frontmatter) > MAX_FRONTMATTER:
        raise SkillError(
            f"Its frontmatter is past the limit of {MAX_FRONTMATTER:,} characters, with "
            f"{len(frontmatter):,}. Move long text below the closing `---`."
        )
    fields = {
        key: _parse_value(key, lines) for key, lines in _lines_by_key(dedent(frontmatter)).items()
    }
    return fields, re.sub(r"\A\s*\n", "", text[closing.end() :]).rstrip()


def _lines_by_key(frontmatter: str) -> dict[str, list[str]]:
    """Group the lines by key, so that one value which is not YAML cannot affect the others."""
    entries: dict[str, list[str]] = {}
    lines: list[str] | None = None
    for line in frontmatter.split("\n"):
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
            raise SkillError(
                f"The line {line!r:.60} of its frontmatter is not `key: value`. Give it a key, or "
                "move it below the closing `---`."
            )
    return entries


def _parse_value(key: str, lines: list[str]) -> Any:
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
