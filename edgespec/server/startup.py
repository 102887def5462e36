"""Loads the target model, sizes its KV cache, and measures its cost curve and its exactness for the verifier."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from edgespec.chat.grammar import Grammars
from edgespec.chat.template import ChatTemplate
from edgespec.core.cost import CostCurve
from edgespec.core.errors import UsageError
from edgespec.core.interfaces import Target, TimedDrafter
from edgespec.core.messages import ModelInfo, Open
from edgespec.core.prompt import image_digests, no_images_error
from edgespec.draft_models.gguf_lora import load_loras
from edgespec.hub import known_pairs
from edgespec.hub.split import parts
from edgespec.models.invariance import batch_gap
from edgespec.models.llamacpp import gpu
from edgespec.models.llamacpp.llama import (
    FIRST_RECURRENT_SEQUENCES,
    RECURRENT_ROLLBACK_TOKENS,
    Llama,
    Shape,
    read_shape,
)
from edgespec.models.llamacpp.mtp_head import has_mtp_head
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.models.target import DecoderTarget
from edgespec.models.timing import measure_curve
from edgespec.server import cache_size
from edgespec.server.mtp import attach_mtp_head
from edgespec.server.operator_rules import OperatorRules
from edgespec.server.vision import Vision, VisionSettings, try_vision
from edgespec.verifier.checkpoints import MAX_CHECKPOINTS

# How many llama.cpp sequences the target has. Each running reply takes one, and so does each fork of a draft tree.
SEQUENCES = 96
# The most rows in one forward pass.
BATCH_ROWS = 128
# A recurrent model's states may take this share of free memory, for up to this many sequences.
_STATES_MEMORY_SHARE = 0.25
_MAX_RECURRENT_SEQUENCES = 32
_FINGERPRINT_SAMPLES = 1024
_FINGERPRINT_SAMPLE_BYTES = 1 << 16
_SUMMARY_ROWS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class TargetSettings:
    """The values of the `edgespec serve` flags that have the same names. None leaves the choice to the daemon."""

    threads: int
    context: int | None = None
    cache_tokens: int | None = None
    cache_type: str = "f16"
    kernel: str = "auto"
    gpu_layers: int | None = None
    chat_template: str | None = None
    # The draft model to recommend to devices, or "" for none.
    drafter: str | None = None
    system_prompt: str = ""
    max_tokens: int | None = None
    vision: VisionSettings | None = None
    # Whether the server should draft with the target's multi-token-prediction head, if the file has one.
    wants_mtp_head: bool = False
    # The LoRA adapters, by name.
    loras: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadedTarget:
    model: ModelInfo
    template: ChatTemplate
    rules: OperatorRules
    grammars: Grammars
    target: Target
    curve: CostCurve
    llama: Llama
    # Whether the whole model is on the GPUs.
    is_on_gpu: bool
    # The draft model that is known to suit this target, or "".
    known_drafter: str
    # The lines that the daemon prints for the operator when it starts.
    summary: list[str]
    # This is None if the model takes no images.
    vision: Vision | None
    mtp_drafter: TimedDrafter | None

    def encode(self, request: Open) -> Open:
        """Returns the request with its images decoded and its prompt tokenized."""
        if image_digests(request.prompt) or request.uploads:
            if not self.vision:
                raise no_images_error()
            request = self.vision.store.attach(request)
        return self.rules.encode(request)


@dataclass(frozen=True)
class _Placement:
    """How the model's layers are split between the GPUs and the CPU. The output layer counts as one."""

    gpus: list[gpu.Processor]
    gpu_layers: int
    all_layers: int


