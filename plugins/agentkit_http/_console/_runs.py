"""Describes runs and pending items in more detail than the run API does."""

from agentkit import Pending, RunInfo
from agentkit.plugin import to_data
from agentkit_http._caller import Caller
from agentkit_http._console import _models as models
from agentkit_http._service import RunService
from agentkit_http._views import summary_view


async def item_details(
    service: RunService, caller: Caller, item: Pending, run: RunInfo
) -> models.Item:
    agent = service.agents(caller).get(item.agent)
    tool = agent.tools.get(item.tool) if agent and item.tool else None
    return models.Item(
        **to_data(item),
        prompt=run.task.prompt,
        tool_description=tool.description if tool else "",
        may_answer=item.decision is None and await service.may_answer(caller, item),
    )


async def run_details(service: RunService, caller: Caller, run: RunInfo) -> models.RunDetails:
    """Describe a run that was inspected in full."""
    assert run.result is not None
    files = [file.name or file.media_type for file in run.task.files]
    return models.RunDetails(
        **dict(summary_view(caller, run)),
        data=dict(run.task.data),
        output=to_data(run.result.output),
        tokens=run.result.usage.total_tokens,
        usd=run.result.usage.usd,
        duration=run.result.duration,
        trust=run.result.trust,
        version=run.version,
        queue=run.queue,
        questions=[await item_details(service, caller, item, run) for item in run.questions],
        signals=[*run.signals],
        files=files + ["an image"] * len(run.task.images),
    )
