"""An order process: charge, wait up to three days for delivery, and ask for a review a day later.

`python examples/orders.py` takes two orders through four days on a fake clock. To run the process
in real time, use the command line, with AGENTKIT_STORE=sqlite:///orders.db set:

agentkit serve examples/orders.py &
agentkit run examples/orders.py A7 --data '{"cents": 2500}' --run-id order-A7
agentkit runs signal order-A7 delivered '{"signed_by": "Ana"}'
"""

import tempfile
from dataclasses import dataclass
from datetime import timedelta

import anyio

from agentkit import Context, FunctionAgent, Queue, Runtime, SignalTimeout, Task, tool
from agentkit.testing import FakeClock

ORDERS = Queue("orders", concurrency=5)


@dataclass
class Delivery:
    """The body of the carrier's webhook."""

    signed_by: str


@tool
def charge(order: str, cents: int) -> str:
    """Charge the customer, and return the payment's id."""
    print(f"  charged {cents} cents for {order}")
    return f"payment-{order}"


@tool
def refund(payment: str) -> None:
    """Give a payment back."""
    print(f"  refunded {payment}")


@tool
def ask_for_review(order: str, name: str) -> None:
    """Send the customer an email."""
    print(f"  asked {name} to review {order}")


@FunctionAgent
async def fulfil(task: Task, ctx: Context) -> str:
    order = task.prompt
    payment = await charge.call(ctx, order=order, cents=task.data["cents"])
    try:
        delivery = await ctx.wait_for_signal(
            "delivered", timeout=timedelta(days=3), output_type=Delivery
        )
    except SignalTimeout:
        await refund.call(ctx, payment=payment)
        return "lost"
    await ctx.sleep(timedelta(days=1))
    await ask_for_review.call(ctx, order=order, name=delivery.signed_by)
    return "delivered"


async def show_orders(runtime: Runtime) -> None:
    for run in reversed(await runtime.runs(agent="fulfil")):
        if run.waiting_for:
            print(f"  {run.run_id} waits for a {run.waiting_for[0].kind}")
        else:
            print(f"  {run.run_id} was {(await runtime.wait(run.run_id)).unwrap()}")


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, FakeClock() as clock:
        anyio.run(story, f"sqlite:///{folder}/orders.db", clock)
