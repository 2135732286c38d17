"""Embeddings in OpenAI's format."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Unpack

from agentkit import UsageError
from agentkit.plugin import to_json
from agentkit_models._endpoint import SHAPE_ERRORS, ConnectionOptions, Endpoint, check_options
from agentkit_models._failures import Failure, missing_answer

_MAX_BATCH = 2048
_MAX_BATCH_BYTES = 300_000  # the limit is as many tokens, and no token is less than a byte


class OpenAIEmbedder:
    """An embedder on any server that speaks OpenAI's embeddings API."""

    def __init__(
        self,
        name: str,
        *,
        dimensions: int | None = None,
        batch_size: int = 100,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        check_options(self, options, ConnectionOptions.__optional_keys__)
        if not 1 <= batch_size <= _MAX_BATCH:
            raise UsageError(
                f"batch_size must be between 1 and {_MAX_BATCH:,}, but got {batch_size}."
            )
        self._endpoint = Endpoint(name, "/embeddings", options)
        self.name = name
        self.provider = self._endpoint.address.provider
        self.base_url = self._endpoint.base_url
        self.dimensions = dimensions
        self._batch_size = batch_size

    async def embed(self, texts: Sequence[str], /) -> list[list[float]]:
        """One vector for each text, in order. Failures are `ModelError`."""
        if isinstance(texts, str):
            raise UsageError("embed() takes a list of texts, not one string.")
        vectors: list[list[float]] = []
        for batch in self._batches(texts):
            vectors += await self._endpoint.retrying(partial(self._attempt, batch))
        return vectors

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self.base_url!r})"

    def _batches(self, texts: Sequence[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        total = 0
        for text in texts:
            size = len(to_json(text))
            if batch and (len(batch) == self._batch_size or total + size > _MAX_BATCH_BYTES):
                yield batch
                batch, total = [], 0
            batch.append(text or " ")  # an empty string is refused
            total += size
        if batch:
            yield batch

    async def _attempt(self, batch: list[str]) -> list[list[float]]:
        body: dict[str, Any] = {"model": self.name, "input": batch, "encoding_format": "float"}
        if self.dimensions is not None:
            body["dimensions"] = self.dimensions
        reply = await self._endpoint.post(to_json(body))
        try:
            if not reply.get("data"):
                raise missing_answer(reply)
            rows = sorted(reply["data"], key=lambda row: row.get("index") or 0)
            vectors = [list(map(float, row["embedding"])) for row in rows]
        except SHAPE_ERRORS as error:
            raise Failure(f"the reply is not a list of embeddings ({error!r})") from None
        if len(vectors) != len(batch):
            raise Failure(f"it sent {len(vectors)} vectors for {len(batch)} texts")
        return vectors
