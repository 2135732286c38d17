"""The chat, in a real browser."""

import anyio
from playwright.async_api import expect

from agentkit import FunctionAgent, ModelResponse, ToolCall, tool
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent
from tests.console.agents import button


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await button(page, "Send").click()


async def test_a_conversation_shows_handoffs_tools_and_approvals_in_place(console, page):
    @tool(approval=True)
    async def refund(cents: int) -> str:
        return f"paid {cents}"

    script = [ToolCall("2", "refund", '{"cents": 5}'), "It is refunded.", "You are welcome."]
    billing = LoopAgent("billing", model=ScriptedModel(script), tools=[refund])
    handoff = ScriptedModel([ToolCall("1", "transfer_to_billing", "{}")])
    client = await console(LoopAgent("triage", model=handoff, handoffs=[billing]))
    await client.go("chat")
    await say(page, "Refund me")
    log = page.get_by_role("log")
    await expect(log).to_contain_text("Handed over to billing")
    await button(page, "Approve").click()
    await expect(log).to_contain_text("It is refunded.")
    await say(page, "Thanks")
    await expect(log).to_contain_text("You are welcome.")

    await page.reload()
    await expect(page.locator(".reply")).to_have_text(
        ["billingIt is refunded.", "billingYou are welcome."]
    )
    await expect(log).to_contain_text("Approved by olga")
    await log.locator("summary", has_text="refund").click()
    await expect(log.get_by_text("paid 5")).to_be_visible()


async def test_text_is_shown_as_it_streams_and_once_after_a_dropped_connection(console, page):
    go_on = anyio.Event()

    class Slow:
        name = "slow"

        async def complete(self, request):
            raise AssertionError("The chat streams.")

        async def stream(self, request, on_text):
            on_text("Once upon")
            await go_on.wait()
            on_text(" a time")
            return ModelResponse("Once upon a time")

    client = await console(LoopAgent("teller", model=Slow()))
    await client.go("chat")
    await say(page, "A story")
    reply = page.locator(".reply .text")
    await expect(reply).to_have_text("Once upon")
    async with page.expect_request("**/events?after=*"):
        await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    go_on.set()
    await expect(button(page, "Send")).to_be_visible()
    await expect(reply).to_have_text("Once upon a time")


async def test_files_and_data_reach_the_agent_and_a_refused_message_is_kept(console, page):
    async def describe(task, ctx):
        return f"{[file.name for file in task.files]} {task.data}"

    def file(name, media_type, size=10):
        return {"name": name, "mimeType": media_type, "buffer": b"x" * size}

    client = await console(FunctionAgent(describe), max_body_size=5000)
    await client.go("chat")
    files = [file("a.csv", "text/csv"), file("b.png", "image/png"), file("c.pdf", "text/csv", 9000)]
    await page.locator("input[type=file]").set_input_files(files)
    await button(page, "Data").click()
    await page.get_by_label("Data").fill('{"order": 7}')
    await say(page, "Look")
    await expect(page.get_by_role("alert")).to_contain_text("too large for this server")
    await expect(page.get_by_label("Message")).to_have_value("Look")
    await button(page, "Remove c.pdf").click()
    await button(page, "Send").click()
    await expect(page.locator(".reply")).to_contain_text("['a.csv', 'b.png'] {'order': 7}")
    await expect(page.get_by_label("Message")).to_have_value("")


async def test_a_turn_can_be_stopped(console, page):
    async def wait(prompt, ctx):
        await anyio.sleep_forever()

    client = await console(FunctionAgent(wait))
    await client.go("chat")
    await say(page, "Wait")
    await button(page, "Stop").click()
    await expect(page.get_by_text("Stopped.")).to_be_visible()
    assert [run.status for run in await client.runtime.runs()] == ["cancelled"]
