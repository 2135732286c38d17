"""Two workers race to claim root-finding tasks, and bisect a step at a time."""

import anyio

from agentkit import Runtime, Task
from agentkit_contractnet import Coordinator, Worker

POLYNOMIALS = {  # coefficients from the highest power down, and an interval that holds a root
    "cubic": {"coefficients": [1, 0, -1, -2], "between": [1, 2]},
    "quadratic": {"coefficients": [1, 0, -2], "between": [0, 2]},
}


def bisect(task: Task, state: dict) -> dict | None:
    def at(x: float) -> float:
        return sum(c * x**power for power, c in enumerate(reversed(task.data["coefficients"])))

    low, high = state.get("between", task.data["between"])
    middle = (low + high) / 2
    state["between"] = (low, middle) if at(low) * at(middle) <= 0 else (middle, high)
    state["steps"] = state.get("steps", 0) + 1
    return {"root": round(middle, 6), "steps": state["steps"]} if high - low < 1e-8 else None


def workers() -> list[Worker]:
    return [
        Worker(step=bisect, name=name, net="roots", concurrency=2) for name in ("alpha", "beta")
    ]


async def main() -> None:
    coordinator = Coordinator(
        "roots",
        tasks=POLYNOMIALS,
        allocation="no-repeat",
        on_task_assigned=lambda task_id, worker: print(f"{task_id} -> {worker}"),
        on_all_complete=lambda results: print({k: r.unwrap() for k, r in results.items()}),
    )
    async with Runtime() as runtime:
        await runtime.start(coordinator, *workers())
        await runtime.idle()


if __name__ == "__main__":
    anyio.run(main)
