"""A decoder for graphs from other exporters, such as Optimum and onnxruntime-genai.

Their KV cache holds a single sequence and they take no tree mask, so they can draft only chains.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.chat.vocabulary import common_length
from edgespec.core.sampling import Floats
from edgespec.draft_models.onnx.runtime import Session, as_usage_error, bind_in_place, lazy_zeros
from edgespec.models.decoder import Decoder

_PAST = "past_key_values."
_PRESENT = "present."
_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_DTYPES: dict[str, type] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}
_PROBE_CACHE_TOKENS = 4
_ADVICE = "give a text decoder with a cache, or export one with `edgespec pull onnx:MODEL`"

Arrays = dict[str, NDArray[Any]]


class ChainDecoder(Decoder):
    """Keeps each sequence as a list of tokens, and has only one of them in the KV cache at a time.

    To score a sequence, it rolls the cache back to the prefix that the two share, and runs the rest. `head_size` is
    used if the graph leaves that dimension symbolic.
    """

    def __init__(self, session: Session, path: Path, cache_tokens: int, head_size: int) -> None:
        self._session = session
        self._sequences: defaultdict[int, list[int]] = defaultdict(list)
        self._cached_tokens: list[int] = []
        # An IO binding, if the graph can update the cache in place.
        self._binding: Any = None
        with as_usage_error(f"cannot draft with {path}", _ADVICE):
            self._dtypes, self._cache_shapes = _inspect_inputs(session, head_size)
            self._present_names = [name.replace(_PAST, _PRESENT) for name in self._cache_shapes]
            self._cache = self._zero_cache(0)
            self.vocabulary_size = len(self._forward([0]))
            if self._updates_cache_in_place():
                self._bind_cache(cache_tokens)

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> Floats:
        logits = []
        for token, ids, is_output in zip(tokens, sequences, outputs, strict=True):
            for sequence in ids:
                self._sequences[sequence].append(token)
            if is_output:
                logits.append(self._forward(self._sequences[ids[0]]))
        # A chunk of prefill needs no logits, but it must run now, or a later pass would pay for it.
        if not outputs[-1]:
            self._forward(self._sequences[sequences[-1][0]])
        return np.array(logits, np.float32).reshape(-1, self.vocabulary_size)

    def copy(self, source: int, destination: int, end: int) -> None:
        self._sequences[destination] = self._sequences[source][:end]

    def remove(self, sequence: int, start: int) -> None:
        del self._sequences[sequence][start:]

    def _forward(self, tokens: list[int]) -> NDArray[Any]:
        """Makes the KV cache hold `tokens`, and returns the logits that follow them."""
        reused = common_length(self._cached_tokens, tokens[:-1])
        feeds = self._feeds(tokens, reused)
        if self._binding:
            for name, value in feeds.items():
                self._binding.bind_cpu_input(name, value)
            self._binding.bind_output("logits")
            self._session.run_with_iobinding(self._binding)
            logits = self._binding.get_outputs()[-1].numpy()
        else:
            past = {name: tensor[:, :, :reused] for name, tensor in self._cache.items()}
            logits, *present = self._session.run(["logits", *self._present_names], feeds | past)
            self._cache = dict(zip(past, present, strict=True))
        self._cached_tokens = tokens.copy()
        return np.array(logits[0, -1])

    def _feeds(self, tokens: list[int], reused: int) -> Arrays:
        """Returns those of the usual inputs that this graph takes, for the tokens after the first `reused`."""
        inputs: dict[str, Any] = {
            "input_ids": [tokens[reused:]],
            "attention_mask": np.ones((1, len(tokens))),
            "position_ids": [range(reused, len(tokens))],
        }
        return {name: np.array(value, self._dtypes[name]) for name, value in inputs.items() if name in self._dtypes}

    def _zero_cache(self, cache_tokens: int) -> Arrays:
        return {
            name: np.zeros((1, heads, cache_tokens, head_size), self._dtypes[name])
            for name, (heads, head_size) in self._cache_shapes.items()
        }

    def _updates_cache_in_place(self) -> bool:
        """Probes the graph with a cache that has room to spare.

        GroupQueryAttention writes into that room, and returns a cache of the same size. Other graphs append, or fail.
        """
        try:
            feeds = self._feeds([0], 0) | self._zero_cache(_PROBE_CACHE_TOKENS)
            present = self._session.run(self._present_names, feeds)
            return all(tensor.shape[2] == _PROBE_CACHE_TOKENS for tensor in present)
        except Exception:  # ONNX Runtime's errors have no base class of their own.
            return False

    def _bind_cache(self, cache_tokens: int) -> None:
        """Allocates the whole KV cache, and binds it as both input and output, so that no pass copies it."""
        self._cached_tokens = []
        self._binding = self._session.io_binding()
        for name, (heads, head_size) in self._cache_shapes.items():
            self._cache[name] = lazy_zeros((1, heads, cache_tokens, head_size), self._dtypes[name])
            bind_in_place(self._binding, name, name.replace(_PAST, _PRESENT), self._cache[name])


def _inspect_inputs(session: Session, default_head_size: int) -> tuple[dict[str, type], dict[str, tuple[int, int]]]:
    """Returns the dtype of each input, and the number of heads and the head size of each KV cache input."""
    dtypes = {}
    cache_shapes = {}
    for graph_input in session.get_inputs():
        name = graph_input.name
        is_cache = name.startswith(_PAST) and name.endswith((".key", ".value")) and len(graph_input.shape) == 4
        if graph_input.type not in _DTYPES or not (is_cache or name in _TOKEN_INPUTS):
            raise ValueError(f"it has an unknown input, {name} of {graph_input.type}")
        dtypes[name] = _DTYPES[graph_input.type]
        if not is_cache:
            continue
        _, heads, _, head_size = graph_input.shape
        if not isinstance(head_size, int):
            head_size = default_head_size
        if not (isinstance(heads, int) and head_size):
            raise ValueError(f"neither it nor a genai_config.json gives the shape of {name}")
        cache_shapes[name] = (heads, head_size)
    if not cache_shapes:
        raise ValueError(f"it has no {_PAST}* inputs")
    return dtypes, cache_shapes
