import contextvars
import threading
from typing import Literal

import anyio
import pytest
from opentelemetry import trace
from pydantic import BaseModel

from agentkit import (
    Budget,
    BudgetExceeded,
    ChatMessage,
    Image,
    ModelError,
    ModelResponse,
    OutcomeUnknown,
    Policy,
    Runtime,
    Task,
    Text,
    ToolCall,
    ToolError,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_loop import AnswerCutOff, LoopAgent, NoProgress, Skill, StepLimitReached
from tests.loop.script import SAM, add, batch, call, looping, offered, results, sent, stored
from tests.support import bank, jumping_clock


async def test_it_runs_tools_until_the_model_answers_and_reports_each_step():
    steps = []
    agent = looping(call("add", a=1, b=2), "It is 3.", tools=[add], on_step=steps.append)
    result = await agent.run("1+2?")
    assert (result.output, result.steps, result.tools_used) == ("It is 3.", 2, ["add"])
    assert sent(agent) == ["1+2?", "", "3"]
    assert [(s.number, s.text, [r.text for r in s.tool_results]) for s in steps] == [
        (1, "", ["3"]),
        (2, "It is 3.", []),
    ]
    assert sum(step.usage.total_tokens for step in steps) == result.usage.total_tokens > 0


async def test_options_reach_the_request_and_builtins_can_be_left_out():
    options = {"temperature": 0, "max_tokens": 9, "model_settings": {"seed": 1}}
    skills = [Skill("refunds", "Refund orders")]
    with pytest.warns(UserWarning, match="skills of agent 'helper' are left out"):
        agent = looping("ok", instructions="Hi.", skills=skills, builtins=False, **options)
    await agent.memory.update({"pet": "a cat"}, user_id="sam")
    await agent.run("go", user_id="sam")
    [request] = agent.model.requests
    assert (request.temperature, request.max_tokens, request.settings) == (0, 9, {"seed": 1})
    assert not request.tools and "refunds" not in request.system
    await (agent := looping("ok", skills=skills)).run("go")
    assert offered(agent) == ["remember", "recall", "forget", "load_skill"]


async def test_instructions_and_model_can_be_functions_of_the_context():
    models = {"gold": ScriptedModel(["large"]), "free": ScriptedModel(["small"])}

    async def instructions(ctx):
        return f"Serve {ctx.user_id}."

    agent = LoopAgent("helper", model=lambda ctx: models[ctx.deps], instructions=instructions)
    assert (await agent.run("hi", user_id="sam", deps="gold")).output == "large"
    assert (await agent.run("hi", user_id="eve", deps="free")).output == "small"
    assert [m.requests[0].system for m in models.values()] == ["Serve sam.", "Serve eve."]


@jumping_clock
@pytest.mark.parametrize(("limit", "seconds"), [(32, 3), (1, 6)])
async def test_calls_of_one_reply_overlap_and_their_results_keep_their_order(limit, seconds):
    async def nap(seconds: int) -> int:
        await anyio.sleep(seconds)
        return seconds

    naps = batch(*(call("nap", seconds=n) for n in (3, 1, 2)))
    agent, began = looping(naps, "ok", tools=[nap], max_parallel_tools=limit), anyio.current_time()
    await agent.run("go")
    assert sent(agent)[2:] == ["3", "1", "2"] and anyio.current_time() - began == seconds


async def test_sync_tools_overlap_beside_a_live_loop_with_variables_and_spans(spans):
    meeting, request_id = threading.Barrier(4, timeout=30), contextvars.ContextVar("request_id")

    def meet() -> str:
        meeting.wait()
        return f"{request_id.get()} {trace.get_current_span().name}"

    async def join() -> None:
        await anyio.to_thread.run_sync(meeting.wait)

    request_id.set("r1")
    agent = looping(batch(*[call("meet")] * 3, call("join")), "ok", tools=[meet, join])
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(agent)
        await agent.run("go")
    assert sent(agent)[2:5] == ["r1 execute_tool meet"] * 3


async def test_max_steps_is_a_typed_failure_that_keeps_the_text_and_the_session():
    calls = [batch(call("add", a=n, b=0), text="Adding." * (n == 5)) for n in range(8)]
    agent = looping(*calls, "Done.", tools=[add])
    result = await agent.run("count", **SAM)
    assert isinstance(result.error, StepLimitReached)
    assert (result.status, result.output, result.steps) == ("failed", "Adding.", 8)
    assert (await agent.run("go on", **SAM)).output == "Done." and len(sent(agent)) == 18


@pytest.mark.parametrize("reason", ["length", "content_filter"])
async def test_an_answer_that_was_cut_off_does_not_pass_for_one(reason):
    result = await looping(ModelResponse("Dear su", finish_reason=reason)).run("write")
    assert isinstance(result.error, AnswerCutOff) and result.output == "Dear su"


async def test_a_repeating_model_is_stopped_and_a_polling_one_finishes():
    agent = looping(*[call("add", a=1, b=1)] * 50, tools=[add], max_steps=50)
    result = await agent.run("go")
    assert isinstance(result.error, NoProgress) and "'add'" in str(result.error)
    assert result.steps == 5

    states = iter(["10%", "10%", "10%", "60%", "60%", "60%", "done"])
    poll = tool(lambda: next(states), name="poll")
    assert (await looping(*[call("poll")] * 7, "over", tools=[poll]).run("go")).output == "over"


async def test_going_round_between_two_calls_is_no_progress():
    agent = looping(*[call("add", a=n % 2, b=0) for n in range(50)], tools=[add], max_steps=50)
    assert isinstance((await agent.run("go")).error, NoProgress)


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (call("refuse"), "Out of stock."),
        (call("crash"), "KeyError"),
        (call("add", a="one", b=2), "integer"),
        (call("add", a=1), "required"),
        (ToolCall("c", "add", '{"a": 1, "b":'), "JSON"),
        (ToolCall("c", "add", "[1, 2]"), "object"),
        (call("ad"), "Did you mean 'add'?"),
        (call("functions.rm -rf"), "There is no tool"),
        (call("pay", cents=1), "Policy forbids"),
    ],
)
async def test_a_call_that_fails_goes_back_to_the_model(asked, told):
    async def refuse():
        raise ToolError("Out of stock.")

    async def crash():
        raise KeyError("a password")

    agent = looping(asked, "Sorry.", tools=[add, refuse, crash, bank()[0]])
    assert (await agent.run("go", policy=Policy(forbidden_tools={"pay"}))).output == "Sorry."
    assert told in sent(agent)[-1] and "password" not in sent(agent)[-1]
    assert results(agent)[0].is_error


