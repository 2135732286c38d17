"""The operator, who starts the run and drives it to its end as the manual advises."""

import re
from contextlib import suppress
from functools import partial

import trio

from agentkit import AgentkitError, Budget, NotFound, Queue, Runtime, UsageError
from tests.simulator.agents import POLICY, PROMPT
from tests.simulator.failures import answer_about_undoing, is_about_undoing, receipt_for
from tests.simulator.scenario import LEASE
from tests.simulator.watchers import Watchers

RUN_ID = "root"
FINAL = ("completed", "failed", "cancelled")
PATIENCE = 400.0  # Seconds after which a run that has not ended counts as stuck.
AMPLE = 10**9
QUEUE = Queue("orders", concurrency=1)
RIVALS = ("rival-1", "rival-2")


def keyed_budget():
    return Budget(tokens=AMPLE, key="shared")


class Driver:
    """It looks at the store through a runtime that meets no faults, and acts through the others."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.scenario = cluster.scenario
        self.ledger = cluster.ledger
        self.console = Runtime(store=cluster.store)
        self.calls = {}  # The cancel scope of each call in progress, by process and purpose.
        self.call_ended = trio.Event()
        self.cancel_through = None
        self.asked_at = 0.0
        self.results = []  # What callers were given once the run had ended.
        self.local_budget = None
        self.watchers = Watchers(self, RUN_ID)
        self.is_retrying = False
        self.run_id = RUN_ID  # While retrying, it is the id of the new run, or None until then.

    async def drive(self):
        """Return once the run has ended, or the operator's patience has."""
        pause, deadline = 0.1, trio.current_time() + PATIENCE
        last_deadline = deadline + 7 * PATIENCE
        while trio.current_time() < min(max(deadline, self.progress() + PATIENCE), last_deadline):
            self.call_ended = trio.Event()
            status = await self.status()
            if (status in FINAL and self.cancel_through is None) or self.ledger.retry_refusal:
                return
            if self.cancel_through is not None:
                self.cancel_run(self.cancel_through)
            elif status is None:
                if not self.calls:
                    if self.is_retrying:
                        self.call(min(self.root_hosts(), key=self.stands_by), "run", self.retry)
                    else:
                        self.call(self.root_hosts()[0], "run", self.start_run)
            elif not self.calls or self.cluster.injector.fired or self.scenario.get("queue"):
                await self.attend(status)
            with trio.move_on_after(LEASE):
                await self.call_ended.wait()
            await trio.sleep(pause)
            pause = min(pause * 1.1, LEASE)

    def progress(self):
        """When the last question or sleep began. Nested auctions can have a hundred of them."""
        return max([self.asked_at, *self.ledger.sleeps_begun.values()])

    async def attend(self, status):
        items = await self.console.pending()
        for item in items:
            self.asked_at = trio.current_time()
            self.call(self.cluster.injector.operations % 2, item.id, partial(self.answer, item))
        if self.scenario.get("auto_recover"):
            return
        # Timers and signals must wake a run by themselves, so only an answer is acted on here.
        waits = (await self.console.inspect(self.run_id)).waiting_for
        if await self.has_running_reaction():  # The paused run may be waiting for it.
            for number in (0, 1):
                self.call(number, "reactions", self.recover)
        if status in ("running", "blocked") or (
            not items and any(wait.kind == "person" for wait in waits)
        ):
            for number in self.root_hosts():
                self.call(
                    number, "run", self.resume if self.scenario.get("resume") else self.recover
                )

    async def has_running_reaction(self):
        runs = await self.console.runs(status="running", roots_only=True)
        return any(run.run_id.startswith("goal-") for run in runs)

    async def wind_down(self):
        """Give the processes time to finish what is left, and to clean up after themselves."""
        cluster, deadline = self.cluster, trio.current_time() + PATIENCE / 2
        while trio.current_time() < deadline:
            await trio.sleep(0.05)
            if cluster.is_healthy() and cluster.broker.is_quiet() and not self.calls:
                errors_end = max(process.last_error_at for process in cluster.processes)
                if trio.current_time() > errors_end + LEASE:
                    break
            await trio.sleep(LEASE / 2)
        for _ in range(4):
            if not await self.has_leftovers():
                break
            for number in (0, 1):
                self.call(number, "run", self.recover)
            await trio.sleep(2 * LEASE)

    async def has_leftovers(self):
        store = self.cluster.store
        leases = [e for e in await store.list("lease/") if not e.key.startswith("lease/name/")]
        return leases or await store.list("open/") or await store.list("pending/")

    async def status(self):
        if self.is_retrying:
            self.run_id = (await self.console.inspect(RUN_ID)).retried_as
        runs = await self.console.runs(agent=self.scenario.root.name)
        return next((run.status for run in runs if run.run_id == self.run_id), None)

    def root_hosts(self):
        return self.scenario.root.get("hosts", (0,))

    def stands_by(self, number):
        root = self.cluster.processes[number].agents.by_name.get(self.scenario.root.name)
        return root is not None and root.state == "standby"

    def call(self, number, purpose, function):
        """Call `function(process)` inside a process, unless it is down or already doing that."""
        process = self.cluster.processes[number]
        if process.is_up() and (process, purpose) not in self.calls:
            self.calls[process, purpose] = trio.CancelScope()
            process.callers.start_soon(self.make_call, process, purpose, function)

    async def make_call(self, process, purpose, function):
        try:
            with self.calls[process, purpose]:
                if process.is_up():
                    await function(process)
        except AgentkitError as error:
            process.log(f"OPERATOR got {error!r}")
        except Exception as error:
            process.report_crash("a call of the operator", error)
        finally:
            del self.calls[process, purpose]
            self.call_ended.set()

    async def start_run(self, process):
        budgets = [keyed_budget()] if self.scenario.get("keyed_budget") else []
        if self.scenario.get("local_budget"):
            self.local_budget = Budget(tokens=AMPLE)
            budgets.append(self.local_budget)
        process.log("OPERATOR starts the run")
        root = process.agents.by_name[self.scenario.root.name]
        is_submitted = self.scenario.get("queue") or self.scenario.get("watched")
        result = await (partial(self.submit, process) if is_submitted else type(root).run)(
            root,
            PROMPT,
            run_id=RUN_ID,
            user_id="sam",
            session_id="chat" if self.scenario.get("session") else None,
            policy=POLICY,
            budget=budgets or None,
        )
        await self.note(process, result)

    async def submit(self, process, agent, task, **options):
        options["record_events"] = self.scenario.get("watched", False)
        if not self.scenario.get("queue"):
            return await process.runtime.submit(agent, task, **options).result()
        submit, rival = (
            partial(process.runtime.submit, queue=QUEUE),
            process.agents.by_name["rival"],
        )
        await submit(rival, task, run_id=RIVALS[0])
        handle = await submit(agent, task, **options)
        await submit(rival, task, run_id=RIVALS[1])
        return await handle.result()

    def send_signal(self, payload, delay):
        """Send one signal through either process, until one says that it is stored."""
        is_stored = trio.Event()

        async def send(process):
            process.log(f"OPERATOR signals {payload}")
            with suppress(NotFound):
                await process.runtime.signal(RUN_ID, "news", payload, key=payload)
            if not process.dead:
                is_stored.set()

        async def keep_sending():
            await trio.sleep(delay)
            while not is_stored.is_set():
                self.call(self.cluster.injector.operations % 2, payload, send)
                with trio.move_on_after(0.7):
                    await is_stored.wait()

        self.cluster.tasks.start_soon(keep_sending)

    async def retry(self, process):
        process.log("OPERATOR retries")
        try:
            await self.note(process, await process.runtime.retry(RUN_ID))
        except NotFound:
            process.log("OPERATOR finds that the process is closing")
        except UsageError as error:
            if process.is_up():  # A runtime that is closing no longer has the agent.
                self.ledger.retry_refusal = error

    async def resume(self, process):
        process.log("OPERATOR resumes")
        await self.note(process, await process.runtime.resume(self.run_id))

    async def recover(self, process):
        process.log("OPERATOR recovers")
        for result in await process.runtime.recover():
            await self.note(process, result)

    async def note(self, process, result):
        process.log(f"OPERATOR sees {result.status}: {result.error or result.output!r}")
        if result.ok and result.run_id == RUN_ID and not process.dead:
            self.results.append(result)

    async def answer(self, item, process):
        runtime = process.runtime
        if item.kind == "in_doubt" and is_about_undoing(item):
            await answer_about_undoing(item, process)
        elif item.kind == "in_doubt":
            await self.settle_doubt(item, process)
        elif self.cluster.nodes[name := item.arguments["name"]].get("rejected"):
            process.log(f"OPERATOR rejects {name}")
            await runtime.reject(item.id)
        else:
            process.log(f"OPERATOR approves {name}")
            self.ledger.approved.add(name)
            await runtime.approve(item.id)

    async def settle_doubt(self, item, process):
        """Say what the ledger shows, but only once no earlier attempt can still have its effect."""
        name = item.arguments.get("name") or re.match(r"n\d+", item.arguments["agent"])[0]
        node = self.cluster.nodes[name]
        tools = [each.name for each in node.walk() if not each.get("idempotent")]
        if any(each.is_stalled() for each in self.cluster.processes):
            return
        await trio.sleep(0.05)  # A process that has just come out of a stall may start a tool.
        if any(self.ledger.running_tools[tool] for tool in tools):
            return
        if not any(self.ledger.effects[tool] for tool in tools):
            process.log(f"OPERATOR finds that {name} had no effect")
            await process.runtime.approve(item.id)
        elif node.kind == "tool" and not node.get("fails") and not node.get("timeout"):
            process.log(f"OPERATOR resolves {name}")
            await process.runtime.resolve(item.id, receipt_for(name))
        else:
            process.log(f"OPERATOR fails {name}, which had an effect and no output")
            self.ledger.unresolvable_doubts.add(name)
            await process.runtime.reject(item.id)

    def cancel_callers(self):
        for (_, purpose), scope in self.calls.items():
            if purpose == "run":
                scope.cancel()
                self.ledger.caller_cancelled = True

    def cancel_run(self, number):
        """Cancel the run through a process. `drive` tries again until that call has returned."""
        self.cancel_through = number
        self.call(number, "cancel", self.cancel)

    async def cancel(self, process):
        process.log("OPERATOR cancels")
        try:
            cancelled = await process.runtime.cancel(self.run_id or RUN_ID)
        except NotFound:
            cancelled = False
        if not process.dead:
            process.log(f"OPERATOR's cancel returned {cancelled}")
            self.cancel_through = None
            if cancelled and self.ledger.cancelled_at is None:
                self.ledger.cancelled_at = trio.current_time()
