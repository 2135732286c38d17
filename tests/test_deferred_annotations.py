"""User code may annotate with names that it imports only under `TYPE_CHECKING`.

From Python 3.14 it needs no `__future__` import for that, and reading the annotations then fails.
"""

import runpy
import shutil
import sys

import pytest

from agentkit import Runtime
from agentkit.testing import open_context
from agentkit_blackboard import Sandbox
from tests.blackboard.test_sandbox import use

HEADERS = {"future import": "from __future__ import annotations"}
if sys.version_info >= (3, 14):
    HEADERS["no future import"] = ""

PROGRAM = """
from typing import TYPE_CHECKING

from agentkit import BaseAgent
from agentkit.plugin import hookimpl

if TYPE_CHECKING:
    from not_installed import Context, Factories, Report, Task

def report() -> Report:
    return {"total": 3}

def total(cents: int) -> Report:
    return {"total": cents}

class Reporter(BaseAgent):
    async def handle(self, task: Task, ctx: Context) -> Report:
        return report()

class Plugin:
    @hookimpl
    def register_agent_types(self) -> Factories:
        return {"reporter": Reporter}
"""


@pytest.fixture(params=HEADERS)
def app(request, tmp_path):
    (tmp_path / "app.py").write_text(HEADERS[request.param] + PROGRAM)
    return runpy.run_path(str(tmp_path / "app.py"))


async def test_a_step_returns_its_value(app):
    async with open_context() as ctx:
        assert await ctx.step("report", app["report"]) == {"total": 3}


async def test_a_plugin_registers_an_agent_type_that_runs(app):
    async with Runtime(plugins=[app["Plugin"]()]) as runtime:
        assert (await runtime.create("reporter", "a").run("go")).unwrap() == {"total": 3}


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bwrap is not installed")
async def test_a_tool_runs_in_an_isolated_process(app):
    isolated = Sandbox(isolation="process").wrap(app["total"])
    _, output = await use(isolated, cents=5)
    assert output == {"total": 5}
