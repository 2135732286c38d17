"""The routes of the run API. Their docstrings are part of the OpenAPI document."""

from collections.abc import AsyncGenerator
from operator import length_hint
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Body, Header, Path, Query, Request, Response

from agentkit import PendingKind, RunStatus, Runtime, WaitKind
from agentkit_http import _models as models
from agentkit_http import _views as views
from agentkit_http._caller import Caller
from agentkit_http._errors import ApiError, documented, not_json
from agentkit_http._gateway import AuthenticatedRoute, caller_of, gateway_of, service_of
from agentkit_http._inputs import task_in
from agentkit_http._sse import MEDIA_TYPE, EventStreamResponse

router = APIRouter(
    prefix="/v1", route_class=AuthenticatedRoute, responses=documented(401, 403, 413, 422, 503)
)
public_router = APIRouter(responses=documented(403, 413))

_BATCH_SIZE = 16_384
_BATCH_DELAY = 0.05
"""Seconds between two reads of a stream. Events come in bursts, which one read then gets whole."""
_MAX_EVENT_ID = 10**12 - 1
RunId = Annotated[str, Path(description="The run's full id, or the id that the caller chose.")]
ItemId = Annotated[str, Path(description="The id of the pending item.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items to list.")]
After = Annotated[str | None, Query(max_length=1000, description="`next` of the previous page.")]
Filter = Annotated[str | None, Query(min_length=1, max_length=512)]


@public_router.get("/healthz", responses=documented(503), tags=["server"])
async def check_health(request: Request) -> models.Health:
    """Say whether the server is taking work and its store answers. It needs no credentials."""
    await gateway_of(request).check_ready()
    await service_of(request).runtime.store.get("healthz")
    return models.Health()


@router.post("/runs", status_code=202, responses=documented(404, 409, 429), tags=["runs"])
async def start_run(request: Request, body: models.NewRun) -> models.AcceptedRun:
    """Start a run. It is stored before the reply, and goes on whatever becomes of the client."""
    service, caller = service_of(request), caller_of(request)
    agent, task = service.agent(caller, body.agent), task_in(body)
    return await service.start(caller, agent, task, run_id=body.run_id, session_id=body.session_id)


# A run's id may hold slashes, so this comes before the route that would take `/events` as a part.
@router.get(
    "/runs/{run_id:path}/events",
    response_class=Response,
    responses={
        200: {"description": "The events, up to and including `result`."},
        204: {"description": "The run has ended, and the client has seen all of its events."},
        **documented(404, 409, 429),
    },
    tags=["runs"],
)
async def stream_events(
    request: Request,
    run_id: RunId,
    last_event_id: Annotated[
        int, Header(ge=0, le=_MAX_EVENT_ID, description="The id of the last event that was seen.")
    ] = 0,
    after: Annotated[
        int, Query(ge=0, le=_MAX_EVENT_ID, description="Is used if there is no `Last-Event-ID`.")
    ] = 0,
) -> Response:
    """Stream a run's events as server-sent events, each with an id and with JSON as its data.

    The stream stays open while the run is paused. If it ends before the `result` event, connect
    again, to any process, with `Last-Event-ID`.
    """
    gateway, caller = gateway_of(request), caller_of(request)
    runtime, after = gateway.service.runtime, last_event_id or after
    info = await gateway.service.run(caller, run_id)
    if not info.records_events:
        raise ApiError(409, "This run does not record its events.")
    if after and info.has_ended:
        async with runtime.watch(info.run_id, after=after) as events:
            if await anext(events, None) is None:  # only 204 keeps a browser from reconnecting
                return Response(status_code=204, media_type=MEDIA_TYPE)
    return EventStreamResponse(gateway, caller, _frames(runtime, caller, info.run_id, after))


@router.get("/runs/{run_id:path}", responses=documented(404), tags=["runs"])
async def get_run(request: Request, run_id: RunId) -> models.Run:
    """Get a run, with its status and its output."""
    caller = caller_of(request)
    return views.run_view(caller, await service_of(request).run(caller, run_id, full=True))


@router.get("/runs", responses=documented(404), tags=["runs"])
async def list_runs(
    request: Request,
    status: RunStatus | None = None,
    agent: Filter = None,
    user_id: Filter = None,
    tenant_id: Filter = None,
    session_id: Filter = None,
    waiting_for: WaitKind | None = None,
    roots_only: bool = False,
    limit: Limit = 100,
    after: After = None,
) -> models.RunPage:
    """List the runs that the caller can see, newest first."""
    caller = caller_of(request)
    found = await service_of(request).runs(
        caller,
        status=status,
        agent=agent,
        user_id=user_id,
        tenant_id=tenant_id,
        session_id=session_id,
        waiting_for=waiting_for,
        roots_only=roots_only,
        limit=limit,
        after=after,
    )
    return models.RunPage(
        items=[views.summary_view(caller, info) for info in found],
        next=found[-1].run_id if len(found) == limit else None,
    )


