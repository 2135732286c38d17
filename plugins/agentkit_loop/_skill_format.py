"""The Agent Skills format: a folder with a SKILL.md."""

import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from agentkit.plugin import ToolLike
from agentkit_loop._bundle import MAX_FILE_BYTES, is_hidden, read_text
from agentkit_loop._errors import SkillError
from agentkit_loop._frontmatter import split_frontmatter
from agentkit_loop._skill import Skill, SkillRegistry, add_tools

log = logging.getLogger("agentkit")
_NAME = re.compile(r"(?=.{1,64}$)[^\W_]+(-[^\W_]+)*")
_MAX_DESCRIPTION = 1024
_MAX_DEPTH = 4


@dataclass(slots=True)
class Finding:
    """A SKILL.md, its skill if it has one that can be used, and what is wrong with it."""

    path: Path
    skill: Skill | None
    problems: list[str]


def parse_skill(
    text: str, *, tools: Iterable[ToolLike] = (), folder: str | Path | None = None
) -> Skill:
    """The skill that the text of a SKILL.md describes. With no name, it takes its folder's."""
    if len(text) > MAX_FILE_BYTES:
        raise SkillError(f"It is past the limit of {MAX_FILE_BYTES:,} characters.")
    fields, body = split_frontmatter(text)
    name = fields.pop("name", "") or (folder and os.path.basename(os.path.abspath(folder)))
    if not name:
        raise SkillError("Its frontmatter has no `name`.")
    description = fields.pop("description", "")
    return Skill(name, description, body, tools=tools, folder=folder, metadata=fields)


def load_skills(
    folder: str | os.PathLike[str], *, tools: Mapping[str, Iterable[ToolLike]] | None = None
) -> list[Skill]:
    """Load the skills in a folder and its subfolders, up to four levels down.

    A skill that cannot be read is left out, and reported with `warnings.warn`. That and any lesser
    flaw are also logged as warnings on the `agentkit` logger.

    Args:
        folder: The folder to search for SKILL.md files.
        tools: The tools to give to each skill, by the skill's name.

    Returns:
        The skills that could be loaded.

    Raises:
        SkillError: The folder does not exist, or none of the skills in it can be loaded.
        NotFound: `tools` names a skill that was not loaded.
    """
    skills, findings = SkillRegistry(), survey(Path(folder))
    if findings and all(found.skill is None for found in findings):
        raise SkillError(f"No skill can be loaded. {findings[0].path}: {findings[0].problems[0]}")
    for found in findings:
        if found.problems:
            verdict = "is left out" if found.skill is None else "is loaded, with a flaw"
            message = f"The skill {found.path} {verdict}. {' '.join(found.problems)}"
            log.warning("%s", message, extra={"also_warned": found.skill is None})
            if found.skill is None:
                warnings.warn(message, stacklevel=2)
        if found.skill is not None:
            skills.add(found.skill)
    for name, given in (tools or {}).items():
        add_tools(skills[name], given)
    return list(skills)


def survey(folder: Path) -> list[Finding]:
    folder = folder.expanduser()
    if not folder.exists():
        raise SkillError(f"There is no folder {folder} to load skills from.")
    findings: list[Finding] = []
    taken: dict[str, Path] = {}
    for path in _skill_files(folder, _MAX_DEPTH) if folder.is_dir() else [folder]:
        if isinstance(path, Finding):
            findings.append(path)
            continue
        try:
            skill = parse_skill(read_text(path), folder=path.parent)
            if taken.setdefault(skill.name, path) != path:
                raise SkillError(f"{taken[skill.name]} already has the name {skill.name!r}.")
        except SkillError as error:
            findings.append(Finding(path, None, [str(error)]))
        else:
            findings.append(Finding(path, skill, list(_flaws(skill, path))))
    return findings


def _skill_files(folder: Path, depth: int) -> Iterator[Path | Finding]:
    try:
        children = sorted(folder.iterdir())
        own = [child for child in children if child.name.lower() == "skill.md"]
        inner = [child for child in children if not is_hidden(child.name) and child.is_dir()]
    except OSError as error:
        yield Finding(folder, None, [f"It cannot be read: {error.strerror}."])
        return
    if own:
        yield own[0]
    elif depth:
        for child in inner:
            yield from _skill_files(child, depth - 1)


def _flaws(skill: Skill, path: Path) -> Iterator[str]:
    """Where it leaves the format in a way that stricter programs refuse."""
    if not _NAME.fullmatch(skill.name) or skill.name != skill.name.lower():
        yield "Its name should be 1 to 64 lowercase letters, digits and single inner hyphens."
    if skill.name != (folder := os.path.basename(os.path.abspath(path.parent))):
        yield f"Its name {skill.name!r} differs from that of its folder, {folder!r}."
    if len(skill.description) > _MAX_DESCRIPTION:
        yield f"Its description is longer than {_MAX_DESCRIPTION:,} characters."
