"""A GGUF model and its cache, through llama.cpp's low-level API.

llama.cpp aborts the process on some bad arguments, so those are checked here first.
"""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import EdgespecError, UsageError, needs_extra
from edgespec.models.llamacpp.kernel import load as load_kernel
from edgespec.models.vocab_pruning import working_blocks

with needs_extra("llama"):
    import llama_cpp.llama_cpp as lib

# Half of llama.cpp's, since each may need a twin.
MAX_SEQUENCES = 128
CACHE_TYPES = {"f16": lib.GGML_TYPE_F16, "q8_0": lib.GGML_TYPE_Q8_0}
# A recurrent state takes tens of megabytes, for each sequence and for each row that can be undone.
_STATEFUL_SEQUENCES = 4
_UNDO_ROWS = 4
_LOG_LEVEL_ERROR = 4

_errors: deque[str] = deque(maxlen=16)
# A model takes whichever kernel is attached to the process while it loads.
_loading = threading.Lock()


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR and (line := " ".join(text.decode(errors="replace").split())):
        _errors.append(line)


def quiet() -> None:
    """Stops llama.cpp from printing, and forgets the errors that it has logged so far."""
    lib.llama_log_set(_log, ctypes.c_void_p())
    _errors.clear()


def last_error() -> str:
    """The cause of llama.cpp's last failure. The lines that follow the first only say that its callers failed too."""
    line = _errors[0].split(": ", 1)[-1] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return line


class Shape(NamedTuple):
    layers: int
    context: int
    parameters: int
    size_bytes: int
    # An estimate of one token's cache.
    token_bytes: int


