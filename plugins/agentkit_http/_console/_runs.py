"""Describes runs and pending items, and turns a chat message into a task."""

from typing import Any

from agentkit import DataError, File, Image, Pending, RunInfo, Task, UsageError
from agentkit.plugin import to_data
from agentkit_http._caller import Caller
from agentkit_http._console import _models as models
from agentkit_http._errors import invalid
from agentkit_http._service import RunService
from agentkit_http._views import summary_view

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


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
    details: dict[str, Any] = {
        "data": run.task.data,
        "output": to_data(run.result.output),
        "tokens": run.result.usage.total_tokens,
        "usd": run.result.usage.usd,
        "duration": run.result.duration,
        "trust": run.result.trust,
        "version": run.version,
        "queue": run.queue,
        "retry_of": run.retry_of,
        "retried_as": run.retried_as,
        "questions": [await item_details(service, caller, item, run) for item in run.questions],
        "signals": run.signals,
        "files": ["an image"] * len(run.task.images)
        + [file.name or file.media_type for file in run.task.files],
    }
    return models.RunDetails(**dict(summary_view(caller, run)) | details)


def task_in(message: models.ChatMessage) -> Task[Any]:
    images, files = [], []
    try:
        for each in message.attachments:
            if each.media_type in _IMAGE_TYPES:
                images.append(Image.from_bytes(each.data, each.media_type))
            else:
                files.append(File.from_bytes(each.data, each.media_type, name=each.name))
    except (UsageError, DataError) as error:
        raise invalid("attachments", str(error)) from None
    try:
        return Task(message.prompt, data=message.data or {}, images=images, files=files)
    except (UsageError, DataError) as error:
        raise invalid("prompt", str(error)) from None
