"""A tool loop on each wire format, whole and streamed, against a real server.

It checks the protocol, not the model. A fault on the wire fails at once. A model that calls no
tool, or never answers, is asked again, since a small one does that now and then.
"""

import argparse
import json
import os
import sys

import anyio

from agentkit_loop import AnswerCutOff, LoopAgent, NoProgress, StepLimitReached
from agentkit_models import AnthropicMessages, OpenAICompatible, OpenAIResponses

FORMATS = {"chat": OpenAICompatible, "responses": OpenAIResponses, "messages": AnthropicMessages}
CITIES = ["Tokyo", "Paris", "London", "Berlin", "Rome"] * 2


class Wandered(Exception):
    """The model did not do as asked, which says nothing of the wire."""


class Broken(Exception):
    """The server or our adapter is at fault."""


async def attempt(model, city, *, streamed, max_tokens):
    asked, steps, events = [], [], []

    async def get_weather(city: str) -> str:
        """Get the current weather for a city."""
        asked.append(city)
        return f"It is 21 degrees and sunny in {city}."

    agent = LoopAgent(
        "live",
        model=model,
        tools=[get_weather],
        builtins=False,
        max_steps=3,
        max_tokens=max_tokens,
        on_step=steps.append,
        timeout=600,
    )
    prompt = f"What is the weather in {city}?"
    if streamed:
        async with agent.stream(prompt) as stream:
            events = [event async for event in stream]
    result = events[-1].result if streamed else await agent.run(prompt)

    if isinstance(result.error, AnswerCutOff | NoProgress | StepLimitReached):
        raise Wandered(type(result.error).__name__)
    if not result.ok:
        raise Broken(repr(result.error))
    if result.usage.estimated or not (result.usage.input_tokens and result.usage.output_tokens):
        raise Broken(f"the server's usage was not read: {result.usage}")
    text = "".join(event.text for event in events if event.type == "text")
    if streamed and text != "".join(step.text for step in steps):
        raise Broken(f"the streamed text {text!r} is not that of the replies")
    if not asked:
        raise Wandered(f"it called no tool: {result.output!r}")
    if "21" not in result.output:
        raise Wandered(f"its answer lacks the tool's result: {result.output!r}")
    return f"{result.steps} steps, {result.usage.total_tokens} tokens: {result.output!r:.70}"


async def check(label, model, **options):
    for city in CITIES:
        try:
            print(f"ok     {label}: {await attempt(model, city, **options)}", flush=True)
            return True
        except Wandered as why:
            print(f"again  {label}: {why}", flush=True)
        except Broken as why:
            print(f"FAILED {label}: {why}", flush=True)
            return False
    print(f"FAILED {label}: no tool loop in {len(CITIES)} tries", flush=True)
    return False


async def main(options):
    key = os.environ[options.key_variable] if options.key_variable else "none"
    passed = []
    for name in options.format or FORMATS:
        model = FORMATS[name](
            options.model, base_url=options.url, api_key=key, settings=options.settings
        )
        for streamed in (False, True):
            label = f"{name}, {'streamed' if streamed else 'whole'}"
            passed.append(
                await check(label, model, streamed=streamed, max_tokens=options.max_tokens)
            )
    print(f"{sum(passed)} of {len(passed)} passed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server's base URL, such as http://localhost:8080/v1")
    parser.add_argument("--model", default="smol")
    parser.add_argument("--format", action="append", choices=FORMATS, help="default: all three")
    parser.add_argument("--key-variable", help="the environment variable that holds the API key")
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument(
        "--settings",
        type=json.loads,
        default='{"temperature": 0}',
        help="JSON for each request's body; pass {} for a model that refuses %(default)s",
    )
    sys.exit(anyio.run(main, parser.parse_args()))
