"""A full-size hybrid with made-up weights: the wait for a chat's next turn, and what its head gains."""

import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.targets import counting_model
from benchmarks.targets.counting_model import CYCLE
from benchmarks.targets.users import total_tokens_per_s
from edgespec import Client
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed

REPEATS = 3
USERS = (1, 2, 4, 8)
CHAT_TOKENS = 1000
NEW_TOKENS = 50


def first_token_s(client: Client, prompt: list[int]) -> float:
    began_at = time.monotonic()
    list(client.generate(prompt, max_tokens=1))
    return time.monotonic() - began_at


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, Testbed(all_cores=True) as testbed:
        path = Path(folder) / "counting.gguf"
        counting_model.write(path)
        servers = [testbed.serve(str(path), f"--server-drafting={choice}") for choice in ("off", "auto")]
        plain, with_head = (testbed.connect(server, "none", None) for server in servers)

        waits = []
        for repeat in range(REPEATS):
            chat = list(CYCLE[repeat : repeat + CHAT_TOKENS])
            # As with Qwen3.5's template, the next turn lacks the last four tokens of the first.
            next_turn = [*chat[:-4], *CYCLE[:NEW_TOKENS]]
            waits.append((first_token_s(plain, chat), first_token_s(plain, next_turn)))
        print_table(("first turn (s)", "next turn (s)"), [[f"{median(each):.2f}" for each in zip(*waits, strict=True)]])

        table = []
        for users in USERS:
            speeds = []
            for repeat in range(REPEATS):
                requests = [{"prompt": [CYCLE[70 * (repeat * users + user)]]} for user in range(users)]
                speeds.append([total_tokens_per_s(client, requests) for client in (plain, with_head)])
            medians = [f"{median(each):.1f}" for each in zip(*speeds, strict=True)]
            table.append([str(users), *medians, f"{median(fast / slow for slow, fast in speeds):.2f}x"])
        print_table(("users", "tokens/s, no drafting", "with the head", "gain"), table)
