"""The manual's JavaScript runs against a real server, in Node.js and in Chromium."""

import runpy

import anyio
from playwright.async_api import async_playwright, expect

from agentkit import ModelError
from agentkit_http import Caller
from agentkit_loop import LoopAgent
from tests.http.agents import HaltingModel
from tests.http.serving import listening, serving
from tests.http.test_agui import FOLDER, require_client
from tests.manual.reader import replaced
from tests.postgres_server import find_program


async def test_the_ag_ui_client_asks_for_a_refund_and_approves_it(reader, blocks, monkeypatch):
    require_client()
    ask, approve = blocks
    reader.save_files_of("guides/http.md")
    (reader.folder / "node_modules").symlink_to(FOLDER / "node_modules")
    monkeypatch.setenv("STORE_URL", "memory://")
    api = runpy.run_path(str(reader.folder / "app.py"))["api"]

    async with listening(api, lifespan="on") as url:
        reader.save("chat.mjs", replaced(ask, "http://127.0.0.1:8000", url) + approve)
        output = await anyio.to_thread.run_sync(reader.run, "node chat.mjs")

    assert "role: 'user'" in output
    assert output.splitlines()[-1] == approve.rpartition("// ")[2].strip()


class CutOffModel(HaltingModel):
    """Begins an answer, and fails when `proceed` is set."""

    async def stream(self, request, on_text):
        on_text("A false start")
        await self.proceed.wait()
        raise ModelError("The connection broke.")


def authenticate(request):
    return Caller(user_id="sam") if request.cookies.get("session") == "sam" else None


async def test_event_source_shows_an_answer_and_drops_text_that_was_cut_off(blocks):
    [script] = blocks
    chromium = find_program("chromium", "chromium")
    first, second = CutOffModel(), HaltingModel()
    writer = LoopAgent("writer", model=[first, second])
    async with serving(writer, authenticate=authenticate) as client, async_playwright() as driver:
        client.cookies["session"] = "sam"
        run_id = await client.start("writer")
        html = f"<p id=answer></p><script>const runId = {run_id!r};\n{script}</script>"
        browser = await driver.chromium.launch(executable_path=chromium)
        page = await browser.new_page()
        await page.context.add_cookies([{"name": "session", "value": "sam", "url": client.url}])
        await page.goto(f"{client.url}/healthz")  # Any page of the server's origin will do.
        await page.set_content(html)

        answer = page.locator("#answer")
        await expect(answer).to_have_text("A false start", timeout=30_000)
        first.proceed.set()
        await expect(answer).to_have_text("The first half,", timeout=30_000)
        second.proceed.set()
        await expect(answer).to_have_text("The first half, and the second.", timeout=30_000)
        await page.wait_for_function("() => source.readyState === EventSource.CLOSED")
        await browser.close()
