"""Makes a task from what a client sent, and names the field that is wrong."""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from agentkit import DataError, File, Task, UsageError
from agentkit.plugin import to_data
from agentkit_http._errors import invalid
from agentkit_http._models import NewRun


@contextmanager
def reading(field: str) -> Iterator[None]:
    """Turn the kernel's refusal of a value into status 422."""
    try:
        yield
    except (UsageError, DataError) as error:
        raise invalid(field, str(error)) from None


def file_from(field: str, base64: str, media_type: str, name: str | None = None) -> File:
    try:
        content = b64decode(base64, validate=True)
    except ValueError:
        raise invalid(field, "The content must be encoded as base64.") from None
    with reading(field):
        return File.from_bytes(content, media_type, name=name)


def task_in(body: NewRun) -> Task[Any]:
    files = [
        file_from(f"files.{index}", file.data, file.media_type, file.name)
        for index, file in enumerate(body.files or ())
    ]
    with reading("data"):
        data = to_data(body.data) or {}
    with reading("prompt"):
        return Task(body.prompt, data=data, files=files)
