"""How fast the web console opens in Chromium: `python -m tests.benchmarks.console`.

Each store is SQLite, and has a server process of its own. The command fails if a target is missed.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import anyio
from playwright.sync_api import sync_playwright

from agentkit import FunctionAgent, Runtime, tool
from tests.benchmarks.waiting import add_paused_runs, missed, report
from tests.entry_points import add_missing_entry_points
from tests.support import ASK, metered

STEPS = 2000
REPEATS = 5
LISTS = {
    "no filter": "runs",
    "a status": "runs?status=paused",
    "a tenant and a user": "runs?tenant_id=tenant-1&user_id=user-1",
    "a later page": "runs?after=copy-500",
}
# Resolves, with the milliseconds since the navigation began, in the frame after a match is drawn.
WHEN_DRAWN = """selector => new Promise(done => {
    const look = () => requestAnimationFrame(
        document.querySelector(selector) ? () => done(performance.now()) : look);
    look();
})"""
# Scrolls by 150 pixels in each frame, and resolves with the milliseconds between the frames.
SCROLL = """() => new Promise(done => {
    const tree = document.querySelector("[role=tree]"), times = [];
    tree.scrollIntoView();
    const step = time => {
        times.push(time);
        tree.scrollTop += 150;
        if (times.length <= 300) requestAnimationFrame(step);
        else done(times.slice(1).map((each, before) => each - times[before]));
    };
    requestAnimationFrame(step);
})"""
BYTES_LOADED = """() => performance.getEntries().reduce(
    (sum, entry) => sum + (entry.transferSize ?? 0), 0)"""


@tool(idempotent=True)
async def look_up(number: int) -> str:
    return f"record {number}"


async def work(prompt, ctx):
    for number in range(STEPS // 2):
        await ctx.call_model(metered(), ASK)
        await ctx.call_tool("look_up", {"number": number})


async def add_long_run(url):
    async with Runtime(store=url) as runtime:
        agent = FunctionAgent(work, tools=[look_up], timeout=None)
        handle = await runtime.submit(agent, "Work", run_id="long", record_events=True)
        (await handle.result()).unwrap()


async def serve(url):
    async with Runtime(store=url) as runtime:
        await runtime.start(FunctionAgent(work))
        announce = partial(print, flush=True)
        await runtime.serve("http", address="127.0.0.1:0", token="token", on_listening=announce)


@contextmanager
def console_page(browser, url):
    """Serve a store in another process, and yield a page that is signed in to its console."""
    command = [sys.executable, "-m", "tests.benchmarks.console", "--serve", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.goto(f"{server.stdout.readline().strip()}/console#token=token")
            page.get_by_text("Nothing is waiting").wait_for()
            page.server = server
            yield page
        finally:
            server.terminate()


def time_to_open(page, address, selector):
    """Load the whole page at an address, and wait until its data is drawn.

    Returns:
        The milliseconds that this took: by the clock, of the server's CPU, and of the browser's.
    """
    console = page.url.partition("#")[0]
    page.goto(f"{console}/static/licences.txt")
    before = cpu_seconds(page)
    page.goto(f"{console}#/{address}", wait_until="commit")
    elapsed = page.evaluate(WHEN_DRAWN, selector)
    return elapsed, *(1000 * (b - a) for a, b in zip(before, cpu_seconds(page), strict=True))


def summarize(openings):
    """Return the median time of several openings, and a description that has their CPU too."""
    elapsed, server, browser = map(statistics.median, zip(*openings, strict=True))
    return elapsed, f"{elapsed:.0f} ms (CPU: server {server:.0f}, browser {browser:.0f})"


def main_thread_seconds(devtools):
    metrics = devtools.send("Performance.getMetrics")["metrics"]
    return next(each["value"] for each in metrics if each["name"] == "ThreadTime")


def cpu_seconds(page):
    """Return the CPU time so far of a page's server, and that of all of the browser's processes."""
    fields = Path(f"/proc/{page.server.pid}/stat").read_text().rpartition(")")[2].split()
    devtools = page.context.browser.new_browser_cdp_session()
    processes = devtools.send("SystemInfo.getProcessInfo")["processInfo"]
    devtools.detach()
    server = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return server, sum(process["cpuTime"] for process in processes)


def measure(small, large):
    size = small.evaluate(BYTES_LOADED)
    report(f"The first load: {size / 1000:.0f} kB", is_met=0 < size < 300_000)

    for name, address in LISTS.items():
        times = {small: [], large: []}
        for page in [small, large] * REPEATS:
            times[page].append(time_to_open(page, address, "tbody tr:nth-child(50)"))
        (few, few_text), (many, many_text) = map(summarize, times.values())
        line = f"A list with {name}: {few_text} among 1,000 runs, {many_text} among 100,000"
        report(line, is_met=many <= 2 * few)

    small.close()  # so that it uses no CPU
    median, text = summarize(
        [time_to_open(large, "runs/long", "[role=treeitem]") for _ in range(REPEATS)]
    )
    assert f"{STEPS + 1:,} steps" in large.get_by_role("tree").inner_text()
    report(f"A run of {STEPS:,} steps: {text}", is_met=median < 1000)

    devtools = large.context.new_cdp_session(large)
    devtools.send("Performance.enable")
    before = main_thread_seconds(devtools)
    frames = large.evaluate(SCROLL)
    cpu = 1000 * (main_thread_seconds(devtools) - before) / len(frames)
    median, slow = statistics.median(frames), statistics.quantiles(frames, n=20)[-1]
    line = f"Scrolling it: a frame every {median:.1f} ms, {slow:.1f} ms at the 95th percentile"
    report(f"{line}, with {cpu:.1f} ms of the page's CPU in each", is_met=cpu < 1000 / 60)


def main():
    if (chromium := shutil.which("chromium")) is None:
        sys.exit("chromium is not installed.")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        add_missing_entry_points(folder)
        urls = {
            size: f"sqlite:///{folder}/{size}.db?synchronous=normal" for size in (1000, 100_000)
        }
        for size, url in urls.items():
            anyio.run(add_paused_runs, url, range(size))
            anyio.run(add_long_run, url)
        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=chromium)
        measure(*(stack.enter_context(console_page(browser, url)) for url in urls.values()))
    print(f"The load average was {os.getloadavg()[0]:.1f}.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    anyio.run(serve, sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
