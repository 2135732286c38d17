"""The manual's servers start as it says, and serve a real client.

Only addresses and paths are changed, so that everything is on loopback and in the test's folder.
"""

import ast
import configparser
import json
import re
import shlex
import sys
import textwrap
from pathlib import Path

import anyio
import mcp

from agentkit import Runtime
from tests.cli.test_chat import words
from tests.http.agents import clerk
from tests.http.serving import Client, serving, token, until
from tests.manual.reader import replaced
from tests.manual_runner import ROOT
from tests.mcp.test_tools import listens
from tests.models.server import Provider
from tests.postgres_server import find_program
from tests.redis_server import RedisServer, free_port

UVICORN_URL = r"Uvicorn running on (http://[\d.:]+) "


async def wait_for_status(client, path, status):
    with anyio.fail_after(60):
        while (run := (await client.get(path)).json())["status"] != status:
            await anyio.sleep(0.02)
    return run


async def refund_over_http(url):
    """Ask the application in the HTTP guide for a refund, approve it, and return the output."""
    async with Client(url) as client:
        run_id = await client.start("clerk", "7", by="sams-token")
        item = await client.question(run_id, by="sams-token")
        await client.post(f"/v1/pending/{item}/approve", headers=token("kims-token"))
        return (await client.result(run_id, by="sams-token"))["output"]


def test_uvicorn_serves_the_application_to_curl(reader, blocks):
    find_program("curl", "curl")
    serve, requests = blocks
    reader.save_files_of("guides/http.md")
    url = reader.start(replaced(serve, "--port 8000", "--port 0")).expect(UVICORN_URL)

    requests = replaced(requests, "http://127.0.0.1:8000", url)
    output = reader.run(f'curl() {{ command curl -sS "$@"; echo; }}\n{requests}')

    started, read = map(json.loads, output.splitlines())
    assert (read["run_id"], read["agent"]) == (started["run_id"], "clerk")


async def test_several_workers_share_postgresql(reader, blocks, postgres_url):
    [serve] = blocks
    reader.save_files_of("guides/http.md")
    serve = replaced(serve, "postgresql://agents@db.internal/agents", shlex.quote(postgres_url))
    server = reader.start(replaced(serve, "--port 8000", "--port 0"))
    server.expect("Application startup complete", times=2)

    assert await refund_over_http(server.expect(UVICORN_URL)) == "Order 7 was refunded."
    async with Runtime(store=postgres_url) as runtime:
        assert [run.user_id for run in await runtime.runs()] == ["sam"]


async def test_agentkit_serve_accepts_only_its_token(reader, blocks):
    [serve] = blocks
    reader.save_files_of("guides/http.md")
    server = reader.start(replaced(serve, "127.0.0.1:8000", "127.0.0.1:0"), AGENTKIT_TOKEN="sam")

    async with Client(server.expect(r"Serving clerk on (\S+)\n")) as client:
        item = await client.question(await client.start("clerk", "7"))
        approve = f"/v1/pending/{item}/approve"
        assert (await client.post(approve, headers=token("kims-token"))).status_code == 401
        assert (await client.post(approve)).status_code == 200


async def test_agentkit_serve_prints_a_link_to_the_console(reader, blocks):
    [serve] = blocks
    reader.save_files_of("guides/approvals.md")
    server = reader.start(replaced(serve, "127.0.0.1:8000", "127.0.0.1:0"))
    url, secret = server.expect(r"Console: (\S+)/console#token=(\S+)\n")

    async with Client(url) as client:
        assert "<script" in (await client.get("/console", follow_redirects=True)).text
        run_id = await client.start("refund", data={"order": "A7", "cents": 5}, by=secret)
        await client.result(run_id, by=secret)
    async with Runtime(store=f"sqlite:///{reader.folder}/agents.db") as runtime:
        assert (await runtime.inspect(run_id)).result.output == "paid 5 for A7"


