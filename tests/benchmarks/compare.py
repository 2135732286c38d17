"""Give agentkit and each peer the same work in turn, and print the ratios.

Usage: python -m tests.benchmarks.compare [ROW ...]

Each peer is installed in an environment under `.nox`. Set ROUNDS to change the number of rounds.
The exit code is 1 if a target is missed.
"""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tests.benchmarks import peers, workloads

ROOT = Path(__file__).parents[2]
ROUNDS = int(os.environ.get("ROUNDS", 7))


@dataclass(frozen=True)
class Figure:
    """A figure that both sides report under `name`, with a target for our value over theirs."""

    title: str
    name: str
    at_most: float | None = None
    at_least: float | None = None
    their_name: str | None = None

    def verdict(self, ratio):
        if self.at_most is not None:
            return f"At most {self.at_most}", ratio <= self.at_most
        return f"At least {self.at_least}", ratio >= self.at_least


class Row:
    """A measurement in `ours.py`, which a peer's module has too, unless it names another.

    With no peer, two of our own figures are compared.
    """

    def __init__(self, peer, *figures, their_measurement=None):
        self.peer = peer
        self.figures = figures
        self.their_measurement = their_measurement


ROWS = {
    "loop": Row("agno", Figure("Tool loop, CPU µs", "cpu_us", at_most=0.25)),
    "traced": Row(
        "agno",
        Figure("Tool loop with the OpenTelemetry SDK, CPU µs", "cpu_us", at_most=0.6),
        their_measurement="loop",
    ),
    "steps": Row(
        None,
        Figure("A step of 200 and of 10, CPU µs", "cpu_us_200", 1.3, their_name="cpu_us_10"),
    ),
    "concurrent": Row(
        "agno",
        Figure("1,000 concurrent runs, CPU s", "cpu_s", at_most=0.4),
        Figure("1,000 concurrent runs, added MiB", "added_mib", at_most=1),
    ),
    "http": Row("openai_agents", Figure("The same over HTTP, CPU s", "cpu_s", at_most=0.35)),
    "cold": Row("agno", Figure("Import and build, CPU ms", "process_cpu_ms", at_most=0.6)),
    "pingpong": Row("autogen", Figure("Bus round trips a second", "per_second", at_least=5)),
    "fanout": Row("autogen", Figure("Deliveries to 100, a second", "per_second", at_least=8)),
    "goals": Row(
        "agentspeak",
        *(
            Figure(f"Goals a second, {how}, {n:,} other plans", f"{name}_{n}", at_least=target)
            for name, how, target in [
                ("tree", "a run for each tree", 1.1),
                ("one_run", "one run", 2),
            ]
            for n in workloads.UNRELATED_PLANS
        ),
    ),
    "durable": Row(
        "langgraph",
        Figure("Journaled run on SQLite, CPU ms", "cpu_ms", at_most=0.45),
        Figure("kB after 200 turns", "kilobytes", at_most=0.5),
    ),
    "routing": Row(
        "semantic_router", Figure("Routing among 150 agents, CPU µs", "cpu_us", at_most=0.25)
    ),
}


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(python, module, measurement, model_url):
    """Make a measurement in a fresh process, and return its figures."""
    env = os.environ | peers.NO_TELEMETRY | {"MODEL_URL": model_url}
    env["OPENBLAS_NUM_THREADS"] = "1"  # Idle BLAS threads spin, which would count as CPU time.
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE":
        env.pop(name, None)
    command = [python, "-m", f"tests.benchmarks.{module}", measurement]
    before = children_cpu_seconds()
    output = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    process = {"process_cpu_ms": 1000 * (children_cpu_seconds() - before)}
    return json.loads(output.splitlines()[-1]) | process


@contextmanager
def model_server():
    command = [sys.executable, "-m", "tests.benchmarks.model_server"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def compare(name, model_url):
    """Print a row's figures, and return how many of them miss their target."""
    row, rounds, missed = ROWS[name], [], 0
    for _ in range(ROUNDS):
        ours = theirs = measure(sys.executable, "ours", name, model_url)
        if row.peer is not None:
            python, measurement = peers.python_for(row.peer), row.their_measurement or name
            theirs = measure(python, f"peers.{row.peer}", measurement, model_url)
        rounds.append((ours, theirs))
    for figure in row.figures:
        pairs = [(a[figure.name], b[figure.their_name or figure.name]) for a, b in rounds]
        ratios = sorted(a / b for a, b in pairs)
        our_value, their_value = (rounded(median(side)) for side in zip(*pairs, strict=True))
        target, is_met = figure.verdict(median(ratios))
        missed += not is_met
        cells = [
            figure.title,
            our_value,
            f"{row.peer or 'agentkit'}: {their_value}",
            f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
            f"{target}: {'met' if is_met else 'MISSED'}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return missed


def rounded(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= ROWS.keys():
        sys.exit(f"{__doc__}\nRows: {' '.join(ROWS)}")
    print(
        "| Work | agentkit | Compared with | Ratio, and its range | Target |\n" + "|---" * 5 + "|"
    )
    with model_server() as url:
        sys.exit(min(1, sum(compare(name, url) for name in sys.argv[1:] or ROWS)))
