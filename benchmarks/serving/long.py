"""Long prompts: the first token, speed at 2,000 tokens of context, and the gaps that others see meanwhile"""

import sys
import time
from bisect import bisect
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from statistics import median

from benchmarks.serving.rig import DRAFTER, TEMPERATURES, TOKENS, print_table, user
from edgespec.bench.peer import LOOKUP
from edgespec.bench.runs import Case
from edgespec.chat.template import ChatTemplate
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer

CONTEXT, DOCUMENTS = 2304, 3
STORY = Case("Write a long story about a lighthouse keeper.", 0, 0.7, 2000)
ABOUT_THE_TEXT = ["Summarize the first article above.", "Who is the last article above about, and what happened?"]


def timed(user, case):
    """The time to the first token, and tokens per second after it."""
    began_at = time.monotonic()
    times, counts = zip(*[(time.monotonic(), count) for count in user(case)], strict=True)
    return times[0] - began_at, sum(counts[1:]) / max(1e-9, times[-1] - times[0])


def longest_gap(reader, newcomer, case):
    """Between the reader's tokens, until the newcomer has its first. Also the newcomer's wait for that."""
    gaps, answer = [], None
    with ThreadPoolExecutor(1) as pool:
        while not (answer and answer.done()):
            times = []
            with closing(reader(STORY)) as chunks:
                for _ in chunks:
                    times.append(time.monotonic())
                    answer = answer or pool.submit(timed, newcomer, case)
                    if answer.done():
                        break
            gaps += [later - earlier for earlier, later in pairwise(times)]
    return max(gaps), answer.result()[0]


def run(rig, prompts):
    with closing(Llama(rig.target, cache_tokens=1, sequences=1, batch_rows=1, threads=1)) as llama:
        template = ChatTemplate(read_tokenizer(llama))
        articles = [each.text.removeprefix("Summarize: ") for each in prompts if each.task == "summarization"]

        def document(index, tokens):
            text = "\n\n".join(articles[10 * index : 10 * index + 10])
            end = bisect(
                range(len(text)),
                tokens,
                1,
                key=lambda end: len(template.encode(Open(ChatPrompt.from_text(text[:end]))).prompt_token_ids),
            )
            return text[: end - 1]

        shorter, longer = [document(index, 1000) for index in range(DOCUMENTS)], document(DOCUMENTS, 2000)
    questions = [each.text for each in prompts if each.task not in ("summarization", "rag")][:4] + ABOUT_THE_TEXT

    address = rig.serve(cache=4 * CONTEXT)
    figures = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        rows = {
            f"llama-server, flash attention {state}": stack.enter_context(
                rig.peer(f"{LOOKUP} --flash-attn {state}", 2, CONTEXT)
            )
            for state in ("on", "off")
        }
        rows["edgespec, no drafter"] = [user(rig.client(address, "none"), server_lookup=False) for _ in range(2)]
        rows["edgespec, stream"] = [user(rig.client(address, drafter)) for drafter in (DRAFTER, "ngram")]

        def note(row, **values):
            print(row, values, file=sys.stderr)
            for name, value in values.items():
                figures[row][name].append(value)

        for text in shorter:
            for row, (first, _) in rows.items():
                note(row, first_s=timed(first, Case(text, 0, 0.0, 1))[0])
        for row, (first, second) in rows.items():
            gap_s, wait_s = longest_gap(second, first, Case(longer, 0, 0.0, 1))
            note(row, gap_s=gap_s, wait_s=wait_s)
        for seed, question in enumerate(questions):
            for row, (first, _) in rows.items():
                note(row, speed=timed(first, Case(f"{longer}\n\n{question}", seed, TEMPERATURES[seed % 2], TOKENS))[1])

    columns = {
        "first_s": "first token at 1,000 (s)",
        "speed": "tokens/s at 2,000",
        "gap_s": "another's longest gap while 2,000 are read (s)",
        "wait_s": "that reading (s)",
    }
    print_table(
        ("", *columns.values()),
        ([row, *(f"{median(each[name]):.2f}" for name in columns)] for row, each in figures.items()),
    )
