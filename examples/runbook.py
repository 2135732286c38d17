"""An incident runbook: an alert arrives, the first remedy fails, and the second needs approval."""

import anyio

from agentkit import Message, Runtime, ToolError, tool
from agentkit_bdi import BDIAgent, Intention


@tool(idempotent=True)
async def restart(service: str) -> None:
    """Restart a service."""
    raise ToolError(f"{service} crashed again on start-up")


@tool(approval=True)
async def roll_back(service: str, release: int) -> str:
    """Put an earlier release back."""
    return f"{service} is on release {release}"


ops = BDIAgent("ops", beliefs={"release": 42, "spare_hosts": 0}, tools=[restart, roll_back])


@ops.on(topic="alerts", when=lambda message: message.content["level"] > 3)
async def incident(it: Intention) -> None:
    outcome = await it.achieve("restore", service=it.message.content["service"])
    await it.publish("status", {"resolved": outcome})


@ops.plan("restore", when=lambda beliefs, goal: beliefs["spare_hosts"] > 0)
async def fail_over(it: Intention) -> str:
    await it.beliefs.update("spare_hosts", lambda count: count - 1)
    return "moved to a spare host"


@ops.plan("restore", cleanup=lambda it: it.beliefs.set("restart_failed", str(it.error)))
async def restart_it(it: Intention) -> None:
    await it.ctx.call_tool("restart", it.goal.params)


@ops.plan("restore", when=lambda beliefs, goal: "restart_failed" in beliefs)
async def previous_release(it: Intention) -> str:
    release = it.beliefs["release"] - 1
    outcome = await it.ctx.call_tool("roll_back", it.goal.params | {"release": release})
    await it.beliefs.set("release", release)
    return outcome


async def main() -> None:
    async with Runtime() as runtime, runtime.bus.subscribe("status") as status:
        await runtime.start(ops)
        alert = Message("inform", sender="probe", content={"service": "checkout", "level": 5})
        await runtime.bus.publish("alerts", alert)
        await runtime.idle()

        [item] = await runtime.pending()
        print(f"Waiting for a person: {item.tool}({item.arguments})")
        await runtime.approve(item.id, by="the engineer on call")
        print(f"Approved. {(await status.receive()).content['resolved']}\n")
        await runtime.idle()
        print(ops.explain(item.run_id))


anyio.run(main)
