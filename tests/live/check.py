"""A tool loop, a forced tool choice and a handoff on each wire format, against a real server.

It checks the protocol, not the model. A fault on the wire fails at once. A model that calls no
tool, or never answers, is asked again, since a small one does that now and then.
"""

import argparse
import json
import os
import sys
import warnings
from functools import partial

import anyio

from agentkit import tool
from agentkit_loop import AnswerCutOff, LoopAgent, NoProgress, StepLimitReached
from agentkit_models import AnthropicMessages, OpenAICompatible, OpenAIResponses

FORMATS = {"chat": OpenAICompatible, "responses": OpenAIResponses, "messages": AnthropicMessages}
CITIES = ["Tokyo", "Paris", "London", "Berlin", "Rome"] * 2


class Wandered(Exception):
    """The model did not do as asked, which says nothing of the wire."""


class Broken(Exception):
    """The server or our adapter is at fault."""


async def tool_loop(model, city, *, streamed, max_tokens):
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

    check_result(result)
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


async def forced_choice(model, city, *, max_tokens):
    """The prompt invites one tool, and `tool_choice` names the other."""

    async def get_weather(city: str) -> str:
        """Get the current weather for a city."""
        return "sunny"

    @tool(final=True)
    async def get_time(city: str) -> str:
        """Get the current time in a city."""
        return f"It is noon in {city}."

    agent = LoopAgent(
        "live",
        model=model,
        tools=[get_weather, get_time],
        tool_choice="get_time",
        builtins=False,
        max_steps=1,
        max_tokens=max_tokens,
        timeout=600,
    )
    with warnings.catch_warnings(action="ignore"):
        result = await agent.run(f"What is the weather in {city}?")
    called = {call.tool for call in result.calls}
    if "get_weather" in called or (result.ok and not called):
        raise Broken(f"the choice was ignored: it called {sorted(called)}")
    check_result(result)
    return repr(result.output)


async def handoff(model, city, *, max_tokens):
    """The model transfers the conversation, and the target still has it a turn later."""
    options = {"model": model, "builtins": False, "max_tokens": max_tokens, "timeout": 600}
    forecaster = LoopAgent(
        "forecaster", description="It knows the weather.", instructions="Be brief.", **options
    )
    triage = LoopAgent(
        "triage", handoffs=[forecaster], tool_choice="required", max_steps=1, **options
    )
    for prompt in (f"What is the weather in {city}?", "What is the weather in Oslo?"):
        check_result(result := await triage.run(prompt, session_id="chat"))
        if result.agent != "forecaster":
            raise Wandered(f"{result.agent} answered {result.output!r}")
    if any(call.agent == "triage" for call in result.calls):
        raise Broken("the second turn went to triage")
    return f"{result.agent} answered {result.output!r:.70}"


def check_result(result):
    if isinstance(result.error, AnswerCutOff | NoProgress | StepLimitReached):
        raise Wandered(type(result.error).__name__)
    if not result.ok:
        raise Broken(repr(result.error))


async def check(label, attempt, model, **options):
    for city in CITIES:
        try:
            print(f"ok     {label}: {await attempt(model, city, **options)}", flush=True)
            return True
        except Wandered as why:
            print(f"again  {label}: {why}", flush=True)
        except Broken as why:
            print(f"FAILED {label}: {why}", flush=True)
            return False
    print(f"FAILED {label}: no success in {len(CITIES)} tries", flush=True)
    return False


CHECKS = {
    "whole": partial(tool_loop, streamed=False),
    "streamed": partial(tool_loop, streamed=True),
    "choice": forced_choice,
    "handoff": handoff,
}


async def main(options):
    key = os.environ[options.key_variable] if options.key_variable else "none"
    passed = []
    for name in options.format or FORMATS:
        model = FORMATS[name](
            options.model, base_url=options.url, api_key=key, settings=options.settings
        )
        for kind in options.check or CHECKS:
            label = f"{name}, {kind}"
            passed.append(await check(label, CHECKS[kind], model, max_tokens=options.max_tokens))
    print(f"{sum(passed)} of {len(passed)} passed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server's base URL, such as http://localhost:8080/v1")
    parser.add_argument("--model", default="smol")
    parser.add_argument("--format", action="append", choices=FORMATS, help="default: all three")
    parser.add_argument("--check", action="append", choices=CHECKS, help="default: all four")
    parser.add_argument("--key-variable", help="the environment variable that holds the API key")
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument(
        "--settings",
        type=json.loads,
        default='{"temperature": 0}',
        help="JSON for each request's body; pass {} for a model that refuses %(default)s",
    )
    sys.exit(anyio.run(main, parser.parse_args()))
