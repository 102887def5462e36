"""The goodput of 1 to 8 concurrent users, against llama-server with eight slots."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import geometric_mean, median

from benchmarks.replay import attach_recorded_drafter
from benchmarks.serving.streams import LINK, MAX_TOKENS, User, edgespec_user, peer_users
from edgespec.bench.peer import LOOKUP
from edgespec.bench.runs import NO_DRAFTER, PEER, Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import TEMPERATURES
from edgespec.core.cost import CostCurve
from edgespec.core.sampling import Sampling
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.recorded import Script
from edgespec.models.timing import measure_curve
from edgespec.sim.prompts import TaskPrompt
from edgespec.sim.recording import make_scripts

USERS = 8
CONTEXT = 1536
USER_COUNTS = (1, 2, 4, 8)
# The column in which no prompt is in the prefix cache yet.
COLD = "8, with prefill"
# llama-server's candidate flags, each with the numbers of users at which it may be the best.
PEER_SETTINGS = {
    f"{LOOKUP} --flash-attn off": (1, 2, 8),
    f"{LOOKUP} --flash-attn on": (1, 2),
    "--flash-attn off": (2, 4, 8),
    "--flash-attn on": (2, 4, 8),
}


def cold_goodput(users: list[User], cases: list[Case]) -> float:
    """All users ask at once. Returns their tokens divided by the time until the last reply ends."""
    began_at = time.monotonic()
    with ThreadPoolExecutor(USERS) as pool:
        tokens = sum(pool.map(lambda user, case: sum(user(case)), users, cases))
    return tokens / (time.monotonic() - began_at)


def group_goodput(users: list[User], cases: list[Case]) -> float:
    """All users ask at once. Returns the sum of their speeds, each over one reply."""
    began_at = time.monotonic()
    speeds = []

    def ask(user: User, case: Case) -> None:
        speed = 0.0
        try:
            speed = sum(user(case)) / (time.monotonic() - began_at)
        finally:
            speeds.append(speed)  # Also after an error, or the other users would wait for ever.
        # A user who has finished asks again, so that the load stays the same for the others.
        while len(speeds) < len(users):
            with closing(user(case)) as chunks:
                for _ in chunks:
                    if len(speeds) == len(users):
                        break

    with ThreadPoolExecutor(USERS) as pool:
        list(pool.map(ask, users, cases))
    time.sleep(1)  # The server needs a moment to drop the replies that were cancelled.
    return sum(speeds)


def warm_goodput(users: list[User], cases: list[Case], count: int) -> float:
    """Runs the users in groups of `count`, one group after another, and returns the mean of the groups' goodputs."""
    groups = [slice(start, start + count) for start in range(0, USERS, count)]
    return geometric_mean(group_goodput(users[group], cases[group]) for group in groups)


def record_cases(prompts: Sequence[TaskPrompt]) -> tuple[list[Case], list[Script]]:
    """Returns a case for each user, half of them greedy, and the recorded logits of each case's reply."""
    cases = []
    scripts = []
    for half, temperature in enumerate(TEMPERATURES):
        texts = [prompt.text for prompt in prompts[half:USERS:2]]
        first_seed = half * USERS
        cases += [Case(text, seed, temperature, MAX_TOKENS) for seed, text in enumerate(texts, first_seed)]
        sampling = Sampling(first_seed, temperature)
        scripts += make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, texts, sampling, MAX_TOKENS, 1)
    return cases, scripts


def measure_draft_curve() -> CostCurve:
    llama = Llama(pull(DEFAULT_DRAFTER, DRAFTER_QUANT), cache_tokens=CONTEXT, sequences=1, batch_rows=64, threads=1)
    with closing(llama):
        return measure_curve(llama, 64, CONTEXT, 9, median)


def start_edgespec_users(testbed: Testbed, scripts: list[Script]) -> dict[str, list[User]]:
    curve = measure_draft_curve()
    server = testbed.serve(DEFAULT_TARGET, cache_tokens=USERS * CONTEXT)
    plain_users = []
    drafting_users = []
    for script in scripts:
        plain_users.append(edgespec_user(testbed.connect(server, "none", LINK), server_lookup=False))
        client = testbed.connect(server, "ngram", LINK)
        attach_recorded_drafter(client._client, curve).start(script)
        drafting_users.append(edgespec_user(client))
    return {NO_DRAFTER: plain_users, "edgespec, replayed drafts": drafting_users}


def run(testbed: Testbed, prompts: Sequence[TaskPrompt], peer_program: str) -> None:
    cases, scripts = record_cases(prompts)
    edgespec_rows = start_edgespec_users(testbed, scripts)
    goodputs: dict[tuple[str, int | str], list[float]] = defaultdict(list)

    def save(row: str, column: int | str, goodput: float) -> None:
        goodputs[row, column].append(goodput)
        print(f"{row}, users {column}: {goodput:.1f}", file=sys.stderr)

    for setting, counts in PEER_SETTINGS.items():
        print(f"{PEER} now runs with {setting}", file=sys.stderr)
        with peer_users(testbed, peer_program, setting, USERS, CONTEXT) as peers:
            rows = {PEER: peers} | edgespec_rows
            for row, users in rows.items():
                # llama-server restarts for each setting. The daemon stays up, so it is cold only the first time.
                if row == PEER or not goodputs[row, COLD]:
                    save(row, COLD, cold_goodput(users, cases))
            for count in counts:
                for row, users in rows.items():
                    save(row, count, warm_goodput(users, cases, count))

    # llama-server is given its best setting in each column, and edgespec the median of its repeats.
    summaries = {PEER: max} | dict.fromkeys(edgespec_rows, median)
    columns = (*USER_COUNTS, COLD)
    table = [
        [row, *(f"{summarise(goodputs[row, column]):.1f}" for column in columns)]
        for row, summarise in summaries.items()
    ]
    print_table(("users", *columns), table)