@router.post("/runs/{run_id:path}/signals/{name}", responses=documented(404), tags=["runs"])
async def send_signal(
    request: Request,
    run_id: RunId,
    name: Annotated[str, Path(description="The name that the run waits for.")],
    payload: Annotated[Any, Body()] = None,
    key: Annotated[
        str | None, Query(description="A second signal with the same key is ignored.")
    ] = None,
) -> models.SentSignal:
    """Send a signal to a run. The body is its payload. Only an operator may do this."""
    if isinstance(payload, bytes):
        raise not_json()
    info = await service_of(request).signal(caller_of(request), run_id, name, payload, key=key)
    return models.SentSignal(run_id=info.run_id, name=name)


@router.post("/runs/{run_id:path}/cancel", responses=documented(404), tags=["runs"])
async def cancel_run(request: Request, run_id: RunId) -> models.Cancellation:
    """End a run for good. Only an operator may cancel a run that has anything to undo."""
    cancelled = await service_of(request).cancel(caller_of(request), run_id)
    return models.Cancellation(cancelled=cancelled)


@router.post(
    "/runs/{run_id:path}/retry", status_code=202, responses=documented(404, 409), tags=["runs"]
)
async def retry_run(request: Request, run_id: RunId) -> models.AcceptedRun:
    """Continue a failed run as a new run. Only an operator may do this."""
    return await service_of(request).retry(caller_of(request), run_id)


@router.get("/pending", responses=documented(404), tags=["pending"])
async def list_pending(
    request: Request,
    run_id: Filter = None,
    kind: PendingKind | None = None,
    user_id: Filter = None,
    tenant_id: Filter = None,
    limit: Limit = 100,
    after: After = None,
) -> models.PendingPage:
    """List the unanswered items that the caller can see, oldest first."""
    found = await service_of(request).pending(
        caller_of(request),
        run_id=run_id,
        kind=kind,
        user_id=user_id,
        tenant_id=tenant_id,
        limit=limit,
        after=after,
    )
    return models.PendingPage(
        items=[*map(views.pending_view, found)], next=found[-1].id if len(found) == limit else None
    )


@router.post("/pending/{item_id}/approve", responses=documented(404, 409), tags=["pending"])
async def approve(
    request: Request, item_id: ItemId, body: models.Approval | None = None
) -> models.PendingItem:
    """Let a call go ahead, or answer yes. The run is then resumed in the background."""
    service, caller, arguments = service_of(request), caller_of(request), body and body.arguments
    return views.pending_view(await service.answer(caller, item_id, "approve", arguments=arguments))


@router.post("/pending/{item_id}/reject", responses=documented(404, 409), tags=["pending"])
async def reject(
    request: Request, item_id: ItemId, body: models.Rejection | None = None
) -> models.PendingItem:
    """Refuse a call, or answer no. The run is then resumed in the background."""
    service, caller, reason = service_of(request), caller_of(request), body and body.reason
    return views.pending_view(await service.answer(caller, item_id, "reject", reason=reason))


@router.post("/pending/{item_id}/resolve", responses=documented(404, 409), tags=["pending"])
async def resolve(request: Request, item_id: ItemId, body: models.Resolution) -> models.PendingItem:
    """Supply a call's output. The run is then resumed in the background."""
    service, caller = service_of(request), caller_of(request)
    return views.pending_view(await service.answer(caller, item_id, "resolve", output=body.output))


@router.get("/agents", tags=["server"])
async def list_agents(request: Request) -> models.AgentList:
    """List the agents that the caller can start."""
    agents = service_of(request).agents(caller_of(request))
    return models.AgentList(items=[*map(views.agent_view, agents.values())])


async def _frames(
    runtime: Runtime, caller: Caller, run_id: str, after: int
) -> AsyncGenerator[str, None]:
    batch = ""
    async with runtime.watch(run_id, after=after) as events:
        async for event in events:
            if views.is_visible(caller, event):
                batch += f"id: {event.id}\ndata: {views.event_json(caller, event)}\n\n"
            if batch and (len(batch) > _BATCH_SIZE or not length_hint(events)):
                yield batch
                batch = ""
                if event.type != "result" and not length_hint(events):
                    await anyio.sleep(_BATCH_DELAY)
