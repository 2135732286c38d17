"""Ways to read a run's events and a store's contents."""

import json

import anyio

from agentkit import ModelResponse
from tests.support import ASK, agent

WORDS = "one two three four five six"


class SlowModel:
    """Streams its words with a pause before each. `error` is raised after the last of them."""

    def __init__(self, text, delay=0.01, error=None):
        self.words, self.delay, self.error = text.split(" "), delay, error

    async def complete(self, request):
        return await self.stream(request, lambda text: None)

    async def stream(self, request, on_text):
        for position, word in enumerate(self.words):
            await anyio.sleep(self.delay)
            on_text(f" {word}" if position else word)
        if self.error is not None:
            raise self.error
        return ModelResponse(" ".join(self.words))


async def watched(runtime, run_id, after=0, until=None):
    """Return the recorded events, up to the first one whose type is `until`."""
    seen = []
    with anyio.fail_after(60):
        async with runtime.watch(run_id, after=after) as events:
            async for event in events:
                seen.append(event)
                if event.type == until:
                    break
    return seen


async def streamed(agent, task="go", **options):
    async with agent.stream(task, events="all", **options) as events:
        return [event async for event in events]


def types(events):
    """Return the events' types, with a run of one type counted once."""
    names = [event.type for event in events]
    return [name for name, last in zip(names, [None, *names], strict=False) if name != last]


def shown(events):
    """Return the text that a client shows after these events."""
    discarded = {event.message_id for event in events if event.type == "text_reset"}
    return "".join(e.text for e in events if e.type == "text" and e.message_id not in discarded)


async def stored_text(store):
    """Return all keys, values and logs of a store as one text."""
    parts = [[entry.key, entry.value] for entry in await store.list("")]
    parts += [[key, await store.read(key)] async for key in store.log_keys()]
    return json.dumps(parts)


def speaker(*tools, text=WORDS, delay=0.01, name="speaker", **options):
    """An agent that streams a text, and then calls each tool and streams "!" after it."""

    @agent(name, tools=tools, **options)
    async def speak(ctx):
        said = (await ctx.call_model(SlowModel(text, delay), ASK)).text
        for each in tools:
            await each.call(ctx, cents=5)
            said += (await ctx.call_model(SlowModel("!", delay), ASK)).text
        return said

    return speak
