"""Measures routing in nine languages: `python -m tests.benchmarks.language_quality [NAME ...]`.

Each NAME is an embedder. Each language has four agents with four examples each, 16 requests for
them, and 20 requests that fit none.
"""

import json
import sys
import warnings
from pathlib import Path

import anyio

from agentkit import BaseAgent, Capability, Runtime
from agentkit_blackboard import SemanticRouter
from tests.benchmarks.conversation_quality import Remembering

SAMPLE = Path(__file__).parent.parent / "blackboard" / "routing_sample" / "languages.jsonl"
LANGUAGES = {
    each["language"]: each for each in map(json.loads, SAMPLE.read_text("utf-8").splitlines())
}


def router_for(embedder, *languages):
    """Return a router whose agents have examples in each of these languages."""
    agents = []
    for name in LANGUAGES["en"]["examples"]:
        examples = [text for each in languages for text in LANGUAGES[each]["examples"][name]]
        agents.append(BaseAgent(name, capabilities=[Capability(name, examples=examples)]))
    return SemanticRouter(agents, embedder)


async def measure(router, language):
    """Return the shares of requests routed rightly and wrongly, and of off-topic ones refused."""
    requests = LANGUAGES[language]["requests"]
    routes = [(name, (await router.route(t)).agent) for name in requests for t in requests[name]]
    off_topic = [(await router.route(text)).agent for text in LANGUAGES[language]["off_topic"]]
    return (
        sum(got == wanted for wanted, got in routes) / len(routes),
        sum(got not in (wanted, None) for wanted, got in routes) / len(routes),
        off_topic.count(None) / len(off_topic),
    )


async def main(embedders):
    for name in embedders:
        embedder = Remembering(Runtime().embedder(name))
        print(f"{name}: right, wrong and refused, with examples in")
        print(f"{'':4}{'that language':>16}{'English':>16}{'both':>16}")
        for language in LANGUAGES:
            cells = []
            for examples in ([language], ["en"], dict.fromkeys(["en", language])):
                with warnings.catch_warnings(record=True, action="always") as caught:
                    shares = await measure(router_for(embedder, *examples), language)
                cells.append("".join(f"{100 * each:5.0f}" for each in shares) + " !"[bool(caught)])
            print(f"{language:4}{''.join(cells)}")
    print("A ! marks a warning that the embedder cannot read the examples.")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:] or ["local", "lexical"])
