"""Reads skills in the Agent Skills format, in which a skill is a folder with a SKILL.md."""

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
from agentkit_loop._skill import Skill, SkillRegistry

log = logging.getLogger("agentkit")
_NAME = re.compile(r"(?=.{1,64}$)[^\W_]+(-[^\W_]+)*")
_MAX_DESCRIPTION = 1024
_MAX_DEPTH = 4


@dataclass(slots=True)
class ScanResult:
    """One SKILL.md that was found, with its problems. `skill` is None if it cannot be loaded."""

    path: Path
    skill: Skill | None
    problems: list[str]


def parse_skill(
    text: str, *, tools: Iterable[ToolLike] = (), folder: str | Path | None = None
) -> Skill:
    """Make a skill from the text of a SKILL.md.

    The text begins with frontmatter between two `---` lines, and the rest is the instructions. A
    value in the frontmatter that is not valid YAML is kept as it was written, and every scalar
    stays a string. Keys other than `name` and `description` go into `Skill.metadata` and have no
    effect. That includes `allowed-tools`, for which you can use a `Policy`.

    Args:
        text: The contents of the file.
        tools: The tools or plain functions to give to the skill.
        folder: The skill's folder, whose files a model may read. If the frontmatter has no
            `name`, the skill takes the name of this folder.

    Returns:
        The skill.

    Raises:
        SkillError: The frontmatter is missing or malformed, the skill has no name or no
            description, or the text has more than 1,048,576 characters.
    """
    if len(text) > MAX_FILE_BYTES:
        raise SkillError(
            f"It is past the limit of {MAX_FILE_BYTES:,} characters, with {len(text):,}. Move some "
            "of the text into other files in the skill's folder."
        )
    fields, body = split_frontmatter(text)
    name = fields.pop("name", "") or (folder and os.path.basename(os.path.abspath(folder)))
    if not name:
        raise SkillError("Its frontmatter has no `name`. Add a line such as `name: refunds`.")
    description = fields.pop("description", "")
    return Skill(name, description, body, tools=tools, folder=folder, metadata=fields)


def load_skills(
    folder: str | os.PathLike[str], *, tools: Mapping[str, Iterable[ToolLike]] | None = None
) -> list[Skill]:
    """Load the skills in a folder and its subfolders, up to four levels down.

    A skill is a folder with a SKILL.md, which is UTF-8 text of up to 1 MiB in the form that
    `parse_skill` describes. A skill that cannot be read, or whose name is already taken, is left
    out and reported with `warnings.warn`. A skill still loads if its name breaks the format's rules
    or differs from its folder's, or if its description has more than 1,024 characters. Problems of
    both kinds are logged as warnings on the `agentkit` logger.

    Args:
        folder: The folder to search for SKILL.md files.
        tools: The tools to give to each skill, by the skill's name.

    Returns:
        The skills that could be loaded.

    Raises:
        SkillError: The folder does not exist, or none of the skills in it can be loaded.
        NotFound: `tools` names a skill that was not loaded.
    """
    skills, results = SkillRegistry(), scan_skills(Path(folder))
    if results and all(result.skill is None for result in results):
        raise SkillError(f"No skill can be loaded. {results[0].path}: {results[0].problems[0]}")
    for result in results:
        if result.problems:
            verdict = "is left out" if result.skill is None else "is loaded, with a flaw"
            message = f"The skill {result.path} {verdict}. {' '.join(result.problems)}"
            log.warning("%s", message, extra={"also_warned": result.skill is None})
            if result.skill is None:
                warnings.warn(message, stacklevel=2)
        if result.skill is not None:
            skills.add(result.skill)
    with_tools = {name: _with_tools(skills[name], given) for name, given in (tools or {}).items()}
    return [with_tools.get(skill.name, skill) for skill in skills]


def _with_tools(skill: Skill, tools: Iterable[ToolLike]) -> Skill:
    return Skill(
        skill.name,
        skill.description,
        skill.instructions,
        tools=tools,
        folder=skill.folder,
        metadata=skill.metadata,
    )


def scan_skills(folder: Path) -> list[ScanResult]:
    """Try to load each SKILL.md in a folder and its subfolders, and return what happened."""
    folder = folder.expanduser()
    if not folder.exists():
        raise SkillError(
            f"There is no folder {folder} to load skills from. Check the path. A relative one "
            "starts at the working directory."
        )
    results: list[ScanResult] = []
    paths_by_name: dict[str, Path] = {}
    for path in _skill_files(folder, _MAX_DEPTH) if folder.is_dir() else [folder]:
        if isinstance(path, ScanResult):
            results.append(path)
            continue
        try:
            skill = parse_skill(read_text(path), folder=path.parent)
            if paths_by_name.setdefault(skill.name, path) != path:
                raise SkillError(
                    f"{paths_by_name[skill.name]} already has the name {skill.name!r}. Rename one."
                )
        except SkillError as error:
            results.append(ScanResult(path, None, [str(error)]))
        else:
            results.append(ScanResult(path, skill, list(_format_violations(skill, path))))
    return results


def _skill_files(folder: Path, depth: int) -> Iterator[Path | ScanResult]:
    """Yield the path of each SKILL.md, or a failed result for a folder that cannot be read."""
    try:
        children = sorted(folder.iterdir())
        own = [child for child in children if child.name.lower() == "skill.md"]
        inner = [child for child in children if not is_hidden(child.name) and child.is_dir()]
    except OSError as error:
        yield ScanResult(folder, None, [f"It cannot be read: {error.strerror}."])
        return
    if own:
        yield own[0]
    elif depth:
        for child in inner:
            yield from _skill_files(child, depth - 1)


def _format_violations(skill: Skill, path: Path) -> Iterator[str]:
    """Yield each way in which a skill breaks a rule that stricter programs enforce."""
    if not _NAME.fullmatch(skill.name) or skill.name != skill.name.lower():
        yield "Its name should be 1 to 64 lowercase letters, digits and single inner hyphens."
    if skill.name != (folder := os.path.basename(os.path.abspath(path.parent))):
        yield f"Its name {skill.name!r} differs from that of its folder, {folder!r}."
    if len(skill.description) > _MAX_DESCRIPTION:
        yield f"Its description is longer than {_MAX_DESCRIPTION:,} characters."
