"""A shop whose runs are in every state that release 0.2 added.

`python -m tests.crash.shop2` writes `shop2.db`, `shop2.rdb` and `shop2.sql.gz`. Once 0.2 has been
released, those files are never written again, and this module uses only what 0.2 offered.
"""

import gzip
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
import redis

from agentkit import (
    Capability,
    Context,
    File,
    FunctionAgent,
    NotExecuted,
    Queue,
    Retry,
    Runtime,
    Task,
    ToolCall,
    ToolError,
    tool,
)
from agentkit.testing import FakeClock, FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent
from tests.postgres_server import PostgresServer, find_program
from tests.redis_server import RedisServer

HERE = Path(__file__).parent
WRITTEN_AT = datetime(2031, 1, 10, 12, tzinfo=UTC)
DAY = timedelta(days=1)
OWNER = {"tenant_id": "acme", "user_id": "ana"}
BILL = File.from_bytes(bytes(range(256)), "application/pdf", name="bill.pdf")


class Shop:
    """Each prompt of `orders` and `saga` names a state. `did` lists this shop's effects."""

    def __init__(self, *, is_filling=False, has_bug=False, carrier_error=ToolError):
        self.did, self.wiring = [], anyio.Event()

        async def refund(arguments, output, ctx):
            self.did.append(f"refund {arguments['order']}")

        async def find_wire(arguments, ctx):
            raise NotExecuted

        @tool(once=True, undo=refund)
        async def charge(order: str) -> str:
            self.did.append(f"charge {order}")
            return "charged"

        @tool(retry=Retry(delay=3600, on=ConnectionError))
        async def ship(order: str) -> str:
            if is_filling:
                raise carrier_error("The carrier is closed.")
            self.did.append(f"ship {order}")
            return "shipped"

        @tool(reconcile=find_wire, reconcile_after=3600)
        async def wire() -> str:
            self.did.append("wire")
            self.wiring.set()
            return await anyio.sleep_forever() if is_filling else "wired"

        @tool(external=True)
        def pick_date() -> str: ...

        async def fulfil(task: Task, ctx: Context) -> list:
            order, seen = task.prompt, [ctx.patched("first")]
            if has_bug:
                raise KeyError("sku")
            await charge.call(ctx, order=order)
            if order == "timer":
                await ctx.sleep(DAY)
            elif order == "external":
                seen.append(await pick_date.call(ctx))
            elif order == "reconciling":
                seen.append(await wire.call(ctx))
            elif order not in ("queued", "scheduled", "retrying", "failed"):
                seen.append(await ctx.wait_for_signal("go", timeout=30 * DAY))
            if order == "signal":
                seen.append(await ctx.wait_for_signal("note"))
            seen += [file.data == BILL.data for file in task.files]
            await charge.call(ctx, order=order)  # `once` makes this do nothing.
            await ship.call(ctx, order=order)
            return seen

        def triage(request):
            self.did.append("triage")
            return ToolCall("1", "transfer_to_billing")

        def billing(request):
            last = request.messages[-1]
            if last.text == "handoff":
                return ToolCall("2", "pick_date")
            return f"billing heard {last.text}"

        tools = [charge, ship, wire, pick_date]
        self.orders = FunctionAgent(fulfil, name="orders", tools=tools, version="1")
        self.saga = FunctionAgent(fulfil, name="saga", tools=tools, undo_on_failure=True)
        target = LoopAgent("billing", model=FunctionModel(billing), tools=[pick_date])
        self.chat = LoopAgent("chat", model=FunctionModel(triage), handoffs=[target])
        self.stock = BDIAgent("stock", beliefs={"ferns": 0})

        @self.stock.plan("belief")
        async def wait_for_ferns(it):
            await it.wait_until(lambda beliefs: beliefs["ferns"] > 0, durable=True)
            return it.beliefs["ferns"]

        # The orchestrator routes to an auction, whose winner waits in a child run.
        pool = Coordinator("pool", capabilities=[Capability("deliver", examples=["auction"])])
        van = Worker(FunctionAgent(fulfil, name="van", tools=tools), net="pool")
        self.desk = Orchestrator("desk", agents=[pool], embedder="lexical")
        self.agents = [self.orders, self.saga, self.chat, self.stock, pool, van, self.desk]

    @asynccontextmanager
    async def open(self, store, **options):
        async with Runtime(store=store, **options) as runtime:
            await runtime.start(*self.agents)
            yield runtime


async def fill(store):
    async def run(agent, name, task=None, **options):
        handle = runtime.submit(agent, task or name, run_id=name, **options, **OWNER)
        return await handle.result()

    async with (shop := Shop(is_filling=True)).open(store) as runtime:
        for name in ("timer", "signal", "external", "blocked", "retried", "failed"):
            await run(shop.orders, name)
        await runtime.signal("signal", "note", "buffered", key="note-1")
        await runtime.signal("retried", "go", "early")
        await runtime.wait("retried")
        await run(shop.orders, "events", record_events=True)
        await run(shop.orders, "file", Task("file", files=[BILL]))
        await run(shop.saga, "undoing")
        await run(shop.chat, "handoff", session_id="s")
        await run(shop.stock, "belief")
        await run(shop.desk, "auction")
        await runtime.schedule("nightly", shop.orders, "scheduled", cron="0 3 * * *", **OWNER)
        runtime.submit(shop.orders, "reconciling", run_id="reconciling", **OWNER)
        await shop.wiring.wait()
    async with (shop := Shop(is_filling=True, carrier_error=ConnectionError)).open(
        store
    ) as runtime:
        await run(shop.orders, "retrying")
        await runtime.resume("reconciling")
        await runtime.retry("retried")
    async with Shop(has_bug=True).open(store) as runtime:
        await runtime.resume("blocked")
    async with Runtime(store=store) as runtime:  # No agent is started, so neither run goes on.
        await runtime.cancel("undoing")
        queue = Queue("orders", concurrency=1, per="tenant_id")
        await runtime.submit(Shop().orders, "queued", run_id="queued", queue=queue, **OWNER)


def write(store):
    with FakeClock(WRITTEN_AT):
        anyio.run(fill, store)


def main(folder):
    write(f"sqlite:///{folder}/agents.db")
    (HERE / "shop2.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(folder / "agents.db")) as database:
        database.execute("VACUUM INTO ?", [str(HERE / "shop2.db")])
    with RedisServer(folder) as server, redis.from_url(server.url) as client:
        write(server.url)
        client.save()
    shutil.copy(folder / "dump.rdb", HERE / "shop2.rdb")
    with PostgresServer() as server:
        write(server.url)
        command = [find_program("pg_dump", "postgresql"), "--no-owner", server.url]
        (HERE / "shop2.sql.gz").write_bytes(gzip.compress(subprocess.check_output(command)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
