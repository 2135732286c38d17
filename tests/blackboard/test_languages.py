"""Routing in languages other than English, and the embedders that can read them."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from agentkit import BaseAgent, Capability, MissingExtra, ModelError, UsageError
from agentkit_blackboard import LexicalEmbedder, LocalEmbedder, SemanticRouter
from tests.benchmarks.conversation_quality import Remembering
from tests.benchmarks.language_quality import LANGUAGES, measure, router_for
from tests.blackboard.desk import billing, desk_of, shipping

LOCAL = Remembering(LocalEmbedder())


@pytest.mark.parametrize("language", ["de", "es", "zh", "th", "ru"])
async def test_an_english_model_warns_of_other_examples_and_refuses_what_is_off_topic(language):
    router = router_for(LOCAL, language)
    with pytest.warns(RuntimeWarning, match="cannot read the examples.*multilingual") as caught:
        _, _, refused = await measure(router, language)
    assert refused >= 0.9 and len(caught) == 1
    for agent, examples in LANGUAGES[language]["examples"].items():
        assert (await router.route(examples[0])).agent == agent


async def test_one_correction_in_an_unreadable_script_does_not_attract_all_such_text():
    router, thai = router_for(LOCAL, "en"), LANGUAGES["th"]
    router.add_example("delivery", corrected := thai["requests"]["delivery"][0])
    with pytest.warns(RuntimeWarning, match="Thai"):
        assert (await router.route(corrected)).agent == "delivery"
    assert (await measure(router, "th"))[2] == 1
    assert (await measure(router, "en"))[0] == 1


async def test_examples_in_another_language_do_not_spoil_english_routing():
    with pytest.warns(RuntimeWarning):
        right, wrong, refused = await measure(router_for(LOCAL, "en", "de"), "en")
    assert right >= 0.9 and wrong == 0 and refused >= 0.9


@pytest.mark.parametrize(
    "examples",
    [
        ["reset password", "unlock user account", "rotate api keys", "disable two factor login"],
        ["book a café for José", "a table at the crêperie", "call Zoë", "👍", "12345"],
    ],
)
async def test_terse_english_and_foreign_names_raise_no_warning(examples):
    agent = BaseAgent("agent", capabilities=[Capability("work", examples=examples)])
    with warnings.catch_warnings(action="error"):
        decision = await SemanticRouter([agent], LOCAL).route(f"please {examples[0]}")
    assert decision.agent == "agent"


async def test_the_lexical_embedder_matches_chinese_by_its_characters():
    router = router_for(LexicalEmbedder(), "zh")
    for agent, examples in LANGUAGES["zh"]["examples"].items():
        assert (await router.route(f"你好 {examples[0]} A17")).agent == agent
    assert (await measure(router, "zh"))[2] >= 0.8


@pytest.fixture
def library(monkeypatch):
    """A stand-in for sentence-transformers, which needs PyTorch. It lists the models it loads."""
    loaded = []

    class SentenceTransformer:
        def __init__(self, name, local_files_only=False):
            loaded.append((name, local_files_only))
            if name == "missing" or (name == "remote" and local_files_only):
                raise OSError(name)

        def encode(self, texts, *, normalize_embeddings, show_progress_bar):
            assert normalize_embeddings and not show_progress_bar
            return np.array([[text.count(c) for c in "abcdefghiklmnoprstuwy"] for text in texts])

    module = SimpleNamespace(SentenceTransformer=SentenceTransformer)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)
    return loaded


async def test_a_sentence_transformer_is_loaded_once_and_from_disk_if_it_can_be(library):
    for name in ("cached", "cached", "remote"):
        desk = desk_of(billing(), shipping(), embedder=f"sentence-transformers:{name}")
        assert (await desk.run("where is my parcel")).agent == "shipping"
    assert library == [("cached", True), ("remote", True), ("remote", False)]


async def test_a_mistake_with_a_sentence_transformer_is_named(library, monkeypatch):
    with pytest.raises(UsageError, match="needs a model"):
        await SemanticRouter([billing()], "sentence-transformers").route("refund")
    with pytest.raises(ModelError, match="'missing' could not be loaded"):
        await SemanticRouter([billing()], "sentence-transformers:missing").route("refund")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(MissingExtra, match="sentence-transformers"):
        await SemanticRouter([billing()], "sentence-transformers:other").route("refund")
