"""Measures how often follow-ups stay and new subjects move: `python conversation_quality.py`.

It runs the conversations in tests/blackboard/routing_sample through an orchestrator, with all eight
agents and with groups of three. Give the names of embedders as arguments, to try others.
"""

import json
import random
import sys
from pathlib import Path

import anyio

from agentkit import Capability, FunctionAgent, Runtime, Task
from agentkit_blackboard import LexicalEmbedder, Orchestrator

SAMPLE = Path(__file__).parent.parent / "blackboard" / "routing_sample"


class Remembering:
    def __init__(self, embedder):
        self.embedder, self.known = embedder, {}

    async def embed(self, texts):
        if new := [text for text in texts if text not in self.known]:
            self.known.update(zip(new, await self.embedder.embed(new), strict=True))
        return [self.known[text] for text in texts]


def sample(name):
    return [json.loads(line) for line in (SAMPLE / f"{name}.jsonl").read_text().splitlines()]


def agent_for(route, answer):
    offer = Capability(route["name"], description=route["description"], examples=route["examples"])
    return FunctionAgent(lambda: answer, name=route["name"], capabilities=[offer])


async def measure(embedder, size, conversations):
    """Return the shares of follow-ups that stay, of new subjects that move, and that arrive."""
    chance, stayed, moved, arrived = random.Random(0), [], [], []
    for conversation in conversations:
        own, routes = conversation["agent"], sample("routes")
        others = chance.sample([route for route in routes if route["name"] != own], size - 1)
        group = [*others, *(route for route in routes if route["name"] == own)]
        agents = [agent_for(route, conversation["answer"]) for route in group]
        desk = Orchestrator("desk", agents=agents, embedder=embedder, examples=0)
        names = {route["name"] for route in others}
        subjects = [each for each in sample("new_subjects") if each["route"] in names]
        messages = [{"query": text, "route": own} for text in conversation["follow_ups"]]
        for number, message in enumerate([*messages, *subjects]):
            await desk.run(Task(conversation["prompt"], capability=own), session_id=f"s{number}")
            agent = (await desk.run(message["query"], session_id=f"s{number}")).agent
            if message["route"] == own:
                stayed.append(agent == own)
            else:
                moved.append(agent != own)
                arrived.append(agent == message["route"])
    return [sum(each) / len(each) for each in (stayed, moved, arrived)]


async def main(names):
    print("embedder  agents   stay   move  arrive")
    for name in names:
        embedder = Runtime().embedder(name)
        embedder = embedder if isinstance(embedder, LexicalEmbedder) else Remembering(embedder)
        for size in (8, 3):
            shares = await measure(embedder, size, sample("conversations"))
            print(f"{name:9} {size:6}", *(f"{100 * share:6.1f}" for share in shares))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:] or ["local", "lexical"])
