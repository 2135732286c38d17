"""Runs the code blocks of one page of the manual, in order, in the current folder.

Usage: python tests/manual_runner.py PAGE.md

What happens to a block depends on how it is written:

- A `python` block runs as in `python -m asyncio`. The blocks of a page share one namespace, and
  may use `await` at the top level.
- A `python` block whose first line is `# app.py` is saved under that name and imported, and later
  blocks can use its names. With `# app.py (continued)`, it is added to the end of that file.
- A `python` block whose first line is `# test_app.py` is saved, and pytest runs it after the
  page's last block. `# conftest.py` is only saved.
- Any block that follows the line `<!-- file: tasks.csv -->` is saved under that name.
- In a `console` block, each line that begins with `$ ` is run by the shell, and the lines below it
  must match its output and errors. `...` matches any text, and the amount of white space does not
  matter. A command must exit with 0, unless it ends with a comment such as `# exit code 3`.
  `$ export NAME=VALUE` holds for the rest of the page.
- A block that follows the line `<!-- output -->` must match what the last Python block printed.
- A block that follows the line `<!-- test: test_name -->` is left to the test of that name, which
  gets it from the fixture `blocks`. That is for servers, other languages and other programs.

`test_manual.py` fails if a page has any other block.
"""

import ast
import asyncio
import contextlib
import doctest
import inspect
import io
import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(
    r"^(?:<!-- (?:file: (?P<file>\S+)|test: (?P<test>\w+)|(?P<output>output)) -->\n+)?"
    r"```(?P<language>\w*)[^\n]*\n(?P<text>.*?)^```",
    re.MULTILINE | re.DOTALL,
)
FILE_COMMENT = re.compile(r"# (?P<name>\w+\.py)(?P<continued> \(continued\))?\n")
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    line: int
    file: str | None
    test: str | None
    is_output: bool

    @property
    def is_for_runner(self):
        is_known = self.file or self.is_output or self.language in ("python", "console")
        return bool(is_known and not self.test)


def blocks_of(page):
    """Return the blocks of a page that are fenced with three backticks and are not indented."""
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            language=match["language"],
            text=match["text"],
            line=text.count("\n", 0, match.start("text")) + 1,
            file=match["file"],
            test=match["test"],
            is_output=bool(match["output"]),
        )
        for match in BLOCK.finditer(text)
    ]


def blocks_for(test):
    """Return the text of each block that the manual leaves to a test, in order."""
    found = [block.text for page in PAGES for block in blocks_of(page) if block.test == test]
    assert found, f"No block of the manual is marked with <!-- test: {test} -->."
    return found


def matches(expected, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(expected, printed, flags)


def reader_environment():
    """Return the variables of a reader who has activated this Python and has set nothing else."""
    # A page must not touch the developer's own store, or send anything to their servers.
    own = ("AGENTKIT_", "OTEL_", "OLLAMA_", "UVICORN_", "STORE_URL", "REDIS_URL")
    return {name: value for name, value in os.environ.items() if not name.startswith(own)} | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        # A page may save a file twice within a second, and cached bytecode would hide the change.
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
    }


class PageRunner:
    def __init__(self, page, event_loop):
        self.page = page
        self.event_loop = event_loop
        # A fresh __main__, so that a page cannot rely on the names in this file.
        sys.modules["__main__"] = types.ModuleType("__main__")
        self.namespace = vars(sys.modules["__main__"])
        self.test_files = set()
        self.printed = ""

    def run(self):
        for block in blocks_of(self.page):
            if not block.is_for_runner:
                continue
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text, encoding="utf-8")
            elif block.language == "console":
                self.run_console(block)
            elif block.is_output:
                self.check_output(block)
            elif comment := FILE_COMMENT.match(block.text):
                self.save_python(block, Path(comment["name"]), append=bool(comment["continued"]))
            else:
                self.run_python(block)
        if self.test_files:
            # A reader may have no pytest plugin except anyio's, which comes with agentkit.
            plugins = ["--disable-plugin-autoload", "-p", "anyio.pytest_plugin"]
            subprocess.run([sys.executable, "-m", "pytest", *plugins, *self.test_files], check=True)

    def run_python(self, block):
        source = "\n" * (block.line - 1) + block.text  # A traceback then shows the page's lines.
        code = compile(source, str(self.page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if inspect.iscoroutine(value := eval(code, self.namespace)):
                self.event_loop.run(value)
        self.printed = output.getvalue()

    def save_python(self, block, path, *, append):
        source = (path.read_text(encoding="utf-8") + "\n\n" if append else "") + block.text
        path.write_text(source, encoding="utf-8")
        if path.name.startswith("test_"):
            self.test_files.add(path.name)
        elif path.name != "conftest.py":
            module = sys.modules[path.stem] = types.ModuleType(path.stem)
            module.__file__ = str(path.resolve())
            exec(compile(source, module.__file__, "exec"), vars(module))
            self.namespace.update({k: v for k, v in vars(module).items() if k[:2] != "__"})

    def run_console(self, block):
        commands = COMMAND.findall(block.text)
        assert commands, f"{self.where(block)}: a console block needs a line that begins with '$ '."
        for command, expected in commands:
            if command.startswith("export "):
                os.environ.update(word.split("=", 1) for word in shlex.split(command)[1:])
                continue
            done = subprocess.run(
                command,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                timeout=120,
            )
            code = re.search(r"# exit code (\d+)$", command)
            report = f"{self.where(block)}: `{command}` exited with {done.returncode}, and printed:"
            assert done.returncode == (int(code[1]) if code else 0), f"{report}\n{done.stdout}"
            difference = f"{report}\n{done.stdout}\nThe page shows:\n{expected}"
            assert matches(expected, done.stdout), difference

    def check_output(self, block):
        report = f"{self.where(block)}: the block before this one printed:\n{self.printed}"
        assert matches(block.text, self.printed), f"{report}\nThe page shows:\n{block.text}"

    def where(self, block):
        return f"{self.page}:{block.line}"


def run_page(page):
    sys.path[0] = os.getcwd()
    environment = reader_environment()
    os.environ.clear()
    os.environ.update(environment)
    with asyncio.Runner() as event_loop:
        PageRunner(page, event_loop).run()


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
