"""Skills: instructions and tools that a model loads only when it needs them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from agentkit import NotFound, Tool, ToolRegistry
from agentkit.plugin import ToolLike, suggest
from agentkit_loop._errors import SkillError


@dataclass(slots=True, init=False)
class Skill:
    """Instructions, with tools and files if they are needed, that a model loads on demand.

    The system prompt shows only the name and the description. The model gets the rest when it
    calls `load_skill`, and keeps it for the whole session. To read skills from SKILL.md files, use
    `load_skills` or `parse_skill`.

    Args:
        name: The name that the model loads it by. It is one line of text.
        description: Tells the model when the skill is useful.
        instructions: The text that the model gets when it loads the skill. It is trusted as much
            as the agent's own instructions.
        tools: Tools or plain functions. They are neither shown nor run until the skill is loaded.
            If another loaded skill has a different tool of the same name, the model sees this one
            with the skill's name in front, such as `mail_search`.
        folder: A folder whose files the model may read with `read_skill_file`, if they are UTF-8
            text of up to 1 MiB. Hidden files, and paths or links that lead outside, are refused.
        metadata: Data of your own, which has no effect. For a SKILL.md, it holds the keys of the
            frontmatter other than `name` and `description`.

    Raises:
        SkillError: The name is not one line of text, or the description is empty.
        UsageError: Two tools have the same name, or a function cannot be a tool.
    """

    name: str
    description: str
    instructions: str
    _: KW_ONLY
    tools: ToolRegistry = field(compare=False)
    folder: Path | None
    metadata: Mapping[str, Any]

    def __init__(
        self,
        name: str,
        description: str,
        instructions: str = "",
        *,
        tools: Iterable[ToolLike] = (),
        folder: str | Path | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise SkillError(f"A skill's name must be one line of text, but got {name!r:.60}.")
        if not isinstance(description, str) or not description.strip():
            raise SkillError(
                f"Skill {name!r} has no description, so a model cannot tell when to load it. "
                "Add a sentence that says what the skill is for."
            )
        self.name = name
        self.description = description
        self.instructions = instructions
        self.tools = _SkillTools(tools)
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.metadata = dict(metadata or {})

    @property
    def summary(self) -> str:
        """The description on one line."""
        return " ".join(self.description.split())


class _SkillTools(ToolRegistry):
    """A skill's tools, with the function or tool that each one was made from."""

    __slots__ = ("originals",)

    def __init__(self, items: Iterable[ToolLike]) -> None:
        super().__init__()
        self.originals: dict[Tool, ToolLike] = {self.add(item): item for item in items}


def source_of(skill: Skill, tool: Tool) -> ToolLike:
    """Return the function or tool that the skill was given, which other skills may share."""
    return skill.tools.originals.get(tool, tool) if isinstance(skill.tools, _SkillTools) else tool


class SkillRegistry:
    """A collection of skills, looked up by name.

    Agents that are given the same registry share it, and see a change at their next turn.

    Args:
        skills: The skills to begin with.

    Raises:
        SkillError: An item is not a `Skill`, or two skills have the same name.
    """

    __slots__ = ("_skills",)

    def __init__(self, skills: Iterable[Skill] = ()) -> None:
        self._skills: dict[str, Skill] = {}
        for skill in skills:
            self.add(skill)

    def add(self, skill: Skill) -> Skill:
        """Add a skill. To replace one, `remove` it first.

        Args:
            skill: The skill to add.

        Returns:
            The same skill.

        Raises:
            SkillError: It is not a `Skill`, or another skill has the same name.
        """
        if not isinstance(skill, Skill):
            raise SkillError(
                f"Expected a Skill, but got {skill!r:.60}. Use load_skills() for a folder, or "
                "parse_skill() for the text of a SKILL.md."
            )
        if self._skills.setdefault(skill.name, skill) is not skill:
            raise SkillError(f"Two skills are named {skill.name!r}. Rename one.")
        return skill

    def remove(self, name: str) -> None:
        """Remove a skill.

        Args:
            name: The skill's name.

        Raises:
            NotFound: No skill has this name.
        """
        del self._skills[self[name].name]

    def get(self, name: str) -> Skill | None:
        """Look up a skill.

        Args:
            name: The skill's name.

        Returns:
            The skill, or None if no skill has this name.
        """
        return self._skills.get(name)

    def names(self) -> list[str]:
        """Return the names of the skills, in the order in which they were added."""
        return list(self._skills)

    def __getitem__(self, name: str) -> Skill:
        """Return the skill with this name, or raise `NotFound`."""
        if name not in self._skills:
            raise NotFound(f"There is no skill {name!r}. {suggest(name, self._skills)}")
        return self._skills[name]

    def __contains__(self, name: object) -> bool:
        return name in self._skills

    def __iter__(self) -> Iterator[Skill]:
        return iter(self._skills.values())

    def __len__(self) -> int:
        return len(self._skills)

    def __repr__(self) -> str:
        return f"SkillRegistry({self.names()})"
