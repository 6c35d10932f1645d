"""The model run over the calibration text, with one layer's weights in memory at a time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mkd.cache.kv_cache import abstract_cache, allocate
from mkd.checkpoint.exact import exact_setup, load_layer
from mkd.checkpoint.source import Source
from mkd.config import Precision
from mkd.errors import CheckpointError, RequestError
from mkd.model import decoder
from mkd.model.context import unchecked_contexts
from mkd.text.prompt_rows import Document
from mkd.text.tokenizer import Tokenizer

ROW_TOKENS = 512

Observed = dict[str, np.ndarray]  # a layer's notes, each [tokens, ...]


def sample_rows(documents: Sequence[Document], tokenizer: Tokenizer, tokens: int) -> np.ndarray:
    """[rows, tokens of a row], about `tokens` in all, from places spread evenly over the documents."""
    opening, stream = tokenizer.opening, list[int]()
    for document in documents:
        if isinstance(document, str):
            stream += tokenizer.encode(document)[len(opening) :]
        else:
            stream += tokenizer.encode_chat(document, add_generation_prompt=False)
    if not stream:
        raise RequestError("the calibration file holds no text")
    length = min(ROW_TOKENS, tokens, len(stream))
    starts = np.linspace(0, len(stream) - length, min(tokens, len(stream)) // length).astype(int)
    return np.array([(opening + stream[start : start + length])[:length] for start in starts], np.int32)


class SampleRun:
    """Carries the sample through the model. Each `advance` runs one layer and returns what it saw.

    It is exact, unless `may_use_int8` lets it run in INT8 where that is faster.
    """

    def __init__(
        self, source: Source, lossless_format: str, rows: np.ndarray, may_use_int8: bool = False
    ) -> None:
        self._source, self._setup = source, exact_setup(source.config, lossless_format)
        if may_use_int8 and self._setup.backend.name == "native":
            self._setup = self._setup.with_precision(Precision("int8", kv="f32"))
        length = rows.shape[1]
        self._cache = abstract_cache(self._setup, 1, length, {})
        starts, counts = jnp.int32([0]), jnp.int32([length])
        self._contexts = unchecked_contexts(self._setup, starts, counts, length, length, takes_notes=True)
        embedding = load_layer(source, self._setup, None, only="embedding")["embedding"]
        self._streams = [jax.jit(decoder.embed)(embedding, row, self._contexts[0]) for row in rows]
        self.layers_done = 0

    def advance(self) -> Observed:
        layer = load_layer(self._source, self._setup, self.layers_done)
        cached = allocate(self._cache.replace(layers=(self._cache.layers[self.layers_done],))).layers[0]
        seen = []
        for row, stream in enumerate(self._streams):
            self._streams[row], _, _, notes = decoder.run_layer(
                stream, layer, cached, self._contexts[self.layers_done]
            )
            seen.append(notes)
        whole = jax.tree.map(lambda *parts: np.concatenate(parts), *seen)
        if not all(np.isfinite(array).all() for array in whole.values()):
            raise CheckpointError(f"layer {self.layers_done} gives values that are not finite")
        self.layers_done += 1
        return whole
