"""Middleware and models that tests and the command line give to every run in the process."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentkit._ports._model import ModelChoice
from agentkit._runs._config import AnyMiddleware

interceptors: list[tuple[AnyMiddleware, ModelChoice | None]] = []


@contextmanager
def intercept(middleware: AnyMiddleware, *, model: ModelChoice | None = None) -> Iterator[None]:
    """Give this middleware and this model to every run that the process begins in the block."""
    entry = middleware, model
    interceptors.append(entry)
    try:
        yield
    finally:
        interceptors.remove(entry)