def load_target(path: Path, name: str, settings: TargetSettings) -> LoadedTarget:
    """Loads the GGUF file at `path`. Devices will know the model as `name`."""
    if settings.context and settings.cache_tokens and settings.context > settings.cache_tokens:
        raise UsageError(
            f"--context {settings.context} is over --cache-tokens {settings.cache_tokens}; "
            "the cache must hold a whole reply"
        )
    shape = read_shape(path)
    if settings.context and settings.context > shape.context:
        raise UsageError(f"--context {settings.context} is over the {shape.context} that {name} knows; lower it")
    placement = _place_layers(shape, settings, settings.context or min(cache_size.BASE_CONTEXT, shape.context))

    uses_mtp_head = settings.wants_mtp_head and has_mtp_head(shape, parts(path))

    # The KV cache starts small. It gets its real size once the weights are loaded and free memory can be measured.
    llama = Llama(
        path,
        cache_tokens=BATCH_ROWS,
        sequences=SEQUENCES,
        batch_rows=BATCH_ROWS,
        threads=settings.threads,
        kernel=settings.kernel,
        gpu_layers=placement.gpu_layers,
        cache_type=settings.cache_type,
        mtp=uses_mtp_head,
    )
    tokenizer = read_tokenizer(llama)
    template = ChatTemplate(tokenizer, settings.chat_template)
    is_on_gpu = placement.gpu_layers == placement.all_layers
    vision, vision_lines = try_vision(settings.vision, llama, settings.threads, on_gpu=is_on_gpu)
    load_loras(settings.loras, llama, shape)
    logit_gap = 0.0
    for lora in (*settings.loras, ""):
        llama.use_lora(lora)
        logit_gap = max(logit_gap, batch_gap(llama, llama.max_rollback_tokens))
    token_bytes = max(1, llama.token_bytes())
    states_line = _size_recurrent_states(llama, placement) if llama.is_recurrent else ""
    free_tokens = _count_that_fit(placement, token_bytes)
    if settings.context:
        context = settings.context
        cache_tokens = cache_size.cache_size(free_tokens, context, settings.cache_tokens, shrink=False)
    else:
        context, cache_tokens = cache_size.default_sizes(free_tokens, shape.context, settings.cache_tokens)
    llama.resize(cache_tokens)
    rules = OperatorRules(partial(template.encode, context=context), settings.system_prompt, settings.max_tokens)
    system_prompt_tokens = _count_system_prompt(rules, context) if settings.system_prompt else 0

    known_drafter = known_pairs.recommend(shape.architecture, llama.vocabulary_size, shape.parameters)
    model = ModelInfo(
        name=name,
        fingerprint=fingerprint(path),
        vocabulary_fingerprint=tokenizer.vocabulary.fingerprint,
        vocabulary_size=llama.vocabulary_size,
        context=context,
        exact=llama.exact and not logit_gap,
        drafter=known_drafter if settings.drafter is None else settings.drafter,
        image_pixels=vision.max_pixels if vision else 0,
        loras=tuple(settings.loras),
    )
    if uses_mtp_head:
        target, mtp_drafter = attach_mtp_head(llama, tokenizer.padding, settings.threads)
    else:
        target = DecoderTarget(llama, llama.sequences)
        mtp_drafter = None
    curve = measure_curve(llama, min(BATCH_ROWS, llama.cache_tokens), llama.cache_tokens)

    max_replies = min(llama.sequences, curve.max_rows // 2)
    summary = [
        _describe_placement(llama, placement, settings.threads),
        f"context {model.context}, cache {llama.cache_tokens} tokens at {settings.cache_type} "
        f"({llama.cache_tokens * token_bytes / 1e6:.0f} MB), for up to {max_replies} replies",
        f"a step of {describe_curve(curve)}",
        _describe_exactness(model.exact, logit_gap),
        f"recommended drafter: {model.drafter or 'ngram'}",
        *vision_lines,
    ]
    if settings.loras:
        summary.append(f"LoRA adapters, which a request names as its model: {', '.join(settings.loras)}")
    if settings.system_prompt:
        summary.append(f"system prompt: {system_prompt_tokens} tokens, cached once for all users")
    if llama.max_rollback_tokens is not None:
        summary.append(_describe_rollback(llama.max_rollback_tokens))
    if states_line:
        summary.append(states_line)
    if not placement.gpus and settings.gpu_layers != 0:
        advice = gpu.install_advice()
        if advice:
            summary.append(advice)
    grammars = Grammars(template.vocabulary, tokenizer.encode)
    return LoadedTarget(
        model, template, rules, grammars, target, curve, llama, is_on_gpu, known_drafter, summary, vision, mtp_drafter
    )


def fingerprint(path: Path) -> bytes:
    """Identifies a model by hashing the size of each of its files, and 64 MB sampled evenly from each.

    Hashing a whole file is slow. A sample is enough, because different weights differ everywhere.
    """
    digest = hashlib.sha256()
    for part in parts(path):
        size = part.stat().st_size
        digest.update(str(size).encode())
        stride = max(_FINGERPRINT_SAMPLE_BYTES, size // _FINGERPRINT_SAMPLES)
        with part.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_FINGERPRINT_SAMPLE_BYTES))
    return digest.digest()[:16]


