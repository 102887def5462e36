"""Measures the milliseconds to sample one token from 151,936 logits, in edgespec and in llama.cpp.

The logits are real ones from the default draft model. They are repeated to that length, with each copy 3 lower than the
one before. llama.cpp's time leaves out filling its array of candidates. The two samplers take turns on each row of
logits, and each figure is the mean of the rows' medians.
"""

import argparse
import ctypes
import time
from collections.abc import Callable, Iterator
from statistics import fmean, median

import llama_cpp
import numpy as np

from edgespec.bench.tables import print_table
from edgespec.chat.template import ChatTemplate
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt
from edgespec.core.sampling import History, Sampling, pick
from edgespec.hub import DEFAULT_DRAFTER
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer

# Qwen's vocabulary.
VOCABULARY_SIZE = 151_936
ROWS = 64
REPEATS = 9
TOP_P = {"T = 1": 1.0, "top-p 0.95": 0.95}

# Samples one token from a row of logits, and returns the seconds that it took.
TimedSampler = Callable[[np.ndarray], float]


def realistic_logits() -> Iterator[np.ndarray]:
    """Decodes a story, and yields each step's logits."""
    model = Llama(pull(DEFAULT_DRAFTER, DRAFTER_QUANT), cache_tokens=256, sequences=1, batch_rows=128, threads=1)
    request = Open(ChatPrompt.from_text("Write a story about the sea."))
    prompt = ChatTemplate(read_tokenizer(model)).encode(request).prompt_token_ids
    history = History(Sampling(temperature=1), len(prompt), list(prompt))
    cached = 0
    for _ in range(ROWS):
        tokens = history.tokens[cached:]
        count = len(tokens)
        logits = model.decode(tokens, range(cached, cached + count), [[0]] * count, [True] * count)[-1]
        cached += count
        history.tokens.append(pick(logits, history))
        yield np.concatenate([logits - 3 * copy for copy in range(4)])[:VOCABULARY_SIZE]


def llama_cpp_sampler(top_p: float) -> TimedSampler:
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_p(top_p, 1))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_dist(0))
    candidates = np.zeros(VOCABULARY_SIZE, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    ids = np.arange(VOCABULARY_SIZE, dtype=np.int32)

    def sample(logits: np.ndarray) -> float:
        candidates["id"] = ids
        candidates["logit"] = logits
        pointer = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(pointer, VOCABULARY_SIZE, -1, False)
        began_at = time.perf_counter()
        llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
        return time.perf_counter() - began_at

    return sample


def edgespec_sampler(top_p: float) -> TimedSampler:
    history = History(Sampling(temperature=1, top_p=top_p), 0, [])

    def sample(logits: np.ndarray) -> float:
        began_at = time.perf_counter()
        history.tokens.append(pick(logits, history))
        return time.perf_counter() - began_at

    return sample


def milliseconds(rows: list[np.ndarray], top_p: float) -> list[str]:
    """Returns llama.cpp's time and edgespec's."""
    medians_s = {llama_cpp_sampler(top_p): [], edgespec_sampler(top_p): []}
    for logits in rows:
        for sample, medians in medians_s.items():
            medians.append(median(sample(logits) for _ in range(REPEATS)))
    return [f"{1000 * fmean(medians):.2f}" for medians in medians_s.values()]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = list(realistic_logits())
    print_table(("", "llama.cpp", "edgespec"), ([name, *milliseconds(rows, top_p)] for name, top_p in TOP_P.items()))


if __name__ == "__main__":
    main()
