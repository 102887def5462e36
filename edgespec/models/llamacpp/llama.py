"""A GGUF model and its KV cache, as a `Decoder`, through llama.cpp's low-level API.

llama.cpp aborts the process on some bad arguments, so this module checks them first.
"""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import EdgespecError, UsageError, needs_extra
from edgespec.models.llamacpp.kernel import Coverage
from edgespec.models.llamacpp.kernel import load as load_kernel
from edgespec.models.vocab_pruning import working_blocks

with needs_extra("llama"):
    import llama_cpp.llama_cpp as lib

# Half of llama.cpp's limit, because with a sliding window each sequence takes two of its ids.
MAX_SEQUENCES = 128
CACHE_TYPES = {"f16": lib.GGML_TYPE_F16, "q8_0": lib.GGML_TYPE_Q8_0}
# A recurrent state takes tens of megabytes, for each sequence and for each token that can be rolled back.
FIRST_RECURRENT_SEQUENCES = 4
RECURRENT_ROLLBACK_TOKENS = 4
# In a smaller batch, llama.cpp keeps some small ops of every layer for stock, which need no more than one thread.
_SMALL_BATCH_ROWS = 32
# Stock also runs the recurrent layers. For a few rows, one thread does that sooner than several could be woken.
_SMALL_RECURRENT_BATCH_ROWS = 6
_RECURRENT_PART = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_LOG_LEVEL_ERROR = 4
_STATUS_CACHE_FULL = 1
_POSITION_LIMIT = 2**31
_NO_ROTATION_VARIABLE = "LLAMA_ATTN_ROT_DISABLE"

_errors: deque[str] = deque(maxlen=16)
# The kernel is attached to the whole process, and a model uses whichever is attached while it loads.
_loading_lock = threading.Lock()


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def log_errors(level: int, text: bytes, _: object) -> None:
    if level != _LOG_LEVEL_ERROR:
        return
    line = " ".join(text.decode(errors="replace").split())
    if line:
        _errors.append(line)


def quiet() -> None:
    """Stops llama.cpp from printing, and forgets the errors that it has logged so far."""
    lib.llama_log_set(log_errors, ctypes.c_void_p())
    _errors.clear()


def last_error() -> str:
    """Returns the cause of llama.cpp's last failure. That is the first error logged; the rest are its callers'."""
    line = _errors[0].split(": ", 1)[-1] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return line


class Shape(NamedTuple):
    """The dimensions of a model. `context` is the length that it was trained for."""

    architecture: str
    layers: int
    # The multi-token-prediction layers that it declares, beyond `layers`.
    mtp_layers: int
    head_size: int
    context: int
    parameters: int
    size_bytes: int
    # An estimate of one token's KV cache.
    token_bytes: int
    # An estimate of one recurrent state. It is 0 for a transformer.
    state_bytes: int


def read_shape(path: Path) -> Shape:
    """Reads a model's dimensions without loading its weights."""
    with _loading_lock:
        model = _load_model(path, gpu_layers=0, mmap=False, weights=False)
    layers = lib.llama_model_n_layer(model)
    heads = max(1, lib.llama_model_n_head(model))
    architecture = _metadata(model, "general.architecture") or ""
    head_size = int(_metadata(model, f"{architecture}.attention.key_length") or lib.llama_model_n_embd(model) // heads)
    shape = Shape(
        architecture=architecture,
        layers=layers,
        mtp_layers=lib.llama_model_n_layer_nextn(model),
        head_size=head_size,
        context=lib.llama_model_n_ctx_train(model),
        parameters=lib.llama_model_n_params(model),
        size_bytes=lib.llama_model_size(model),
        # A key and a value, of two bytes each.
        token_bytes=4 * layers * lib.llama_model_n_head_kv(model) * max(128, head_size),
        state_bytes=4 * layers * _state_values(model),
    )
    lib.llama_model_free(model)
    return shape


def _state_values(model: lib.llama_model_p) -> int:
    """Returns the size of one layer's recurrent state. Mamba's and DeltaNet's files give it, and others are guessed."""
    if not _has_recurrent_layers(model):
        return 0
    architecture = _metadata(model, "general.architecture")
    width = _metadata(model, f"{architecture}.ssm.inner_size") or lib.llama_model_n_embd(model)
    depth = _metadata(model, f"{architecture}.ssm.state_size") or 128
    return int(width) * int(depth)


def _has_recurrent_layers(model: lib.llama_model_p) -> bool:
    return bool(lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model))


