"""Every example, and every Python block of the README and the docs, runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

# As `python -m asyncio` does: blocks share a namespace, and may await at the top level.
RUNNER = """
import ast, asyncio, inspect, sys

def main(page, *blocks):
    namespace = vars(sys.modules["__main__"])
    with asyncio.Runner() as runner:
        for number, block in enumerate(blocks, 1):
            code = compile(block, f"{page}, block {number}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(value := eval(code, namespace)):
                runner.run(value)

main(*sys.argv[1:])
"""


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_python_blocks_of_a_page_run(page, tmp_path):
    python("-c", RUNNER, page.name, *BLOCK.findall(page.read_text()), folder=tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_an_example_runs_and_leaves_nothing_behind(example, tmp_path):
    assert python(example, folder=tmp_path).strip()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
