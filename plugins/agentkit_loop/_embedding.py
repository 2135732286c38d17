"""Computes the vectors of facts, and packs them into the facts' records."""

import struct
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

from agentkit import Embedder
from agentkit.plugin import current_context

_BATCH_SIZE = 128
Record = dict[str, Any]


async def with_vectors(embedder: Embedder, records: Sequence[Record]) -> list[Record]:
    """Return the records, each with a vector from this embedder. Those that have one keep it."""
    name = getattr(embedder, "name", None) or type(embedder).__name__
    result = list(records)
    missing = [index for index, record in enumerate(result) if record.get("embedder") != name]
    for start in range(0, len(missing), _BATCH_SIZE):
        batch = missing[start : start + _BATCH_SIZE]
        vectors = await embed(embedder, [searchable_text(result[index]) for index in batch])
        for index, vector in zip(batch, vectors, strict=True):
            packed = b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
            result[index] = result[index] | {"embedder": name, "vector": packed}
    return result


def vector_of(record: Record) -> Sequence[float]:
    """Unpack the vector that `with_vectors` put in a record."""
    packed = b64decode(record["vector"])
    return struct.unpack(f"<{len(packed) // 4}f", packed)


def searchable_text(record: Record) -> str:
    return f"{record['key']}: {record['value']}"


async def embed(embedder: Embedder, texts: Sequence[str]) -> Sequence[Sequence[float]]:
    """Embed the texts. Inside a run, the call goes through the run's context."""
    ctx = current_context()
    return await (embedder.embed(texts) if ctx is None else ctx.embed(embedder, texts))
