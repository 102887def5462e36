"""A GGUF drafter, on llama.cpp."""

import os
from functools import partial

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.draft_models.backend import Backend
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.drafter import BATCH_ROWS, SEQUENCES, TREE_CELLS, DecoderDrafter
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer


def load(name: str, context: int, threads: int) -> Backend:
    from edgespec.chat.template import ChatTemplate  # Jinja comes with llama-cpp-python, whose absence is named first.

    path = pull(name, DRAFTER_QUANT)
    cache_tokens = context + TREE_CELLS
    opened = partial(
        Llama, path, cache_tokens=cache_tokens, sequences=SEQUENCES, batch_rows=BATCH_ROWS, threads=threads
    )
    # llama.cpp would rotate what goes into an 8-bit cache. That takes a tenth of a pass, and improves no guess.
    os.environ.setdefault("LLAMA_ATTN_ROT_DISABLE", "1")
    try:
        # At 16 bits, the cache would take as much of a phone's memory as the weights, or more.
        llama = opened(cache_type="q8_0")
    except UsageError:
        raise
    except EdgespecError:  # Heads of some sizes do not fill the blocks of an 8-bit cache.
        llama = opened(cache_type="f16")
    if llama.max_rollback_tokens is not None:
        llama.close()
        raise UsageError(f"{name} is a recurrent or hybrid model, which cannot draft a tree; use ngram, or another")
    tokenizer = read_tokenizer(llama)
    template = ChatTemplate(tokenizer)
    drafter = DecoderDrafter(llama, min(context, llama.trained_context), tokenizer.padding)
    return Backend(drafter, template.vocabulary, f"the CPU, {llama.runs_on}", llama.close, encode=template.encode)
