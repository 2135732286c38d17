"""Malformed, oversized and foreign requests, and a store that is down."""

import json

import anyio
import httpx
import pytest

from agentkit import File, FunctionAgent, MemoryStore, Runtime
from tests.http.agents import echo, waiter
from tests.http.serving import serving, token
from tests.outages import Unsteady

JSON = {"content-type": "application/json"}
NEW_RUN = {"agent": "echo", "prompt": "hi"}


def new_run(**fields):
    return json.dumps(NEW_RUN | fields).encode()


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (b"", "body"),
        (b"{", "body"),
        (b"[]", "body"),
        (b'{"agent": "\xff"}', "body"),
        (b"[" * 100_000, "body"),
        (b'{"agent": "echo"}', "prompt"),
        (b'{"agent": "echo", "prompt": 5}', "prompt"),
        (b'{"agent": "echo", "prompt": " "}', "prompt"),
        (b'{"agent": "echo", "prompt": "\\ud800"}', "prompt"),
        (b'{"prompt": "hi"}', "agent"),
        (b'{"agent": "echo", "prompt": "hi", "data": []}', "data"),
        (b'{"agent": "echo", "prompt": "hi", "data": {"a": "\\ud800"}}', "data"),
        (
            b'{"agent": "echo", "prompt": "hi", "data": ' + b'{"a":' * 400 + b"1" + b"}" * 401,
            "data",
        ),
        (b'{"agent": "echo", "prompt": "hi", "run_id": ""}', "run_id"),
        (new_run(files=[{"data": "?", "media_type": "text/plain"}]), "files.0"),
        (new_run(files=[{"data": "", "media_type": "text"}]), "files.0"),
        (new_run(files=[{"path": "notes.txt"}]), "files.0.data"),
        (b'{"agent": "echo", "prompt": "hi", "session_id": "a/b"}', "session_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_body_gets_422_that_names_the_field(body, field):
    async with serving(echo()) as client:
        reply = await client.post("/v1/runs", content=body, headers=JSON)
        assert (reply.status_code, reply.json()["fields"][0]["field"]) == (422, field)
        assert reply.json()["detail"].startswith(field)
        assert await client.runtime.runs() == []
        anonymous = await client.post("/v1/runs", content=body, headers=JSON | token("nobody"))
        assert anonymous.status_code == 401


@pytest.mark.parametrize(
    "path", ["/v1/runs", "/agui/echo", "/v1/runs/7/signals/go", "/v1/pending/7/approve"]
)
async def test_json_that_is_sent_as_a_form_gets_422_that_names_the_content_type(path):
    async with serving(echo()) as client:
        form = {"content-type": "application/x-www-form-urlencoded"}  # as `curl -d` sends it
        reply = await client.post(path, content=new_run(), headers=form)
        assert reply.status_code == 422
        assert "content type application/json" in reply.json()["detail"]


@pytest.mark.parametrize("path", ["/v1/runs", "/agui/echo"])
@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 1001\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001],
    ids=["declared", "chunked"],
)
async def test_a_large_body_gets_413_before_it_has_all_been_sent(path, rest):
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sam\r\n".encode()
    async with (
        serving(echo(), max_body_size=1000) as client,
        await anyio.connect_tcp("127.0.0.1", httpx.URL(client.url).port) as connection,
    ):
        await connection.send(head + b"Content-Type: application/json\r\n" + rest)
        assert (await connection.receive()).startswith(b"HTTP/1.1 413")


async def test_a_caller_past_the_limit_of_open_runs_gets_429_until_one_ends(store_url):
    async with serving(
        waiter(), echo(), max_open_runs=2, runtime=Runtime(store=store_url)
    ) as client:
        for _ in range(3):
            await client.result(await client.start("echo"))
        first, _ = [await client.start("waiter", run_id=name) for name in "ab"]
        await client.runtime.idle()
        assert (await client.post("/v1/runs", json=NEW_RUN)).status_code == 429
        assert await client.start("waiter", run_id="a") == first
        await client.start("waiter", by="kim")
        await client.runtime.cancel(first)
        await client.start("waiter")


