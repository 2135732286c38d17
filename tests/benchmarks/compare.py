"""Run ours and each peer in turn, on the same work, and print the ratios.

Usage: python -m tests.benchmarks.compare PEERS_FOLDER [ROW ...]

PEERS_FOLDER holds the peers' scripts, their pinned versions and the shared workloads.
"""

import functools
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
ROUNDS = 7
PACKAGES = {
    "agno": ["agno", "pydantic"],
    "openai_agents": ["openai-agents", "openai", "pydantic"],
    "autogen": ["autogen-core", "pydantic"],
    "agentspeak": ["agentspeak"],
    "langgraph": [
        "langgraph",
        "langchain",
        "langchain-core",
        "langgraph-checkpoint",
        "langgraph-prebuilt",
        "langgraph-checkpoint-sqlite",
        "pydantic",
    ],
    "semantic_router": ["semantic-router==1.1.1"],
}

# Row: our scenario, the peer, its scenario, and for each figure its name, the field of our result,
# the field of the peer's, and the target for their ratio. With no peer, both fields are ours.
ROWS = {
    "loop": (
        "loop",
        "agno",
        "loop",
        [("Tool loop, CPU µs", "cpu_us_per_run", "cpu_us_per_run", "<=0.25")],
    ),
    "traced": (
        "traced",
        "agno",
        "loop",
        [("Tool loop with the OTel SDK recording", "cpu_us_per_run", "cpu_us_per_run", "<=0.6")],
    ),
    "steps": (
        "steps",
        None,
        None,
        [
            (
                "CPU µs per step, 200 steps against 10",
                "cpu_us_per_step_200",
                "cpu_us_per_step_10",
                "<=1.3",
            )
        ],
    ),
    "concurrent": (
        "concurrent",
        "agno",
        "concurrent",
        [
            ("1,000 concurrent runs, CPU s", "cpu_s", "cpu_s", "<=0.25"),
            ("1,000 concurrent runs, added MiB", "added_mib", "added_mib", "<=1"),
        ],
    ),
    "http": (
        "http",
        "openai_agents",
        "peer_http.py",
        [("1,000 concurrent runs over HTTP, CPU s", "cpu_s", "cpu_s", "<=0.35")],
    ),
    "cold": (
        "cold",
        "agno",
        "cold",
        [("Import and build, CPU ms", "import_build_cpu_ms", "import_build_cpu_ms", "<=0.6")],
    ),
    "pingpong": (
        "pingpong",
        "autogen",
        "pingpong",
        [("Bus round trips a second", "round_trips_per_s", "round_trips_per_s", ">=5")],
    ),
    "fanout": (
        "fanout",
        "autogen",
        "fanout",
        [("Fan-out to 100, deliveries a second", "deliveries_per_s", "deliveries_per_s", ">=8")],
    ),
    "goals": (
        "goals",
        "agentspeak",
        "goals",
        [
            (
                f"BDI goals a second, {how}{beside}",
                f"{ours}_{n}",
                f"goals_per_s_{n}_plans.tree",
                target,
            )
            for n, beside in ((10, ""), (1000, ", with 1,000 unrelated plans and reactions"))
            for ours, how, target in (
                ("tree", "with a run for each tree", ">=1.1"),
                ("one_run", "with 300 trees in one run", ">=2"),
            )
        ],
    ),
    "durable": (
        "durable",
        "langgraph",
        "durable_delta_exit",
        [
            ("Journaled run on SQLite, CPU µs", "cpu_us", "cpu_us", "<=0.4"),
            ("Bytes after 200 turns", "db_bytes_200", "db_bytes_200", "<=0.5"),
        ],
    ),
    "routing": (
        "routing",
        "semantic_router",
        "peer_routing.py",
        [("Routing among 150 agents, CPU µs", "cpu_us", "cpu_us", "<=0.25")],
    ),
    "auction": ("auction", None, None, []),
}


@functools.cache
def peer_python(peers, name):
    pins = dict(
        re.findall(r"^([\w-]+)(?:\[\w+\])?(==\S+)", (peers / "requirements.txt").read_text(), re.M)
    )
    python = ROOT / ".nox" / "peers" / name / "bin" / "python"
    if not python.exists():
        subprocess.run(
            ["uv", "venv", "-q", "--python", sys.executable, python.parents[1]], check=True
        )
    wanted = [package + pins.get(package, "") for package in PACKAGES[name]]
    subprocess.run(
        ["uv", "pip", "install", "-q", "--compile-bytecode", "--python", python, *wanted],
        check=True,
    )
    return python


def measure(peers, *command, **env):
    env = os.environ | env | {"PYTHONPATH": os.pathsep.join([str(peers), str(ROOT)])}
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        env.pop(name, None)
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    result = json.loads(done.stdout.splitlines()[-1])
    if "peak_rss_mib" in result:
        result["added_mib"] = result["peak_rss_mib"] - result["idle_rss_mib"]
    return result


@contextmanager
def model_server(peers):
    command = [sys.executable, "-B", HERE / "model_server.py"]
    with subprocess.Popen(
        command, env={"PYTHONPATH": str(peers)}, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def field(result, path):
    return functools.reduce(dict.get, path.split("."), result)


def compare(peers, row, url):
    """Print a row's figures, and return how many of them miss their target."""
    ours, peer, theirs, figures = ROWS[row]
    pairs, missed = [], 0
    for _ in range(ROUNDS):
        mine = other = measure(peers, sys.executable, HERE / "ours.py", ours, MODEL_URL=url)
        if peer is not None:
            script = (
                [HERE / theirs] if theirs.endswith(".py") else [peers / f"{peer}_bench.py", theirs]
            )
            other = measure(peers, peer_python(peers, peer), *script, MODEL_URL=url)
        pairs.append((mine, other))
    for title, our_field, their_field, target in figures:
        values = [(field(mine, our_field), field(other, their_field)) for mine, other in pairs]
        ratio, limit = median(a / b for a, b in values), float(target[2:])
        met = ratio <= limit if target.startswith("<=") else ratio >= limit
        missed += not met
        a, b = (
            f"{median(side):,.2f}".rstrip("0").rstrip(".") for side in zip(*values, strict=True)
        )
        verdict = f"{target} {'met' if met else 'MISSED'}"
        print(f"| {title} | {a} | {peer or 'ours'} {b} | {ratio:.2f} | {verdict} |", flush=True)
    if not figures:
        for title in mine["rates"]:
            rate = median(each["rates"][title] for each, _ in pairs)
            print(f"| {title} | {rate:,} | | | |", flush=True)
    return missed


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= ROWS.keys():
        sys.exit(f"{__doc__}\nRows: {' '.join(ROWS)}")
    folder = Path(sys.argv[1]).resolve()
    print("| Work | Ours | Against | Ratio | Target |\n|---|---|---|---|---|")
    with model_server(folder) as url:
        sys.exit(min(1, sum(compare(folder, row, url) for row in sys.argv[2:] or ROWS)))
