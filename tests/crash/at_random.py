"""Kill the story's process at random moments: `python -m tests.crash.at_random [COUNT]`."""

import random
import sys
import tempfile
import time
from pathlib import Path

import anyio

from tests.crash.story import PROCESSES, audit, victim


def trial(delay):
    """How long the process lived, whether it was killed, and the calls that were in doubt."""
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = PROCESSES.Pipe()
        (process := PROCESSES.Process(target=victim, args=(Path(name), None, theirs))).start()
        theirs.close()
        ours.recv()
        began = time.perf_counter()
        process.join(delay)
        process.kill()
        process.join()
        return time.perf_counter() - began, process.exitcode != 0, anyio.run(audit, Path(name))


def main(count=200):
    life = min(trial(None)[0] for _ in range(3))
    dice, kills, doubts = random.Random(0), 0, 0
    while kills < int(count):
        _, killed, in_doubt = trial(dice.uniform(0, life))
        kills, doubts = kills + killed, doubts + len(in_doubt)
    print(f"{kills} kills within {life:.2f} s: {doubts} calls in doubt, none repeated or lost")


if __name__ == "__main__":
    main(*sys.argv[1:])
