"""Loads a target, and measures what the verifier needs to know about it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from edgespec.chat.grammar import Grammars
from edgespec.chat.template import ChatTemplate
from edgespec.core.cost import CostCurve
from edgespec.core.errors import UsageError
from edgespec.core.interfaces import Target
from edgespec.core.messages import ModelInfo
from edgespec.hub import known_pairs
from edgespec.hub.split import parts
from edgespec.models.invariance import batch_gap
from edgespec.models.llamacpp import gpu
from edgespec.models.llamacpp.llama import Llama, read_shape
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.models.target import DecoderTarget
from edgespec.models.timing import measure_curve
from edgespec.server import cache_size

SEQUENCES = 96
BATCH_ROWS = 128
DEFAULT_CONTEXT = 4096
_SAMPLES = 1024
_SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True)
class TargetSettings:
    """`serve`'s flags of the same names. None leaves the choice to the daemon."""

    threads: int
    context: int | None = None
    cache_tokens: int | None = None
    cache_type: str = "f16"
    kernel: str = "auto"
    gpu_layers: int | None = None
    chat_template: str | None = None
    drafter: str | None = None


@dataclass(frozen=True)
class LoadedTarget:
    model: ModelInfo
    template: ChatTemplate
    grammars: Grammars
    target: Target
    curve: CostCurve
    llama: Llama
    # For the operator to read.
    summary: list[str]


def load_target(path: Path, name: str, settings: TargetSettings) -> LoadedTarget:
    context, asked = settings.context, settings.cache_tokens
    if context and asked and context > asked:
        raise UsageError(f"--context {context} is over --cache-tokens {asked}; the cache must hold a whole reply")
    shape = read_shape(path)
    if context and context > shape.context:
        raise UsageError(f"--context {context} is over the {shape.context} that {name} knows; lower it")
    context = context or min(DEFAULT_CONTEXT, shape.context)
    gpus, layers = gpu.gpus(), settings.gpu_layers
    if layers is None:
        layers = gpu.layers_that_fit(gpus, shape.layers, shape.size_bytes + (asked or context) * shape.token_bytes)
    layers = min(layers, shape.layers + 1) if gpus else 0
    llama = Llama(
        path,
        cache_tokens=BATCH_ROWS,
        sequences=SEQUENCES,
        batch_rows=BATCH_ROWS,
        threads=settings.threads,
        kernel=settings.kernel,
        gpu_layers=layers,
        cache_type=settings.cache_type,
    )
    tokenizer = read_tokenizer(llama)
    template = ChatTemplate(tokenizer, settings.chat_template)
    gap = batch_gap(llama, llama.max_rollback_tokens)
    token_bytes = max(1, llama.token_bytes())
    # Each layer's cache lies where the layer does.
    on_gpu = layers / (shape.layers + 1)
    places = (cache_size.free_bytes(), 1 - on_gpu), (gpu.spare_bytes(gpu.gpus()), on_gpu)
    room = int(min(free / (share * token_bytes) for free, share in places if share))
    llama.resize(cache_size.cache_size(room, context, asked, shrink=not settings.context))
    suited = known_pairs.recommend(
        llama.metadata("general.architecture") or "", llama.vocabulary_size, shape.parameters
    )
    model = ModelInfo(
        name=name,
        fingerprint=fingerprint(path),
        vocabulary_fingerprint=tokenizer.vocabulary.fingerprint,
        vocabulary_size=llama.vocabulary_size,
        context=min(context, llama.cache_tokens),
        exact=llama.exact and not gap,
        drafter=suited if settings.drafter is None else settings.drafter,
    )
    curve = measure_curve(llama, min(BATCH_ROWS, llama.cache_tokens), llama.cache_tokens)
    summary = [
        _where(llama, gpus, layers, shape.layers + 1, settings.threads),
        f"context {model.context}, cache {llama.cache_tokens} tokens at {settings.cache_type} "
        f"({llama.cache_tokens * token_bytes / 1e6:.0f} MB), for up to {min(llama.sequences, curve.max_rows // 2)} replies",
        "a step of 1 / 2 / 4 / 8 / 16 rows takes "
        f"{' / '.join(f'{1e3 * curve.seconds(rows):.0f}' for rows in (1, 2, 4, 8, 16))} ms",
        f"exact: {'token for token' if model.exact else 'in distribution only'} "
        f"(logits {f'move by up to {gap:.2g}' if gap else 'did not move'} with the batch)",
        f"recommended drafter: {model.drafter or 'ngram'}",
    ]
    if llama.max_rollback_tokens is not None:
        does = (
            f"verifies chains of up to {llama.max_rollback_tokens} tokens"
            if llama.max_rollback_tokens
            else "cannot undo a draft: it decodes plainly"
        )
        summary.append(f"this model keeps a recurrent state, and {does}")
    if not gpus and settings.gpu_layers != 0 and (advice := gpu.install_advice()):
        summary.append(advice)
    grammars = Grammars(template.vocabulary, tokenizer.encode)
    return LoadedTarget(model, template, grammars, DecoderTarget(llama, llama.sequences), curve, llama, summary)


def fingerprint(path: Path) -> bytes:
    """Hashes each file's size and 64 MB from all over it: other weights differ everywhere, and a whole file is slow."""
    digest = hashlib.sha256()
    for part in parts(path):
        size = part.stat().st_size
        digest.update(str(size).encode())
        with part.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()[:16]


def _where(llama: Llama, gpus: list[gpu.Processor], layers: int, all_layers: int, threads: int) -> str:
    cpu = f"{next(each.name for each in gpu.processors() if each.kind == 'cpu')}, threads {threads}"
    if not layers:
        return f"runs on {cpu}, {llama.runs_on}"
    rest = f"; the rest on {cpu}" if layers < all_layers else ""
    return f"runs on {' and '.join(each.name for each in gpus)}, {layers} of {all_layers} layers{rest}"
