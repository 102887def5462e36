"""A GGUF draft model, on llama.cpp in this process. This is the default kind."""

from functools import partial
from pathlib import Path

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.draft_models.backend import Backend
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.drafter import BATCH_ROWS, SEQUENCES, TREE_CACHE_TOKENS, DecoderDrafter
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer


def load(name: str, context: int, threads: int) -> Backend:
    # Jinja is installed with llama-cpp-python. Importing it late lets the error name that package, if both are missing.
    from edgespec.chat.template import ChatTemplate

    llama = open_draft_model(pull(name, DRAFTER_QUANT), context + TREE_CACHE_TOKENS, SEQUENCES, threads)
    tokenizer = read_tokenizer(llama)
    template = ChatTemplate(tokenizer)
    drafter = DecoderDrafter(llama, min(context, llama.trained_context), tokenizer.padding)
    return Backend(drafter, template.vocabulary, f"the CPU, {llama.runs_on}", llama.close, encode=template.encode)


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
    if llama.max_rollback_tokens is not None:
        llama.close()
        raise UsageError(f"{path} is a recurrent or hybrid model, which cannot draft a tree; use ngram, or another")
    return llama
