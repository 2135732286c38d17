"""The examples and the manual's code blocks run, and the manual's links lead somewhere.

`manual_runner.py` describes what happens to each kind of block.
"""

import ast
import re
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from agentkit import Context
from tests import manual_runner
from tests.manual_runner import PAGES, ROOT, blocks_of

RUNNABLE_PAGES = [page for page in PAGES if any(block.is_for_runner for block in blocks_of(page))]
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


def code_lines(markdown):
    """Return the first line of every code block, however it is written."""
    return [
        token.map[0] + (2 if token.type == "fence" else 1)
        for token in MarkdownIt().parse(markdown)
        if token.type in ("fence", "code_block")
        or (token.type == "html_block" and "<pre" in token.content)
    ]


def untested_lines(page, tests):
    """Return the first line of each block that neither the runner nor one of `tests` uses."""
    blocks = blocks_of(page)

    def is_tested(block):
        if block.file:  # Saving a file tests nothing, unless a later block uses it.
            name = block.file.split("/")[0]
            return any(name in later.text for later in blocks if later.line > block.line)
        return block.is_for_runner or block.test in tests

    tested = {block.line for block in blocks if is_tested(block)}
    return [line for line in code_lines(page.read_text(encoding="utf-8")) if line not in tested]


def test_every_code_block_is_under_test():
    sources = "\n".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    tests = {
        *re.findall(r"def (test_\w+)\([^)]*\bblocks\b", sources),
        *re.findall(r'blocks_for\("(\w+)"\)', sources),
    }
    untested = [f"{page_id(page)}:{line}" for page in PAGES for line in untested_lines(page, tests)]
    assert untested == [], "tests/manual_runner.py says how to put a block under test."


@pytest.mark.parametrize(
    "markdown",
    [
        "```sh\nls\n```",
        "```py\npass\n```",
        "```\nwords\n```",
        "~~~python\npass\n~~~",
        "- A list\n\n  ```python\n  pass\n  ```",
        "> ```python\n> pass\n> ```",
        "    indented",
        "<pre>words</pre>",
        "<!-- test: test_that_is_gone -->\n```python\npass\n```",
        "<!-- file: unused.csv -->\n```csv\na,b\n```",
    ],
)
def test_a_block_that_no_test_uses_is_found(markdown, tmp_path):
    tested = "<!-- test: test_it -->\n```js\n1\n```\n\n```python\npass\n```\n"
    (page := tmp_path / "page.md").write_text(f"{tested}\n{markdown}\n")
    [line] = untested_lines(page, {"test_it"})
    assert line > tested.count("\n")


def test_no_docstring_has_an_untested_code_block():
    """Examples belong in the manual. `tests/manual/test_servers.py` runs the one exception."""
    found = []
    for path in (
        p for top in ("agentkit", "plugins", "examples") for p in ROOT.glob(f"{top}/**/*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                text = ast.get_docstring(node) or ""
                # An indented paragraph is code, unless it is a list.
                if re.search(r"^ *(```|>>> |Examples?:$)|\n\n {4}[^\s-]", text, re.MULTILINE):
                    found.append(page_id(path))
    assert found == ["examples/chat_endpoint.py"]


@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=page_id)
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
        ("python", "print(1)\n```\n<!-- output -->\n```text\n2", "The page shows"),
    ],
    ids=["python", "pytest", "output", "exit code", "printed"],
)
def test_a_wrong_block_fails_its_page(language, text, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{text}\n```\n")
    done = python(manual_runner.__file__, page, folder=tmp_path)
    assert done.returncode != 0
    assert complaint in done.stdout + done.stderr
