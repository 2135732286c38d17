"""The manual's blocks for those who work on agentkit itself."""

import json
import re
import shlex

import httpx

from tests.manual.reader import replaced
from tests.manual_runner import ROOT
from tests.redis_server import free_port

# The tests use the packages that are installed, and so does CI.
NOX = 'nox() { command nox --no-venv "$@"; }\n'


def commands_in(script):
    """Return the words of each command. A `nox` command of several sessions counts as several."""
    commands = []
    for line in re.split(r"\n|&&", script):
        words = shlex.split(line, comments=True)
        # These differ only in speed, in what is printed, and in whether .venv may exist already.
        ignored = ("uv", "-q", "--compile-bytecode", "--clear", "--no-venv")
        words = [word for word in words if word not in ignored]
        if words[:2] == ["nox", "-s"] and "--" not in words:
            commands += [["nox", "-s", session] for session in words[2:]]
        elif words:
            commands.append(words)
    return commands


def is_run_by_ci(command):
    if command[0] == "pytest" and len(command) == 2:  # A folder of tests is part of the suite.
        return any(ROOT.glob(f"{command[1]}/test_*.py")) and is_run_by_ci(["pytest", "-n", "2"])
    # A word in capitals is a placeholder.
    pattern = " ".join(r"\S+" if word.isupper() else re.escape(word) for word in command)
    in_ci = commands_in((ROOT / ".ci/run").read_text(encoding="utf-8"))
    return any(re.fullmatch(pattern, " ".join(words)) for words in in_ci)


def test_ci_runs_the_commands_for_contributors(blocks):
    commands = [command for block in blocks for command in commands_in(block)]
    assert [command for command in commands if not is_run_by_ci(command)] == []


def test_the_simulator_runs_replays_and_shrinks(reader, blocks):
    [commands] = blocks
    commands = replaced(replaced(commands, "-- 20000 ", "-- 2 "), "-- 1000 ", "-- 1 ")

    output = reader.run(NOX + commands, cwd=ROOT)

    assert "0 of 2 seeds failed" in output and "0 of 1 seeds failed" in output
    assert output.count("Every invariant holds.") == 2


def test_the_benchmark_prints_a_row(reader, blocks):
    [command] = blocks
    # This row installs no other library. Whether it meets its target depends on the machine.
    command = replaced(command.strip(), "[ROW ...]", "steps")

    output = reader.run(f"{NOX}{command} || true", cwd=ROOT, ROUNDS="1")

    assert re.search(r"^\| A step .*: (met|MISSED) \|$", output, re.MULTILINE), output


def test_the_site_is_built_and_served(reader, blocks):
    """CI builds the real manual. One page is enough to try the server."""
    [block] = blocks
    build, serve = block.splitlines()
    assert all(map(is_run_by_ci, commands_in(build)))
    for name in ("noxfile.py", "pyproject.toml"):
        reader.save(name, (ROOT / name).read_text(encoding="utf-8"))
    reader.save("docs/index.md", "# A small manual")
    settings = {"site_name": "small", "dev_addr": f"127.0.0.1:{free_port()}"}
    reader.save("mkdocs.yml", json.dumps(settings))

    url = reader.start(NOX + serve, TMPDIR=str(reader.folder)).expect(r"Serving on (http://\S+)\n")

    assert "A small manual" in httpx.get(url, trust_env=False, timeout=60).text


def test_the_diagram_of_a_run_names_real_code(blocks):
    [diagram] = blocks
    source = "\n".join(path.read_text(encoding="utf-8") for path in ROOT.glob("agentkit/**/*.py"))
    classes = dict(re.findall(r"^class (\w+)(.*?)(?=^class |\Z)", source, re.MULTILINE | re.DOTALL))
    names = re.findall(r"\b([A-Z]\w+)(?:\.(\w+))?", diagram)

    assert len(names) > 10
    for name, method in names:
        assert name in classes
        assert not method or f"def {method}(" in classes[name], f"{name}.{method}"
