"""The embedders that need no server."""

import math
import os
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any
from zlib import crc32

import anyio

from agentkit import Embedder, ModelError, UsageError
from agentkit.plugin import require

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers:paraphrase-multilingual-MiniLM-L12-v2"
MAX_CHARACTERS = 8000
_MAX_TOKENS = 256  # The same limit as sentence-transformers has for MiniLM.
_BATCH = 32
_WIDTH = 2048
_WORD = re.compile(r"\w+")
_loading = threading.Lock()
_using_sentence_transformers = threading.Lock()


class LocalEmbedder:
    """A sentence-transformers model as ONNX, run on the CPU and off the event loop.

    It is what `embedder="local"` uses. The model is loaded on first use, once in each process.

    Args:
        model: A name on the Hugging Face hub, or a folder that holds `tokenizer.json` and either
            `model.onnx` or `onnx/model.onnx`. The default is all-MiniLM-L6-v2, for English.

    Attributes:
        name: The model's name or folder.
        provider: Names the embedder in traces.
    """

    provider = "onnx"

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL) -> None:
        self.name = os.path.expanduser(model) or DEFAULT_MODEL

    async def embed(self, texts: Sequence[str], /) -> list[list[float]]:
        """Embed texts. Only the first 256 tokens of each count.

        Args:
            texts: The texts.

        Returns:
            One vector of length 1 for each text.

        Raises:
            ModelError: The model could not be downloaded or loaded.
            UsageError: `texts` is a single string, or the model's folder lacks a file.
        """
        texts = _clipped(texts)
        # Texts of like length share a batch, so that little of it is padding.
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        vectors: dict[int, list[float]] = {}
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            found = await anyio.to_thread.run_sync(
                self._encode, [texts[index] for index in batch], abandon_on_cancel=True
            )
            vectors.update(zip(batch, found, strict=True))
        return [vectors[index] for index in range(len(texts))]

    def _encode(self, texts: list[str]) -> list[list[float]]:
        with _loading:
            encoder = _load(self.name)
        return encoder.encode(texts)


class _Encoder:
    def __init__(self, tokenizer: Path, weights: Path) -> None:
        # Its official builds report to Microsoft unless this is set before they start.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        onnx = require("onnxruntime", extra="blackboard")
        tokenizers = require("tokenizers", extra="blackboard")
        self._np = require("numpy", extra="blackboard")
        options = onnx.SessionOptions()
        # Threads that spin between calls would take the CPU from the event loop.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._tokenize = _load_tokenizer(tokenizers, tokenizer)
            self._session = onnx.InferenceSession(weights, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ModelError(f"The model in {tokenizer.parent} does not load: {error}") from error

    def encode(self, texts: list[str]) -> list[list[float]]:
        np = self._np
        encodings = self._tokenize(texts)
        ids = np.array([each.ids for each in encodings], "int64")
        mask = np.array([each.attention_mask for each in encodings], "int64")
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        wanted = {each.name: inputs[each.name] for each in self._session.get_inputs()}
        sums = (self._session.run(None, wanted)[0] * mask[:, :, None]).sum(axis=1)
        vectors: list[list[float]] = (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()
        return vectors


def _load_tokenizer(tokenizers: Any, file: Path) -> Callable[[list[str]], Any]:
    """Return a function that tokenizes texts, truncates them and pads them to the longest."""
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):
        return partial(
            tokenizer.compile().encode_batch,
            padding=tokenizers.Padding(),
            truncation=tokenizers.Truncation(_MAX_TOKENS),
        )
    # This is the API before tokenizers 1.0, which transformers and litellm still require.
    tokenizer.enable_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    return partial(tokenizer.encode_batch)


@cache
def _load(model: str) -> _Encoder:
    # The full-precision weights: the vectors of the int8 file vary with the rest of the batch.
    folder = Path(model)
    if not folder.is_dir():
        return _Encoder(_download(model, "tokenizer.json"), _download(model, "onnx/model.onnx"))
    weights = [file for name in ("onnx/", "") if (file := folder / f"{name}model.onnx").is_file()]
    if not weights or not (folder / "tokenizer.json").is_file():
        raise UsageError(f"{model} must hold tokenizer.json, and model.onnx or onnx/model.onnx.")
    return _Encoder(folder / "tokenizer.json", weights[0])


def _download(model: str, file: str) -> Path:
    hub = require("huggingface_hub", extra="blackboard")
    try:
        cached = hub.try_to_load_from_cache(model, file)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(model, file))
    except Exception as error:
        raise ModelError(
            f"The embedding model {model!r} is not a folder, and its {file} could not be "
            f"downloaded ({type(error).__name__}). Use embedder='local:FOLDER' for a copy on "
            "disk, or embedder='lexical', which needs no download."
        ) from error


