from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.http.serving import serving
from tests.postgres_server import find_program

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # uvicorn and Playwright run on nothing else


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    program = find_program("chromium", "chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    """A new page. The test fails if a script raises, or the page breaks its security policy."""
    context, problems = await browser.new_context(viewport={"width": 1280, "height": 900}), []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    context.on("console", note)
    context.on("weberror", lambda error: problems.append(str(error.error)))
    yield await context.new_page()
    await context.close()
    assert problems == []


@pytest.fixture
async def console(page):
    """`await console(*agents)` serves them, signs the page in, and returns a client."""
    async with AsyncExitStack() as stack:

        async def open_console(*agents, token="operator", **options):
            client = await stack.enter_async_context(serving(*agents, **options))
            await client.runtime.start(*agents)
            await page.goto(f"{client.url}/console#token={token}")
            client.go = lambda address: page.goto(f"{client.url}/console#/{address}")
            return client

        yield open_console
        await page.context.close()
