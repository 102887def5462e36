"""Decoders for edgespec's own graphs, in which each row sees the cache through a mask."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import EdgespecError
from edgespec.core.sampling import Floats
from edgespec.draft_models.onnx.runtime import Session, bind_in_place, lazy_zeros
from edgespec.models.decoder import Decoder

# Far enough down to hide a cell, and within float16.
_HIDDEN = np.float32(-30_000)

Ints = NDArray[np.int32]
Flags = NDArray[np.bool_]


class CacheFull(EdgespecError):
    """A step has more rows than the cache has free cells."""


class _MaskedDecoder(Decoder, ABC):
    """Keeps the cells in use at the front of the cache, in any order, each with its position and its sequences."""

    def __init__(self, session: Session, cells: int, dtype: type) -> None:
        past = [each for each in session.get_inputs() if each.name.startswith("past.")]
        _, kv_heads, _, head_size = past[0].shape
        self.vocabulary_size: int = _shape(session, "logits")[-1]
        self._cache = lazy_zeros((len(past), 1, kv_heads, cells, head_size), dtype)
        self._positions = np.zeros(cells, np.int32)
        self._owners = np.zeros(cells, np.uint32)  # A bit for each sequence.

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> Floats:
        start = self._close_gaps()
        end = start + len(tokens)
        if end > len(self._owners):
            raise CacheFull("the forward pass failed: the cache is full")
        self._positions[start:end] = positions
        self._owners[start:end] = [sum(1 << each for each in row) for row in sequences]
        related = self._owners[:end] & self._owners[start:end, None] != 0
        seen = related & (self._positions[:end] <= self._positions[start:end, None])
        mask = np.where(seen, np.float32(0), _HIDDEN)
        logits = self._run(np.array([tokens], np.int32), self._positions[None, start:end], mask, np.array(outputs))
        # An overflow reaches every logit.
        if not np.isfinite(logits[:, 0]).all():
            raise EdgespecError("the drafter's arithmetic overflowed; on QNN, which has float16, try another model")
        return logits

    def copy(self, source: int, destination: int, end: int) -> None:
        self._owners[(self._owners & 1 << source != 0) & (self._positions < end)] |= 1 << destination

    def remove(self, sequence: int, start: int) -> None:
        self._owners[self._positions >= start] &= ~np.uint32(1 << sequence)

    def _close_gaps(self) -> int:
        """Moves the last cells into the places of dead ones, and returns how many are in use."""
        live = np.flatnonzero(self._owners)
        last, gaps = live[live >= len(live)], np.flatnonzero(self._owners[: len(live)] == 0)
        self._cache[..., gaps, :] = self._cache[..., last, :]
        self._positions[gaps], self._owners[gaps] = self._positions[last], self._owners[last]
        self._owners[last] = 0
        return len(live)

    @abstractmethod
    def _run(self, tokens: Ints, positions: Ints, mask: Floats, wanted: Flags) -> Floats:
        """`mask` is [rows, cells], and the rows go in the last of those cells."""


class GrowingDecoder(_MaskedDecoder):
    """The graph writes into the cache itself, and reads only the cells in use."""

    def __init__(self, session: Session, cells: int) -> None:
        super().__init__(session, cells, np.float32)
        self._session, self._binding = session, session.io_binding()
        for index, tensor in enumerate(self._cache):
            bind_in_place(self._binding, f"past.{index}", f"present.{index}", tensor)

    def _run(self, tokens: Ints, positions: Ints, mask: Floats, wanted: Flags) -> Floats:
        rows = np.flatnonzero(wanted).astype(np.int32)
        feeds = {"tokens": tokens, "positions": positions, "mask": mask[None, None], "wanted": rows}
        for name, value in feeds.items():
            self._binding.bind_cpu_input(name, value)
        logits = np.empty((1, len(rows), self.vocabulary_size), np.float32)
        self._binding.bind_output("logits", "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return logits.reshape(-1, self.vocabulary_size)


class StaticDecoder(_MaskedDecoder):
    """Pads rows to the fixed shapes of two graphs: a short one that gives logits, and a long one that only reads."""

    def __init__(self, step: Session, prompt: Session) -> None:
        self.cache_tokens: int = _shape(step, "past.0")[2]
        super().__init__(step, self.cache_tokens, np.float16)
        self._step, self._prompt = step, prompt
        self._step_rows, self._prompt_rows = (_shape(session, "tokens")[1] for session in (step, prompt))
        self._past = {f"past.{index}": tensor for index, tensor in enumerate(self._cache)}
        self._present = [f"present.{index}" for index in range(len(self._cache))]

    def _run(self, tokens: Ints, positions: Ints, mask: Floats, wanted: Flags) -> Floats:
        logits = [np.empty((0, self.vocabulary_size), np.float32)]
        done, before = 0, mask.shape[1] - len(mask)
        while done < len(mask):
            unwanted = int(np.append(wanted[done:], True).argmax())
            reading = unwanted > self._step_rows
            session, size = (self._prompt, self._prompt_rows) if reading else (self._step, self._step_rows)
            count = min(size, unwanted if reading else len(mask) - done)
            rows, start = slice(done, done + count), before + done
            padded = np.full((size, self.cache_tokens + size), _HIDDEN)
            padded[:count, :start] = mask[rows, :start]
            padded[:count, self.cache_tokens : self.cache_tokens + count] = mask[rows, start : start + count]
            feeds = {
                "tokens": np.resize(tokens[:, rows], (1, size)),
                "positions": np.resize(positions[:, rows], (1, size)),
                "mask": padded[None, None],
            }
            results = session.run(self._present + ([] if reading else ["logits"]), feeds | self._past)
            if not reading:
                logits.append(results.pop()[0, :count][wanted[rows]])
            self._cache[..., start : start + count, :] = np.array(results)[..., :count, :]
            done += count
        return np.concatenate(logits)


def _shape(session: Session, name: str) -> Any:
    return next(each.shape for each in session.get_inputs() + session.get_outputs() if each.name == name)
