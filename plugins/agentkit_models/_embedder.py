"""Embeddings in OpenAI's format."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Unpack

from agentkit import UsageError
from agentkit.plugin import to_json
from agentkit_models._endpoint import SHAPE_ERRORS, ConnectionOptions, Endpoint, check_options
from agentkit_models._failures import AttemptError, missing_answer

_MAX_BATCH = 2048
# OpenAI allows 300,000 tokens in a request, and every token takes at least one byte.
_MAX_BATCH_BYTES = 300_000


class OpenAIEmbedder:
    """An embedder on any server that has OpenAI's embeddings API.

    Args:
        name: The name of the embedding model at the provider.
        dimensions: The length of each vector, for a model that can shorten them.
        batch_size: The most texts to send in one request, from 1 to 2,048.
        **options: The address, key and retries. See `ConnectionOptions`.

    Attributes:
        provider: The provider's name, or `"custom"` for an address that is not a known one.
        base_url: The address that requests go to.

    Raises:
        UsageError: An option is unknown or has a bad value.
    """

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
        """Turn texts into vectors, in as many requests as it takes.

        Args:
            texts: The texts to embed.

        Returns:
            One vector for each text, in the same order.

        Raises:
            ModelError: A request failed, and retrying did not help.
            UsageError: `texts` is a single string.
        """
        if isinstance(texts, str):
            raise UsageError(
                "embed() takes a list of texts, but got one string. Write embed([text])."
            )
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
            batch.append(text or " ")  # Providers refuse an empty string.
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
            raise AttemptError(f"the reply is not a list of embeddings ({error!r})") from None
        if len(vectors) != len(batch):
            raise AttemptError(f"the server sent {len(vectors)} vectors for {len(batch)} texts")
        return vectors
