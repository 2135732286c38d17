"""Adds to the OpenAPI document what FastAPI cannot work out from the routes."""

from functools import reduce
from operator import or_
from typing import Any, get_args

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from agentkit import Event, ResultEvent
from agentkit_http import _models as models
from agentkit_http._sse import MEDIA_TYPE

_SCHEMAS = "#/components/schemas/"


def openapi_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    schemas = document["components"]["schemas"]
    events = [models.ResultEvent if kind is ResultEvent else kind for kind in get_args(Event)]
    for name, kind in (("Event", reduce(or_, events)), ("ErrorReply", models.ErrorReply)):
        schema = TypeAdapter(kind).json_schema(
            mode="serialization", ref_template=_SCHEMAS + "{model}"
        )
        schemas |= schema.pop("$defs") | {name: schema}
    stream = document["paths"]["/v1/runs/{run_id}/events"]["get"]["responses"]["200"]
    stream["content"] = {MEDIA_TYPE: {"schema": _frame_schema({"$ref": _SCHEMAS + "Event"})}}
    document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"bearer": []}]
    document["paths"]["/healthz"]["get"]["security"] = []
    return document


def _frame_schema(data: dict[str, Any]) -> dict[str, Any]:
    """Describe one server-sent event, whose data is JSON."""
    text = {"type": "string", "contentMediaType": "application/json", "contentSchema": data}
    return {"type": "object", "properties": {"id": {"type": "string"}, "data": text}}
