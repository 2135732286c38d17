"""Install each runtime dependency at its lower bound, along with the tools that the tests need.

This changes the environment that runs it, so run it with `nox -s lowest`.

FastAPI needs a newer OpenTelemetry than the kernel does, so OpenTelemetry is left out at first.
A second call, with `--opentelemetry`, installs it at its bound. That breaks the HTTP plugin.
"""

import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# No test uses these, and they need a newer rich and typing-extensions than the library does.
UNUSED_TOOLS = {"import-linter", "asyncpg-stubs"}


def third_party(lines):
    return [each for each in map(Requirement, lines) if each.name != PROJECT["name"]]


def lower_bounds():
    """Return the name and lower bound of each requirement of the kernel and of its extras."""
    groups = {**PROJECT["optional-dependencies"], "dev": [], "kernel": PROJECT["dependencies"]}
    del groups["sentence-transformers"]  # It is not part of `all`, so it is not installed here.
    bounds = set()
    for requirement in third_party(line for group in groups.values() for line in group):
        lowest = [each.version for each in requirement.specifier if each.operator == ">="]
        if not lowest:
            sys.exit(f"{requirement} has no lower bound. Add one to pyproject.toml.")
        if requirement.marker is None or requirement.marker.evaluate():
            bounds.add((requirement.name, Version(lowest[0])))
    return sorted(bounds)


def install(*arguments):
    command = ["uv", "pip", "install", "-q", "--python", sys.executable, *arguments]
    subprocess.run(command, cwd=ROOT, check=True)


def main():
    tracing = [bound for bound in lower_bounds() if bound[0].startswith("opentelemetry")]
    if "--opentelemetry" in sys.argv:
        install(*(f"{name}=={bound}" for name, bound in tracing))
        return
    bounds = [bound for bound in lower_bounds() if bound not in tracing]
    install("--resolution=lowest-direct", "--upgrade", "-r", "pyproject.toml", "--extra=all")
    untested = [
        f"{name} {version(name)} is installed, but pyproject.toml allows {bound}."
        for name, bound in bounds
        if Version(version(name)) != bound
    ]
    if untested:
        advice = "Another dependency needs more, or there is no such release."
        sys.exit("\n".join([*untested, f"{advice} Raise the bound to a version that is tested."]))

    # With these pins, uv fails if a test tool needs more than a bound. It would otherwise upgrade.
    pins = [f"{name}=={bound}" for name, bound in bounds]
    tools = third_party(PROJECT["optional-dependencies"]["dev"])
    install("-e", ".[all]", *pins, *(str(tool) for tool in tools if tool.name not in UNUSED_TOOLS))
    print("Installed:", *pins)


if __name__ == "__main__":
    main()
