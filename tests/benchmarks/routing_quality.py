"""How well the router chooses and abstains: `python routing_quality.py FOLDER`.

The folder holds routes.jsonl (name, description, examples) and queries.jsonl (query, and route
or null). The exit status is 1 if a figure is below its floor.
"""

import json
import random
import sys
from pathlib import Path

import anyio

from agentkit import Capability, FunctionAgent
from agentkit_blackboard import LexicalEmbedder, LocalEmbedder, SemanticRouter

FLOORS = {  # top-1, kept, refused
    ("local", "examples", "all"): (91, 90, 80),
    ("local", "descriptions", "all"): (0, 90, 30),
    ("local", "examples", "4"): (91, 85, 80),
    ("local", "descriptions", "4"): (0, 0, 0),
    ("lexical", "examples", "all"): (79, 0, 0),
    ("lexical", "examples", "4"): (79, 0, 0),
}


class Remembering:
    def __init__(self, embedder):
        self.embedder, self.known = embedder, {}

    async def embed(self, texts):
        new = [text for text in texts if text not in self.known]
        self.known.update(zip(new, await self.embedder.embed(new), strict=True))
        return [self.known[text] for text in texts]


def agent_for(route, texts):
    examples = route["examples"] if texts == "examples" else []
    offer = Capability(route["name"], description=route["description"], examples=examples)
    return FunctionAgent(lambda prompt: prompt, name=route["name"], capabilities=[offer])


async def score(embedder, groups, queries, texts):
    right, kept, refused = [], [], []
    for routes in groups:
        router = SemanticRouter([agent_for(route, texts) for route in routes], embedder)
        names = {route["name"] for route in routes}
        for query in queries:
            if query["route"] in names:
                decision = await router.route(query["query"])
                right.append(decision.candidates[0].agent == query["route"])
                kept.append(decision.agent is not None)
            elif query["route"] is None:
                refused.append((await router.route(query["query"])).agent is None)
    return [100 * sum(each) / len(each) for each in (right, kept, refused)]


async def main(folder):
    routes, queries = (
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("routes", "queries")
    )
    embedders = {"local": Remembering(LocalEmbedder()), "lexical": Remembering(LexicalEmbedder())}
    for embedder in embedders.values():
        await embedder.embed([query["query"] for query in queries])
    choose = random.Random(0)
    groups = {"all": [routes], "4": [choose.sample(routes, 4) for _ in range(20)]}
    missed = False
    print("embedder  texts         agents  top-1   kept  refused")
    for (name, texts, size), floors in FLOORS.items():
        figures = await score(embedders[name], groups[size], queries, texts)
        low = any(figure < floor for figure, floor in zip(figures, floors, strict=True))
        missed |= low
        shown = " ".join(f"{figure:6.1f}" for figure in figures)
        print(f"{name:9} {texts:13} {size:6} {shown}{f'  below {floors}' if low else ''}")
    return missed


if __name__ == "__main__":
    sys.exit(anyio.run(main, Path(sys.argv[1])))
