import json
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from agentkit import BaseAgent, Capability, ModelError, NotFound, Task, UsageError, tool
from agentkit_blackboard import LexicalEmbedder, LocalEmbedder, SemanticRouter
from agentkit_loop import LoopAgent, Skill


def offering(name, *examples, description="", **options):
    offer = Capability(name, description=description, examples=examples, **options)
    return BaseAgent(name, capabilities=[offer])


def shop():
    return [
        offering("billing", "refund my payment", "send me the invoice", tags=["money"]),
        offering("delivery", "where is my parcel", "change the delivery address"),
    ]


def sample(name):
    path = Path(__file__).parent / "routing_sample" / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("embedder", ["lexical", "local"])
async def test_it_routes_what_fits_and_abstains_with_candidates_on_what_does_not(embedder):
    router = SemanticRouter(shop(), embedder)
    decision = await router.route("has my parcel been sent to the right address?")
    assert (decision.agent, decision.capability) == ("delivery", "delivery")
    assert decision.confidence == decision.candidates[0].score > decision.candidates[1].score
    fern = await router.route("which fern likes shade?")
    assert fern.agent is None and len(fern.candidates) == 2 and "Nearest" in fern.reason
    assert (await SemanticRouter(shop(), embedder, threshold=0).route("fern")).agent is not None


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("with_examples", [True, False])
async def test_the_local_embedder_serves_a_handful_of_ordinary_agents(with_examples):
    router = SemanticRouter(
        offering(r["name"], *r["examples"] * with_examples, description=r["description"])
        for r in sample("routes")
    )
    answers = [(q["route"], (await router.route(q["query"])).agent) for q in sample("queries")]
    for in_scope, floor in [(True, 0.7), (False, 0.75)]:
        right = [wanted == got for wanted, got in answers if bool(wanted) is in_scope]
        assert sum(right) / len(right) >= floor


async def test_tags_capabilities_and_tools_are_hard_filters():
    needy = offering("tracker", "where is my parcel", required_tools=["gps"])
    router = SemanticRouter([*shop(), needy], "lexical", threshold=0)
    asked = "where is my parcel"
    assert (await router.route(Task(asked, tags=["money"]))).agent == "billing"
    assert (await router.route(Task(asked, capability="billing"))).agent == "billing"
    nobody = await router.route(Task(asked, tags=["legal"]))
    assert (nobody.agent, nobody.reason) == (None, "No agent is available with the tag 'legal'.")


async def test_a_tie_goes_to_the_cheaper_agent():
    def translator(name, cost):
        offer = Capability("translate", examples=["translate this letter"], cost=cost)
        return BaseAgent(name, capabilities=[offer])

    router = SemanticRouter([translator("dear", 9), translator("cheap", 1), *shop()], "lexical")
    decision = await router.route("translate this letter please", limit=2)
    assert [c.agent for c in decision.candidates] == ["cheap", "dear"]
    assert "costs least" in decision.reason


async def test_agents_and_corrections_count_at_once_and_only_new_texts_are_embedded():
    embedded = []

    class Counting(LexicalEmbedder):
        async def embed(self, texts):
            embedded.extend(texts)
            return await super().embed(texts)

    router, asked = SemanticRouter(shop(), Counting()), "refund the parcel postage"
    first = (await router.route(asked)).agent
    other = {"billing": "delivery", "delivery": "billing"}[first]
    embedded.clear()
    router.add_example(other, asked)
    assert (await router.route(asked)).agent == other and embedded == [asked, asked]
    router.remove(other)
    router.add(BaseAgent("gardener", description="Advises on ferns and shade"))
    assert (await router.route("which fern likes shade?")).agent == "gardener"
    with pytest.raises(NotFound, match="gardener"):
        router.remove("gardner")


@pytest.mark.parametrize("vector", [[float("nan")], [], "words"])
async def test_an_embedder_that_answers_nonsense_is_named(vector):
    class Broken:
        async def embed(self, texts):
            return [vector for _ in texts]

    with pytest.raises(ModelError, match="embedder"):
        await SemanticRouter(shop(), Broken()).route("hello")


async def test_a_local_vector_does_not_depend_on_its_batch():
    [alone], [mixed, _] = [
        await LocalEmbedder().embed(texts) for texts in (["hello"], ["hello", "word " * 9000])
    ]
    assert alone == pytest.approx(mixed, abs=1e-5) and len(alone) == 384


