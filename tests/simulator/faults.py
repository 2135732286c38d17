"""Inject a scenario's faults at the store and bus operations that they are placed at."""

from functools import partial

import trio

from tests.simulator.scenario import describe_options

# An idle process does these all the time. If each counted, few faults would meet anything else.
POLLS = (
    "list due/",
    "list queued/",
    "list ended/",
    "list unattended/",
    "list runs-by/",
    "list canc",
    "list blocked/",
    "list changed/",
)
POLLS_PER_OPERATION = 13


class Injector:
    """Counts the operations of both processes. Each kind of fault is a method of this class."""

    def __init__(self, cluster, faults, expected_operations):
        self.cluster = cluster
        self.armed = False
        self.operations = 0
        self.polls = 0
        self.fired = []
        self.planned = {}
        for fault in faults:
            position = int(fault.at * expected_operations)
            while position in self.planned:
                position += 1
            self.planned[position] = fault

    def next_operation(self, connection, description):
        """Return a function to call both before and after the operation lands."""
        if description.startswith(POLLS):
            self.polls += 1
            if self.polls % POLLS_PER_OPERATION:
                return no_fault
        connection.process.log(description)
        if not self.armed:
            return no_fault
        fault = self.planned.get(self.operations)
        self.operations += 1
        return no_fault if fault is None else partial(self.strike, fault, connection)

    async def strike(self, fault, connection, *, landed):
        if landed != (fault.kind == "lost_reply" or fault.get("after", False)):
            return
        process = connection.process
        if fault.get("other_process"):
            process = self.cluster.processes[1 - process.number]
        self.fired.append(fault)
        process.log(f"FAULT {fault.kind} {describe_options(fault.options)}")
        getattr(self, fault.kind)(process, connection, fault.get("seconds", 0))
        await connection.wait_out_stall()

    def error(self, process, connection, seconds):
        """The operation fails, and so do all others on its connection for some time."""
        until = trio.current_time() + seconds
        process.last_error_at = max(process.last_error_at, until)
        process.seconds_cut_off += seconds
        if seconds:
            connection.down_until = max(connection.down_until, until)
        raise connection.error("The server is away.")

    def lost_reply(self, process, connection, seconds):
        process.last_error_at = max(process.last_error_at, trio.current_time())
        raise connection.error("The reply was lost.")

    def stall(self, process, connection, seconds):
        """Both connections of the process hang. The tools that it has started go on."""
        process.seconds_cut_off += seconds
        process.stalled_until = max(process.stalled_until, trio.current_time() + seconds)

    def kill(self, process, connection, seconds):
        process.kill(downtime=seconds)

    def close(self, process, connection, seconds):
        process.close(downtime=seconds)

    def deploy(self, process, connection, seconds):
        change = "bug" if self.fired[-1].get("has_bug") else "added call"
        self.cluster.tasks.start_soon(self.cluster.deploy, process.number, change, seconds)

    def cancel_caller(self, process, connection, seconds):
        self.cluster.driver.cancel_callers()

    def cancel_run(self, process, connection, seconds):
        self.cluster.driver.cancel_run(process.number)


async def no_fault(*, landed):
    pass
