"""The replies to requests that fail. None of them holds a traceback or a backend's message."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from agentkit import AgentStopped, BusError, DataError, NotFound, StoreError
from agentkit_http._models import ErrorReply, FieldProblem

log = logging.getLogger("agentkit")
_MAX_FIELD_PROBLEMS = 20
_MEANINGS = {
    401: "The request has no valid credentials.",
    403: "The caller may not do this, or the request comes from a page of another origin.",
    404: "It does not exist, or it belongs to somebody else.",
    409: "The run or the item is not in a state that allows this.",
    413: "The body is too large.",
    422: "The request is malformed. `fields` says where.",
    429: "The caller has too many open runs or streams.",
    503: "The store is down, or the server is stopping. Try again.",
}


class ApiError(HTTPException):
    """Raise this in a route to refuse the request. The client is shown the message."""

    def __init__(self, status: int, message: str, *, fields: Sequence[FieldProblem] = ()) -> None:
        super().__init__(status, message)
        self.fields = fields


def invalid(field: str, message: str) -> ApiError:
    """Return the error for a request that has one bad field."""
    return ApiError(422, f"{field}: {message}", fields=[FieldProblem(field=field, message=message)])


def not_json() -> ApiError:
    """Return the error for a body that was sent with another content type, or with none."""
    return invalid("body", "Send JSON, with the content type application/json.")


def not_found(what: str, name: str) -> ApiError:
    return ApiError(404, f"There is no {what} {name[:200]!r}.")


def as_api_error(error: Exception) -> ApiError:
    """Decide what a client is told about an exception, and log it if the fault is the server's."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):  # FastAPI parses only a body that is declared as JSON
            return not_json()
        fields = [*map(_field_problem, error.errors()[:_MAX_FIELD_PROBLEMS])]
        summary = "; ".join(f"{each.field}: {each.message}" for each in fields)
        return ApiError(422, summary, fields=fields)
    if isinstance(error, HTTPException):
        if error.status_code == 400 and error.__cause__ is not None:  # FastAPI could not parse it
            return invalid("body", "It is not JSON in UTF-8, or it is nested too deeply.")
        return ApiError(error.status_code, str(error.detail))
    if isinstance(error, DataError):
        return invalid("body", error.safe_message)
    if isinstance(error, NotFound):  # it was deleted after the request had been checked
        return ApiError(404, "The run or the item does not exist.")
    if isinstance(error, AgentStopped):
        return ApiError(503, "The server is stopping. Try again.")
    if isinstance(error, StoreError | BusError):
        log.warning("A request was refused because a backend failed: %s", error)
        return ApiError(503, "The store or the bus is not available. Try again.")
    log.error("A request failed", exc_info=error)
    return ApiError(500, "The server failed. Its log says why.")


def error_response(error: Exception) -> JSONResponse:
    refusal = as_api_error(error)
    headers: dict[str, str] = {}
    if refusal.status_code == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif refusal.status_code in (429, 503):
        headers["Retry-After"] = "1"
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
    reply = ErrorReply(detail=_encodable(refusal.detail), fields=[*refusal.fields])
    return JSONResponse(reply.model_dump(), refusal.status_code, headers)


def add_error_handlers(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> JSONResponse:
        return error_response(error)

    for kind in (HTTPException, RequestValidationError, StoreError, BusError):
        app.add_exception_handler(kind, handle)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe error replies, for the `responses=` of a route."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorReply"}}}
    described: dict[int | str, dict[str, Any]] = {
        status: {"description": _MEANINGS[status], "content": content} for status in statuses
    }
    return described


def _field_problem(problem: Mapping[str, Any]) -> FieldProblem:
    """Leave out the value that was sent, which may be a secret or very large."""
    place = problem["loc"][1:] if problem["type"] != "json_invalid" else ()
    field = ".".join(map(str, place))[:200] or "body"
    return FieldProblem(field=_encodable(field), message=_encodable(problem["msg"][:500]))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
