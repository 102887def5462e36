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

from benchmarks.serving.streams import DRAFTER, LINK, MAX_TOKENS, User, edgespec_user, peer_users
from edgespec.bench.peer import LOOKUP
from edgespec.bench.runs import NO_DRAFTER, Case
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
# The lengths in tokens of the documents: three for the time to the first token, and a long one for the rest.
DOCUMENT_TOKENS = (1000, 1000, 1000, 2000)
ARTICLES_PER_DOCUMENT = 10
STORY = Case("Write a long story about a lighthouse keeper.", 0, DEFAULT_TEMPERATURE, 2000)
UNRELATED_QUESTIONS = 4
DOCUMENT_QUESTIONS = ["Summarize the first article above.", "Who is the last article above about, and what happened?"]
COLUMNS = (
    "",
    "first token at 1,000 (s)",
    "tokens/s at 2,000",
    "another's longest gap during a prefill of 2,000 (s)",
    "that prefill (s)",
)


class Timing(NamedTuple):
    first_token_s: float
    # The speed after the first chunk.
    tokens_per_s: float


class Stall(NamedTuple):
    longest_gap_s: float
    prefill_s: float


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
    """Finds the longest gap between the bystander's tokens while the server prefills the newcomer's prompt."""
    gaps_s = []
    newcomer_timing: Future[Timing] | None = None
    with ThreadPoolExecutor(1) as pool:
        # If the bystander's story ends too soon, it asks for the story again.
        while not (newcomer_timing and newcomer_timing.done()):
            arrivals = []
            with closing(bystander(STORY)) as chunks:
                for _ in chunks:
                    arrivals.append(time.monotonic())
                    if newcomer_timing is None:
                        newcomer_timing = pool.submit(time_stream, newcomer, case)
                    if newcomer_timing.done():
                        break
            gaps_s += [later - earlier for earlier, later in pairwise(arrivals)]
    return Stall(max(gaps_s), newcomer_timing.result().first_token_s)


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


def start_user_pairs(testbed: Testbed, peer_program: str) -> dict[str, list[User]]:
    """Starts the servers, and returns two users for each row: the one that is timed, and a bystander."""
    server = testbed.serve(DEFAULT_TARGET, cache_tokens=4 * CONTEXT)
    pairs = {}
    for state in ("on", "off"):
        users = peer_users(testbed, peer_program, f"{LOOKUP} --flash-attn {state}", slots=2, context=CONTEXT)
        pairs[f"llama-server, flash attention {state}"] = testbed.enter_context(users)
    pairs[NO_DRAFTER] = [edgespec_user(testbed.connect(server, "none", LINK), server_lookup=False) for _ in range(2)]
    pairs["edgespec, stream"] = [edgespec_user(testbed.connect(server, name, LINK)) for name in (DRAFTER, "ngram")]
    return pairs


def run(testbed: Testbed, prompts: Sequence[TaskPrompt], peer_program: str) -> None:
    *short_documents, long_document = make_documents(prompts)
    unrelated = [prompt.text for prompt in prompts if prompt.task not in ("summarization", "rag")]
    questions = unrelated[:UNRELATED_QUESTIONS] + DOCUMENT_QUESTIONS
    pairs = start_user_pairs(testbed, peer_program)
    timers = {row: partial(time_stream, user) for row, (user, _) in pairs.items()}
    stall_meters = {row: partial(measure_stall, user, bystander) for row, (user, bystander) in pairs.items()}

    prefills = take_turns(timers, [Case(document, 0, 0.0, 1) for document in short_documents])
    stalls = take_turns(stall_meters, [Case(long_document, 0, 0.0, 1)])
    # By now the long document is in each server's prefix cache.
    question_cases = [
        Case(f"{long_document}\n\n{question}", seed, TEMPERATURES[seed % 2], MAX_TOKENS)
        for seed, question in enumerate(questions)
    ]
    answers = take_turns(timers, question_cases)

    rows = []
    for row in pairs:
        first_token_s = median(timing.first_token_s for timing in prefills[row])
        tokens_per_s = median(timing.tokens_per_s for timing in answers[row])
        (stall,) = stalls[row]
        rows.append([row, *(f"{figure:.2f}" for figure in (first_token_s, tokens_per_s, *stall))])
    print_table(COLUMNS, rows)