async def test_requests_that_arrive_together_do_not_pass_the_limit():
    statuses = []
    async with serving(waiter(), max_open_runs=3) as client, anyio.create_task_group() as tasks:

        async def start():
            reply = await client.post("/v1/runs", json={"agent": "waiter", "prompt": "hi"})
            statuses.append(reply.status_code)

        for _ in range(10):
            tasks.start_soon(start)
    assert sorted(statuses) == [202] * 3 + [429] * 7


async def test_a_store_that_is_down_gives_503_without_its_message():
    store = Unsteady(MemoryStore())
    async with serving(echo(), waiter(), runtime=Runtime(store=store)) as client:
        run_id = await client.start("waiter")
        await client.runtime.idle()
        store.down = True
        paths = [
            "/healthz",
            "/v1/runs",
            "/v1/pending",
            f"/v1/runs/{run_id}",
            f"/v1/runs/{run_id}/events",
        ]
        replies = [await client.get(path) for path in paths]
        for path in ("/v1/runs", f"/v1/runs/{run_id}/cancel"):
            replies.append(await client.post(path, json=NEW_RUN))
        replies.append(await client.post("/v1/pending/x/approve"))
        store.down = False
        assert [reply.status_code for reply in replies] == [503] * 8
        assert not any("away" in reply.text for reply in replies)
        assert (await client.result(await client.start("echo")))["output"] == "GO"
        assert len(await client.runtime.runs()) == 2


async def test_a_crash_in_the_applications_code_is_logged_and_not_shown(caplog):
    def authenticate(request):
        raise RuntimeError("password=hunter2")

    async with serving(echo(), authenticate=authenticate) as client:
        reply = await client.get("/v1/runs")
    assert reply.status_code == 500
    assert "hunter2" not in reply.text and "hunter2" in caplog.text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://["}, 403),
        ({"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"}, 403),
        ({"origin": "https://app.test"}, 202),
        ({"origin": "{url}"}, 202),
        ({"origin": "https://proxy.test", "sec-fetch-site": "same-origin"}, 202),
    ],
)
async def test_a_page_of_another_origin_is_refused_unless_it_is_allowed(headers, status):
    async with serving(echo(), allow_origins=["https://app.test"]) as client:
        headers = {name: value.format(url=client.url) for name, value in headers.items()}
        reply = await client.post("/v1/runs", json=NEW_RUN, headers=headers)
        assert (reply.status_code, len(await client.runtime.runs())) == (status, status == 202)
    is_listed = headers["origin"] == "https://app.test"
    assert ("access-control-allow-origin" in reply.headers) == is_listed


@pytest.mark.parametrize(("allowed", "status"), [([], 403), (["https://app.test"], 200)])
async def test_a_preflight_request_passes_only_for_an_allowed_origin(allowed, status):
    headers = {
        "origin": "https://app.test",
        "access-control-request-method": "GET",
        "access-control-request-headers": "authorization, last-event-id",
    }
    async with serving(allow_origins=allowed) as client:
        assert (await client.options("/v1/runs", headers=headers)).status_code == status


async def test_data_that_refers_to_another_users_file_does_not_get_its_content():
    async def show(task, ctx):
        return task.data

    file = File.from_bytes(b"private", "text/plain")
    reference = {name: value for name, value in file.to_data().items() if name != "data"}
    async with serving(FunctionAgent(show), max_open_runs=1) as client:
        await client.start(
            "show", files=[{"data": file.base64, "media_type": "text/plain"}], by="kim"
        )
        for _ in range(2):
            body = {"agent": "show", "prompt": "hi", "data": {"file": reference}}
            reply = await client.post("/v1/runs", json=body)
            assert (reply.status_code, "not in the store" in reply.text) == (422, True)
