import json
import re
import shutil
import subprocess

import pytest

from agentkit import FunctionAgent, Runtime, ToolError, TraceStore
from tests.support import ASK, metered

MARKUP = "</script><img src=x><b>bold</b> $style \x1b[2J"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def traced(cli):
    """traces.db holds the run `good`, and then `bad`."""

    async def work(prompt, ctx):
        with ctx.span("route", {"agentkit.reason": MARKUP}):
            await ctx.call_model(metered(), ASK)
        if prompt == "bad":
            raise ToolError("The depot is closed.")

    provider = TraceStore(cli.folder / "traces.db").tracer_provider()
    async with Runtime(tracer_provider=provider) as runtime:
        await runtime.start(agent := FunctionAgent(work))
        for name in ("good", "bad"):
            await agent.run(name, run_id=name)
    provider.shutdown()
    return cli


def page_data(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


async def test_runs_are_listed_shown_and_pruned(traced):
    rows = [line.split() for line in traced("trace").out.splitlines()[1:]]
    assert [(*row[:3], row[6]) for row in rows] == [
        ("bad", "failed", "work", "100"),
        ("good", "completed", "work", "100"),
    ]
    [good] = traced("trace", "--status", "completed", "--json").records
    assert len(traced("trace", good["trace_id"][:12], "--json").records) == 3
    tree = traced("trace", "last").out
    assert "The depot is closed." in tree and "<b>bold</b> $style \\x1b[2J" in tree
    assert traced("trace", "--prune", "0s").out == "Erased 2 trace(s).\n"


async def test_misuse_is_one_line_and_spares_the_traces(traced):
    for arguments, words in [
        ("nobody", "no run or trace 'nobody'"),
        ("--traces typo.db", "There is no file typo.db"),
        ("--prune 0s --status failed", "--prune selects traces only by age"),
        ("last --agent nobody", "There is no matching run"),
        ("--html traces.db", "holds the traces"),
        ("--html missing/page.html", "Cannot write missing/page.html"),
    ]:
        ran = traced("trace", *arguments.split())
        assert (ran.code, ran.err.count("\n")) == (2, 1) and words in ran.err
    assert len(TraceStore(traced.folder / "traces.db").runs()) == 2


async def test_the_page_holds_users_text_as_data(traced):
    assert traced("trace", "good", "--html", "page.html").code == 0
    page = (traced.folder / "page.html").read_text(encoding="utf-8")
    assert "<img" not in page and not re.search(r"https?://(?!www\.w3\.org/)", page)
    assert page_data(page)["spans"][1]["attributes"]["agentkit.reason"] == MARKUP


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
async def test_a_browser_draws_the_page_with_users_text_as_text(traced):
    traced("trace", "--html", "page.html")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    profile, page = f"--user-data-dir={traced.folder}/profile", traced.folder / "page.html"
    drawn = subprocess.run(["chromium", *flags, profile, page.as_uri()], capture_output=True).stdout
    assert drawn.count(b'role="treeitem"') == 3 and b"<img" not in drawn
    assert b"Tokens</dt><dd>100<" in drawn and b"&lt;b&gt;bold" in drawn
