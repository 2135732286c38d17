"""The examples and the manual's code blocks run, and the manual's links lead somewhere.

`manual_runner.py` describes what happens to each kind of block.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from agentkit import Context
from tests import manual_runner

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def python(*arguments, folder):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    anchors = set()
    prose = FENCED.sub("", page.read_text(encoding="utf-8"))
    for heading in re.findall(r"^#+ (.+)", prose, re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading).strip().lower()
        anchor = first = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{first}-{repeats}"
        anchors.add(anchor)
    return anchors


def has_anchor(page, anchor):
    # The reference makes anchors such as `agentkit.Budget.refresh` from `::: agentkit.Budget`.
    # Building the site checks the rest of such an anchor.
    generated = re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor in anchors_of(page) or any(f"{anchor}.".startswith(f"{g}.") for g in generated)


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and not has_anchor(target, anchor)
        ):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", [p for p in PAGES if manual_runner.blocks_of(p)], ids=page_id)
def test_the_code_blocks_of_a_page_run(page, tmp_path):
    done = python(manual_runner.__file__, page, folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_an_example_runs_and_leaves_nothing_behind(example, tmp_path):
    done = python(example, folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.strip()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_links_of_a_page_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_page_about_the_context_names_each_of_its_members():
    page = (ROOT / "docs/concepts/context.md").read_text(encoding="utf-8")
    public = {name for name in dir(Context) if not name.startswith("_")}
    assert public - set(re.findall(r"`(?:await |with |async with )?ctx\.(\w+)", page)) == set()


def test_a_link_to_a_missing_page_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `ctx.ask` call\n```sh\n# code\n```\n::: a.B\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n[1](#top) [2](other.md#the-ctxask-call) [3](other.md#a.B.c)\n"
        "[4](#gone) [5](other.md#code) [6](gone.md) [7](other.md#a.Bc)\n"
    )
    assert broken_links(page) == ["#gone", "other.md#code", "gone.md", "other.md#a.Bc"]


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("python", "import asyncio\nassert await asyncio.sleep(0)", "line 3"),
        ("python", "# test_it.py\ndef test_it():\n    assert False", "1 failed"),
        ("console", "$ echo one\ntwo", "The page shows"),
        ("console", "$ exit 3", "exited with 3"),
        ("sh", "agentkit runs list --colour", "is not valid"),
    ],
    ids=["python", "pytest", "output", "exit code", "option"],
)
def test_a_wrong_block_fails_its_page(language, text, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{text}\n```\n")
    done = python(manual_runner.__file__, page, folder=tmp_path)
    assert done.returncode != 0
    assert complaint in done.stdout + done.stderr
