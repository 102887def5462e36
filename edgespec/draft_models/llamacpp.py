"""A GGUF draft model, on llama.cpp in this process. This is the default kind."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.messages import HORIZON
from edgespec.draft_models.backend import Backend
from edgespec.draft_models.gguf_lora import load_loras
from edgespec.hub import DEFAULT_IMAGE_TOKENS
from edgespec.hub.projectors import has_projector, pull_projector
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.drafter import BATCH_ROWS, SEQUENCES, TREE_CACHE_TOKENS, DecoderDrafter
from edgespec.models.llamacpp.llama import Llama, read_shape
from edgespec.models.llamacpp.tokenizer import read_tokenizer

if TYPE_CHECKING:
    from edgespec.draft_models.sight import PrunedSight

log = logging.getLogger("edgespec")


def load(name: str, context: int, threads: int, loras: Mapping[str, Path] = {}) -> Backend:
    # Jinja is installed with llama-cpp-python. Importing it late lets the error name that package, if both are missing.
    from edgespec.chat.template import ChatTemplate

    path = pull(name, DRAFTER_QUANT)
    llama = open_draft_model(path, context + TREE_CACHE_TOKENS, SEQUENCES, threads)
    if loras:
        load_loras(loras, llama, read_shape(path))
    tokenizer = read_tokenizer(llama)
    template = ChatTemplate(tokenizer)
    sight = _try_sight(name, path, llama, tokenizer.vocabulary, threads) if has_projector(name) else None
    context = min(context, llama.trained_context)
    if llama.metadata("general.architecture") == "gpt2":
        # Its positions are learnt, and llama.cpp aborts on a drafted token beyond the last.
        context = min(context, max(1, llama.trained_context - HORIZON))
    drafter = DecoderDrafter(llama, context, tokenizer.padding, image_rows=sight.rows if sight else None, loras=loras)
    runs_on = f"the CPU, {llama.runs_on}"
    return Backend(
        drafter, template.vocabulary, runs_on, llama.close, encode=template.encode, sight=sight, start=tokenizer.start
    )


def _try_sight(name: str, path: Path, llama: Llama, vocabulary: Vocabulary, threads: int) -> "PrunedSight | None":
    try:
        # These need Pillow and llama.cpp's mtmd.
        from edgespec.draft_models.sight import PrunedSight
        from edgespec.models.llamacpp.projector import Projector

        projector = Projector(pull_projector(name), llama, threads=threads, max_tokens=DEFAULT_IMAGE_TOKENS)
    except EdgespecError as error:
        log.warning("the drafter %s will not see images: %s", name, error)
        return None
    return PrunedSight(projector, path, vocabulary)


def open_draft_model(
    path: Path, cache_tokens: int, sequences: int, threads: int, *, kernel: str = "auto", gpu_layers: int = 0
) -> Llama:
    """Opens the model with an 8-bit KV cache if it can. At 16 bits, the cache would be as large as the weights."""
    open_llama = partial(
        Llama,
        path,
        cache_tokens=cache_tokens,
        sequences=sequences,
        batch_rows=BATCH_ROWS,
        threads=threads,
        kernel=kernel,
        gpu_layers=gpu_layers,
    )
    try:
        # To rotate what goes into the cache would take a tenth of a pass, and does not improve drafts.
        llama = open_llama(cache_type="q8_0", rotate_cache=False)
    except UsageError:
        raise
    except EdgespecError:
        # Some head sizes are not a whole number of Q8_0 blocks.
        llama = open_llama(cache_type="f16")
    if llama.is_recurrent:
        # A draft tree copies its states, and never rolls one back.
        llama.resize_states(sequences, can_roll_back=False)
    return llama
