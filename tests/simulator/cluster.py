"""Two simulated processes, each with a runtime, which are restarted whenever they end."""

import trio

from agentkit import BusError, Runtime, StoreError
from tests.simulator.agents import Agents
from tests.simulator.broker import Broker
from tests.simulator.connections import BusConnection, StoreConnection
from tests.simulator.determinism import forget_process_state
from tests.simulator.driver import Driver
from tests.simulator.faults import Injector
from tests.simulator.scenario import LEASE

RESTART_SECONDS = 0.1


class Cluster:
    """All the parts of one simulation."""

    def __init__(self, scenario, store, ledger, tasks, expected_operations):
        self.scenario = scenario
        self.nodes = {node.name: node for node in scenario.root.walk()}
        self.store = store
        self.ledger = ledger
        self.tasks = tasks
        self.broker = Broker(tasks)
        self.injector = Injector(self, scenario.faults, expected_operations)
        self.driver = Driver(self)
        self.lease_holders = {}
        self.restarted = set()
        self.changes = {}  # How the code of each process differs from the original.
        self.stopping = False
        self.processes = [Process(self, number) for number in (0, 1)]

    async def start(self):
        for number, process in enumerate(self.processes):
            self.tasks.start_soon(self.supervise, number)
            await process.started.wait()

    async def supervise(self, number):
        while not self.stopping:
            process = self.processes[number]
            self.tasks.start_soon(process.live)
            await process.ended.wait()
            if not self.stopping:
                self.restarted.add(number)
                await trio.sleep(process.downtime + RESTART_SECONDS)
                self.processes[number] = Process(self, number)

    async def stop(self):
        self.stopping = True
        for process in self.processes:
            process.close()
            await process.ended.wait()

    async def deploy(self, number, change, seconds):
        """Restart a process with changed code, and roll it back after some time."""
        self.changes[number] = change
        self.processes[number].close()
        await trio.sleep(seconds)
        self.changes.pop(number, None)
        if self.processes[number].change is not None:
            self.processes[number].close()

    def is_healthy(self):
        return not self.changes and all(
            process.is_up() and not process.is_stalled() for process in self.processes
        )


class Process:
    """One life of a process, with agent objects of its own.

    A killed process still has to unwind inside this interpreter. It does so in isolation: its
    connections refuse every operation, and its agents can write nothing to the ledger.
    """

    def __init__(self, cluster, number):
        self.cluster = cluster
        self.number = number
        self.change = cluster.changes.get(number)
        self.dead = False
        self.killed = False
        self.downtime = 0.0
        self.stalled_until = -1.0
        self.seconds_cut_off = 0.0
        self.last_error_at = float("-inf")
        self.closed_at = None
        self.started = trio.Event()
        self.closing = trio.Event()
        self.ended = trio.Event()
        self.scope = trio.CancelScope()
        self.callers = None
        self.agents = Agents(self)
        self.runtime = Runtime(
            store=StoreConnection(self),
            bus=BusConnection(self),
            lease=LEASE,
            deps=self.agents,
            auto_recover=cluster.scenario.get("auto_recover", False),
        )

    async def live(self):
        self.log("starts")
        try:
            with self.scope:
                async with trio.open_nursery() as self.callers:
                    await self.serve()
                    # The callers get a moment to hear of the close before the process exits.
                    self.callers.cancel_scope.deadline = trio.current_time() + LEASE
                    self.dead = True
        except* (StoreError, BusError):
            self.log("could not use its servers")
        except* Exception as errors:
            self.report_crash("the runtime", errors)
        finally:
            self.log("exits")
            self.dead = True
            self.started.set()
            self.ended.set()

    async def serve(self):
        async with self.runtime:
            try:
                await self.runtime.start(*self.agents.build())
                self.started.set()
                await self.closing.wait()
            finally:
                self.closed_at = trio.current_time()

    def kill(self, downtime):
        if not self.dead:
            self.dead = self.killed = True
            self.downtime = downtime
            self.scope.cancel()
            self.ended.set()
            forget_process_state()

    def close(self, downtime=0.0):
        self.downtime = downtime
        self.closing.set()

    def is_up(self):
        return self.started.is_set() and not self.closing.is_set() and not self.dead

    def is_stalled(self):
        return trio.current_time() < self.stalled_until

    def could_clean_up(self):
        """Whether it closed in good order, and with time to repeat what had failed before."""
        if self.killed or self.closed_at is None:
            return False
        return self.last_error_at < self.closed_at - LEASE

    def log(self, text):
        if not self.dead:
            self.cluster.ledger.log(f"p{self.number}", text)

    def report_crash(self, where, error):
        if not self.dead:
            self.log(f"CRASH in {where}: {error!r}")
            self.cluster.ledger.crashes.append(f"{where} raised {error!r}")
