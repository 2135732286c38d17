"""A router with so many texts that each route is compared only with those near it."""

import tracemalloc
from functools import cache
from zlib import crc32

import numpy as np
import pytest

from agentkit import BaseAgent, Capability
from agentkit_blackboard import SemanticRouter


@cache
def noise(text):
    return np.random.default_rng(crc32(text.encode())).normal(size=64)


class Families:
    """Vectors for texts such as `7 example 2`, where routes come in families of five alike."""

    def __init__(self):
        self.embedded = []

    def vector(self, text):
        if not (route := text.split()[0]).isdigit():
            return noise(text)
        family = noise(f"family {int(route) // 5}")
        return family + 0.5 * noise(f"route {route}") + 0.5 * noise(text)

    async def embed(self, texts):
        self.embedded += texts
        return [self.vector(text) for text in texts]


def route(n, examples):
    texts = [f"{n} example {k}" for k in range(examples)]
    return BaseAgent(f"r{n}", capabilities=[Capability("c", description=f"{n}", examples=texts)])


@pytest.mark.parametrize("sizes", [[20] * 200, [4200], [4200, 0, 3]], ids=["even", "one", "uneven"])
async def test_it_tells_neighbours_apart_and_abstains_on_the_rest(sizes):
    router = SemanticRouter([route(n, size) for n, size in enumerate(sizes)], Families())
    chosen = [(await router.route(f"{n % len(sizes)} asks {n}")).agent for n in range(200)]
    assert sum(name == f"r{n % len(sizes)}" for n, name in enumerate(chosen)) >= 180
    refused = [(await router.route(f"other {n}")).agent is None for n in range(50)]
    assert sum(refused) >= 45


async def test_after_edits_it_decides_as_a_new_router_would_and_embeds_only_what_is_new():
    agents = [route(n, 20) for n in range(201)]
    edited = SemanticRouter(agents[:-1], embedder := Families())
    await edited.route("3 asks")
    embedder.embedded.clear()
    edited.remove("r0")
    edited.add(agents[-1])
    fresh = SemanticRouter(agents[1:], Families())
    for router in (edited, fresh):
        router.add_example("r9", "other 1")
    asked = ["0 asks", "200 asks", "77 asks", "other 1"]
    for text in asked:
        ours, theirs = await edited.route(text), await fresh.route(text)
        assert ours.agent == theirs.agent != "r0"
        assert ours.confidence == pytest.approx(theirs.confidence, abs=1e-3)
    assert ours.agent == "r9" and len(embedder.embedded) == len(asked) + 21 + 1


async def test_it_holds_each_vector_once():
    await SemanticRouter([route(0, 1)], Families()).route("0 asks")  # so that no import is counted
    vectors = np.random.default_rng(0).normal(size=(512, 1024))

    class Wide:
        async def embed(self, texts):
            return vectors[: len(texts)]

    router = SemanticRouter([route(n, 99) for n in range(50)], Wide())
    tracemalloc.start()
    try:
        await router.route("0 asks")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    once = 5000 * 1024 * 4
    assert once < held < 1.25 * once and peak < 1.75 * once
