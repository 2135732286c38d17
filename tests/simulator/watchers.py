"""Two clients that read the run's recorded events. One never leaves, and one keeps reconnecting."""

import itertools
from contextlib import suppress

import trio

from agentkit import NotFound, StoreError


class Watchers:
    def __init__(self, driver, run_id):
        self.driver = driver
        self.run_id = run_id
        self.steady = []  # The events that each of them has got.
        self.roaming = []

    async def watch_steadily(self):
        """Read through the console, which meets no faults."""
        while not has_result(self.steady):
            await self.read(self.driver.console, self.steady, None)
            await trio.sleep(0.05)

    async def roam(self):
        """Read a few events through one process after the other, and with their faults."""
        for visit in itertools.count():
            process = self.driver.cluster.processes[visit % 2]
            if has_result(self.roaming) or self.driver.cluster.stopping:
                return
            if process.is_up():
                with trio.move_on_after(0.1), suppress(StoreError):
                    await self.read(process.runtime, self.roaming, 1 + visit % 3)
            await trio.sleep(0.02 * 1.3 ** min(visit, 20))

    async def finish(self):
        """Give both the time to read what is left."""
        await trio.sleep(0.2)
        for seconds in (3, 120):  # A watcher can take this long to find a commit that was slow.
            if not has_result(self.steady):
                await trio.sleep(seconds)
        with trio.move_on_after(0.2):
            await self.read(self.driver.console, self.roaming, None)

    async def read(self, runtime, seen, most):
        with suppress(NotFound):  # The run has not been stored yet.
            async with runtime.watch(self.run_id, after=seen[-1].id if seen else 0) as events:
                count = 0
                async for event in events:
                    seen.append(event)
                    if (count := count + 1) == most:
                        return


def has_result(events):
    return bool(events) and events[-1].type == "result"


def replies_in(events):
    """Return the text of each reply that a client shows. One with only reasoning has none."""
    replies = {}
    for event in events:
        if event.type in ("text", "reasoning"):
            text = event.text if event.type == "text" else ""
            replies[event.message_id] = replies.get(event.message_id, "") + text
        elif event.type == "text_reset":
            replies.pop(event.message_id, None)
    return [*replies.values()]
