"""Looking at runs and acting on them, in a real browser."""

from playwright.async_api import expect

from agentkit import FunctionAgent, tool
from tests.console.agents import all_designs, button, flaky, submit, waiter


async def test_the_list_is_filtered_and_paged_by_its_address(console, page):
    echo = FunctionAgent(lambda prompt: prompt, name="echo")
    client = await console(echo, waiting := waiter())
    await submit(client, waiting, "The oldest", user_id="sam")
    for number in range(51):
        await submit(client, echo, f"Task {number}")
    await submit(client, echo, "Of another tenant", tenant_id="other")
    rows = page.locator("tbody tr")

    await page.get_by_role("link", name="Runs").click()
    await expect(rows).to_have_count(50)
    await expect(rows.first).to_contain_text("Task 50")
    await page.get_by_role("link", name="Older runs").click()
    await expect(rows).to_contain_text(["Task 0", "Waiting for the signal “delivered”"])
    await page.get_by_role("link", name="Waiting", exact=True).click()
    await page.get_by_label("User").fill("sam")
    await page.keyboard.press("Enter")
    await page.reload()
    assert page.url.endswith("#/runs?status=paused&user_id=sam")
    await expect(rows).to_contain_text(["The oldest"])
    await client.go("runs?user_id=nobody")
    await expect(page.get_by_text("No run matches")).to_be_visible()
    await client.go("runs/nothing")
    await expect(page.get_by_role("alert")).to_have_text("There is no run 'nothing'.")


async def test_several_runs_are_signalled_or_cancelled_after_a_confirmation(console, page):
    client = await console(agent := waiter())
    ids = ["orders/1", "orders/2 #?", "orders/3", "orders/4"]
    for run_id in ids:
        await submit(client, agent, run_id=run_id)
    await client.go("runs")
    for run_id in ids[:2]:
        await page.get_by_label(f"Select run {run_id}").check()
    await button(page, "Signal 2 runs").click()
    await page.get_by_label("Payload").fill("{by: van}")
    await button(page, "Yes, signal").click()
    await expect(page.get_by_role("alert")).to_have_text("This is not valid JSON.")
    await page.get_by_label("Payload").fill('{"by": "van"}')
    await page.route("**/signals/**", lambda route: route.abort(), times=1)
    await button(page, "Yes, signal").click()
    await expect(page.get_by_role("dialog")).to_contain_text("Signalled 1 run. These are left:")
    await button(page, "Yes, signal").click()
    await expect(page.locator("tbody").get_by_text("Completed")).to_have_count(2)
    assert [(await client.runtime.wait(each)).output for each in ids[:2]] == [{"by": "van"}] * 2

    await page.get_by_label("Select all runs").check()
    await button(page, "Cancel 2 runs").click()
    await expect(page.get_by_role("dialog")).to_be_visible()
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("dialog")).to_be_hidden()
    assert len(await client.runtime.runs(status="paused")) == 2
    await button(page, "Cancel 2 runs").click()
    await button(page, "Yes, cancel").click()
    await expect(page.get_by_text("Cancelled 2 runs.")).to_be_visible()
    assert len(await client.runtime.runs(status="cancelled")) == 2


async def test_a_failed_run_shows_its_error_and_is_retried(console, page):
    client = await console(agent := flaky())
    await submit(client, agent, run_id="order")
    await client.go("runs/order")
    await expect(page.get_by_role("treeitem").last).to_contain_text("The depot is closed.")
    await button(page, "Retry run").click()
    await button(page, "Yes, retry").click()
    await expect(page.get_by_role("region", name="Output")).to_contain_text("shipped")
    await page.get_by_role("link", name="order", exact=True).click()
    await expect(page.get_by_text("It was retried as")).to_be_visible()


async def test_a_blocked_run_shows_what_diverged(console, page):
    first_call = "check_stock"

    async def order(prompt, ctx):
        await ctx.call_tool(first_call, {})
        await ctx.wait_for_signal("paid")

    tools = [tool(lambda: "ok", name=name) for name in ("check_stock", "check_fraud")]
    client = await console(agent := FunctionAgent(order, tools=tools))
    await submit(client, agent, run_id="order")
    await client.go("runs/order")
    await expect(page.get_by_text("Waiting for the signal “paid”.")).to_be_visible()
    first_call = "check_fraud"
    await client.runtime.resume("order")
    callout = page.locator(".callout", has_text="This run is blocked")
    await expect(callout).to_contain_text(str((await client.runtime.inspect("order")).error))


async def test_the_tree_has_the_reasons_and_leads_to_child_runs(console, page):
    client = await console(*(agents := all_designs()))
    result = await submit(client, agents[0], "collect my parcel")
    await client.go(f"runs/{result.run_id}")
    tree = page.get_by_role("tree")
    await expect(tree).to_contain_text("fits best")
    await expect(tree).to_contain_text("bike (4) wins by best-bid over van (11).")
    await tree.get_by_text("couriers.bike").click()
    await page.get_by_role("link", name="Open the child run").click()
    await expect(page.get_by_text("Part of")).to_be_visible()


async def test_only_the_steps_in_sight_are_drawn(console, page):
    async def count(prompt, ctx):
        for number in range(500):
            await ctx.step(f"number {number}", lambda: None)

    client = await console(agent := FunctionAgent(count))
    await client.go(f"runs/{(await submit(client, agent)).run_id}")
    tree, rows = page.get_by_role("tree"), page.get_by_role("treeitem")
    await expect(tree).to_contain_text("501 steps")
    await tree.press("End")
    await expect(rows.last).to_contain_text("number 499")
    assert await rows.count() < 100
    await page.get_by_label("Filter steps").fill("number 250")
    await expect(rows).to_contain_text(["count", "number 250"])
