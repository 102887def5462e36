"""The goodput of 1 to 8 concurrent users, against peers with eight slots."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import geometric_mean, median

from benchmarks.replay import attach_recorded_drafter
from benchmarks.serving.streams import (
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
# edgespec's figures are the medians of this many runs, which are spread among those of the peers.
REPEATS = 3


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


def make_cases(prompts: Sequence[TaskPrompt]) -> list[Case]:
    """Returns a case for each user. The first half are greedy."""
    cases = []
    for half, temperature in enumerate(TEMPERATURES):
        texts = [prompt.text for prompt in prompts[half:USERS:2]]
        cases += [Case(text, seed, temperature, MAX_TOKENS) for seed, text in enumerate(texts, half * USERS)]
    return cases


def record(cases: list[Case]) -> list[Script]:
    """Returns the recorded logits of each case's reply."""
    scripts = []
    for half in (cases[: USERS // 2], cases[USERS // 2 :]):
        sampling = Sampling(half[0].seed, half[0].temperature)
        scripts += make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, [case.text for case in half], sampling, MAX_TOKENS, 1)
    return scripts


def measure_draft_curve() -> CostCurve:
    llama = Llama(pull(DEFAULT_DRAFTER, DRAFTER_QUANT), cache_tokens=CONTEXT, sequences=1, batch_rows=64, threads=1)
    with closing(llama):
        return measure_curve(llama, 64, CONTEXT, 9, median)


def start_edgespec_users(testbed: Testbed, cases: list[Case]) -> dict[str, list[User]]:
    server = testbed.serve(DEFAULT_TARGET, cache_tokens=USERS * CONTEXT)
    lookup_server = testbed.serve(DEFAULT_TARGET, "--server-drafting=off", cache_tokens=USERS * CONTEXT)
    rows = {DRAFTING_OFF: [http_user(lookup_server)] * USERS, PLAIN_CLIENTS: [http_user(server)] * USERS}
    if not testbed.all_cores:
        curve = measure_draft_curve()
        devices = rows["edgespec, with replayed devices"] = []
        for script in record(cases):
            client = testbed.connect(server, "ngram", LINK)
            attach_recorded_drafter(client._client, curve).start(script)
            devices.append(device_user(client))
    return rows


def run(testbed: Testbed, prompts: Sequence[TaskPrompt], peers: list[Peer]) -> None:
    cases = make_cases(prompts)
    edgespec_rows = start_edgespec_users(testbed, cases)
    goodputs: dict[tuple[str, int | str], list[float]] = defaultdict(list)

    def measure(rows: dict[str, list[User]], *, cold: bool) -> None:
        for column in (COLD, *USER_COUNTS) if cold else USER_COUNTS:
            for row, users in rows.items():
                goodput = cold_goodput(users, cases) if column == COLD else warm_goodput(users, cases, column)
                goodputs[row, column].append(goodput)
                print(f"{row}, users {column}: {goodput:.1f}", file=sys.stderr)

    for repeat in range(REPEATS):
        # A peer restarts for each setting. The daemons stay up, so they are cold only the first time.
        measure(edgespec_rows, cold=repeat == 0)
        for peer in peers:
            for setting in peer.kind.batch_settings[repeat::REPEATS]:
                print(f"{peer.name} now runs with {setting.label}", file=sys.stderr)
                with peer_users(testbed, peer, setting, USERS, CONTEXT) as users:
                    measure({peer.name: users}, cold=True)

    # A peer is given its best setting in each column, and edgespec the median of its repeats.
    summaries = {peer.name: max for peer in peers} | dict.fromkeys(edgespec_rows, median)
    columns = (*USER_COUNTS, COLD)
    table = [
        [row, *(f"{summarise(goodputs[row, column]):.1f}" for column in columns)]
        for row, summarise in summaries.items()
    ]
    print_table(("users", *columns), table)
