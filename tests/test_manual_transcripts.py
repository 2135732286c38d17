"""The `console` blocks of the manual show what their commands really print.

A page's commands run in one shell, in order. A Python block that begins with `# NAME.py` is saved
under that name, and `$ cat NAME` creates the file that it shows. In the output, `...` stands for
any text.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
TRANSCRIPT = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
PROGRAM = re.compile(r"^```python\n# (\w+\.py)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
SEPARATOR = "--- end of output ---"
PAGES = ["reference/cli.md"]


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_of_a_page_print_what_it_shows(page, tmp_path):
    text = (DOCS / page).read_text()
    for name, source in PROGRAM.findall(text):
        (tmp_path / name).write_text(source)
    steps = [step for block in TRANSCRIPT.findall(text) for step in COMMAND.findall(block)]
    assert steps
    script = ['agentkit() { "$PYTHON" -m agentkit "$@"; }', "exec 2>&1"]
    for command, shown in steps:
        if command.startswith("cat "):
            (tmp_path / command.removeprefix("cat ")).write_text(shown)
        script += [command, f"echo '{SEPARATOR}'"]

    inherited = {name: value for name, value in os.environ.items() if "AGENTKIT_" not in name}
    done = subprocess.run(
        ["sh", "-c", "\n".join(script)],
        cwd=tmp_path,
        env=inherited | {"PYTHON": sys.executable},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )

    outputs = done.stdout.split(f"{SEPARATOR}\n")[:-1]
    for (command, shown), printed in zip(steps, outputs, strict=True):
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, printed, re.DOTALL), f"$ {command}\n{printed}"
