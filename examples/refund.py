"""A refund that pauses, exits, is approved by a second process, and pays once.

python examples/refund.py                  the whole story, each step in its own process
python examples/refund.py ask FOLDER       begin the refund, or go on with it
python examples/refund.py approve FOLDER   approve whatever waits
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import anyio

from agentkit import BaseAgent, Context, Runtime, Task, tool


@tool(approval=True)
def pay(order: str, cents: int, ctx: Context[Path]) -> str:
    """Refund an order."""
    with ctx.deps.open("a") as ledger:
        print(order, cents, ctx.idempotency_key, file=ledger)
    return f"paid {cents} cents for {order}"


class Refunds(BaseAgent[str]):
    async def handle(self, task: Task, ctx: Context) -> str:
        return str(await ctx.call_tool("pay", {"order": task.data["order"], "cents": 500}))


async def step(command: str, folder: Path) -> None:
    async with Runtime(store=f"sqlite:///{folder}/agents.db", deps=folder / "ledger") as runtime:
        if command == "approve":
            for item in await runtime.pending():
                await runtime.approve(item.id, by="the duty manager")
                print(f"approved {item.tool}({item.arguments})")
            return
        await runtime.start(refunds := Refunds("refunds", tools=[pay]))
        result = await refunds.run(Task("refund it", data={"order": "A7"}), run_id="refund-A7")
        print(f"{result.status}: {result.pending[0].reason if result.pending else result.unwrap()}")


def story() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for command in ("ask", "approve", "ask", "ask"):
            print(f"{command:8}", end="", flush=True)
            subprocess.run([sys.executable, __file__, command, folder], check=True)
        print(f"payments in the ledger: {len(Path(folder, 'ledger').read_text().splitlines())}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            story()
        case [("ask" | "approve") as command, folder]:
            anyio.run(step, command, Path(folder))
        case _:
            sys.exit(__doc__)
