"""The data that the console needs beyond the run API. Only operators get it.

Ids and names are passed in the query, since they may hold slashes and dots.
"""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from agentkit.plugin import Inspector, to_json, wall_time
from agentkit_http._caller import id_prefix
from agentkit_http._console import _agents, _runs, _usage
from agentkit_http._console import _models as models
from agentkit_http._gateway import AuthenticatedRoute, caller_of, service_of
from agentkit_http._service import require_operator

_NOT_CACHED = {"Cache-Control": "no-store"}


async def _admit_operator(request: Request, response: Response) -> None:
    require_operator(caller_of(request), "use the console")
    response.headers.update(_NOT_CACHED)


router = APIRouter(
    prefix="/console/api", route_class=AuthenticatedRoute, dependencies=[Depends(_admit_operator)]
)
Name = Annotated[str, Query(min_length=1, max_length=1000)]


@router.get("/session")
async def get_session(request: Request) -> models.Session:
    caller = caller_of(request)
    return models.Session(
        user_id=caller.user_id,
        tenant_id=caller.tenant_id,
        now=wall_time(),
        id_prefix=id_prefix(caller),
    )


@router.get("/item")
async def get_item(request: Request, id: Name) -> models.Item:
    service, caller = service_of(request), caller_of(request)
    item = await service.item(caller, id)
    return await _runs.item_details(service, caller, item, await service.run(caller, item.run_id))


@router.get("/run")
async def get_run_details(request: Request, id: Name) -> models.RunDetails:
    service, caller = service_of(request), caller_of(request)
    return await _runs.run_details(service, caller, await service.run(caller, id, full=True))


@router.get("/steps")
async def get_steps(request: Request, id: Name) -> Response:
    run = await service_of(request).run(caller_of(request), id)
    steps = await _inspector_of(request).steps(run.run_id)
    return Response(to_json(steps), headers=_NOT_CACHED, media_type="application/json")


@router.get("/agents")
async def list_agent_summaries(request: Request) -> list[models.AgentSummary]:
    service = service_of(request)
    agents = service.offered | service.agents(caller_of(request))  # the offered ones come first
    return [*map(_agents.agent_summary, agents.values())]


@router.get("/agent")
async def get_agent(request: Request, name: Name) -> models.AgentDetails:
    caller = caller_of(request)
    agent = service_of(request).agent(caller, name)
    return _agents.agent_details(caller, agent, _inspector_of(request).panels(agent))


@router.post("/panel")
async def read_panel(request: Request, body: models.PanelRequest) -> models.PanelContent:
    caller = caller_of(request)
    panels = _inspector_of(request).panels(service_of(request).agent(caller, body.agent))
    return await _agents.read_panel(caller, panels, body.title, body.text)


@router.get("/usage")
async def get_usage(
    request: Request,
    since: Annotated[float, Query(ge=0, le=1e11)],
    seconds: Annotated[int, Query(ge=1, le=10**8)],
    periods: Annotated[int, Query(ge=1, le=400)],
) -> models.UsageReport:
    inspector, caller = _inspector_of(request), caller_of(request)
    return await _usage.usage_report(
        inspector, caller, since=since, seconds=seconds, periods=periods
    )


@router.get("/workload")
async def get_workload(request: Request) -> models.Workload:
    return await _usage.workload(service_of(request).runtime, caller_of(request))


def _inspector_of(request: Request) -> Inspector:
    inspector: Inspector = request.app.state.inspector
    return inspector