NGINX_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {
        listen 127.0.0.1:PORT;
        LOCATION
    }
}
"""


async def test_nginx_passes_on_a_stream_and_the_origin(reader, blocks):
    nginx, port = find_program("nginx", "nginx"), free_port()
    [location] = blocks
    async with serving(clerk()) as direct, Client(f"http://127.0.0.1:{port}") as client:
        location = replaced(location, "http://127.0.0.1:8000", direct.url)
        configuration = NGINX_CONFIGURATION.replace("PORT", str(port))
        reader.save("nginx.conf", configuration.replace("LOCATION", location))
        proxy = reader.start(f"{nginx} -e stderr -p . -c nginx.conf")
        # nginx writes this file once it is listening.
        await until(lambda: (reader.folder / "nginx.pid").exists() or proxy.process.poll())
        assert proxy.process.poll() is None, proxy.output

        # The server refuses a browser's request unless the proxy has kept its Host header.
        client.headers["origin"] = client.url
        run_id = await client.start("clerk")
        async with client.watch(run_id) as events:
            # The stream cannot end before the approval, so this hangs if the proxy holds it back.
            async for event in events:
                if event["type"] == "paused":
                    approve = f"/v1/pending/{event['pending'][0]['id']}/approve"
                    await client.post(approve, headers=token("operator"))
        assert event["result"]["output"] == "Refunded 5."


async def test_the_systemd_unit_is_valid_and_its_service_can_be_operated(reader, blocks):
    analyze = find_program("systemd-analyze", "systemd")
    unit, commands = blocks
    reader.save_files_of("guides/deploy-sqlite.md")
    (reader.folder / ".venv").mkdir()
    (reader.folder / ".venv/bin").symlink_to(Path(sys.executable).parent)
    unit = replaced(unit, "/opt/shop", reader.folder)
    reader.save("shop.service", unit)
    # A misspelt setting is only a warning, and warnings about the machine's own units may come too.
    assert "shop.service" not in reader.run(f"{analyze} verify ./shop.service")

    # Do what systemd would do, except that the user stays the same and /var/lib is in the folder.
    (parser := configparser.ConfigParser()).read_string(unit)
    service, var_lib = parser["Service"], reader.folder / "var-lib"
    (var_lib / service["StateDirectory"]).mkdir(parents=True)
    name, _, value = replaced(service["Environment"], "/var/lib", var_lib).partition("=")
    variables = {name: value, "UVICORN_PORT": "0"}
    server = reader.start(service["ExecStart"], cwd=service["WorkingDirectory"], **variables)

    async with Client(server.expect(UVICORN_URL)) as client:
        await client.post("/refunds/A7")
        await wait_for_status(client, "/refunds/A7", "paused")
        assert 'pay {"order": "A7"}' in reader.run(replaced(commands, "/var/lib", var_lib))
        refund = await wait_for_status(client, "/refunds/A7", "completed")
    assert refund["output"] == "refunded A7"


async def test_both_forms_of_the_mcp_server_answer_a_client(reader, blocks):
    [block] = blocks
    on_stdio, on_http = block.splitlines()
    reader.save_files_of("guides/mcp-server.md")
    port = free_port()
    on_http = replaced(on_http, "127.0.0.1:8000", f"127.0.0.1:{port}")
    server = reader.start(on_http)
    await until(lambda: listens(port) or server.process.poll())
    assert server.process.poll() is None, server.output
    launched = mcp.StdioServerParameters(
        command="bash", args=["-c", on_stdio], cwd=reader.folder, env=reader.environment
    )

    for target in (launched, re.search(r"# At (http://127.0.0.1:\S+)\.", on_http)[1]):
        async with mcp.Client(target) as client:
            assert (await client.call_tool("shout", {"prompt": "hi"})).content[0].text == "HI"


async def test_two_servers_take_tasks_from_redis(reader, blocks):
    [serve] = blocks
    reader.save_files_of("operations/scaling-out.md")
    with RedisServer(reader.folder / "redis") as redis:
        servers = reader.start(replaced(serve, "redis://localhost:6379", redis.url) + "wait")
        servers.expect("Serving shout on the bus", times=2)
        async with Runtime(store=redis.url, bus=redis.url) as runtime:
            assert (await runtime.remote("shout").run("hello")).output == "HELLO"


def test_a_batch_of_auctions_runs_beside_a_server(reader, blocks):
    [commands] = blocks
    reader.save_files_of("guides/contract-net.md")
    job = reader.start(commands)

    output = job.finish()

    assert "1: cycled a letter\n" in output and "2: drove a crate\n" in output
    assert "pool" in job.expect(r"Serving (.*)\n")


async def test_the_command_in_the_docstring_of_the_chat_example_serves_it(reader):
    source = (ROOT / "examples/chat_endpoint.py").read_text(encoding="utf-8")
    serve = textwrap.dedent(ast.get_docstring(ast.parse(source)).split("\n\n")[1])
    reader.save("examples/chat_endpoint.py", source)
    with Provider() as provider:
        provider.will(words("Hello, Sam."))
        server = reader.start(serve, OLLAMA_BASE_URL=provider.url, UVICORN_PORT="0")
        async with Client(server.expect(UVICORN_URL)) as client:
            run_id = await client.start("assistant", by="a-long-secret")
            assert (await client.result(run_id, by="a-long-secret"))["output"] == "Hello, Sam."
