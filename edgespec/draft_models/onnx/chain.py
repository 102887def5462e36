"""A decoder for other exporters' graphs, whose cache holds one run of tokens."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.chat.vocabulary import common_length
from edgespec.core.sampling import Floats
from edgespec.draft_models.onnx.runtime import Session, bind_in_place, failing, lazy_zeros
from edgespec.models.decoder import Decoder

_PAST, _PRESENT = "past_key_values.", "present."
_TYPES: dict[str, type] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}
_ADVICE = "give a text decoder with a cache, or export one with `edgespec pull onnx:MODEL`"

Arrays = dict[str, NDArray[Any]]


class ChainDecoder(Decoder):
    """Sequences are only lists of tokens. To score one, the cache is cut back to what they share, and the rest is run.

    `head_size` is for a graph that leaves it open.
    """

    def __init__(self, session: Session, path: Path, cells: int, head_size: int) -> None:
        self._session = session
        self._sequences: defaultdict[int, list[int]] = defaultdict(list)
        self._held: list[int] = []
        with failing(f"cannot draft with {path}", _ADVICE):
            self._types, self._shapes = _describe(session, head_size)
            self._outputs = ["logits", *(name.replace(_PAST, _PRESENT) for name in self._shapes)]
            self._cache, self._binding = self._zeros(0), None
            self.vocabulary_size = len(self._reach([0]))
            if self._writes_in_place():
                self._held, self._binding = [], session.io_binding()
                for name, (heads, size) in self._shapes.items():
                    self._cache[name] = lazy_zeros((1, heads, cells, size), self._types[name])
                    bind_in_place(self._binding, name, name.replace(_PAST, _PRESENT), self._cache[name])

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> Floats:
        logits = []
        for token, owners, wanted in zip(tokens, sequences, outputs, strict=True):
            for owner in owners:
                self._sequences[owner].append(token)
            if wanted:
                logits.append(self._reach(self._sequences[owners[0]]))
        if not outputs[-1]:
            self._reach(self._sequences[sequences[-1][0]])
        return np.array(logits, np.float32).reshape(-1, self.vocabulary_size)

    def copy(self, source: int, destination: int, end: int) -> None:
        self._sequences[destination] = self._sequences[source][:end]

    def remove(self, sequence: int, start: int) -> None:
        del self._sequences[sequence][start:]

    def _reach(self, tokens: list[int]) -> NDArray[Any]:
        """Makes the cache hold `tokens`, and returns the logits after them."""
        kept = common_length(self._held, tokens[:-1])
        feeds = self._feeds(tokens, kept)
        if self._binding:
            for name, value in feeds.items():
                self._binding.bind_cpu_input(name, value)
            self._binding.bind_output("logits")
            self._session.run_with_iobinding(self._binding)
            logits = self._binding.get_outputs()[-1].numpy()
        else:
            past = {name: tensor[:, :, :kept] for name, tensor in self._cache.items()}
            logits, *present = self._session.run(self._outputs, feeds | past)
            self._cache = dict(zip(past, present, strict=True))
        self._held = tokens.copy()
        return np.array(logits[0, -1])

    def _feeds(self, tokens: list[int], kept: int) -> Arrays:
        known: dict[str, Any] = {
            "input_ids": [tokens[kept:]],
            "attention_mask": np.ones((1, len(tokens))),
            "position_ids": [range(kept, len(tokens))],
        }
        return {name: np.array(value, self._types[name]) for name, value in known.items() if name in self._types}

    def _zeros(self, cells: int) -> Arrays:
        return {
            name: np.zeros((1, heads, cells, size), self._types[name]) for name, (heads, size) in self._shapes.items()
        }

    def _writes_in_place(self) -> bool:
        """Given a cache with room to spare, GroupQueryAttention fills it. Other graphs append to it, or fail."""
        with suppress(Exception):
            present = self._session.run(self._outputs[1:], self._feeds([0], 0) | self._zeros(4))
            return all(tensor.shape[2] == 4 for tensor in present)
        return False


def _describe(session: Session, head_size: int) -> tuple[dict[str, type], dict[str, tuple[int, int]]]:
    """The type of each input, and the heads and head size of each cache tensor."""
    types, shapes = {}, {}
    for each in session.get_inputs():
        cache = each.name.startswith(_PAST) and each.name.endswith((".key", ".value")) and len(each.shape) == 4
        if each.type not in _TYPES or not (cache or each.name in ("input_ids", "attention_mask", "position_ids")):
            raise ValueError(f"it has an unknown input, {each.name} of {each.type}")
        types[each.name] = _TYPES[each.type]
        if cache:
            _, heads, _, size = each.shape
            shapes[each.name] = heads, size if isinstance(size, int) else head_size
            if not (isinstance(heads, int) and shapes[each.name][1]):
                raise ValueError(f"neither it nor a genai_config.json gives the shape of {each.name}")
    if not shapes:
        raise ValueError(f"it has no {_PAST}* inputs")
    return types, shapes
