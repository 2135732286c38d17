"""No package has a large import cycle, and classes rarely touch each other's private state."""

import json
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = [ROOT / "agentkit", *sorted(p.parent for p in ROOT.glob("plugins/*/__init__.py"))]
MAX_FILES_IN_A_CYCLE = 10
MAX_PRIVATE_ACCESSES_PER_1000_LINES = 5


def largest_import_cycle(package):
    """Return the largest set of modules that all import each other, directly or not."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)
    cycles = (
        {module} | (graph.find_upstream_modules(module) & graph.find_downstream_modules(module))
        for module in graph.modules
    )
    return max(cycles, key=len)


def private_accesses_per_1000_lines(folder):
    """Count the accesses that ruff reports, whatever the comments and the settings excuse."""
    options = ["--select=SLF001", "--ignore-noqa", "--isolated", "--no-cache", "--exit-zero"]
    command = [sys.executable, "-m", "ruff", "check", *options, "--output-format=json", folder]
    findings = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    lines = sum(len(file.read_bytes().splitlines()) for file in folder.rglob("*.py"))
    return 1000 * len(findings) / lines


@pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)
def test_no_import_cycle_is_larger_than_ten_files(folder):
    cycle = largest_import_cycle(folder.name)
    assert len(cycle) <= MAX_FILES_IN_A_CYCLE, sorted(cycle)


@pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)
def test_there_are_at_most_five_private_accesses_in_a_thousand_lines(folder):
    assert private_accesses_per_1000_lines(folder) <= MAX_PRIVATE_ACCESSES_PER_1000_LINES


@pytest.mark.parametrize("package", ["agentkit_blackboard", "agentkit_contractnet"])
def test_a_plugin_without_an_import_cycle_does_not_get_one(package):
    cycle = largest_import_cycle(package)
    assert len(cycle) == 1, sorted(cycle)


def test_a_cycle_of_type_only_imports_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "tangled").mkdir()
    (package / "__init__.py").touch()
    (package / "outside.py").write_text("import tangled.part0\n")
    size = MAX_FILES_IN_A_CYCLE + 1
    for number in range(size):
        (package / f"part{number}.py").write_text(
            "from typing import TYPE_CHECKING\n"
            f"if TYPE_CHECKING:\n    import tangled.part{(number + 1) % size}\n"
        )
    monkeypatch.syspath_prepend(tmp_path)

    assert largest_import_cycle("tangled") == {f"tangled.part{number}" for number in range(size)}


def test_a_private_access_is_counted_even_if_it_is_excused(tmp_path):
    lines = ["def peek(other):", "    return other._secret  # noqa: SLF001", *["# Filler."] * 98]
    (tmp_path / "nosy.py").write_text("\n".join(lines))

    assert private_accesses_per_1000_lines(tmp_path) == 10