async def test_a_folder_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(UsageError, match="tokenizer.json"):
        await SemanticRouter(shop(), f"local:{tmp_path}").route("hello")


async def test_a_task_with_only_data_is_not_given_to_whoever_comes_first():
    router = SemanticRouter(shop(), "lexical")
    assert (await router.route(Task("", data={"order": 7}))).agent is None
    assert (await router.route(Task("", data={"order": 7}, tags=["money"]))).agent == "billing"
    alone = SemanticRouter(shop()[:1], "lexical")
    assert (await alone.route(Task("", data={"order": 7}))).agent == alone.agents[0].name


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda router: SemanticRouter([], threshold=2), "from 0 to 1"),
        (lambda router: SemanticRouter([], embedder=len), "async embed"),
        (lambda router: router.add("billing"), "takes agents"),
        (lambda router: router.add(shop()[0]), "Two agents are named"),
        (lambda router: router.add_example("billing", " "), "example is empty"),
        (
            lambda router: router.add_example("billing", "x", capability="biling"),
            "has no capability",
        ),
    ],
)
def test_a_mistake_with_a_router_is_named_at_once(attempt, says):
    with pytest.raises((UsageError, NotFound), match=says):
        attempt(SemanticRouter(shop(), embedder=LexicalEmbedder()))


async def test_a_model_that_does_not_load_is_named(tmp_path):
    for name in ("tokenizer.json", "model.onnx"):
        (tmp_path / name).write_text("damaged")
    with pytest.raises(ModelError, match="does not load"):
        await LocalEmbedder(tmp_path).embed(["hello"])


async def test_a_failed_download_names_the_ways_out(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(ModelError, match="ConnectionError.*embedder='lexical'"):
        await LocalEmbedder("shop/no-such-model").embed(["hello"])


async def test_a_mistake_in_a_call_is_named():
    with pytest.raises(UsageError, match="limit"):
        await SemanticRouter(shop(), "lexical").route("hello", limit=0)
    with pytest.raises(UsageError, match="no variant 'big'"):
        await SemanticRouter(shop(), "lexical:big").route("hello")
    with pytest.raises(UsageError, match="list of texts"):
        await LexicalEmbedder().embed("hello")


@pytest.mark.parametrize("fault", [None, "error", "cancellation"])
async def test_one_caller_builds_the_index_and_another_takes_over_if_it_stops(fault):
    builds, chosen, first = [], [], anyio.CancelScope()

    class Slow(LexicalEmbedder):
        async def embed(self, texts):
            if len(texts) > 1:
                builds.append(texts)
                await anyio.wait_all_tasks_blocked()
                if fault == "error" and len(builds) == 1:
                    raise ModelError("It is down.")
                if fault == "cancellation":
                    first.cancel()
                    await anyio.lowlevel.checkpoint()
            return await super().embed(texts)

    async def ask(scope):
        with scope, suppress(ModelError):
            chosen.append((await router.route("where is my parcel")).agent)

    async def ask_later():
        while not builds:
            await anyio.lowlevel.checkpoint()
        await ask(anyio.CancelScope())

    router = SemanticRouter(shop(), Slow())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask, first)
        tasks.start_soon(ask_later)
        tasks.start_soon(ask_later)
    assert (chosen, len(builds)) == ((["delivery"] * 2, 2) if fault else (["delivery"] * 3, 1))


async def test_an_embedder_whose_vectors_change_length_is_named():
    class Growing:
        width = 2

        async def embed(self, texts):
            return [[1.0] * self.width for _ in texts]

    router = SemanticRouter(shop(), embedder := Growing())
    await router.route("hello")
    embedder.width = 3
    for _ in range(2):  # in a request, and then in a new text of the index
        with pytest.raises(ModelError, match="same length"):
            await router.route("hello")
        router.add_example("billing", "my card was declined")


async def test_a_required_tool_may_be_in_one_of_the_agents_skills():
    offer = Capability("track", examples=["where is my parcel"], required_tools=["gps"])
    skill = Skill("tracking", "Find parcels.", "Use gps.", tools=[tool(lambda: 1, name="gps")])
    for skills, chosen in (([], None), ([skill], "tracker")):
        agent = LoopAgent("tracker", model="unused:model", skills=skills, capabilities=[offer])
        assert (
            await SemanticRouter([agent], "lexical").route("where is my parcel")
        ).agent == chosen
