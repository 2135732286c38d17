from agentkit import FunctionAgent, Runtime, ToolCall, tool
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent
from tests.http.serving import serving, token


def echo():
    return FunctionAgent(lambda prompt: prompt.upper(), name="echo")


async def test_a_run_is_started_followed_approved_and_read(store_url):
    refunds = []

    @tool(approval=True)
    async def refund(cents: int) -> str:
        refunds.append(cents)
        return "refunded"

    model = ScriptedModel([ToolCall("1", "refund", '{"cents": 5}'), "It is done."])
    clerk = LoopAgent("clerk", model=model, tools=[refund])
    async with serving(clerk, runtime=Runtime(store=store_url)) as client:
        run_id = await client.start("clerk")
        item_id = await client.question(run_id)
        assert [item["id"] for item in (await client.get("/v1/pending")).json()["items"]] == [
            item_id
        ]
        reply = await client.post(f"/v1/pending/{item_id}/approve", headers=token("operator"))
        assert reply.json()["decision"]["by"] == "olga"
        events = await client.events(run_id)
        run = (await client.get(f"/v1/runs/{run_id}")).json()
        listed = (await client.get("/v1/runs")).json()
        assert "/v1/runs" in (await client.get("/openapi.json")).json()["paths"]
    assert [event["type"] for event in events] == [
        *("run_started", "agent_started", "tool_call", "paused", "tool_result", "text"),
        *("agent_finished", "result"),
    ]
    assert (run["status"], run["output"], refunds) == ("completed", "It is done.", [5])
    assert [each["run_id"] for each in listed["items"]] == [run_id]
