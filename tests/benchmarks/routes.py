"""The routing workload: clusters of vectors that are looked up, so that embedding costs nothing."""

import itertools
from collections import defaultdict

import numpy as np

from tests.benchmarks import workloads

RANDOM = np.random.default_rng(0)
ROUTES = {f"route{n}": [f"example {n} {k}" for k in range(10)] for n in range(150)}
QUERIES = {f"query {n}": name for n, name in enumerate(ROUTES)}
VECTORS = defaultdict(lambda: RANDOM.normal(size=384).tolist())  # any other text is unrelated
for (name, examples), query in zip(ROUTES.items(), QUERIES, strict=True):
    centre = RANDOM.normal(size=384)
    for text in (name, query, *examples):
        vector = centre + RANDOM.normal(size=384) * 0.7
        VECTORS[text] = (vector / np.linalg.norm(vector)).tolist()


async def measure(route):
    queries = itertools.cycle(QUERIES.items())

    async def one():
        query, expected = next(queries)
        assert await route(query) == expected

    return {"cpu_us": 1e6 * await workloads.cpu_seconds(one, batch_size=len(QUERIES))}
