"""`nox` runs the checks; `nox -l` lists the slower sessions too."""

import shutil
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = nox.project.python_versions({"project": PROJECT})
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["tests", "ruff", "mypy", "imports", "frontend", "docs", "packaging"]


def develop(session):
    """Install the project with its test tools. With `nox --no-venv`, use what is installed."""
    if session.venv_backend != "none":
        session.install("-e", ".[dev]")


@nox.session
def tests(session):
    """The test suite."""
    develop(session)
    session.run("pytest", *session.posargs)


@nox.session(python=PYTHONS)
def pythons(session):
    """The test suite on each supported Python."""
    tests(session)


@nox.session(python=PYTHONS[0], reuse_venv=False)
def lowest(session):
    """The test suite with every runtime dependency at its lower bound."""
    if session.venv_backend == "none":
        session.error("This would downgrade your packages. Run it without --no-venv.")
    session.install("packaging", "uv")
    session.run("python", "tests/packaging/lowest.py")
    session.run("pytest", *session.posargs)
    session.run("python", "tests/packaging/lowest.py", "--opentelemetry")
    session.run("pytest", "-q", "tests/tracing")


@nox.session
def coverage(session):
    """The test suite with branch coverage, child processes included."""
    develop(session)
    session.run("coverage", "erase")
    session.run("coverage", "run", "-m", "pytest", *session.posargs)
    session.run("coverage", "combine", "-q")
    session.run("coverage", "report", "--show-missing", "--skip-covered")


@nox.session
def ruff(session):
    """Lint and format checks on all code."""
    develop(session)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def mypy(session):
    """Strict type checks on the source."""
    develop(session)
    session.run("mypy", "--strict")


@nox.session
def imports(session):
    """The layers of the kernel, and the independence of the plugins."""
    develop(session)
    session.run("lint-imports")


@nox.session(venv_backend="none")
def frontend(session):
    """Type-check and lint the console, or rebuild its files: `nox -s frontend -- build`."""
    if shutil.which("npm") is None:
        session.skip("npm is not installed.")
    session.chdir(ROOT / "frontend")
    session.run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", external=True)
    for script in session.posargs or ["check"]:
        session.run("npm", "run", script, external=True)


@nox.session
def docs(session):
    """Build the manual and the API reference in site/, or show them: `nox -s docs -- serve`."""
    develop(session)
    session.run("mkdocs", *(session.posargs or ["build"]), env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session
def packaging(session):
    """Install the wheel with each extra alone, and the last commit as the README says."""
    develop(session)
    left_out = ("all", "dev", "sentence-transformers")  # PyTorch takes too long to install.
    extras = [name for name in PROJECT["optional-dependencies"] if name not in left_out]
    session.run("python", "-m", "tests.packaging.install", *extras)


@nox.session
def neighbours(session):
    """Resolve our extras beside popular packages: `nox -s neighbours -- [PACKAGE ...]`."""
    develop(session)
    session.run("python", "tests/packaging/neighbours.py", *session.posargs)


@nox.session
def crash(session):
    """Kill a run that crosses all four designs at random moments: `nox -s crash -- COUNT`."""
    develop(session)
    session.run("python", "-m", "tests.crash.at_random", *session.posargs)


@nox.session
def simulate(session):
    """Random agents under random faults, on a virtual clock: `nox -s simulate -- COUNT`."""
    develop(session)
    one_thread = {
        "OPENBLAS_NUM_THREADS": "1"
    }  # numpy's idle threads would spin on the other cores.
    session.run("python", "-m", "tests.simulator", *session.posargs, env=one_thread)


@nox.session
def upgrade(session):
    """Install release 0.1, open what it stores, and run its examples and manual on this code."""
    develop(session)
    checks = ["tests/upgrade/check_stores.py", "tests/upgrade/check_programs.py"]
    session.run("pytest", *checks, *session.posargs)


@nox.session
def soak(session):
    """Three servers on PostgreSQL under load, kills and deploys: `nox -s soak -- [MINUTES]`."""
    develop(session)
    session.run("python", "-m", "tests.soak", *session.posargs)


@nox.session
def live(session):
    """A tool loop on all three wire formats against a real server: `nox -s live -- URL`."""
    develop(session)
    session.run("python", "tests/live/check.py", *session.posargs)


@nox.session
def bench(session):
    """Ours against each peer: `nox -s bench -- [ROW ...]`."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.compare", *session.posargs)


@nox.session
def durable(session):
    """Durable runs beside DBOS, and the stores under load: `nox -s durable -- [PART ...]`."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.durable", *session.posargs)


@nox.session
def serving(session):
    """The CPU and memory of the HTTP server: `nox -s serving -- [memory | sqlite]`."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.serving", *session.posargs)


@nox.session
def waiting(session):
    """Paused runs, timers, queues and listings: `nox -s waiting -- [sqlite | redis] [ROW ...]`."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.waiting", *session.posargs)


@nox.session
def checking(session):
    """The CPU and the memory of `agentkit runs check`, for 1,000 and for 10,000 paused runs."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.checking")


@nox.session
def console(session):
    """The web console in Chromium, with many runs and a long one: `nox -s console`."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.console", *session.posargs)


@nox.session
def events(session):
    """Recorded events and their watchers: `nox -s events -- [sqlite | redis] [--before PATH]`."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.events", *session.posargs)


@nox.session
def scale(session):
    """Each structure at its usual size and at ten times that: `nox -s scale -- [ROW ...]`."""
    develop(session)
    session.run("python", "-m", "tests.benchmarks.scale", *session.posargs)
