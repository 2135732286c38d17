"""Make time, scheduling and ids depend on a seed and on nothing else."""

import gc
import logging
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from random import Random
from weakref import WeakValueDictionary

import anyio.to_thread
import pytest
import trio

EPOCH = 1_800_000_000.0
MAX_SECONDS = 4000.0
MAX_READINGS = 2_000_000

# The tasks of a stuck simulation cannot unwind. Collecting them would only print errors.
abandoned = []


class Stuck(BaseException):
    """The simulation can never end, because of a deadlock or a busy loop."""


class VirtualClock(trio.abc.Clock):
    """Jumps to the next deadline when every task waits.

    Unlike trio's MockClock, it also breaks out of an event loop that will never finish.
    """

    def __init__(self):
        self.now = 0.0
        self.readings = 0
        self.endless_waits = 0

    def start_clock(self):
        pass

    def current_time(self):
        self.readings += 1
        if self.readings > MAX_READINGS:
            raise Stuck
        return self.now

    def deadline_to_sleep_time(self, deadline):
        if deadline <= MAX_SECONDS:
            self.now = max(self.now, deadline)
            return 0
        # trio's own shutdown waits for a wake-up that has no deadline, and that comes at once.
        self.endless_waits += 1
        if self.endless_waits > 100:
            raise Stuck
        return 0


def run_deterministically(main, seed):
    """Run `main` on a virtual clock, and return False if it got stuck."""
    clock = VirtualClock()
    with seeded(seed, clock):
        try:
            trio.run(main, clock=clock)
        except (trio.TrioInternalError, Stuck) as error:
            if clock.readings <= MAX_READINGS and not isinstance(error.__cause__, Stuck):
                raise
            abandoned.append(error)
            return False
    return True


@contextmanager
def seeded(seed, clock):
    entropy = Random(seed)
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("time.time", lambda: EPOCH + clock.now)
        patch.setattr("time.monotonic", lambda: clock.now)
        patch.setattr("os.urandom", entropy.randbytes)
        patch.setattr("random._urandom", entropy.randbytes)  # The source of `secrets`.
        patch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
        patch.setattr(anyio.to_thread, "run_sync", run_without_thread)
        for generator in [trio._core._run._r, *library_globals(Random)]:
            generator.seed(seed)
            stack.callback(generator.seed)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if gc.isenabled():  # A collection would empty weak references at an arbitrary moment.
            gc.disable()
            stack.callback(gc.enable)
        forget_process_state()
        stack.callback(forget_process_state)
        yield


async def run_without_thread(function, *args, **options):
    await trio.lowlevel.checkpoint()
    return function(*args)


def forget_process_state():
    """Drop what the library keeps for a whole process, since a new process would not have it."""
    for registry in library_globals(WeakValueDictionary):
        registry.clear()


def library_globals(kind):
    """The library's module-level objects of a type, also those held by a bound method."""
    return scan_modules(kind, len(sys.modules))


@cache
def scan_modules(kind, module_count):
    """`module_count` makes the cache miss after an import."""
    found = []
    for name, module in list(sys.modules.items()):
        if name.startswith("agentkit"):
            for value in vars(module).values():
                owner = getattr(getattr(value, "func", value), "__self__", value)
                if isinstance(owner, kind):
                    found.append(owner)
    return found
