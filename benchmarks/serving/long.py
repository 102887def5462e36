"""Long prompts: the time to the first token, the decoding speed, and how long a prefill stalls another user."""

import time
from bisect import bisect
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from benchmarks.serving.streams import (
    DRAFTER,
    DRAFTING_OFF,
    LINK,
    MAX_TOKENS,
    PLAIN_CLIENTS,
    User,
    device_user,
    http_user,
    peer_users,
)
from edgespec.bench.peer import Peer
from edgespec.bench.runs import Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import DEFAULT_TEMPERATURE, TEMPERATURES, take_turns
from edgespec.chat.template import ChatTemplate
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt
from edgespec.hub import DEFAULT_TARGET
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.sim.prompts import TaskPrompt

CONTEXT = 2304
# The lengths in tokens of the documents: three and one for the time to the first token, and one for the rest.
DOCUMENT_TOKENS = (1000, 1000, 1000, 2000, 2000)
ARTICLES_PER_DOCUMENT = 10
STORY = Case("Write a long story about a lighthouse keeper.", 0, DEFAULT_TEMPERATURE, 2000)
UNRELATED_QUESTIONS = 4
DOCUMENT_QUESTIONS = ["Summarize the first article above.", "Who is the last article above about, and what happened?"]
COLUMNS = (
    "",
    "first token at 1,000 (s)",
    "at 2,000 (s)",
    "tokens/s at 2,000",
    "first token at 2,000 beside a reader (s)",
    "the reader's tokens/s",
    "the reader's longest gap (s)",
)


class Timing(NamedTuple):
    first_token_s: float
    # The speed after the first chunk.
    tokens_per_s: float


class Stall(NamedTuple):
    prefill_s: float
    # The bystander's pace during that prefill.
    tokens_per_s: float
    longest_gap_s: float


def time_stream(user: User, case: Case) -> Timing:
    began_at = time.monotonic()
    arrivals = []
    token_counts = []
    for count in user(case):
        arrivals.append(time.monotonic())
        token_counts.append(count)
    decoding_s = max(1e-9, arrivals[-1] - arrivals[0])
    return Timing(arrivals[0] - began_at, sum(token_counts[1:]) / decoding_s)


def measure_stall(newcomer: User, bystander: User, case: Case) -> Stall:
    """Measures the bystander's pace while the server prefills the newcomer's prompt."""
    gaps_s = []
    tokens = 0
    newcomer_timing: Future[Timing] | None = None
    with ThreadPoolExecutor(1) as pool:
        # If the bystander's story ends too soon, it asks for the story again.
        while not (newcomer_timing and newcomer_timing.done()):
            arrivals = []
            with closing(bystander(STORY)) as chunks:
                for count in chunks:
                    tokens += count if arrivals else 0
                    arrivals.append(time.monotonic())
                    if newcomer_timing is None:
                        newcomer_timing = pool.submit(time_stream, newcomer, case)
                    if newcomer_timing.done():
                        break
            gaps_s += [later - earlier for earlier, later in pairwise(arrivals)]
    return Stall(newcomer_timing.result().first_token_s, tokens / sum(gaps_s), max(gaps_s))


def make_documents(prompts: Sequence[TaskPrompt]) -> list[str]:
    """Joins Spec-Bench's news articles, and cuts them so that their prompts have the lengths in DOCUMENT_TOKENS."""
    articles = [prompt.text.removeprefix("Summarize: ") for prompt in prompts if prompt.task == "summarization"]
    llama = Llama(pull(DEFAULT_TARGET, TARGET_QUANT), cache_tokens=1, sequences=1, batch_rows=1, threads=1)
    with closing(llama):
        template = ChatTemplate(read_tokenizer(llama))

        def prompt_tokens(text: str, characters: int) -> int:
            return len(template.encode(Open(ChatPrompt.from_text(text[:characters]))).prompt_token_ids)

        documents = []
        for index, tokens in enumerate(DOCUMENT_TOKENS):
            first = index * ARTICLES_PER_DOCUMENT
            text = "\n\n".join(articles[first : first + ARTICLES_PER_DOCUMENT])
            too_long = bisect(range(len(text)), tokens, lo=1, key=partial(prompt_tokens, text))
            documents.append(text[: too_long - 1])
    return documents


def start_user_pairs(testbed: Testbed, peers: list[Peer]) -> dict[str, list[User]]:
    """Starts the servers, and returns two users for each row: the one that is timed, and a bystander."""
    pairs = {}
    for peer in peers:
        for setting in peer.kind.long_settings:
            users = peer_users(testbed, peer, setting, slots=2, context=CONTEXT)
            pairs[f"{peer.name} `{setting.label}`"] = testbed.enter_context(users)
    lookup_server = testbed.serve(DEFAULT_TARGET, "--server-drafting=off", cache_tokens=2 * CONTEXT)
    server = testbed.serve(DEFAULT_TARGET, cache_tokens=3 * CONTEXT)
    pairs[DRAFTING_OFF] = [http_user(lookup_server)] * 2
    pairs[PLAIN_CLIENTS] = [http_user(server)] * 2
    if not testbed.all_cores:
        pairs["edgespec, with a device"] = [device_user(testbed.connect(server, DRAFTER, LINK)), http_user(server)]
    return pairs


def run(testbed: Testbed, prompts: Sequence[TaskPrompt], peers: list[Peer]) -> None:
    *prefill_documents, long_document = make_documents(prompts)
    unrelated = [prompt.text for prompt in prompts if prompt.task not in ("summarization", "rag")]
    questions = unrelated[:UNRELATED_QUESTIONS] + DOCUMENT_QUESTIONS
    pairs = start_user_pairs(testbed, peers)
    timers = {row: partial(time_stream, user) for row, (user, _) in pairs.items()}
    stall_meters = {row: partial(measure_stall, user, bystander) for row, (user, bystander) in pairs.items()}

    prefills = take_turns(timers, [Case(document, 0, 0.0, 1) for document in prefill_documents])
    stalls = take_turns(stall_meters, [Case(long_document, 0, 0.0, 1)])
    # By now the long document is in each server's prefix cache.
    question_cases = [
        Case(f"{long_document}\n\n{question}", seed, TEMPERATURES[seed % 2], MAX_TOKENS)
        for seed, question in enumerate(questions)
    ]
    answers = take_turns(timers, question_cases)

    rows = []
    for row in pairs:
        *short_waits_s, long_wait_s = (timing.first_token_s for timing in prefills[row])
        tokens_per_s = median(timing.tokens_per_s for timing in answers[row])
        (stall,) = stalls[row]
        rows.append([row, *(f"{figure:.2f}" for figure in (median(short_waits_s), long_wait_s, tokens_per_s, *stall))])
    print_table(COLUMNS, rows)
