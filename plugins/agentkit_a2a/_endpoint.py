"""Passes a request to the SDK's dispatchers for JSON-RPC and HTTP+JSON, and serves the card."""

from collections.abc import AsyncGenerator, AsyncIterable
from email.utils import formatdate
from typing import Any

from a2a import types
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.utils.constants import A2A_JSON_MEDIA_TYPE, AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import ContentTypeNotSupportedError
from sse_starlette import EventSourceResponse
from sse_starlette.event import ensure_bytes
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route

from agentkit_a2a._access import Access
from agentkit_a2a._handler import RunHandler

_JSON = "application/json"
_MODES = ["text/plain", _JSON]
_LOADED_AT = formatdate(usegmt=True)


async def respond(request: Request, access: Access) -> Response:
    body, handler = await request.body(), RunHandler(access)
    sent_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body and sent_type not in (_JSON, A2A_JSON_MEDIA_TYPE):
        error = ContentTypeNotSupportedError(f"Send the body as {_JSON}.")
        if access.path == "/":
            return JSONResponse(build_error_response(None, error), 415)
        raise HTTPException(415, error.message)

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    scope = {**request.scope, "path": access.path, "root_path": "", "path_params": {}}
    for route in _routes(access, handler):
        match, found = route.matches(scope)
        if match is Match.FULL:
            response: Response = await route.endpoint(Request({**scope, **found}, receive))
            break
    else:
        raise HTTPException(404, "A2A has no such route.")
    if handler.refusal is not None:
        raise handler.refusal
    if isinstance(response, EventSourceResponse):  # it must count towards the caller's streams
        return access.stream(_frames(response.body_iterator))
    if access.path == AGENT_CARD_WELL_KNOWN_PATH:
        response.headers["Last-Modified"] = _LOADED_AT
    elif A2A_JSON_MEDIA_TYPE not in f"{sent_type} {request.headers.get('accept')}":
        response.headers["Content-Type"] = _JSON  # the client may not know the newer type
    return response


def _routes(access: Access, handler: RunHandler) -> list[Route]:
    if access.path == AGENT_CARD_WELL_KNOWN_PATH:
        return create_agent_card_routes(_card(access), cache_control="private, max-age=300")
    if access.path == "/":
        return create_jsonrpc_routes(handler, "/")
    # The SDK also has routes that take a tenant from the path. Ours comes from the caller.
    return [route for route in create_rest_routes(handler) if isinstance(route, Route)]


def _card(access: Access) -> types.AgentCard:
    agent = access.agent
    description = agent.description or f"The agent {agent.name}."
    skills = [
        types.AgentSkill(
            id=each.name,
            name=each.name,
            description=each.description or each.name,
            tags=[*each.tags] or [each.name],
            examples=each.examples,
        )
        for each in agent.capabilities
    ]
    whole = types.AgentSkill(
        id=agent.name, name=agent.name, description=description, tags=["agent"]
    )
    bearer = types.HTTPAuthSecurityScheme(scheme="Bearer")
    return types.AgentCard(
        name=agent.name,
        description=description,
        version=agent.version,
        supported_interfaces=[
            types.AgentInterface(url=access.url, protocol_binding=binding, protocol_version="1.0")
            for binding in ("JSONRPC", "HTTP+JSON")
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"bearer": types.SecurityScheme(http_auth_security_scheme=bearer)},
        default_input_modes=[*_MODES, "*/*"],
        default_output_modes=_MODES,
        skills=skills or [whole],
    )


async def _frames(events: AsyncIterable[Any]) -> AsyncGenerator[str, None]:
    async for event in events:
        yield ensure_bytes(event, "\n").decode()
