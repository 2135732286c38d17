"""`agentkit skills check FOLDER`."""

from pathlib import Path
from typing import Annotated

import typer

from agentkit.plugin import printable
from agentkit_loop._errors import SkillError
from agentkit_loop._skill_format import survey

skills = typer.Typer(help="Work with Agent Skills.", no_args_is_help=True)


@skills.command()
def check(
    folder: Annotated[Path, typer.Argument(help="A skill's folder, or a folder of skills.")],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
) -> None:
    """Show each skill as a model will see it, and why any cannot be loaded."""
    findings = survey(folder)
    if not findings:
        raise SkillError(f"There is no SKILL.md in {folder} or its subfolders.")
    for found in findings:
        if found.skill is not None:
            typer.echo(printable(f"ok       {found.skill.name}: {found.skill.summary}"))
        for problem in found.problems:
            level = "error  " if found.skill is None else "warning"
            typer.echo(printable(f"{level}  {found.path}: {problem}"))
    loaded = sum(found.skill is not None for found in findings)
    typer.echo(f"{loaded} of {len(findings)} skills load.")
    if loaded < len(findings) or (strict and any(found.problems for found in findings)):
        raise typer.Exit(1)
