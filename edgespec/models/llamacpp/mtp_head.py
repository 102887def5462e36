"""A target's multi-token-prediction (MTP) head, as a second llama.cpp context on the target's own weights."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp.llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from edgespec.core.sampling import Floats
from edgespec.models.llamacpp.gpu import ggml_function
from edgespec.models.llamacpp.llama import Llama, Shape

# Each of these has one head, with a KV cache of its own. They are hybrids, so they verify chains and not trees.
_ARCHITECTURES = ("qwen35", "qwen35moe")


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def has_mtp_head(shape: Shape, files: Sequence[Path]) -> bool:
    """Many files declare a head whose tensors were left out, and llama.cpp would abort on those."""
    if shape.architecture not in _ARCHITECTURES or shape.mtp_layers != 1:
        return False
    return any(_has_tensor(file, f"blk.{shape.layers}.nextn.eh_proj.weight") for file in files)


def _has_tensor(path: Path, name: str) -> bool:
    opened = ggml_function("gguf_init_from_file", ctypes.c_void_p)(os.fsencode(path), _GgufParams(True, None))
    if not opened:
        return False
    index: int = ggml_function("gguf_find_tensor", ctypes.c_int64)(ctypes.c_void_p(opened), name.encode())
    ggml_function("gguf_free", None)(ctypes.c_void_p(opened))
    return index >= 0


class LlamaMtpHead(Llama):
    """Implements `MtpHead` for a `target` that was loaded with `mtp`, and whose cache has its final size.

    Close the head before its target.
    """

    def __init__(self, target: Llama, *, cache_tokens: int, sequences: int, batch_rows: int, threads: int) -> None:
        self._target = target
        self._inputs: NDArray[np.float32] | None = None
        super().__init__(
            target.path,
            cache_tokens=cache_tokens,
            sequences=1,
            batch_rows=batch_rows,
            threads=threads,
            kernel=target.kernel,
            gpu_layers=target.gpu_layers,
        )
        self.resize_states(sequences, can_roll_back=False)
        for model in (target, self):
            lib.llama_set_embeddings_nextn(model._live_context(), True, False)

    def resize(self, cache_tokens: int) -> None:
        self._params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        self._params.n_rs_seq = 0
        super().resize(cache_tokens)

    def target_states(self, rows: int) -> Floats:
        return self._last_states(self._target, rows)

    def predict(
        self,
        tokens: Sequence[int],
        states: Floats,
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> tuple[Floats, Floats]:
        self._inputs = np.ascontiguousarray(states, np.float32).reshape(len(tokens), self.state_size)
        logits = self.decode(tokens, positions, sequences, outputs)
        return logits, self._last_states(self, len(tokens))

    def _last_states(self, model: Llama, rows: int) -> Floats:
        pointer = lib.llama_get_embeddings_nextn(model._live_context())
        return np.ctypeslib.as_array(pointer, (rows, self.state_size)).copy()

    def _forward(self, context: lib.llama_context_p, batch: lib.llama_batch) -> None:
        """A plain `decode`, which only the timing of the head makes, gets states of zero."""
        inputs = np.zeros((batch.n_tokens, self.state_size), np.float32) if self._inputs is None else self._inputs
        self._inputs = None
        with_states: Any = lib.llama_batch.from_buffer_copy(batch)
        with_states.embd = inputs.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        super()._forward(context, with_states)

    def _load_weights(self, *, mtp: bool) -> lib.llama_model_p:
        return self._target.model

    def _free_weights(self) -> None:
        """They are the target's."""
