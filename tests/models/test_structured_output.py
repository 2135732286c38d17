import dataclasses
import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from agentkit import ToolSpec
from agentkit_loop import LoopAgent
from tests.models.server import Reply
from tests.models.wires import ASK, CHAT, MESSAGES, RESPONSES, ask

PLAIN = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


class Line(BaseModel):
    quantity: int = Field(ge=1, description="How many.")
    unit: Literal["kg", "box"] | None = None


class Order(BaseModel):
    title: str
    lines: list[Line]


def enforced(wire, body):
    if wire is CHAT:
        return body.get("response_format", {}).get("json_schema")
    return body.get("text" if wire is RESPONSES else "output_config", {}).get("format")


def official(wire, server, **options):
    provider = "anthropic" if wire is MESSAGES else "openai"
    return wire.model("m", provider=provider, base_url=server.url, **options)


async def test_a_declared_type_is_enforced_as_a_closed_schema_and_comes_back(wire, server):
    server.will(wire.answer('{"title": "t", "lines": [{"quantity": 2, "unit": null}]}'))
    result = await LoopAgent("clerk", model=official(wire, server), output_type=Order).run("go")
    assert result.output == Order(title="t", lines=[Line(quantity=2)])

    format = enforced(wire, server.bodies[0])
    line = format["schema"]["properties"]["lines"]["items"]
    assert list(format["schema"]["properties"]) == ["title", "lines"]
    assert format["schema"]["additionalProperties"] is line["additionalProperties"] is False
    described = 'How many. {"minimum":1}'
    assert line["properties"]["quantity"] == {"type": "integer", "description": described}
    assert line["required"] == (["quantity"] if wire is MESSAGES else ["quantity", "unit"])
    assert wire is MESSAGES or format["strict"] is True


@pytest.mark.parametrize(
    "field",
    [
        {"type": "object", "additionalProperties": {"type": "integer"}},
        {"type": "object"},
        {"type": "array", "prefixItems": [{"type": "integer"}]},
        {"$ref": "#"},
        {},
        True,
        {"enum": [[1, 2], [3, 4]]},
        {"type": "array"},
    ],
    ids=["map", "any object", "tuple", "recursive", "anything", "true", "list enum", "any list"],
)
async def test_a_schema_that_cannot_be_closed_reaches_the_model_unchanged(wire, server, field):
    server.will(wire.answer("{}"))
    schema = {**PLAIN, "properties": {"a": field}}
    await ask(official(wire, server), dataclasses.replace(ASK, output_schema=schema))
    [body] = server.bodies
    if wire is MESSAGES:
        assert "output_config" not in body
        assert json.loads(body["system"].splitlines()[-1]) == schema
    else:
        assert (enforced(wire, body)["schema"], enforced(wire, body)["strict"]) == (schema, False)


@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=["chat", "responses"])
async def test_a_field_that_may_be_left_out_is_not_made_required(wire, server):
    server.will(wire.answer("{}"))
    schema = {**PLAIN, "required": []}
    await ask(official(wire, server), dataclasses.replace(ASK, output_schema=schema))
    assert enforced(wire, server.bodies[0])["schema"] == schema


@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=["chat", "responses"])
async def test_a_root_that_openai_refuses_is_asked_for_in_the_prompt(wire, server):
    server.will(wire.answer("[1, 2]"))
    agent = LoopAgent("clerk", model=official(wire, server), output_type=list[int])
    assert (await agent.run("go")).output == [1, 2]
    assert enforced(wire, server.bodies[0]) is None
    assert "JSON Schema" in json.dumps(server.bodies[0])


@pytest.mark.parametrize(
    ("provider", "tools", "kind"),
    [("ollama", False, "json_schema"), ("ollama", True, None), ("deepseek", False, "json_object")],
)
async def test_other_chat_servers_get_the_schema_in_a_form_that_they_take(
    server, provider, tools, kind
):
    server.will(CHAT.answer("{}"))
    specs = [ToolSpec("add", "Add.", PLAIN)] if tools else []
    request = dataclasses.replace(ASK, system="Be brief.", output_schema=PLAIN, tools=specs)
    await ask(CHAT.model("m", provider=provider, base_url=server.url), request)
    [body] = server.bodies
    assert body.get("response_format", {}).get("type") == kind
    lines = body["messages"][0]["content"].splitlines()
    assert (lines[0], json.loads(lines[-1])) == ("Be brief.", PLAIN)


@pytest.mark.parametrize(
    ("kind", "default", "count", "is_enforced"),
    [
        (str | None, None, 16, True),
        (str | None, None, 17, False),
        (str, "", 24, True),
        (str, "", 25, False),
    ],
)
async def test_a_schema_past_anthropics_limits_goes_in_the_prompt(
    server, kind, default, count, is_enforced
):
    server.will(MESSAGES.answer('{"rows": [{"f0": "a"}]}'))
    row = create_model("Row", **{f"f{n}": (kind, default) for n in range(count)})
    table = create_model("Table", rows=(list[row], ...))
    result = await LoopAgent("clerk", model=official(MESSAGES, server), output_type=table).run("go")
    [body] = server.bodies
    assert result.output.rows[0].f0 == "a"
    assert ("output_config" in body, "system" not in body) == (is_enforced, is_enforced)


@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=["chat", "responses"])
async def test_a_schema_past_openais_limits_is_not_strict(wire, server):
    server.will(wire.answer("{}"))
    schema = {**PLAIN, "properties": {"a": {"enum": list(range(1001))}}}
    await ask(official(wire, server), dataclasses.replace(ASK, output_schema=schema))
    assert enforced(wire, server.bodies[0])["strict"] is False


async def test_a_refused_schema_moves_to_the_prompt_for_that_request_only(wire, server, streamed):
    refusal = wire.error("invalid_request_error", "Schema is too complex for compilation.")
    server.will(Reply(refusal, 400), wire.answer("{}"), wire.answer("{}"))
    model, request = official(wire, server), dataclasses.replace(ASK, output_schema=PLAIN)
    for _ in range(2):
        await ask(model, request, streamed=streamed)
    assert [enforced(wire, body) is None for body in server.bodies] == [False, True, False]
    assert "JSON Schema" in json.dumps(server.bodies[1])


@pytest.mark.parametrize(
    ("combinator", "required"),
    [("oneOf", ["by"]), ("anyOf", ["by"]), ("allOf", ["by", "id", "email"])],
)
async def test_a_tool_with_alternatives_at_its_root_is_sent_as_one_object(
    wire, server, model, combinator, required
):
    def branch(name):
        properties = {"by": {"const": name}, name: {"type": "string"}}
        return {"type": "object", "properties": properties, "required": ["by", name]}

    schema = {combinator: [branch("id"), {"$ref": "#/$defs/E"}], "$defs": {"E": branch("email")}}
    server.will(wire.answer("ok"))
    await ask(model, dataclasses.replace(ASK, tools=[ToolSpec("find", "Find.", schema)]))
    [tool] = server.bodies[0]["tools"]
    sent = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    assert (sent["type"], sent["required"], combinator in sent) == ("object", required, False)
    assert list(sent["properties"]) == ["by", "id", "email"]
    assert sent["properties"]["by"] == {"anyOf": [{"const": "id"}, {"const": "email"}]}
    assert combinator in sent["description"]


async def test_an_effort_setting_and_a_schema_share_their_field(server):
    server.will(MESSAGES.answer("{}"))
    model = official(MESSAGES, server, settings={"output_config": {"effort": "low"}})
    await ask(model, dataclasses.replace(ASK, output_schema=PLAIN))
    assert server.bodies[0]["output_config"].keys() == {"format", "effort"}
