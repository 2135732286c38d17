"""An order process: charge, wait up to three days for delivery, and ask for a review a day later.

The charge goes to a mock payment service on loopback. If its reply is lost, the service is asked
what happened, and if the order fails, it is refunded.

`python examples/orders.py` takes two orders through four days on a fake clock. To run the process
in real time, use the command line, with AGENTKIT_STORE=sqlite:///orders.db set:

python examples/orders.py --payments &
agentkit serve examples/orders.py &
agentkit run examples/orders.py A7 --data '{"cents": 2500}' --run-id order-A7
agentkit runs signal order-A7 delivered '{"signed_by": "Ana"}'
"""

import json
import sys
import tempfile
import threading
from dataclasses import dataclass
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import ClassVar

import anyio
import httpx

from agentkit import (
    Context,
    FunctionAgent,
    NotExecuted,
    OutcomeUnknown,
    Queue,
    Retry,
    Runtime,
    Task,
    tool,
)
from agentkit.testing import FakeClock

PAYMENTS_PORT = 8701
payments = httpx.Client(base_url=f"http://127.0.0.1:{PAYMENTS_PORT}", trust_env=False)
ORDERS = Queue("orders", concurrency=5)


@dataclass
class Delivery:
    """The body of the carrier's webhook."""

    signed_by: str


def find_charge(arguments: dict, ctx: Context) -> str:
    """Ask the service whether it has a payment with this call's key."""
    reply = payments.get(f"/{ctx.idempotency_key}")
    if reply.status_code == 404:
        raise NotExecuted
    print(f"  the reply for {arguments['order']} was lost, but the service has the payment")
    return reply.raise_for_status().text


def refund(arguments: dict, payment: str, ctx: Context) -> None:
    payments.delete(f"/{payment}").raise_for_status()


@tool(retry=Retry(attempts=5, on=httpx.ConnectError), reconcile=find_charge, undo=refund)
def charge(ctx: Context, order: str, cents: int) -> str:
    """Charge the customer, and return the payment's id."""
    try:
        reply = payments.post(f"/{ctx.idempotency_key}", json={"order": order, "cents": cents})
    except (httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError) as error:
        raise OutcomeUnknown("The payment service did not answer.") from error
    return reply.raise_for_status().text


@tool
def ask_for_review(order: str, name: str) -> None:
    """Send the customer an email."""
    print(f"  asked {name} to review {order}")


async def process_order(task: Task, ctx: Context) -> str:
    order = task.prompt
    await charge.call(ctx, order=order, cents=task.data["cents"])
    # If the parcel is lost, this raises SignalTimeout. The order then fails, and is refunded.
    delivery = await ctx.wait_for_signal(
        "delivered", timeout=timedelta(days=3), output_type=Delivery
    )
    await ctx.sleep(timedelta(days=1))
    await ask_for_review.call(ctx, order=order, name=delivery.signed_by)
    return "delivered"


fulfil = FunctionAgent(process_order, name="fulfil", tools=[charge], undo_on_failure=True)


class PaymentService(BaseHTTPRequestHandler):
    """A mock, in which a payment's id is its path. It drops the reply to every second charge."""

    charges: ClassVar[dict[str, dict]] = {}

    def do_POST(self) -> None:
        payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.charges[self.path] = payment
        print(f"  charged {payment['cents']} cents for {payment['order']}")
        if len(self.charges) % 2:
            self.do_GET()

    def do_GET(self) -> None:
        self.send_response(200 if self.path in self.charges else 404)
        self.end_headers()
        self.wfile.write(self.path[1:].encode())

    def do_DELETE(self) -> None:
        print(f"  refunded {self.charges[self.path]['order']}")
        self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        """Do not log requests."""


async def show_orders(runtime: Runtime) -> None:
    for run in reversed(await runtime.runs(agent="fulfil")):
        if run.waiting_for:
            print(f"  {run.run_id} waits for a {run.waiting_for[0].kind}")
        else:
            result = await runtime.wait(run.run_id)
            print(f"  {run.run_id} {result.status}: {result.output or result.error}")


async def story(store: str, clock: FakeClock) -> None:
    """Each block opens a new runtime, as a process does after a restart."""
    print("Day 0: two orders are placed.")
    async with Runtime(store=store) as runtime:
        await runtime.start(fulfil)
        for order, cents in ("A7", 2500), ("B2", 900):
            task = Task(order, data={"cents": cents})
            await runtime.submit(fulfil, task, run_id=f"order-{order}", queue=ORDERS).result()
        await show_orders(runtime)
    await clock.advance(timedelta(days=1))

    print("Day 1: the carrier's webhook reports A7 twice, while no worker is running.")
    async with Runtime(store=store) as runtime:
        for _ in range(2):
            await runtime.signal("order-A7", "delivered", {"signed_by": "Ana"}, key="event-1")

    print("Day 1: a worker starts.")
    async with Runtime(store=store) as runtime:
        await runtime.start(fulfil)
        await runtime.idle()
        await show_orders(runtime)

        print("Days 2 to 4: nothing is heard of B2.")
        await clock.advance(timedelta(days=3))
        await show_orders(runtime)


def main() -> None:
    if "--payments" in sys.argv:
        HTTPServer(("127.0.0.1", PAYMENTS_PORT), PaymentService).serve_forever()
    service = HTTPServer(("127.0.0.1", 0), PaymentService)
    payments.base_url = httpx.URL(f"http://127.0.0.1:{service.server_port}")
    threading.Thread(target=service.serve_forever, daemon=True).start()
    with service, tempfile.TemporaryDirectory() as folder, FakeClock() as clock:
        anyio.run(story, f"sqlite:///{folder}/orders.db", clock)


if __name__ == "__main__":
    main()