def _metadata(model: lib.llama_model_p, key: str) -> str | None:
    size = lib.llama_model_meta_val_str(model, key.encode(), b"", 0)
    if size < 0:
        return None
    value = ctypes.create_string_buffer(size + 1)
    lib.llama_model_meta_val_str(model, key.encode(), value, size + 1)
    return value.value.decode(errors="replace")


class Llama:
    """A model with a KV cache of `cache_tokens` tokens, which `sequences` sequences share. It is not thread-safe.

    `kernel` is "auto", "stock" or the name of an instruction set. With `gpu_layers`, stock llama.cpp always runs.
    llama.cpp rotates what goes into a quantised KV cache, which lessens its error, unless `rotate_cache` is false.
    With `mtp`, the weights of the multi-token-prediction head are loaded too, for mtp_head.py.

    After loading, these attributes say what the caller got:

    - `kernel` is the instruction set in use, or "stock".
    - `exact` says whether the model is batch-invariant, so that a row's logits are the same bits in any batch.
    - `sequences` is fewer than was asked for if the model `is_recurrent`, as a hybrid is too. See `resize_states`.
    - `max_rollback_tokens` is how many rows of its last step such a model can roll back. For others it is None.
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
        rotate_cache: bool = True,
        mtp: bool = False,
    ) -> None:
        if not 1 <= sequences <= MAX_SEQUENCES:
            raise UsageError(f"a model has 1 to {MAX_SEQUENCES} sequences, not {sequences}")
        if min(cache_tokens, batch_rows, threads) < 1:
            raise UsageError("the cache size, the batch size and the thread count must each be at least 1")
        quiet()
        self.path = path
        self.gpu_layers = gpu_layers
        self._kernel = None if gpu_layers else load_kernel(kernel)
        self.kernel = self._kernel.name if self._kernel else "stock"
        coverage_before = self._total_coverage()
        self.model = model = self._load_weights(mtp=mtp)
        self.vocab = lib.llama_model_get_vocab(model)
        self.vocabulary_size: int = lib.llama_vocab_n_tokens(self.vocab)
        self.trained_context: int = lib.llama_model_n_ctx_train(model)
        self.state_size: int = lib.llama_model_n_embd(model)
        self._states = np.empty((0, 0), np.float32)
        # The prefix that the vocabulary is pruned for, and its mask. An empty mask means the whole vocabulary.
        self._pruned_for: tuple[int, ...] = ()
        self._active_blocks = b""
        # llama.cpp frees these with the model.
        self._loras: dict[str, Any] = {}
        self._lora_in_use = ""

        self.is_recurrent = _has_recurrent_layers(model)
        self.sequences = min(sequences, FIRST_RECURRENT_SEQUENCES) if self.is_recurrent else sequences
        # llama.cpp overwrites tokens that have left a sliding window, but the prefix cache may need them again. It
        # spares a token that two sequences hold. So each sequence gets a twin, whose id is `sequences` higher.
        needs_twins = lib.llama_model_n_swa(model) and not self.is_recurrent
        self._id_offsets = (0, sequences) if needs_twins else (0,)

        self._max_batch_rows = batch_rows
        self._rotate_cache = rotate_cache
        self._params = _context_params(self.sequences * len(self._id_offsets), threads, gpu_layers, cache_type)
        self._context: lib.llama_context_p | None = None
        self.resize(cache_tokens)
        self._coverage = self._total_coverage() - coverage_before

    @property
    def runs_on(self) -> str:
        """Says, for people, which kernel runs the model and what falls back to stock llama.cpp."""
        if not self._kernel:
            return "stock llama.cpp"
        coverage = self._coverage
        fallbacks = []
        if coverage.stock_matmuls:
            share = coverage.stock_bytes / max(1, coverage.stock_bytes + coverage.kernel_bytes)
            fallbacks.append(f"{max(share, 0.001):.1%} of the weights")
        if coverage.stock_attentions:
            fallbacks.append("attention")
        if not fallbacks:
            return f"kernel {self.kernel}"
        return f"kernel {self.kernel}, which leaves {' and '.join(fallbacks)} to stock"

    def resize(self, cache_tokens: int) -> None:
        """Replaces the KV cache with an empty one of `cache_tokens` tokens. If that fails, the model is closed."""
        self._close_context()
        self.cache_tokens = cache_tokens
        self._lora_in_use = ""
        params = self._params
        # A step may pad each chain of a recurrent model to the greatest length (passes.py).
        padding_rows = self.sequences * params.n_rs_seq if self.is_recurrent else 0
        self._batch_rows = min(self._max_batch_rows, cache_tokens) + padding_rows
        # llama.cpp reserves one output for each sequence, and caps the batch at the cache size.
        params.n_batch = max(self._batch_rows, params.n_seq_max, 2 * RECURRENT_ROLLBACK_TOKENS)
        params.n_ubatch = params.n_batch
        params.n_ctx = max(cache_tokens + padding_rows, params.n_batch)
        coverage_before = self._total_coverage()
        with self._kernel_attached(), nullcontext() if self._rotate_cache else _cache_rotation_disabled():
            context = lib.llama_init_from_model(self.model, params)
        coverage = self._total_coverage() - coverage_before
        if not context:
            self._free_weights()
            raise EdgespecError(
                f"cannot make a cache of {cache_tokens} tokens: {last_error()}; try another size or type"
            )
        self._context = context
        self._memory = lib.llama_get_memory(context)
        self._batch = lib.llama_batch_init(self._batch_rows, 0, params.n_seq_max)
        if not self._memory:
            self.close()
            raise UsageError("the model has no KV cache, so it does not generate text; pick a language model")

        snapshots: int = lib.llama_n_rs_seq(context)
        self.max_rollback_tokens = snapshots if self.is_recurrent or snapshots else None
        self._is_all_on_kernel = self._kernel is not None and not (coverage.stock_matmuls or coverage.stock_attentions)
        self.exact = self._is_all_on_kernel and self.max_rollback_tokens is None

    def resize_states(self, sequences: int, *, can_roll_back: bool = True) -> None:
        """Gives a recurrent model that many sequences, and an empty cache. To roll back takes five times the memory."""
        self.sequences = self._params.n_seq_max = sequences
        self._params.n_rs_seq = RECURRENT_ROLLBACK_TOKENS if can_roll_back else 0
        self.resize(self.cache_tokens)

    def state_bytes(self) -> int:
        """Measures one recurrent state. The cache must be empty."""
        self.decode([0], [0], [[0]], [False])
        size = len(self.save_checkpoint(0))
        self.remove(0, 0)
        return size

    def token_bytes(self) -> int:
        """Measures the bytes that one more token takes in the KV cache. The cache must be empty."""
        sizes = []
        for position in range(2):
            self.decode([0], [position], [[0]], [False])
            sizes.append(int(lib.llama_state_seq_get_size(self._live_context(), 0)))
        self.remove(0, 0)
        return sizes[1] - sizes[0]

    def metadata(self, key: str) -> str | None:
        """Returns a value of the GGUF's metadata as text, or None if it has no such key."""
        self._live_context()
        return _metadata(self.model, key)

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> NDArray[np.float32]:
        """Runs one forward pass, as `Decoder.decode` describes. The logits are a view of llama.cpp's own buffer."""
        context = self._live_context()
        self._check_batch(tokens, positions, sequences, outputs)
        self._fill_batch(tokens, positions, sequences, outputs)
        with self._vocabulary_pruned():
            self._forward(context, self._batch)

        output_rows = [row for row, output in enumerate(outputs) if output]
        if not output_rows:
            return np.empty((0, self.vocabulary_size), np.float32)
        if not self._params.embeddings:
            return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(output_rows), self.vocabulary_size))
        # With hidden states, llama.cpp has computed an output for every row.
        states = np.ctypeslib.as_array(lib.llama_get_embeddings(context), (len(tokens), self.state_size))
        self._states = states[output_rows]
        return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(tokens), self.vocabulary_size))[output_rows]

    def prefill_embeddings(
        self, embeddings: NDArray[np.floating], positions: Sequence[int], sequences: Sequence[Sequence[int]]
    ) -> None:
        context = self._live_context()
        rows = len(embeddings)
        self._check_batch([0] * rows, positions, sequences, [False] * rows)
        if embeddings.shape[1:] != (self.state_size,):
            raise EdgespecError(f"an embedding must have {self.state_size} values")
        self._fill_batch([0] * rows, positions, sequences, [False] * rows)
        values = np.ascontiguousarray(embeddings, np.float32)
        batch: Any = lib.llama_batch.from_buffer_copy(self._batch)
        batch.token = None
        batch.embd = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        self._forward(context, batch)

    def add_lora(self, name: str, path: Path) -> None:
        """Loads an adapter's GGUF file, for `use_lora`."""
        self._live_context()
        quiet()
        adapter = lib.llama_adapter_lora_init(self.model, os.fsencode(path))
        if not adapter:
            raise UsageError(last_error())
        self._loras[name] = adapter

    def use_lora(self, name: str) -> None:
        if name == self._lora_in_use:
            return
        handles = [self._loras[name]] if name else []
        adapters: Any = (lib.llama_adapter_lora_p_ctypes * 1)(*handles)
        scales: Any = (ctypes.c_float * 1)(1.0)
        lib.llama_set_adapters_lora(self._live_context(), adapters, len(handles), scales)
        self._lora_in_use = name

    def encoder_device(self, threads: int) -> int | None:
        """Returns the ggml device on which a vision encoder gets the kernel, if this model has that."""
        return self._kernel.encoder_device(threads) if self._kernel else None

    def state(self, output: int) -> NDArray[np.float32]:
        return self._states[output] if self._params.embeddings else np.empty(0, np.float32)

    def keep_states(self) -> None:
        """This slows prefill, because llama.cpp then computes logits for every row."""
        self._params.embeddings = True
        lib.llama_set_embeddings(self._live_context(), True)

    def prune_vocabulary(self, prefix: Sequence[int]) -> None:
        """Only the kernel can prune the vocabulary. A pruned token gets a very low logit."""
        # A draft model makes several passes after one prefix.
        if tuple(prefix) == self._pruned_for:
            return
        self._pruned_for = tuple(prefix)
        blocks = working_blocks(prefix, self.vocabulary_size) if prefix and self._kernel else None
        self._active_blocks = b"" if blocks is None else blocks.tobytes()

    def copy(self, source: int, destination: int, end: int) -> None:
        self._check_range(source, end)
        self._check_range(destination, end)
        for offset in self._id_offsets:
            lib.llama_memory_seq_cp(self._memory, source + offset, destination + offset, 0, end)

    def remove(self, sequence: int, start: int) -> None:
        self._check_range(sequence, start)
        for offset in self._id_offsets:
            if not lib.llama_memory_seq_rm(self._memory, sequence + offset, start, -1):
                raise EdgespecError("the model's cache cannot roll a draft back; pick a model of another architecture")

    def save_checkpoint(self, sequence: int) -> bytes:
        self._check_range(sequence, 0)
        context = self._live_context()
        size = lib.llama_state_seq_get_size_ext(context, sequence, _RECURRENT_PART)
        buffer = (ctypes.c_uint8 * size)()
        lib.llama_state_seq_get_data_ext(context, buffer, size, sequence, _RECURRENT_PART)
        return bytes(buffer)

    def restore_checkpoint(self, sequence: int, checkpoint: bytes) -> None:
        self._check_range(sequence, 0)
        data: Any = ctypes.cast(ctypes.c_char_p(checkpoint), ctypes.POINTER(ctypes.c_uint8))
        if not lib.llama_state_seq_set_data_ext(self._live_context(), data, len(checkpoint), sequence, _RECURRENT_PART):
            raise EdgespecError(f"the model's recurrent state could not be restored: {last_error()}")

    def close(self) -> None:
        if self._context:
            self._close_context()
            self._free_weights()

    def _load_weights(self, *, mtp: bool) -> lib.llama_model_p:
        with self._kernel_attached():
            # A mapped file would stay resident beside the kernel's packed copy of the weights.
            return _load_model(self.path, self.gpu_layers, mmap=not self._kernel, mtp=mtp)

    def _free_weights(self) -> None:
        lib.llama_model_free(self.model)

    def _forward(self, context: lib.llama_context_p, batch: lib.llama_batch) -> None:
        _errors.clear()
        small_rows = _SMALL_RECURRENT_BATCH_ROWS if self.is_recurrent else _SMALL_BATCH_ROWS
        if self._kernel and self._is_all_on_kernel and batch.n_tokens < small_rows:
            status = self._kernel.decode(context, batch, self._params.n_threads)
        else:
            status = lib.llama_decode(context, batch)
        if status:
            cause = "the cache is full" if status == _STATUS_CACHE_FULL else last_error()
            raise EdgespecError(f"the forward pass failed: {cause}")

    def _close_context(self) -> None:
        if self._context:
            lib.llama_batch_free(self._batch)
            lib.llama_free(self._context)
            self._context = None

    def _live_context(self) -> lib.llama_context_p:
        if not self._context:
            raise EdgespecError("the model is closed")
        return self._context

    def _check_range(self, sequence: int, position: int) -> None:
        self._live_context()
        if not (0 <= sequence < self.sequences and 0 <= position < _POSITION_LIMIT):
            raise EdgespecError(f"sequence {sequence} or position {position} is out of range")

    def _check_batch(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> None:
        if not 1 <= len(tokens) <= self._batch_rows:
            raise EdgespecError(f"a step takes 1 to {self._batch_rows} rows, not {len(tokens)}")
        if not len(tokens) == len(positions) == len(sequences) == len(outputs):
            raise EdgespecError("each row needs a token, a position, its sequences and an output flag")
        if min(tokens) < 0 or max(tokens) >= self.vocabulary_size:
            raise EdgespecError(f"a token id is outside the vocabulary of {self.vocabulary_size}")
        if min(positions) < 0 or max(positions) >= _POSITION_LIMIT:
            raise EdgespecError("a position is out of range")
        for ids in sequences:
            if not ids or len(set(ids)) < len(ids) or min(ids) < 0 or max(ids) >= self.sequences:
                raise EdgespecError(f"a row needs distinct sequence ids below {self.sequences}, not {list(ids)}")

    def _fill_batch(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> None:
        batch = self._batch
        # Reading a ctypes field builds a new object, so each is read only once.
        token, pos, n_seq_id, seq_id, logits = batch.token, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits
        keeps_states = self._params.embeddings
        has_twins = len(self._id_offsets) > 1
        for row, ids in enumerate(sequences):
            if has_twins:
                ids = [sequence + offset for offset in self._id_offsets for sequence in ids]
            token[row] = tokens[row]
            pos[row] = positions[row]
            logits[row] = keeps_states or bool(outputs[row])
            n_seq_id[row] = len(ids)
            row_ids = seq_id[row]
            for index, sequence in enumerate(ids):
                row_ids[index] = sequence
        batch.n_tokens = len(tokens)

    @contextmanager
    def _kernel_attached(self) -> Iterator[None]:
        attached = self._kernel.attached() if self._kernel else nullcontext()
        with _loading_lock, attached:
            yield

    def _vocabulary_pruned(self) -> AbstractContextManager[None]:
        if self._kernel and self._active_blocks:
            return self._kernel.prune_vocabulary(self._active_blocks, self.vocabulary_size)
        return nullcontext()

    def _total_coverage(self) -> Coverage:
        return self._kernel.coverage() if self._kernel else Coverage()


@contextmanager
def _cache_rotation_disabled() -> Iterator[None]:
    """llama.cpp takes this setting only from the environment, when it makes a context. Other models must not get it."""
    was_set = _NO_ROTATION_VARIABLE in os.environ
    os.environ.setdefault(_NO_ROTATION_VARIABLE, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_NO_ROTATION_VARIABLE]


def _context_params(sequence_ids: int, threads: int, gpu_layers: int, cache_type: str) -> lib.llama_context_params:
    """Returns all of a context's settings but its sizes, which `Llama.resize` sets."""
    params: lib.llama_context_params = lib.llama_context_default_params()
    params.n_seq_max = sequence_ids
    params.n_rs_seq = RECURRENT_ROLLBACK_TOKENS
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = CACHE_TYPES[cache_type]
    params.kv_unified = True
    params.swa_full = True
    params.pooling_type = lib.LLAMA_POOLING_TYPE_NONE
    params.op_offload = gpu_layers > 0
    # Flash attention is the op that the kernel implements. On a GPU llama.cpp decides, since some models lack it there.
    params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_AUTO if gpu_layers else lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
    return params


def check_gguf_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise UsageError(f"cannot read the model {path}: {error.strerror}; check the path") from None
    if magic != b"GGUF":
        raise UsageError(f"{path} is not a GGUF file; pass a .gguf, or a Hugging Face repository as owner/repo")


def _is_adapter(path: Path) -> bool:
    with path.open("rb") as file:
        return b"adapter.lora.alpha" in file.read(1 << 16)


def _load_model(
    path: Path, gpu_layers: int, *, mmap: bool, weights: bool = True, mtp: bool = False
) -> lib.llama_model_p:
    check_gguf_file(path)
    quiet()
    lib.llama_backend_init()
    params = lib.llama_model_default_params()
    params.n_gpu_layers = gpu_layers
    params.no_alloc = not weights
    params.load_mtp = mtp
    if not mmap:
        params.load_mode = lib.LLAMA_LOAD_MODE_NONE
    model: lib.llama_model_p | None = lib.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        if _is_adapter(path):
            raise UsageError(f"{path} is a LoRA adapter; serve its base model, with --lora NAME={path}")
        advice = "try fewer --gpu-layers" if gpu_layers else "if the file is cut short or damaged, fetch it again"
        raise UsageError(f"cannot load {path}: {last_error()}; {advice}")
    if lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model):
        lib.llama_model_free(model)
        raise UsageError(f"{path} is an encoder or a diffusion model; pick one that generates text a token at a time")
    return model
