"""Use one extra in a venv that has only that: `python smoke.py EXTRA`.

With `--missing` after its name, the extra must be absent, and the error's message is printed.
"""

import importlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files
from pathlib import Path

import anyio

import agentkit
from agentkit import FunctionAgent, MissingExtra, ModelError, Runtime, StoreError
from agentkit.testing import ScriptedModel

echo = FunctionAgent(lambda prompt: prompt, name="echo", description="Repeats the words given")


class Refusing(BaseHTTPRequestHandler):
    paths = []

    def do_GET(self):
        self.paths.append(self.path)
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_error(401)

    do_POST = do_GET

    def log_message(self, *_):
        pass


server = HTTPServer(("127.0.0.1", 0), Refusing)
threading.Thread(target=server.serve_forever, daemon=True).start()
ADDRESS = f"127.0.0.1:{server.server_port}"


async def raises(kind, work):
    try:
        await work()
    except kind as error:
        return str(error)
    raise AssertionError(f"{work.__name__} did not raise {kind.__name__}")


async def kernel():
    async with Runtime(store="sqlite:///smoke.db") as runtime:
        await runtime.start(echo)
        assert (await runtime.remote("echo").run("hi")).output == "hi"
        assert not [name for name, plugin in runtime.plugins().items() if isinstance(plugin, str)]
    for package in ("agentkit", "agentkit_bdi", "agentkit_redis"):
        assert files(package).joinpath("py.typed").is_file()


async def bdi():
    from agentkit_bdi import BDIAgent

    (agent := BDIAgent("bot")).plan("greet")(lambda it: "hi")
    assert (await agent.run("greet")).unwrap() == "hi"


async def contract_net():
    from agentkit_contractnet import Coordinator, Worker

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), Worker(echo, net="pool"))
        assert (await pool.run("hi")).unwrap() == "hi"


async def blackboard():
    from agentkit_blackboard import Orchestrator

    assert (await Orchestrator("desk", agents=[echo]).run("repeat these words")).unwrap()


async def loop():
    from agentkit_loop import LoopAgent, parse_skill

    skill = parse_skill("---\nname: greet\ndescription: >\n  Greets\n---\nSay hi.")
    agent = LoopAgent("helper", model=ScriptedModel(["hi"]), skills=[skill])
    assert (await agent.run("hello")).unwrap() == "hi"


async def models():
    from agentkit_models import OpenAICompatible

    async def ask():
        request = agentkit.ModelRequest(messages=[agentkit.ChatMessage("user", "hi")])
        await OpenAICompatible("any", base_url=f"http://{ADDRESS}/v1").complete(request)

    assert "401" in await raises(ModelError, ask)


async def postgres():
    async def connect():  # The server speaks another protocol, but the client must load.
        await Runtime().open_store(f"postgresql://{ADDRESS}/any?timeout=0.3").get("key")

    assert ADDRESS in await raises(StoreError, connect)
    schema = importlib.import_module("agentkit_postgres._schema")
    assert "CREATE FUNCTION bus_send" in schema.schema_sql()


async def redis():
    async def connect():  # the server speaks another protocol, but the client must load
        await Runtime().open_store(f"redis://{ADDRESS}?timeout=0.3").get("key")

    assert ADDRESS in await raises(StoreError, connect)


async def cloudflare():
    from agentkit_cloudflare import KVStore

    async def read():
        await KVStore("account", "namespace", api_token="x", base_url=f"http://{ADDRESS}").get("k")

    assert "401" in await raises(StoreError, read)


async def mcp():
    from agentkit_mcp import mcp_tools

    program = (
        "import anyio, agentkit\n"
        "agent = agentkit.FunctionAgent(lambda prompt: prompt, name='echo')\n"
        "async def main():\n"
        "    async with agentkit.Runtime() as runtime:\n"
        "        await runtime.start(agent); await runtime.serve('mcp')\n"
        "anyio.run(main)"
    )
    async with mcp_tools([sys.executable, "-c", program]) as tools:
        assert "echo" in [tool.name for tool in tools]


async def http():
    from agentkit_http import create_app

    app = create_app(Runtime(), agents=[echo], authenticate=lambda request: None)
    assert "/v1/runs" in app.openapi()["paths"]


async def a2a():
    from agentkit_a2a import A2AAgent

    assert "401" in str((await A2AAgent(f"http://{ADDRESS}").run("hi")).error)


async def otel():
    import os

    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{ADDRESS}"
    provider = agentkit.configure_tracing()
    await echo.run("hi")
    provider.shutdown()
    assert "/v1/traces" in Refusing.paths


async def cli():
    command = [Path(sys.executable).with_name("agentkit"), "plugins"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise MissingExtra(done.stderr)
    assert "contract-net" in done.stdout


EXTRAS = [bdi, contract_net, blackboard, loop, models, postgres, redis, cloudflare, mcp, cli, otel]
EXTRAS += [http, a2a]


async def main(extra):
    assert "site-packages" in importlib.import_module("agentkit").__file__
    await kernel()
    for check in EXTRAS:
        name = check.__name__.replace("_", "-")
        if extra == name and "--missing" in sys.argv:
            print(await raises(MissingExtra, check))
        elif extra in (name, "all"):
            await check()
        elif extra == "kernel" and check not in (bdi, contract_net):
            assert f"[{name}]" in await raises(MissingExtra, check), name


anyio.run(main, sys.argv[1])
