"""The command `agentkit skills check FOLDER`."""

from pathlib import Path
from typing import Annotated

import typer

from agentkit.plugin import printable
from agentkit_loop._errors import SkillError
from agentkit_loop._skill_format import scan_skills

skills = typer.Typer(help="Work with Agent Skills.", no_args_is_help=True)


@skills.command()
def check(
    folder: Annotated[Path, typer.Argument(help="A skill's folder, or a folder of skills.")],
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")] = False,
) -> None:
    """Show each skill as a model will see it, and explain any that cannot be loaded.

    The exit code is 1 if a skill cannot be loaded.
    """
    results = scan_skills(folder)
    if not results:
        raise SkillError(
            f"There is no SKILL.md in {folder} or its subfolders. Pass a skill's folder, or a "
            "folder that has skills up to four levels down."
        )
    for result in results:
        if result.skill is not None:
            typer.echo(printable(f"ok       {result.skill.name}: {result.skill.summary}"))
        for problem in result.problems:
            level = "error  " if result.skill is None else "warning"
            typer.echo(printable(f"{level}  {result.path}: {problem}"))
    loaded = sum(result.skill is not None for result in results)
    typer.echo(f"{loaded} of {len(results)} skills load.")
    if loaded < len(results) or (strict and any(result.problems for result in results)):
        raise typer.Exit(1)