async def test_oversized_output_is_cut_visibly_and_the_caller_has_it_all():
    dump = tool(lambda: "A" + "x" * 99_998 + "Z", name="dump")
    result = await (agent := looping(call("dump"), "ok", tools=[dump])).run("go")
    shown = sent(agent)[-1]
    assert "60,000 of 100,000 characters were cut" in shown and len(shown) < 40_100
    assert (shown[0], shown[-1], len(result.calls[0].output)) == ("A", "Z", 100_000)


@jumping_clock
async def test_after_an_unknown_outcome_the_model_may_answer_but_not_act():
    began = []

    @tool(timeout=1)
    async def wire() -> None:
        began.append(True)
        await anyio.sleep_forever()

    agent = looping(call("wire"), "Not sure.", call("wire"), call("wire"), tools=[wire])
    assert (await agent.run("pay")).output == "Not sure." and "unknown" in sent(agent)[-1]
    assert isinstance((await agent.run("pay", **SAM)).error, OutcomeUnknown)
    assert len(began) == 2 and "Not run" in (await stored(agent))[-1]


async def test_a_budget_spent_by_a_delegate_ends_the_turn():
    inner = LoopAgent("inner", model=ScriptedModel(["never"]))
    agent = looping(call("inner", prompt="x" * 8000), "never", tools=[inner.as_tool()])
    result = await agent.run("go", budget=Budget(tokens=3000), **SAM)
    assert isinstance(result.error, BudgetExceeded) and len(await stored(agent)) == 3


async def test_a_list_of_models_is_a_fallback_chain():
    models = [ScriptedModel([ModelError("down")]), ScriptedModel(["up"])]
    assert (await LoopAgent("helper", model=models).run("go")).output == "up"


async def test_a_stream_has_text_and_tool_events_in_order():
    agent = looping(batch(call("add", a=1, b=2), text="Hm."), "It is 3.", tools=[add])
    async with agent.stream("go") as stream:
        events = [event async for event in stream]
    kinds = ["text", "tool_call", "tool_result", "text", "text", "text", "result"]
    assert [event.type for event in events] == kinds
    assert events[1].call_id == events[2].call_id == results(agent)[0].tool_call_id
    assert "".join(event.text for event in events[3:6]) == events[-1].result.output


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_leaving_a_stream_stops_the_work_quietly(spans, caplog):
    made = []

    class Slow(FunctionModel):
        async def stream(self, request, on_text):
            for n in range(9):
                made.append(n)
                on_text(str(n))
                await (anyio.sleep_forever() if n else anyio.sleep(0))

    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(agent := LoopAgent("helper", model=Slow(lambda request: "fine")))
        async with agent.stream("go", **SAM) as events:
            assert [(await anext(events)).text for _ in range(2)] == ["0", "1"]
        assert sorted(span.name for span in spans()) == ["chat function", "invoke_agent helper"]
        assert (await agent.run("again", **SAM)).output == "fine"
    assert made == [0, 1] and caplog.records == []