def _count_system_prompt(rules: OperatorRules, context: int) -> int:
    """Returns the system prompt's length in tokens. Raises a UsageError if no chat could have it."""
    try:
        tokens = len(rules.shared_prefix)
    except UsageError as error:
        raise UsageError(f"the system prompt cannot be used: {error}") from None
    if tokens >= context:
        raise UsageError(
            f"the system prompt has {tokens} tokens, and the context holds {context}; shorten it, or raise --context"
        )
    return tokens


def _place_layers(shape: Shape, settings: TargetSettings, context: int) -> _Placement:
    gpus = gpu.gpus()
    all_layers = shape.layers + 1
    if not gpus:
        return _Placement(gpus, 0, all_layers)
    gpu_layers = settings.gpu_layers
    if gpu_layers is None:
        cache_bytes = (settings.cache_tokens or context) * shape.token_bytes
        states_bytes = FIRST_RECURRENT_SEQUENCES * (1 + RECURRENT_ROLLBACK_TOKENS) * shape.state_bytes
        gpu_layers = gpu.layers_that_fit(gpus, shape.layers, shape.size_bytes + cache_bytes + states_bytes)
    return _Placement(gpus, min(gpu_layers, all_layers), all_layers)


def _size_recurrent_states(llama: Llama, placement: _Placement) -> str:
    """Gives a recurrent model as many sequences as memory allows. Returns a line about that for the operator."""
    state_bytes = llama.state_bytes()
    live_bytes = (1 + (llama.max_rollback_tokens or 0)) * state_bytes
    checkpoints_bytes = MAX_CHECKPOINTS * state_bytes
    affordable = int(_STATES_MEMORY_SHARE * _count_that_fit(placement, live_bytes, checkpoints_bytes))
    llama.resize_states(min(max(llama.sequences, affordable), _MAX_RECURRENT_SEQUENCES))
    return (
        f"recurrent states: {llama.sequences} chats of {live_bytes / 1e6:.0f} MB, "
        f"and up to {checkpoints_bytes / 1e6:.0f} MB of checkpoints each"
    )


def _count_that_fit(placement: _Placement, layers_bytes: int, host_bytes: int = 0) -> int:
    """Returns how many tokens or states fit in free memory.

    Each takes `layers_bytes`, which are split between the memories as the layers are, and `host_bytes` of the CPU's.
    """
    gpu_share = placement.gpu_layers / placement.all_layers
    host_total = (1 - gpu_share) * layers_bytes + host_bytes
    limits = []
    if host_total:
        limits.append(cache_size.free_bytes() / host_total)
    if gpu_share > 0:
        # List the GPUs again, since the weights have taken some of their memory.
        limits.append(gpu.spare_bytes(gpu.gpus()) / (gpu_share * layers_bytes))
    return int(min(limits))


def _describe_placement(llama: Llama, placement: _Placement, threads: int) -> str:
    cpu_name = next(processor.name for processor in gpu.processors() if processor.kind == "cpu")
    cpu = f"{cpu_name}, threads {threads}"
    if not placement.gpu_layers:
        return f"runs on {cpu}, {llama.runs_on}"
    gpu_names = " and ".join(processor.name for processor in placement.gpus)
    line = f"runs on {gpu_names}, {placement.gpu_layers} of {placement.all_layers} layers"
    if placement.gpu_layers < placement.all_layers:
        line += f"; the rest on {cpu}"
    return line


def describe_curve(curve: CostCurve) -> str:
    row_counts = " / ".join(map(str, _SUMMARY_ROWS))
    milliseconds = " / ".join(f"{1e3 * curve.seconds(rows):.0f}" for rows in _SUMMARY_ROWS)
    return f"{row_counts} rows takes {milliseconds} ms"


def _describe_exactness(exact: bool, logit_gap: float) -> str:
    promise = "token for token" if exact else "in distribution only"
    movement = f"move by up to {logit_gap:.2g}" if logit_gap else "did not move"
    return f"exact: {promise} (logits {movement} with the batch)"


def _describe_rollback(max_rollback_tokens: int) -> str:
    if max_rollback_tokens:
        return f"this model keeps a recurrent state, and verifies chains of up to {max_rollback_tokens} tokens"
    return "this model keeps a recurrent state, and cannot roll back a draft: it decodes plainly"
