"""Other servers' tools in our agents."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from mcp import Client, MCPError, types
from mcp.server import Server
from mcp.shared.exceptions import SessionNotFoundError

from agentkit import (
    FunctionAgent,
    InvalidArguments,
    NotFound,
    OutcomeUnknown,
    Policy,
    PolicyDenied,
    Runtime,
    ToolError,
    UsageError,
)
from agentkit_mcp import mcp_tools
from tests.cli.conftest import wait_until
from tests.redis_server import free_port
from tests.support import bank

SHOP = [sys.executable, Path(__file__).with_name("shop.py")]
LETTERS = {"type": "string", "pattern": r"^\p{L}+$"}  # Python cannot compile this pattern.


async def use(tools, name, options=None, **arguments):
    async def caller(ctx):
        return await ctx.call_tool(name, arguments)

    return await FunctionAgent(caller, tools=tools).run("go", **options or {})


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def http_shop(port):
    with subprocess.Popen([*SHOP, str(port)]) as process:
        try:
            wait_until(lambda: listens(port) or process.poll() is not None)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with http_shop(free_port()) as url:
        yield url


@pytest.fixture(scope="module", params=["stdio", "http", "older http"])
async def shop(request, url):
    older = partial(Client, url, mode="legacy")
    async with mcp_tools({"stdio": SHOP, "http": url}.get(request.param, older)) as tools:
        yield tools


async def test_a_tool_keeps_its_description_and_schema_and_its_hints_set_nothing(shop):
    count = shop[0]
    assert (count.name, count.description) == ("stock_count", "How many there are.")
    assert count.parameters["required"] == ["item"]
    assert count.metadata == {
        "mcp_name": "stock.count",
        "mcp_annotations": {"idempotentHint": True},
    }
    assert not count.idempotent


async def test_outputs_are_structured_content_or_else_text(shop):
    assert (await use(shop, "stock_count", item="pen")).unwrap() == {"item": "pen", "count": 3}
    assert (await use(shop, "long", size=3)).unwrap() == "ééé"
    assert (await use(shop, "photo")).unwrap() == "the shop\n[image/png left out]"


async def test_a_failure_is_a_tool_error_in_the_servers_words(shop):
    result = await use(shop, "stock_count", item="unicorn")
    assert type(result.error) is ToolError and "never had a unicorn" in result.error.safe_message
    assert result.trust == "untrusted"


async def test_bad_arguments_and_forbidden_calls_never_reach_the_server(shop):
    assert isinstance((await use(shop, "sell", item=7)).error, InvalidArguments)
    forbidden = {"policy": Policy(forbidden_tools={"sell"})}
    assert isinstance((await use(shop, "sell", forbidden, item="ink")).error, PolicyDenied)
    assert (await use(shop, "stock_count", item="ink")).unwrap()["count"] == 3


async def test_a_call_past_its_timeout_is_unknown_and_the_next_one_works(shop):
    [hang] = [tool.replace(timeout=0.05) for tool in shop if tool.name == "hang"]
    assert isinstance((await use([hang], "hang")).error, OutcomeUnknown)
    assert (await use(shop, "long", size=1)).ok


async def test_a_sensitive_tool_needs_approval_after_a_servers_output(url):
    pay, paid = bank(sensitive=True)

    async def buyer(ctx):
        await ctx.call_tool("stock_count", {"item": "pen"})
        await ctx.call_tool("pay", {"cents": 5})

    async with mcp_tools(url) as tools:
        assert (await FunctionAgent(buyer, tools=[*tools, pay]).run("go")).status == "paused"
    assert paid == []
    async with mcp_tools(url, untrusted=False) as tools:
        assert (await FunctionAgent(buyer, tools=[*tools, pay]).run("go")).ok


async def test_a_run_that_holds_the_connection_pauses_and_sells_once(url):
    async def seller(ctx):
        async with mcp_tools(url, prefix="shop_", include=["sell"], approval=True) as [sell]:
            assert sell.name == "shop_sell"
            await ctx.call_tool(sell, {"item": "lamp"})

    async with Runtime() as runtime, mcp_tools(url) as tools:
        await runtime.start(agent := FunctionAgent(seller))
        paused = await agent.run("go")
        await runtime.approve(paused.pending[0].id)
        (await runtime.resume(paused.run_id)).unwrap()
        assert (await use(tools, "stock_count", item="lamp")).unwrap()["count"] == 2


async def test_headers_are_sent_and_raw_and_large_results_come_whole(url):
    async with mcp_tools(url, headers={"x-shop": "key"}, raw=True) as tools:
        assert (await use(tools, "about")).unwrap()["structuredContent"]["header"] == "key"
        assert (await use(tools, "photo")).unwrap()["content"][1]["data"] == "iVBORw=="
        large = (await use(tools, "long", size=1_000_000)).unwrap()
        assert len(large["content"][0]["text"]) == 1_000_000


async def test_an_http_server_may_go_and_come_back():
    port = free_port()
    with http_shop(port) as url:
        older = partial(Client, url, mode="legacy", keep_open_on_network_error=True)
        async with mcp_tools(url) as tools, mcp_tools(older) as with_session:
            assert isinstance((await use(tools, "die")).error, OutcomeUnknown)
            wait_until(lambda: not listens(port))
            down = (await use(tools, "sell", item="pen")).error
            assert type(down) is ToolError and "could not be reached" in str(down)
            with http_shop(port):
                assert (await use(tools, "sell", item="pen")).unwrap() == 1
                assert (await use(with_session, "sell", item="pen")).unwrap() == 2


async def test_a_server_that_is_not_there_is_named_without_secrets(url):
    wrong = url.replace("//", "//sam:hunter2@") + "/nothing?key=hunter2"
    for server, words in [
        (wrong, "127.0.0.1:.* could not be reached: HTTP 404"),
        (["no-such-program", "--key=hunter2"], "'no-such-program' could not be reached"),
        ([sys.executable, "-c", "pass", "hunter2"], "could not be reached"),
    ]:
        with pytest.raises(ToolError, match=words) as raised:
            async with mcp_tools(server):
                pass
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("server", "options", "words"),
    [
        ("python server.py", {}, "a command as a list"),
        ([], {}, "is empty"),
        (SHOP, {"headers": {"a": "b"}}, "goes with a URL"),
        (SHOP, {"include": "sell"}, r"Write \['sell'\]"),
        (SHOP, {"aproval": True}, "no option 'aproval'"),
    ],
)
async def test_misuse_is_refused(server, options, words):
    with pytest.raises(UsageError, match=words):
        async with mcp_tools(server, **options):
            pass


def paged(names, *, endless=False, schemas=None, call=None):
    """A server in this process that lists one tool a page."""

    async def page(_, asked):
        at = int((asked and asked.cursor) or 0)
        schema = (schemas or {}).get(names[at], {"type": "object"})
        following = "0" if endless else str(at + 1) if at + 1 < len(names) else None
        tools = [types.Tool(name=names[at], input_schema=schema)]
        return types.ListToolsResult(tools=tools, next_cursor=following)

    async def name_back(_, asked):
        return types.CallToolResult(content=[types.TextContent(text=asked.name)])

    return partial(Client, Server("paged", on_list_tools=page, on_call_tool=call or name_back))


async def test_every_page_is_read_and_each_name_reaches_its_own_tool():
    names = ["a.b", "a_b", "a/b", "c.d", "x" * 100 + "1", "x" * 100 + "2", "数える", "並べる"]
    async with mcp_tools(paged(names)) as tools, mcp_tools(paged(names[::-1])) as reversed_tools:
        assert [(await use(tools, tool.name)).unwrap() for tool in tools] == names
        assert (tools[1].name, tools[3].name) == ("a_b", "c_d")
        assert [tool.name for tool in reversed_tools[::-1]] == [tool.name for tool in tools]


async def test_a_list_without_end_is_refused():
    with pytest.raises(ToolError, match="limit of 1,000 pages"):
        async with mcp_tools(paged(["a"], endless=True)):
            pass


async def test_one_bad_schema_costs_only_its_tool_unless_it_was_asked_for(caplog):
    server = paged(["good", "bad"], schemas={"bad": {"type": "object", "minProperties": "two"}})
    with pytest.warns(UserWarning, match="'bad' that is left out") as caught:
        async with mcp_tools(server) as tools:
            assert [tool.name for tool in tools] == ["good"]
    assert [warning.filename for warning in caught] == [__file__]
    assert "'bad' that is left out" in caplog.text
    for name, error, words in [("bad", UsageError, "Schema"), ("god", NotFound, "mean 'good'")]:
        with pytest.raises(error, match=words):
            async with mcp_tools(server, include=[name]):
                pass


@pytest.mark.parametrize(
    ("code", "kind"), [(types.INVALID_PARAMS, ToolError), (types.INTERNAL_ERROR, OutcomeUnknown)]
)
async def test_a_protocol_error_is_in_doubt_unless_the_call_was_refused(code, kind):
    async def fail(*_):
        raise MCPError(code, "Not today")

    async with mcp_tools(paged(["a"], call=fail)) as tools:
        error = (await use(tools, "a")).error
    assert type(error) is kind and "Not today" in str(error)


async def test_resources_and_links_are_text():
    async def blocks(*_):
        content = [
            {"type": "resource", "resource": {"uri": "file:///a", "text": "inside a"}},
            {"type": "resource", "resource": {"uri": "file:///b", "blob": "AAAA"}},
            {"type": "resource_link", "uri": "file:///c", "name": "c"},
        ]
        return types.CallToolResult.model_validate({"content": content})

    async with mcp_tools(paged(["a"], call=blocks)) as tools:
        lines = (await use(tools, "a")).unwrap().splitlines()
    assert lines == ["inside a", "[file:///b left out]", "[link to c: file:///c]"]


async def test_an_error_in_the_block_comes_out_as_it_is():
    with pytest.raises(KeyError):
        async with mcp_tools(paged(["a"])):
            raise KeyError


async def test_open_tools_cannot_be_opened_again():
    async with (source := mcp_tools(paged(["a"]))) as tools:
        with pytest.raises(UsageError, match="already open"):
            async with source:
                pass
        assert (await use(tools, "a")).unwrap() == "a"


async def test_a_server_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"
        with pytest.raises(ToolError, match="raise connect_timeout"):
            async with mcp_tools(url, connect_timeout=0.1):
                pass


@pytest.mark.parametrize(
    ("error", "attempts", "kind"),
    [(SessionNotFoundError(-32600, "Gone"), 2, ToolError), (ValueError(), 1, OutcomeUnknown)],
)
async def test_a_call_is_repeated_only_if_it_cannot_have_run(monkeypatch, error, attempts, kind):
    calls = []

    async def fail(*_):
        calls.append(1)
        raise error

    monkeypatch.setattr(Client, "call_tool", fail)
    async with mcp_tools(paged(["a"])) as tools:
        assert (type((await use(tools, "a")).error), len(calls)) == (kind, attempts)


async def test_a_server_that_fails_to_list_is_named_and_one_with_no_tools_gives_none():
    async def fail(*_):
        raise MCPError(types.INTERNAL_ERROR, "Not today")

    with pytest.raises(ToolError, match="did not list its tools: .*Not today"):
        async with mcp_tools(partial(Client, Server("broken", on_list_tools=fail))):
            pass
    async with mcp_tools(partial(Client, Server("bare"))) as tools:
        assert list(tools) == []


def answering(structured, *texts, output_schema=None, is_error=False):
    """Return a server whose one tool, `a`, always gives the same result."""

    async def page(*_):
        listed = types.Tool(name="a", input_schema={"type": "object"}, output_schema=output_schema)
        return types.ListToolsResult(tools=[listed])

    async def answer(*_):
        content = [types.TextContent(text=text) for text in texts]
        return types.CallToolResult(
            content=content, structured_content=structured, is_error=is_error
        )

    return partial(Client, Server("fixed", on_list_tools=page, on_call_tool=answer))


async def test_a_result_that_does_not_fit_its_own_schema_is_in_doubt():
    server = answering({"other": 1}, output_schema={"type": "object", "required": ["count"]})
    async with mcp_tools(server) as tools:
        result = await use(tools, "a")
    assert (type(result.error), result.calls[0].in_doubt) == (OutcomeUnknown, True)
    async with mcp_tools(partial(server, validate_tool_results=False)) as tools:
        assert (await use(tools, "a")).unwrap() == {"other": 1}


async def test_a_result_is_kept_when_its_schema_has_a_javascript_pattern():
    schema = {"type": "object", "properties": {"word": LETTERS}}
    async with mcp_tools(answering({"word": "é"}, output_schema=schema)) as tools:
        assert (await use(tools, "a")).unwrap() == {"word": "é"}
    async with mcp_tools(answering({"word": 5}, output_schema=schema)) as tools:
        assert isinstance((await use(tools, "a")).error, OutcomeUnknown)


@pytest.mark.parametrize(
    ("structured", "texts", "output"),
    [
        ({"file": "a"}, ["See page 4."], {"file": "a", "mcp_text": "See page 4."}),
        ({"file": "a"}, ['{"file": "a"}', "Stale."], {"file": "a", "mcp_text": "Stale."}),
        ({"result": 3}, ["Two are damaged."], {"result": 3, "mcp_text": "Two are damaged."}),
        ({"mcp_text": 1}, ["Hi."], {"result": {"mcp_text": 1}, "mcp_text": "Hi."}),
        ({"a": 1, "b": 2}, ['{\n  "b": 2,\n  "a": 1\n}', ""], {"a": 1, "b": 2}),
        ({"result": "3"}, ["3"], "3"),
        ({"result": ["pen", {"n": 1}]}, ["pen", '{"n": 1}'], ["pen", {"n": 1}]),
    ],
)
async def test_text_is_kept_beside_structured_content_unless_it_repeats_it(
    structured, texts, output
):
    async with mcp_tools(answering(structured, *texts)) as tools:
        assert (await use(tools, "a")).unwrap() == output


async def test_a_failure_gives_both_its_text_and_its_structured_content():
    async with mcp_tools(answering({"retry_in": 30}, "Too busy.", is_error=True)) as tools:
        message = (await use(tools, "a")).error.safe_message
    assert "Too busy." in message and '"retry_in":30' in message


@pytest.mark.parametrize(
    ("schema", "accepted", "refused"),
    [
        (LETTERS, "é", 5),
        ({"type": "string", "pattern": r"^(?<year>\d{4})$"}, "2026", 5),
        ({"type": "array", "items": LETTERS}, ["é"], [5]),
        ({"oneOf": [LETTERS, {"type": "string", "pattern": r"^\d+$"}]}, "12", 5),
        ({"type": "string", "not": LETTERS}, "12", 5),
        (
            {"type": "object", "patternProperties": {r"\p{L}": {}}, "additionalProperties": False},
            {"é": 1},
            5,
        ),
        ({"type": "string", "required": False}, "a", 5),
        ({"properties": {"n": {"type": "any", "required": True}}}, {"n": 1}, {}),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 9, "exclusiveMaximum": False}, 9, 10),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"type": "string", "$ref": "other.json#/word"}, "a", 5),
        ({"type": "string", "$ref": "#/definitions/lost"}, "a", 5),
        ({"type": "string", "$ref": "#lost"}, "a", 5),
        ({"definitions": {"a": {"id": "#a"}}, "allOf": [{"$ref": "#a"}], "maximum": 4}, 4, 5),
        ({"definitions": {"a": {"$id": "#a"}}, "allOf": [{"$ref": "#a"}], "maximum": 4}, 4, 5),
    ],
)
@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-04/schema#"}])
async def test_a_schema_in_another_dialect_is_checked_as_far_as_it_can_be(
    draft, schema, accepted, refused
):
    parameters = {**draft, "type": "object", "properties": {"value": schema}}
    async with mcp_tools(paged(["a"], schemas={"a": parameters})) as tools:
        assert (await use(tools, "a", value=accepted)).unwrap() == "a"
        assert isinstance((await use(tools, "a", value=refused)).error, InvalidArguments)


async def test_the_model_is_told_a_pattern_that_only_the_server_checks():
    schemas = {"a": {"type": "object", "properties": {"pattern": LETTERS}}}
    async with mcp_tools(paged(["a"], schemas=schemas)) as [tool]:
        assert LETTERS["pattern"] in tool.spec.parameters["properties"]["pattern"]["description"]


async def test_a_schema_that_works_is_not_changed():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"pair": {"items": [{"$ref": "#/definitions/a~1b"}], "not": {"const": 1}}},
        "definitions": {"a/b": {"pattern": "^a+$", "default": {"pattern": "("}}},
    }
    async with mcp_tools(paged(["a"], schemas={"a": schema})) as [tool]:
        assert tool.parameters == schema


@pytest.mark.parametrize("replaced", [["stderr"], ["stderr", "__stderr__"]])
def test_a_command_starts_where_standard_error_has_no_file_descriptor(replaced):
    script = f"""
import asyncio, io, sys
for name in {replaced!r}:
    setattr(sys, name, io.StringIO())
from agentkit_mcp import mcp_tools

async def main():
    async with mcp_tools({[*map(str, SHOP)]!r}, include=["sell"]) as [tool]:
        print(tool.name)

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "sell\n"


async def test_an_error_while_connected_is_not_wrapped_in_an_exception_group():
    with pytest.raises(ZeroDivisionError):
        async with mcp_tools(paged(["a"])).connect() as list_tools:
            assert [tool.name for tool in await list_tools()] == ["a"]
            raise ZeroDivisionError
