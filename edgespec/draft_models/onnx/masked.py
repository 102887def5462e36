"""Decoders for edgespec's own ONNX graphs. They implement sequences, and so trees, with an attention mask."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import EdgespecError
from edgespec.core.sampling import Floats
from edgespec.draft_models.onnx.loras import read_lora_feeds
from edgespec.draft_models.onnx.runtime import Session, bind_in_place, lazy_zeros
from edgespec.models.decoder import Decoder

# Low enough to mask a score out, and within the range of float16.
_MASKED = np.float32(-30_000)

Ints = NDArray[np.int32]
Flags = NDArray[np.bool_]


class CacheFull(EdgespecError):
    """A pass has more rows than the KV cache has room for."""


class _MaskedDecoder(Decoder, ABC):
    """Manages the KV cache, and builds each pass's mask. A subclass runs the graph.

    The cache's live entries are kept at its front, in any order. Each has a position, and a bit for each sequence that
    holds it. A row attends to the entries that share a sequence with it, and are at no later a position.

    `loras` gives the PEFT folder of each adapter, by name. If there are any, the graph must have inputs for them.
    """

    def __init__(self, session: Session, cache_tokens: int, dtype: type, loras: Mapping[str, Path]) -> None:
        past = [graph_input for graph_input in session.get_inputs() if graph_input.name.startswith("past.")]
        _, kv_heads, _, head_size = past[0].shape
        self.vocabulary_size: int = _shape(session, "logits")[-1]
        self._cache = lazy_zeros((len(past), 1, kv_heads, cache_tokens, head_size), dtype)
        self._positions = np.zeros(cache_tokens, np.int32)
        self._sequence_bits = np.zeros(cache_tokens, np.uint32)
        self._feeds_by_lora = read_lora_feeds(loras, session, dtype)

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> Floats:
        start = self._compact()
        end = start + len(tokens)
        if end > len(self._sequence_bits):
            raise CacheFull("the forward pass failed: the cache is full")
        self._positions[start:end] = positions
        self._sequence_bits[start:end] = [sum(1 << sequence for sequence in ids) for ids in sequences]

        shares_sequence = (self._sequence_bits[:end] & self._sequence_bits[start:end, None]) != 0
        is_not_later = self._positions[:end] <= self._positions[start:end, None]
        mask = np.where(shares_sequence & is_not_later, np.float32(0), _MASKED)
        logits = self._run(np.array([tokens], np.int32), self._positions[None, start:end], mask, np.array(outputs))
        # An overflow anywhere spreads to every logit, so checking one column is enough.
        if not np.isfinite(logits[:, 0]).all():
            raise EdgespecError("the drafter's arithmetic overflowed; on QNN, which has float16, try another model")
        return logits

    def copy(self, source: int, destination: int, end: int) -> None:
        in_source = (self._sequence_bits & (1 << source)) != 0
        self._sequence_bits[in_source & (self._positions < end)] |= 1 << destination

    def remove(self, sequence: int, start: int) -> None:
        self._sequence_bits[self._positions >= start] &= ~np.uint32(1 << sequence)

    def _compact(self) -> int:
        """Moves the last live entries into the holes that freed ones have left. Returns the number of live entries."""
        live = np.flatnonzero(self._sequence_bits)
        holes = np.flatnonzero(self._sequence_bits[: len(live)] == 0)
        moved = live[live >= len(live)]
        self._cache[..., holes, :] = self._cache[..., moved, :]
        self._positions[holes] = self._positions[moved]
        self._sequence_bits[holes] = self._sequence_bits[moved]
        self._sequence_bits[moved] = 0
        return len(live)

    @abstractmethod
    def _run(self, tokens: Ints, positions: Ints, mask: Floats, outputs: Flags) -> Floats:
        """Runs the rows, and appends them to the cache. `mask` is [rows, cached tokens + rows]."""


class GrowingDecoder(_MaskedDecoder):
    """Runs the CPU's graph, which appends to the KV cache in place and reads only its live entries."""

    def __init__(self, session: Session, cache_tokens: int, loras: Mapping[str, Path] = {}) -> None:
        super().__init__(session, cache_tokens, np.float32, loras)
        self._session = session
        self._binding = session.io_binding()
        for index, tensor in enumerate(self._cache):
            bind_in_place(self._binding, f"past.{index}", f"present.{index}", tensor)
        self.use_lora("")

    def use_lora(self, name: str) -> None:
        for input_name, factor in self._feeds_by_lora[name].items():
            self._binding.bind_cpu_input(input_name, factor)

    def _run(self, tokens: Ints, positions: Ints, mask: Floats, outputs: Flags) -> Floats:
        output_rows = np.flatnonzero(outputs).astype(np.int32)
        feeds = {"tokens": tokens, "positions": positions, "mask": mask[None, None], "wanted": output_rows}
        for name, value in feeds.items():
            self._binding.bind_cpu_input(name, value)
        logits = np.empty((1, len(output_rows), self.vocabulary_size), np.float32)
        self._binding.bind_output("logits", "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return logits.reshape(-1, self.vocabulary_size)


class StaticDecoder(_MaskedDecoder):
    """Runs the NPU's two graphs, and pads the rows to their static shapes.

    The decode graph takes a few rows, and gives logits. The prefill graph takes many, and only fills the KV cache.
    `run_options` are ONNX Runtime's, for each run of either graph.
    """

    def __init__(
        self, decode_session: Session, prefill_session: Session, run_options: Any = None, loras: Mapping[str, Path] = {}
    ) -> None:
        self.cache_tokens: int = _shape(decode_session, "past.0")[2]
        super().__init__(decode_session, self.cache_tokens, np.float16, loras)
        self._decode_session = decode_session
        self._prefill_session = prefill_session
        self._run_options = run_options
        self._decode_rows: int = _shape(decode_session, "tokens")[1]
        self._prefill_rows: int = _shape(prefill_session, "tokens")[1]
        self._past = {f"past.{index}": tensor for index, tensor in enumerate(self._cache)}
        self._present_names = [f"present.{index}" for index in range(len(self._cache))]
        self.use_lora("")

    def use_lora(self, name: str) -> None:
        factors = self._feeds_by_lora[name]
        self._decode_feeds = self._past | factors
        # The prefill graph ends at the last layer's keys and values, so it lacks the inputs of the modules after those.
        prefill_inputs = {tensor.name for tensor in self._prefill_session.get_inputs()}
        self._prefill_feeds = self._past | {key: factors[key] for key in factors.keys() & prefill_inputs}

    def _run(self, tokens: Ints, positions: Ints, mask: Floats, outputs: Flags) -> Floats:
        logits = [np.empty((0, self.vocabulary_size), np.float32)]
        total_rows = len(mask)
        first_entry = mask.shape[1] - total_rows
        done = 0
        while done < total_rows:
            rows_before_output = int(np.append(outputs[done:], True).argmax())
            is_prefill = rows_before_output > self._decode_rows
            if is_prefill:
                session = self._prefill_session
                lasting_feeds = self._prefill_feeds
                graph_rows = self._prefill_rows
                count = min(graph_rows, rows_before_output)
                output_names = self._present_names
            else:
                session = self._decode_session
                lasting_feeds = self._decode_feeds
                graph_rows = self._decode_rows
                count = min(graph_rows, total_rows - done)
                output_names = [*self._present_names, "logits"]

            rows = slice(done, done + count)
            cached = first_entry + done
            # np.resize pads by repeating the rows. The padding is masked, and its results are dropped.
            feeds = {
                "tokens": np.resize(tokens[:, rows], (1, graph_rows)),
                "positions": np.resize(positions[:, rows], (1, graph_rows)),
                "mask": self._pad_mask(mask[rows], cached, graph_rows),
            }
            results = session.run(output_names, feeds | lasting_feeds, self._run_options)
            if not is_prefill:
                logits.append(results.pop()[0, :count][outputs[rows]])
            self._cache[..., cached : cached + count, :] = np.array(results)[..., :count, :]
            done += count
        return np.concatenate(logits)

    def _pad_mask(self, mask: Floats, cached: int, graph_rows: int) -> Floats:
        """Widens `mask` to a static graph's layout, in which the new rows come after the whole cache, used or not."""
        count = len(mask)
        padded = np.full((graph_rows, self.cache_tokens + graph_rows), _MASKED)
        padded[:count, :cached] = mask[:, :cached]
        padded[:count, self.cache_tokens : self.cache_tokens + count] = mask[:, cached : cached + count]
        return padded[None, None]


def _shape(session: Session, name: str) -> Any:
    """Returns the declared shape of a graph's input or output."""
    return next(tensor.shape for tensor in session.get_inputs() + session.get_outputs() if tensor.name == name)
