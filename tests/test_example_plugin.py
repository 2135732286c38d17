import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

PROGRAM = """
import logging, sys
from agentkit import FunctionAgent, Runtime, tool

logging.getLogger("vote").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("vote").setLevel("INFO")

def voter(name, answer):
    async def vote(ctx):
        return await ctx.call_tool("think")
    return FunctionAgent(vote, name=name, tools=[tool(lambda: answer, name="think")])

async def main(plugins):
    async with Runtime(plugins=plugins) as runtime:
        voters = [voter("a", "no"), voter("b", "yes"), voter("c", "yes")]
        await runtime.start(jury := runtime.create("vote", "jury", voters=voters))
        result = await jury.run("Ship it?")
        print(result.output, result.agent)

import anyio
anyio.run(main, [])
anyio.run(main, ["vote"])
"""


def test_an_installed_plugin_is_discovered_and_changes_nothing_until_named(tmp_path):
    source = Path(__file__).parent.parent / "examples" / "plugin"
    install = ["pip", "install", "-q", "--python", sys.executable, "--no-build-isolation"]
    subprocess.run([find_uv_bin(), *install, "--target", tmp_path, source], check=True)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    lines = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env=env, text=True
    ).splitlines()
    assert lines == ["yes b", *(f"{name} calls the tool think" for name in "abc"), "yes b"]
