"""Goodput of 1 to 8 users, against llama-server with eight slots"""

import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import geometric_mean, median

from benchmarks.replay import Replay
from benchmarks.serving.rig import TEMPERATURES, TOKENS, print_table, user
from edgespec.bench.peer import LOOKUP
from edgespec.bench.runs import Case
from edgespec.core.sampling import Sampling
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.timing import measure_curve
from edgespec.sim.recording import make_scripts

USERS, CONTEXT = 8, 1536
COLD = "8, prompts unread"
# With the counts of users at which each may be llama-server's best.
SETTINGS = {
    f"{LOOKUP} --flash-attn off": (1, 2, 8),
    f"{LOOKUP} --flash-attn on": (1, 2),
    "--flash-attn off": (2, 4, 8),
    "--flash-attn on": (2, 4, 8),
}


def cold(users, cases):
    """All ask at once. Tokens over the time until the last."""
    began_at = time.monotonic()
    with ThreadPoolExecutor(USERS) as pool:
        return sum(pool.map(lambda user, case: sum(user(case)), users, cases)) / (time.monotonic() - began_at)


def together(users, cases):
    """The sum of the users' speeds over one reply each. One who has finished asks again, to keep the load up."""
    began_at, speeds = time.monotonic(), []

    def ask(user, case):
        try:
            speeds.append(sum(user(case)) / (time.monotonic() - began_at))
        except Exception:
            speeds.append(0)
            raise
        while len(speeds) < len(users):
            with closing(user(case)) as chunks:
                any(len(speeds) == len(users) for _ in chunks)

    with ThreadPoolExecutor(USERS) as pool:
        list(pool.map(ask, users, cases))
    time.sleep(1)  # For the server to drop the replies that were cut short.
    return sum(speeds)


def warm(users, cases, count):
    return geometric_mean(together(users[at : at + count], cases[at : at + count]) for at in range(0, USERS, count))


def run(rig, prompts):
    cases, scripts = [], []
    for turn, temperature in enumerate(TEMPERATURES):
        texts, seed = [prompt.text for prompt in prompts[turn:USERS:2]], turn * USERS
        cases += [Case(text, seed + index, temperature, TOKENS) for index, text in enumerate(texts)]
        scripts += make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, texts, Sampling(seed, temperature), TOKENS, 1)
    drafter = Llama(pull(DEFAULT_DRAFTER, DRAFTER_QUANT), cache_tokens=CONTEXT, sequences=1, batch_rows=64, threads=1)
    curve = measure_curve(drafter, 64, CONTEXT, 9, median)
    address = rig.serve(cache=USERS * CONTEXT)
    alone, drafting = [], []
    for script in scripts:
        alone.append(user(rig.client(address, "none"), server_lookup=False))
        drafting.append(user(client := rig.client(address, "ngram")))
        engine = client._client._engine
        engine.supervisor = Replay(curve, engine.target)
        engine.supervisor.drafter.start(script)

    rounds = defaultdict(lambda: defaultdict(list))
    ours = {"edgespec, no drafter": alone, "edgespec, replayed drafts": drafting}
    for setting, counts in SETTINGS.items():
        with rig.peer(setting, USERS, CONTEXT) as peers:
            for count in (COLD, *counts):
                for row, users in ({"llama-server": peers} | ours).items():
                    if users is peers or count != COLD or not rounds[row][COLD]:
                        speed = cold(users, cases) if count == COLD else warm(users, cases, count)
                        rounds[row][count].append(speed)
                        print(f"{count}: {row} {setting * (users is peers)}: {speed:.1f}", file=sys.stderr)

    columns = (1, 2, 4, 8, COLD)
    table = {row: [(median if row in ours else max)(each[n]) for n in columns] for row, each in rounds.items()}
    print_table(("users", *columns), ([row, *(f"{speed:.1f}" for speed in each)] for row, each in table.items()))
