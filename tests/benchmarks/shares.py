"""Where a row's CPU goes: `python -m tests.benchmarks.shares ROW`.

It samples the innermost Python frame of each part, which slows short calls less than cProfile.
"""

import asyncio
import gc
import re
import signal
import sys
import time
from collections import Counter

from tests.benchmarks import ours

PART = re.compile(r"/(agentkit/_\w+|agentkit_\w+|opentelemetry|anyio|asyncio|benchmarks)/")
SECONDS = 10


def main(name):
    scenario = getattr(ours, name)
    seconds, clock = Counter(), [0.0]

    def charge(part):
        now = time.process_time()
        seconds[part] += now - clock[0]
        clock[0] = now

    def sample(_, frame):
        if not collecting:
            while frame.f_back and not PART.search(frame.f_code.co_filename):
                frame = frame.f_back
            found = PART.search(frame.f_code.co_filename)
            charge(found[1] if found else "other")

    def collection(phase, _):
        nonlocal collecting, since
        collecting = phase == "start"
        if collecting:
            since = time.process_time()
        else:
            seconds["cycle collector"] += (spent := time.process_time() - since)
            clock[0] += spent

    collecting, since = False, 0.0
    asyncio.run(scenario())  # the imports
    if name == "traced":  # its provider stays set
        scenario = ours.loop
    signal.signal(signal.SIGPROF, sample)
    gc.callbacks.append(collection)
    clock[0] = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    while seconds.total() < SECONDS:
        asyncio.run(scenario())
    signal.setitimer(signal.ITIMER_PROF, 0)
    gc.callbacks.remove(collection)
    for part, spent in seconds.most_common():
        print(f"{spent / seconds.total():4.0%} {part}")


if __name__ == "__main__":
    main(*sys.argv[1:])