async def test_run_sync_in_a_running_loop_names_the_awaitable():
    with pytest.raises(UsageError, match="await"):
        looping("ok").run_sync("go")


def test_run_sync_keeps_a_session():
    agent = looping("Hello.", "Sam.")
    first = agent.run_sync("I am Sam", history=[ChatMessage("user", "Hi")])
    agent.run_sync("Who?", session_id=first.session_id)
    assert sent(agent) == ["Hi", "I am Sam", "Hello.", "Who?"]


async def test_images_and_data_join_the_prompt_and_stay_in_the_session():
    image, agent = Image.from_bytes(b"\x89PNG", "image/png"), looping("A cat.", "Grey.")
    await agent.run(Task("What?", data={"n": 1}, images=[image]), **SAM)
    await agent.run("Colour?", **SAM)
    content = [Text('What?\n\n{"n":1}'), image]
    assert agent.model.requests[1].messages[0].content == content
    assert (await agent.sessions.messages("s", user_id="sam"))[0].content == content


async def test_history_is_brought_in_from_chat_completions_and_made_sendable():
    calls = [{"id": i, "function": {"name": "add", "arguments": "{"}} for i in "ab"]
    history = [
        {"role": "tool", "tool_call_id": "trimmed", "content": "an orphan"},
        {"role": "user", "content": [{"type": "text", "text": "Add."}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
    ]
    await (agent := looping("ok")).run("And?", history=history, **SAM)
    assert sent(agent)[:3] == ["Add.", "", "3"] and "outcome unknown" in sent(agent)[3]
    assert await stored(agent) == [*sent(agent), "ok"]


@pytest.mark.parametrize("item", ["hello", {"content": "x"}, {"role": "system", "content": "x"}])
async def test_a_bad_history_names_its_item(item):
    with pytest.raises(UsageError, match=r"history\[1\]"):
        await looping().run("go", history=[ChatMessage("user", "hi"), item])


async def test_history_cannot_be_put_into_a_session_that_has_begun():
    await (agent := looping("ok")).run("first", **SAM)
    with pytest.raises(UsageError, match="has begun"):
        (await agent.run("second", history=[ChatMessage("user", "hi")], **SAM)).unwrap()
    assert await stored(agent) == ["first", "ok"]


class Address(BaseModel):
    city: str


class Node(BaseModel):
    children: list["Node"] = []


async def test_a_model_is_shown_parameters_as_they_were_declared():
    async def ship(to: Address, floor: int | None, speed: Literal["air", "sea"] | None = None):
        return to.city

    async def count(tree: Node):
        return len(tree.children)

    both = batch(
        call("ship", to={"city": "Oslo"}, floor=None), call("count", tree={"children": [{}]})
    )
    await (agent := looping(both, "ok", tools=[ship, count])).run("go")
    flat, recursive = (spec.parameters for spec in agent.model.requests[0].tools[:2])
    assert "$ref" not in str(flat) and "'enum': [" in str(flat)
    assert flat["required"] == ["to", "floor"] and "$ref" in str(recursive)
    assert sent(agent)[2:] == ["Oslo", "1"]


async def test_the_apps_tracer_provider_is_used_and_the_global_one_is_left_alone(spans):
    before = trace.get_tracer_provider()
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(agent := looping(call("recall", query="a secret"), "ok"))
        await agent.run("a secret")
    assert "search_memory" in {span.name for span in spans()}
    assert trace.get_tracer_provider() is before
    assert "a secret" not in str([dict(span.attributes) for span in spans()])


@pytest.mark.parametrize(
    "options",
    [{"max_steps": 0}, {"max_tokens": 1.5}, {"output_retries": -1}, {"skills": ["refunds"]}],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(UsageError):
        looping(**options)


async def test_a_runtime_makes_one_by_name_and_a_clone_has_its_own_tools():
    agent = Runtime().create("loop", "helper", model=ScriptedModel(["a", "b"]), builtins=False)
    await agent.clone(tools=[add]).run("go")
    await agent.run("go")
    assert (offered(agent, 0), offered(agent, 1)) == (["add"], [])
