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
- A `sh` block is for commands that cannot run in a test, such as servers. It is not run, but its
  `agentkit` commands and their options must exist.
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
from unittest import mock

BLOCK = re.compile(
    r"^(?:<!-- file: (?P<file>\S+) -->\n+)?```(?P<language>\w*)[^\n]*\n(?P<text>.*?)^```",
    re.MULTILINE | re.DOTALL,
)
FILE_COMMENT = re.compile(r"# (?P<name>\w+\.py)(?P<continued> \(continued\))?\n")
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    line: int
    file: str | None


def blocks_of(page):
    """Return the blocks of a page that are run, saved or checked."""
    text = page.read_text(encoding="utf-8")
    return [
        Block(m["language"], m["text"], text.count("\n", 0, m.start("text")) + 1, m["file"])
        for m in BLOCK.finditer(text)
        if m["file"] or m["language"] in ("python", "console", "sh")
    ]


class PageRunner:
    def __init__(self, page, event_loop):
        self.page = page
        self.event_loop = event_loop
        # A fresh __main__, so that a page cannot rely on the names in this file.
        sys.modules["__main__"] = types.ModuleType("__main__")
        self.namespace = vars(sys.modules["__main__"])
        self.test_files = set()

    def run(self):
        for block in blocks_of(self.page):
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text, encoding="utf-8")
            elif block.language == "console":
                self.run_console(block)
            elif block.language == "sh":
                self.check_commands(block)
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
        if inspect.iscoroutine(value := eval(code, self.namespace)):
            self.event_loop.run(value)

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
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            matches = doctest.OutputChecker().check_output(expected, done.stdout, flags)
            assert matches, f"{report}\n{done.stdout}\nThe page shows:\n{expected}"

    def check_commands(self, block):
        """Add `--help` to each command, which then fails only if a part of it is unknown."""
        lines = block.text.replace("\\\n", " ")
        for command in re.findall(r"^agentkit [^\n|&<>;]*", lines, re.MULTILINE):
            from agentkit._cli import main

            output = io.StringIO()
            with (
                mock.patch("sys.argv", [*shlex.split(command, comments=True), "--help"]),
                contextlib.redirect_stdout(output),
            ):
                try:
                    main()
                except SystemExit as stop:
                    assert not stop.code, f"{self.where(block)}: `{command}` is not valid."

    def where(self, block):
        return f"{self.page}:{block.line}"


def run_page(page):
    sys.path[0] = os.getcwd()
    # A page may save a file twice within a second, and cached bytecode would hide the change.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    os.environ["PYTHONUNBUFFERED"] = "1"
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for name in [name for name in os.environ if name.startswith("AGENTKIT_")]:
        del os.environ[name]  # A page must not touch the developer's own store.
    with asyncio.Runner() as event_loop:
        PageRunner(page, event_loop).run()


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