class SentenceTransformerEmbedder:
    """Runs a model with the sentence-transformers library, for `"sentence-transformers:NAME"`."""

    provider = "sentence-transformers"

    def __init__(self, model: str) -> None:
        if not model:
            raise UsageError(
                f"The embedder 'sentence-transformers' needs a model, as in {MULTILINGUAL!r}."
            )
        self.name = os.path.expanduser(model)

    async def embed(self, texts: Sequence[str], /) -> list[list[float]]:
        if not (texts := _clipped(texts)):
            return []
        return await anyio.to_thread.run_sync(self._encode, texts, abandon_on_cancel=True)

    def _encode(self, texts: list[str]) -> list[list[float]]:
        # Its tokenizer must not be used by two threads at once.
        with _using_sentence_transformers:
            model = _load_sentence_transformer(self.name)
            found = model.encode(texts, normalize_embeddings=True, show_progress_bar=False)
        vectors: list[list[float]] = found.tolist()
        return vectors


@cache
def _load_sentence_transformer(model: str) -> Any:
    library = require("sentence_transformers", extra="sentence-transformers")
    with suppress(Exception):  # A model that has been downloaded needs no request to the hub.
        return library.SentenceTransformer(model, local_files_only=True)
    try:
        return library.SentenceTransformer(model)
    except Exception as error:
        raise ModelError(
            f"The embedding model {model!r} could not be loaded ({type(error).__name__}). Give "
            "its name on the Hugging Face hub, or a folder that holds a copy."
        ) from error


class LexicalEmbedder:
    """Embeds texts by their words and runs of letters, so it matches spelling and not meaning.

    It is what `embedder="lexical"` uses. It needs no download, which makes it good for tests.

    Attributes:
        name: Always `"lexical"`.
        provider: Names the embedder in traces.
    """

    name = "lexical"
    provider = "agentkit"

    async def embed(self, texts: Sequence[str], /) -> list[list[float]]:
        """Embed texts.

        Args:
            texts: The texts.

        Returns:
            One vector of length 1 for each text, or of zeros if the text has no word.

        Raises:
            UsageError: `texts` is a single string.
        """
        texts = _clipped(texts)
        if sum(map(len, texts)) <= MAX_CHARACTERS:
            return [_hashed(text) for text in texts]
        return await anyio.to_thread.run_sync(lambda: [_hashed(text) for text in texts])


def _hashed(text: str) -> list[float]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    pairs = (crc32(f"{first} {second}".encode()) for first, second in pairwise(words))
    features = Counter(chain(pairs, *map(_letter_features, words)))
    slots: dict[int, float] = {}
    for feature, count in features.items():
        # The sign makes the collisions of unrelated features cancel, on average.
        sign, slot = divmod(feature % (2 * _WIDTH), _WIDTH)
        slots[slot] = slots.get(slot, 0.0) + (1 - 2 * sign) * math.sqrt(count)
    length = math.hypot(*slots.values()) or 1.0
    vector = [0.0] * _WIDTH
    for slot, weight in slots.items():
        vector[slot] = weight / length
    return vector


def _letter_features(word: str) -> list[int]:
    # Chinese and Japanese have no spaces, and most of their words have two characters.
    sizes = (2, 3) if unicodedata.east_asian_width(word[0]) == "W" else (3, 4)
    marked = f"<{word}>"
    return [crc32(marked[i : i + n].encode()) for n in sizes for i in range(len(marked) - n + 1)]


def _clipped(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise UsageError("embed() takes a list of texts. Write [text].")
    return [text[:MAX_CHARACTERS] for text in texts]


def _lexical(option: str) -> LexicalEmbedder:
    if option:
        raise UsageError(f"The lexical embedder has no variant {option!r}. Write 'lexical'.")
    return LexicalEmbedder()


EMBEDDERS: Mapping[str, Callable[[str], Embedder]] = {
    "local": LocalEmbedder,
    "lexical": _lexical,
    "sentence-transformers": SentenceTransformerEmbedder,
}
