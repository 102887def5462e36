"""Prints the milliseconds that sampling one row of 151,936 logits takes, here and in llama.cpp.

The rows are the default drafter's, repeated to that length with each copy 3 lower. llama.cpp's time leaves out
filling its array of candidates. Both take turns, and the figures are the means of each row's median.
"""

import ctypes
import time
from statistics import fmean, median

import llama_cpp as lib
import numpy as np

from edgespec.chat.template import ChatTemplate
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt
from edgespec.core.sampling import History, Sampling, pick
from edgespec.hub import DEFAULT_DRAFTER
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer

SIZE, ROWS, REPEATS = 151_936, 64, 9


def real_rows():
    model = Llama(pull(DEFAULT_DRAFTER, DRAFTER_QUANT), cache_tokens=256, sequences=1, batch_rows=128, threads=1)
    prompt = (
        ChatTemplate(read_tokenizer(model))
        .encode(Open(ChatPrompt.from_text("Write a story about the sea.")))
        .prompt_token_ids
    )
    history, read = History(Sampling(temperature=1), len(prompt), list(prompt)), 0
    for _ in range(ROWS):
        new = history.tokens[read:]
        row = model.decode(new, range(read, read + len(new)), [[0]] * len(new), [True] * len(new))[-1]
        read += len(new)
        history.tokens.append(pick(row, history))
        yield np.concatenate([row - 3 * copy for copy in range(4)])[:SIZE]


def theirs(top_p):
    chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
    lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_top_p(top_p, 1))
    lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_dist(0))
    data, ids = np.zeros(SIZE, [("id", "i4"), ("logit", "f4"), ("p", "f4")]), np.arange(SIZE, dtype=np.int32)

    def sample(row):
        data["id"], data["logit"] = ids, row
        array = lib.llama_token_data_array(data.ctypes.data_as(lib.llama_token_data_p), SIZE, -1, False)
        began = time.perf_counter()
        lib.llama_sampler_apply(chain, ctypes.byref(array))
        return time.perf_counter() - began

    return sample


def ours(top_p):
    history = History(Sampling(temperature=1, top_p=top_p), 0, [])

    def sample(row):
        began = time.perf_counter()
        history.tokens.append(pick(row, history))
        return time.perf_counter() - began

    return sample


rows = list(real_rows())
print("| | llama.cpp | edgespec |\n|---|---|---|")
for name, top_p in (("T = 1", 1.0), ("top-p 0.95", 0.95)):
    samplers = theirs(top_p), ours(top_p)
    times = [[median(sample(row) for _ in range(REPEATS)) for sample in samplers] for row in rows]
    print(f"| {name} | {' | '.join(f'{1000 * fmean(each):.2f}' for each in zip(*times, strict=True))} |")
