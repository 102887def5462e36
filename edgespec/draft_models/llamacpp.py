"""A GGUF draft model, on llama.cpp in this process. This is the default kind."""

import os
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

    llama = _open_model(pull(name, DRAFTER_QUANT), context + TREE_CACHE_TOKENS, threads)
    if llama.max_rollback_tokens is not None:
        llama.close()
        raise UsageError(f"{name} is a recurrent or hybrid model, which cannot draft a tree; use ngram, or another")
    tokenizer = read_tokenizer(llama)
    template = ChatTemplate(tokenizer)
    drafter = DecoderDrafter(llama, min(context, llama.trained_context), tokenizer.padding)
    return Backend(drafter, template.vocabulary, f"the CPU, {llama.runs_on}", llama.close, encode=template.encode)


def _open_model(path: Path, cache_tokens: int, threads: int) -> Llama:
    """Opens the model with an 8-bit KV cache if it can. At 16 bits, the cache would be as large as the weights."""
    # llama.cpp would rotate what goes into an 8-bit cache. That takes a tenth of a pass, and does not improve drafts.
    os.environ.setdefault("LLAMA_ATTN_ROT_DISABLE", "1")
    open_llama = partial(
        Llama, path, cache_tokens=cache_tokens, sequences=SEQUENCES, batch_rows=BATCH_ROWS, threads=threads
    )
    try:
        return open_llama(cache_type="q8_0")
    except UsageError:
        raise
    except EdgespecError:
        # Some head sizes are not a whole number of Q8_0 blocks.
        return open_llama(cache_type="f16")
