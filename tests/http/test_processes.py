"""Servers in processes of their own, which are stopped and killed."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.http.serving import Client, token, until

AGENTKIT = [sys.executable, "-c", "from agentkit._cli import main; main()"]
COMMANDS = {
    "agentkit": [*AGENTKIT, "serve", "served_app.py", "--http", "127.0.0.1:0", "--grace", "60"],
    "uvicorn": [
        *(sys.executable, "-m", "uvicorn", "--factory", "served_app:app", "--host", "127.0.0.1"),
        *("--port", "0", "--timeout-graceful-shutdown", "1"),
    ],
}


@pytest.fixture
def folder(tmp_path):
    shutil.copy(Path(__file__).with_name("served_app.py"), tmp_path)
    return tmp_path


@asynccontextmanager
async def server(folder, store, command="agentkit", **variables):
    """Yield a client, whose `process` is the server and whose `log()` is what that has printed."""
    variables = {"STORE": store, "AGENTKIT_TOKEN": "sam", **variables}
    if command == "uvicorn":
        variables["GRACE"] = "60"
    log = folder / f"server-{len([*folder.glob('*.log')])}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            COMMANDS[command], cwd=folder, env=os.environ | variables, stdout=output, stderr=output
        ) as process,
    ):
        try:
            await until(lambda: "http://" in log.read_text() or process.poll() is not None)
            url = re.search(r"http://[\d.:]+", log.read_text())
            assert url, log.read_text()
            async with Client(url[0]) as client:
                client.process, client.log = process, log.read_text
                yield client
        finally:
            process.kill()


def text_of(events):
    discarded = {event["message_id"] for event in events if event["type"] == "text_reset"}
    texts = [event for event in events if event["type"] == "text"]
    return "".join(event["text"] for event in texts if event["message_id"] not in discarded)


@pytest.mark.parametrize(
    ("command", "store_url"),
    [("agentkit", "sqlite"), ("uvicorn", "postgres")],
    indirect=["store_url"],
)
async def test_a_client_gets_the_rest_of_an_answer_after_its_server_is_killed(
    folder, command, store_url
):
    (folder / "finish-tool").touch()
    async with server(folder, store_url, command) as first:
        run_id, events = await first.start("shop"), []
        with pytest.raises(httpx.TransportError):
            async with first.watch(run_id) as stream:
                async for event in stream:
                    events.append(event)
                    if event["type"] == "text":
                        first.process.kill()
    (folder / "finish-answer").touch()
    async with server(folder, store_url, command) as second:
        events += await second.events(run_id, after=events[-1]["id"])
        assert await second.events(run_id) == events
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert [event["type"] for event in events] == [
        *("run_started", "agent_started", "tool_call", "tool_result", "text", "text_reset"),
        *("text", "agent_finished", "result"),
    ]
    assert text_of(events) == events[-1]["result"]["output"] == "Your card was charged."
    assert (folder / "charges").read_text() == "charged\n"


@pytest.mark.parametrize("command", COMMANDS)
async def test_sigterm_refuses_work_lets_a_tool_finish_and_leaves_the_run_open(folder, command):
    store = f"sqlite:///{folder}/agents.db"
    (folder / "finish-answer").touch()
    async with server(folder, store, command) as first:
        run_id, events = await first.start("shop"), []
        await until((folder / "charges").exists)
        with suppress(httpx.RemoteProtocolError):  # uvicorn's own command cuts streams off
            async with first.watch(run_id) as stream:
                first.process.terminate()
                async for event in stream:
                    events.append(event)
        with suppress(httpx.TransportError):
            refused = await first.post("/v1/runs", json={"agent": "shop", "prompt": "more"})
            assert refused.status_code == 503
        assert first.process.poll() is None
        (folder / "finish-tool").touch()
        await until(lambda: first.process.poll() is not None)
        if command == "agentkit":
            assert (first.process.returncode, "Traceback" in first.log()) == (0, False)
    async with server(folder, store, command) as second:
        events += await second.events(run_id, after=events[-1]["id"] if events else 0)
        assert len((await second.get("/v1/runs")).json()["items"]) == 1
    assert "paused" not in [event["type"] for event in events]
    assert events[-1]["result"]["output"] == "Your card was charged."
    assert (folder / "charges").read_text() == "charged\n"


async def test_the_command_generates_a_token_and_binds_only_its_address(folder):
    async with server(folder, "memory://", AGENTKIT_TOKEN="") as client:
        await until(lambda: "#token=" in client.log())
        secret = re.search(r"/console#token=(\S+)", client.log())[1]
        for wrong in ("Bearer", "Bearer sam", f"Basic {secret}", "Bearer é".encode()):
            assert (
                await client.get("/v1/agents", headers={"authorization": wrong})
            ).status_code == 401
        reply = await client.get("/v1/agents", headers=token(secret))
        assert [agent["name"] for agent in reply.json()["items"]] == ["shop"]
        assert client.url.startswith("http://127.0.0.1:")  # The server reads this from its socket.


def test_an_address_that_is_malformed_or_taken_is_reported(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, message in (
            ("nowhere", "is not an address"),
            (f"127.0.0.1:{taken.getsockname()[1]}", "Cannot listen on"),
        ):
            done = subprocess.run(
                [*AGENTKIT, "serve", "served_app.py", "--http", address],
                cwd=folder,
                env=os.environ | {"STORE": "memory://"},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 2 and message in done.stderr