def read_shape(path: Path) -> Shape:
    """Reads no weights."""
    with _loading:
        model = _load_model(path, gpu_layers=0, mapped=False, weights=False)
    layers, heads = lib.llama_model_n_layer(model), max(1, lib.llama_model_n_head(model))
    head_size = max(128, lib.llama_model_n_embd(model) // heads)
    sizes = lib.llama_model_n_ctx_train(model), lib.llama_model_n_params(model), lib.llama_model_size(model)
    shape = Shape(layers, *sizes, 4 * layers * lib.llama_model_n_head_kv(model) * head_size)
    lib.llama_model_free(model)
    return shape


class Llama:
    """One model with a pool of `cache_tokens` cache cells, shared by `sequences` sequences. One thread uses it at a time.

    `kernel` is "auto", "stock" or the name of an instruction set. With `gpu_layers`, it is stock.
    Afterwards `kernel` names what runs, and `exact` says whether a row's logits are the same bits in any batch.
    A model with a recurrent state has fewer `sequences`, shares no cells, and can `max_rollback_tokens` only so many rows of its last
    step. For others, `max_rollback_tokens` is None.
    """

    def __init__(
        self,
        path: Path,
        *,
        cache_tokens: int,
        sequences: int,
        batch_rows: int,
        threads: int,
        kernel: str = "auto",
        gpu_layers: int = 0,
        cache_type: str = "f16",
    ) -> None:
        if not 1 <= sequences <= MAX_SEQUENCES:
            raise UsageError(f"a model has 1 to {MAX_SEQUENCES} sequences, not {sequences}")
        if min(cache_tokens, batch_rows, threads) < 1:
            raise UsageError("the cache size, the batch size and the thread count must each be at least 1")
        quiet()
        self._native = None if gpu_layers else load_kernel(kernel)
        self.kernel = self._native.name if self._native else "stock"
        before = self._native and self._native.coverage()
        with self._attached():
            # A mapped file would stay resident beside the kernel's copy of the weights.
            self._model = model = _load_model(path, gpu_layers, mapped=not self._native)
        self.vocab = lib.llama_model_get_vocab(model)
        self.vocabulary_size: int = lib.llama_vocab_n_tokens(self.vocab)
        self.trained_context: int = lib.llama_model_n_ctx_train(model)
        self.state_size: int = lib.llama_model_n_embd(model)
        self._states = np.empty((0, 0), np.float32)
        self._wanted = b""
        self._stateful = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        self.sequences = min(sequences, _STATEFUL_SEQUENCES) if self._stateful else sequences
        # llama.cpp overwrites cells that have left a sliding window, and a prefix that is reused needs them again.
        # It spares a cell that two sequences hold, so each has a twin.
        self._twins = (0, sequences) if lib.llama_model_n_swa(model) and not self._stateful else (0,)
        self._max_rows = batch_rows
        self._params = params = lib.llama_context_default_params()
        params.n_seq_max = self.sequences * len(self._twins)
        params.n_rs_seq = _UNDO_ROWS
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = CACHE_TYPES[cache_type]
        params.kv_unified = params.swa_full = True
        params.pooling_type = lib.LLAMA_POOLING_TYPE_NONE
        params.op_offload = gpu_layers > 0
        # That is the op which the kernel replaces. A GPU may lack it for some models.
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_AUTO if gpu_layers else lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context: lib.llama_context_p | None = None
        self.resize(cache_tokens)
        self._coverage = before and self._native and self._native.coverage() - before

    @property
    def runs_on(self) -> str:
        if not (coverage := self._coverage):
            return "stock llama.cpp"
        left = coverage.left_bytes / max(1, coverage.left_bytes + coverage.taken_bytes)
        rest = [f"{max(left, 0.001):.1%} of the weights"] * bool(coverage.left_products)
        rest += ["attention"] * bool(coverage.left_attentions)
        return f"kernel {self.kernel}" + (f", which leaves {' and '.join(rest)} to stock" if rest else "")

    def resize(self, cache_tokens: int) -> None:
        """Makes a new, empty cache."""
        self._close_context()
        params, self.cache_tokens, self._batch_rows = self._params, cache_tokens, min(self._max_rows, cache_tokens)
        # llama.cpp reserves one output for each sequence, and caps the batch at the cache size.
        params.n_batch = params.n_ubatch = max(self._batch_rows, params.n_seq_max, 2 * _UNDO_ROWS)
        params.n_ctx = max(cache_tokens, params.n_batch)
        with self._attached():
            declined = self._native.declined() if self._native else 0
            context = lib.llama_init_from_model(self._model, params)
            covered = self._native is not None and self._native.declined() == declined
        if not context:
            lib.llama_model_free(self._model)
            raise EdgespecError(
                f"cannot make a cache of {cache_tokens} tokens: {last_error()}; try another size or type"
            )
        self._context, self._memory = context, lib.llama_get_memory(context)
        self._batch = lib.llama_batch_init(self._batch_rows, 0, params.n_seq_max)
        if not self._memory:
            self.close()
            raise UsageError("the model keeps no cache, so it is not one that writes text; pick a language model")
        snapshots: int = lib.llama_n_rs_seq(context)
        self.max_rollback_tokens = snapshots if self._stateful or snapshots else None
        self.exact = covered and self.max_rollback_tokens is None

    def token_bytes(self) -> int:
        """What one more token takes in the cache, which must be empty."""
        sizes = []
        for position in range(2):
            self.decode([0], [position], [[0]], [False])
            sizes.append(int(lib.llama_state_seq_get_size(self._open(), 0)))
        self.remove(0, 0)
        return sizes[1] - sizes[0]

    def metadata(self, key: str) -> str | None:
        self._open()
        size = lib.llama_model_meta_val_str(self._model, key.encode(), b"", 0)
        if size < 0:
            return None
        value = ctypes.create_string_buffer(size + 1)
        lib.llama_model_meta_val_str(self._model, key.encode(), value, size + 1)
        return value.value.decode(errors="replace")

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> NDArray[np.float32]:
        """Runs one step. Returns the logits of the rows flagged in `outputs`, in order, valid until the next step.

        A row that lies on several branches of a tree lists the sequences of them all.
        """
        context, batch = self._open(), self._batch
        if not 1 <= len(tokens) <= self._batch_rows:
            raise EdgespecError(f"a step takes 1 to {self._batch_rows} rows, not {len(tokens)}")
        if not len(tokens) == len(positions) == len(sequences) == len(outputs):
            raise EdgespecError("each row needs a token, a position, its sequences and an output flag")
        if min(tokens) < 0 or max(tokens) >= self.vocabulary_size:
            raise EdgespecError(f"a token id is outside the vocabulary of {self.vocabulary_size}")
        if min(positions) < 0 or max(positions) >= 2**31:
            raise EdgespecError("a position is out of range")
        token, pos, n_seq_id, seq_id, logits = batch.token, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits
        every = self._params.embeddings
        for row, ids in enumerate(sequences):
            if not ids or len(set(ids)) < len(ids) or min(ids) < 0 or max(ids) >= self.sequences:
                raise EdgespecError(f"a row needs distinct sequence ids below {self.sequences}, not {list(ids)}")
            all_ids = ids if len(self._twins) == 1 else [each + twin for twin in self._twins for each in ids]
            token[row], pos[row], logits[row] = tokens[row], positions[row], every or bool(outputs[row])
            slots, n_seq_id[row] = seq_id[row], len(all_ids)
            for slot, sequence in enumerate(all_ids):
                slots[slot] = sequence
        batch.n_tokens = len(tokens)
        _errors.clear()
        with (
            self._native.prune_vocabulary(self._wanted, self.vocabulary_size)
            if self._native and self._wanted
            else nullcontext()
        ):
            status = lib.llama_decode(context, batch)
        if status:
            raise EdgespecError(f"the forward pass failed: {'the cache is full' if status == 1 else last_error()}")
        flagged = [row for row, output in enumerate(outputs) if output]
        if not flagged:
            return np.empty((0, self.vocabulary_size), np.float32)
        if not every:
            return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(flagged), self.vocabulary_size))
        self._states = np.ctypeslib.as_array(lib.llama_get_embeddings(context), (len(tokens), self.state_size))[flagged]
        return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(tokens), self.vocabulary_size))[flagged]

    def state(self, output: int) -> NDArray[np.float32]:
        return self._states[output] if self._params.embeddings else np.empty(0, np.float32)

    def keep_states(self) -> None:
        """llama.cpp then computes logits for every row, so prompts take longer."""
        self._params.embeddings = True
        lib.llama_set_embeddings(self._open(), True)

    def focus(self, prefix: Sequence[int]) -> None:
        """Only the kernel can leave tokens out. Their logits are then very low."""
        blocks = working_blocks(prefix, self.vocabulary_size) if prefix and self._native else None
        self._wanted = b"" if blocks is None else blocks.tobytes()

    def copy(self, source: int, destination: int, end: int) -> None:
        """Gives `destination` the positions of `source` below `end`. They share the cells."""
        self._check(source, end)
        self._check(destination, end)
        for twin in self._twins:
            lib.llama_memory_seq_cp(self._memory, source + twin, destination + twin, 0, end)

    def remove(self, sequence: int, start: int) -> None:
        """Drops the positions of `sequence` from `start` on."""
        self._check(sequence, start)
        if not all(lib.llama_memory_seq_rm(self._memory, sequence + twin, start, -1) for twin in self._twins):
            raise EdgespecError("the model's cache cannot take a draft back; pick a model of another architecture")

    def close(self) -> None:
        if self._context:
            self._close_context()
            lib.llama_model_free(self._model)

    def _close_context(self) -> None:
        if self._context:
            lib.llama_batch_free(self._batch)
            lib.llama_free(self._context)
            self._context = None

    @contextmanager
    def _attached(self) -> Iterator[None]:
        with _loading, self._native.attached() if self._native else nullcontext():
            yield

    def _open(self) -> lib.llama_context_p:
        if not self._context:
            raise EdgespecError("the model is closed")
        return self._context

    def _check(self, sequence: int, position: int) -> None:
        self._open()
        if not (0 <= sequence < self.sequences and 0 <= position < 2**31):
            raise EdgespecError(f"sequence {sequence} or position {position} is out of range")


def _check_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise UsageError(f"cannot read the model {path}: {error.strerror}; check the path") from None
    if magic != b"GGUF":
        raise UsageError(f"{path} is not a GGUF file; pass a .gguf, or a Hugging Face repository as owner/repo")


def _load_model(path: Path, gpu_layers: int, *, mapped: bool, weights: bool = True) -> lib.llama_model_p:
    _check_file(path)
    quiet()
    lib.llama_backend_init()
    params = lib.llama_model_default_params()
    params.n_gpu_layers, params.no_alloc = gpu_layers, not weights
    if not mapped:
        params.load_mode = lib.LLAMA_LOAD_MODE_NONE
    model: lib.llama_model_p | None = lib.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        advice = "try fewer --gpu-layers" if gpu_layers else "if the file is cut short or damaged, fetch it again"
        raise UsageError(f"cannot load {path}: {last_error()}; {advice}")
    if lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model):
        lib.llama_model_free(model)
        raise UsageError(f"{path} is an encoder or a diffusion model; pick one that writes text a token at a time")
    return model
