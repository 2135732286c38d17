"""Input past each limit in docs/operations/security.md is refused with little memory and time.

The cases are in the files `*_cases.py`, which pytest does not collect by itself. Each file runs in
a child process, in which `caps.py` limits every test. To run one by hand:

    pytest -p tests.limits.caps tests/limits/kernel_cases.py
"""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
CASE_FILES = sorted(Path(__file__).parent.glob("*_cases.py"))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="The caps need Linux.")


def run_under_caps(path):
    # By default, malloc and numpy reserve address space for each thread and each core.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "tests.limits.caps", path]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@on_linux
@pytest.mark.timeout(600)
@pytest.mark.parametrize("path", CASE_FILES, ids=lambda path: path.stem)
def test_input_past_a_limit_is_refused_under_the_caps(path):
    done = run_under_caps(path)
    assert done.returncode == 0, done.stdout + done.stderr


@on_linux
def test_a_case_that_takes_too_much_memory_fails(tmp_path):
    (path := tmp_path / "greedy_cases.py").write_text("def test_greed():\n    bytes(2**30)\n")
    done = run_under_caps(path)
    assert done.returncode == 1 and "MemoryError" in done.stdout


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_each_row_of_the_table_has_a_case():
    section = (ROOT / "docs/operations/security.md").read_text().partition("\n## Limits\n")[2]
    first_cells = re.findall(r"^\| ([^|*]+) \|", section, re.MULTILINE)[1:]
    rows = {re.sub(r"\[(.*?)\]\(.*?\)", r"\1", cell) for cell in first_cells}
    covered = {
        row
        for path in CASE_FILES
        for case in vars(import_module(f"tests.limits.{path.stem}")).values()
        for mark in getattr(case, "pytestmark", ())
        if mark.name == "limit"
        for row in mark.args
    }
    assert rows == covered
