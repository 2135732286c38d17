"""Run many seeds, or replay or shrink one: `python -m tests.simulator --help`."""

import argparse
import gc
import multiprocessing
import sys
from collections import defaultdict
from pathlib import Path

import agentkit
from tests.simulator.scenario import generate
from tests.simulator.shrinking import shrink
from tests.simulator.simulation import run_seed, simulate


def main():
    parser = argparse.ArgumentParser(prog="nox -s simulate --", description="Simulate faults.")
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=1, help="how many processes run seeds")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print a seed's timeline")
    parser.add_argument("--shrink", type=int, metavar="SEED", help="shrink a seed, and print it")
    parser.add_argument("--kind", default="", help="shrink the violation whose kind has this text")
    parser.add_argument("--seconds", type=float, default=60, help="how long shrinking may take")
    arguments = parser.parse_args()
    if arguments.count < 1 or arguments.processes < 1:
        parser.error("count and --processes must be at least 1.")
    gc.freeze()  # Collections between seeds then skip the imported modules.
    if arguments.replay is not None:
        return show(simulate(generate(arguments.replay)))
    if arguments.shrink is not None:
        outcome = simulate(generate(arguments.shrink))
        kinds = [each.kind for each in outcome.violations if arguments.kind in each.kind]
        if kinds:
            outcome = shrink(outcome.scenario, kinds[0], seconds=arguments.seconds)
        return show(outcome)
    seeds = range(arguments.first, arguments.first + arguments.count)
    if arguments.processes == 1:
        return summarise(map(run_seed, seeds))
    with multiprocessing.Pool(arguments.processes) as pool:
        return summarise(pool.imap(run_seed, seeds, chunksize=20))


def summarise(reports):
    print(f"Simulating {Path(agentkit.__file__).parent}", flush=True)
    seeds_by_kind, count, failed, comparisons, cpu = defaultdict(list), 0, 0, 0, 0.0
    for seed, kinds, compared, seconds in reports:
        count, failed = count + 1, failed + bool(kinds)
        comparisons, cpu = comparisons + compared, cpu + seconds
        for kind in kinds:
            seeds_by_kind[kind].append(seed)
        if count % 1000 == 0:
            print(f"{count} seeds so far, of which {failed} failed", flush=True)
    for kind, seeds in sorted(seeds_by_kind.items()):
        print(f"{len(seeds):6}  {kind}  (seeds {', '.join(map(str, seeds[:6]))})")
    print(f"{failed} of {count} seeds failed, at {cpu / count * 1000:.0f} ms of CPU each.")
    print(f"{comparisons} met faults through which the fault-free output is promised.")
    return 1 if failed else 0


def show(outcome):
    print(outcome.ledger.format_timeline(), outcome.scenario.describe(), sep="\n\n", end="\n\n")
    for violation in outcome.violations:
        print(f"{violation.kind}: {violation.detail}")
    if not outcome.violations:
        print("Every invariant holds.")
    return 1 if outcome.violations else 0


if __name__ == "__main__":
    sys.exit(main())
