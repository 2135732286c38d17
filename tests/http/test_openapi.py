"""The server does what its OpenAPI document says."""

import re
import sys

import anyio

from agentkit import Runtime
from tests.http.agents import clerk, echo
from tests.http.serving import serving

CHECKS = [
    *("not_a_server_error", "status_code_conformance", "content_type_conformance"),
    *("response_schema_conformance", "response_headers_conformance", "ignored_auth"),
]


async def test_schemathesis_finds_no_reply_that_the_document_does_not_describe(tmp_path):
    runtime = Runtime(store=f"sqlite:///{tmp_path}/agents.db?synchronous=normal")
    async with serving(echo(), clerk(), runtime=runtime) as client:
        run_id = await client.start("echo")
        item_id = await client.question(await client.start("clerk"))
        # Made-up names alone would get nothing but 404.
        real = {
            "path.run_id": run_id,
            "path.item_id": item_id,
            "path.agent": "echo",
            "body.agent": "echo",
        }
        (tmp_path / "real.toml").write_text(
            "[parameters]\n" + "".join(f'"{name}" = "{value}"\n' for name, value in real.items())
        )
        (tmp_path / "made_up.toml").touch()
        for config in ("real.toml", "made_up.toml"):
            done = await anyio.run_process(
                [
                    *(sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"),
                    *("--config-file", config, "run", f"{client.url}/openapi.json"),
                    *("--header", "Authorization: Bearer root", "--checks", ",".join(CHECKS)),
                    *("--phases", "fuzzing", "--max-examples", "10", "--seed", "1"),
                    *("--suppress-health-check", "all", "--generation-database", "none"),
                ],
                cwd=tmp_path,
                check=False,
            )
            assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()


async def test_every_operation_has_a_name_and_every_reference_leads_somewhere():
    async with serving() as client:
        reply = await client.get("/openapi.json")
    document = reply.json()
    operations = [each for methods in document["paths"].values() for each in methods.values()]
    assert len({each["operationId"] for each in operations}) == len(operations)
    assert all(each["description"] for each in operations)
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', reply.text))
    assert "Event" in referred and referred <= document["components"]["schemas"].keys()
