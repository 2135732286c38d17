"""Skills: instructions and tools that a model takes up only when it needs them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from agentkit import NotFound, Tool, ToolRegistry
from agentkit.plugin import ToolLike, suggest
from agentkit_loop._errors import SkillError


@dataclass(slots=True, init=False)
class Skill:
    """A model sees the name and the description, and the rest after it calls `load_skill`."""

    name: str
    description: str
    instructions: str
    _: KW_ONLY
    tools: ToolRegistry = field(compare=False)
    folder: Path | None
    """Where its bundled files are. A model can read these, and nothing else."""
    metadata: Mapping[str, Any]
    """The other keys of its frontmatter. They have no effect."""
    _sources: dict[Tool, ToolLike] = field(init=False, repr=False, compare=False)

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
            raise SkillError(f"A skill's name is one line of text, not {name!r:.60}.")
        if not isinstance(description, str) or not description.strip():
            raise SkillError(
                f"Skill {name!r} has no description, so a model cannot tell when to load it."
            )
        self.name = name
        self.description = description
        self.instructions = instructions
        self.tools = ToolRegistry()
        self._sources = {}
        add_tools(self, tools)
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.metadata = dict(metadata or {})

    @property
    def summary(self) -> str:
        """The description on one line."""
        return " ".join(self.description.split())


def add_tools(skill: Skill, items: Iterable[ToolLike]) -> None:
    """Add tools or plain functions to a skill, and note what each tool was made from."""
    for item in items:
        skill._sources[skill.tools.add(item)] = item


def source_of(skill: Skill, tool: Tool) -> ToolLike:
    """Return the function or tool that the skill was given, which other skills may share."""
    return skill._sources.get(tool, tool)


class SkillRegistry:
    """Skills by name. Agents that are given the same registry share it."""

    __slots__ = ("_skills",)

    def __init__(self, skills: Iterable[Skill] = ()) -> None:
        self._skills: dict[str, Skill] = {}
        for skill in skills:
            self.add(skill)

    def add(self, skill: Skill) -> Skill:
        if not isinstance(skill, Skill):
            raise SkillError(f"{skill!r:.60} is not a Skill. Use parse_skill or load_skills.")
        if self._skills.setdefault(skill.name, skill) is not skill:
            raise SkillError(f"Two skills are named {skill.name!r}. Rename one.")
        return skill

    def remove(self, name: str) -> None:
        del self._skills[self[name].name]

    def get(self, name: str) -> Skill | None:
        return self._skills.get(name)

    def names(self) -> list[str]:
        return list(self._skills)

    def __getitem__(self, name: str) -> Skill:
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
