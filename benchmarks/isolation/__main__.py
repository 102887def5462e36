"""Measures one user's pace while another makes trouble, and how soon the daemon is rid of a user. It needs Linux."""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from statistics import median
from threading import Event
from typing import NamedTuple

from benchmarks.isolation.office import Office, open_office
from benchmarks.isolation.troubles import TROUBLES, Trouble
from benchmarks.isolation.users import Ask, GrpcUser, HttpUser, RefusedError, User
from edgespec.bench.tables import print_table
from edgespec.cli.options import SHOW_DEFAULT, default_threads
from edgespec.hub import DEFAULT_TARGET

ORDINARY = Ask("Why is the sea salty?")
# The trouble begins this long before the reply that is timed beside it.
HEAD_START_S = 1.0
# Work that the trouble left behind has this long to end before the next quiet reply.
SETTLE_S = 1.0
COLUMNS = (
    "The other user sends",
    "Over",
    "And gets",
    "Time between tokens, against quiet",
    "Longest gap (ms)",
    "First token (ms)",
    "Memory (MB)",
)


class Pace(NamedTuple):
    first_token_s: float
    mean_gap_s: float
    longest_gap_s: float


def time_reply(user: User) -> Pace:
    began_at = time.monotonic()
    reply = user.start(user.encode(ORDINARY))
    arrivals = [time.monotonic() for _ in reply.commits]
    reply.cancel()
    gaps_s = [later - earlier for earlier, later in pairwise(arrivals)]
    return Pace(arrivals[0] - began_at, sum(gaps_s) / len(gaps_s), max(gaps_s))


def time_reply_beside(trouble: Trouble, troublemaker: User, bystander: User) -> tuple[Pace, set[str]]:
    """Also returns how the daemon answered the troublemaker."""
    stop = Event()

    def make_trouble() -> set[str]:
        answers = set()
        for answer in trouble.make(troublemaker, stop):
            answers.add(answer)
            if stop.is_set():
                break
        return answers

    with ThreadPoolExecutor() as pool:
        answers = pool.submit(make_trouble)
        try:
            time.sleep(HEAD_START_S)
            pace = time_reply(bystander)
        finally:
            stop.set()
    return pace, answers.result()


def measure_trouble(office: Office, trouble: Trouble, kind: type[User], rounds: int) -> list[str]:
    """Quiet replies and troubled ones take turns, so that a drift in the machine's speed affects both."""
    bystander = office.new_user(kind)
    troublemaker = office.new_user(kind)
    time_reply(bystander)  # From here on, its prompt is in the prefix cache.
    memory_before_mb = office.memory_mb
    ratios = []
    paces = []
    answers = set()
    for _ in range(rounds):
        quiet = time_reply(bystander)
        pace, new_answers = time_reply_beside(trouble, troublemaker, bystander)
        ratios.append(pace.mean_gap_s / quiet.mean_gap_s)
        paces.append(pace)
        answers |= new_answers
        time.sleep(SETTLE_S)
    return [
        trouble.title,
        kind.transport,
        ", ".join(sorted(answers)),
        f"{median(ratios):.2f}x",
        f"{1000 * max(pace.longest_gap_s for pace in paces):.0f}",
        f"{1000 * median(pace.first_token_s for pace in paces):.0f}",
        f"{office.memory_mb - memory_before_mb:+.0f}",
    ]


def seconds_to_end_revoked_reply(office: Office, kind: type[User]) -> float:
    user = office.new_user(kind, "leaver")
    reply = user.start(user.encode(Ask("Write a long story.", max_tokens=1000)))
    next(reply.commits)
    office.credentials.revoke("leaver")
    revoked_at = time.monotonic()
    with suppress(RefusedError):
        list(reply.commits)
    return time.monotonic() - revoked_at


def paces_beside_unread_streams(office: Office, quiet: Pace) -> Iterator[tuple[float, Pace]]:
    """Four users start 16 replies each, and read none. Times a fifth user's replies until their pace is back."""
    with ExitStack() as streams:
        for _ in range(4):
            user = office.new_user(HttpUser)
            ask = Ask("Write a long story.", max_tokens=1000, choices=16, logprobs=20)
            streams.callback(user.start(user.encode(ask)).cancel)
        began_at = time.monotonic()
        time.sleep(HEAD_START_S)
        bystander = office.new_user(HttpUser)
        while True:
            pace = time_reply(bystander)
            yield time.monotonic() - began_at, pace
            if pace.mean_gap_s < 1.5 * quiet.mean_gap_s:
                return


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.isolation", description=__doc__)
    add = parser.add_argument
    add("--target", default=DEFAULT_TARGET, metavar="MODEL", help=f"a model of SmolLM2's family {SHOW_DEFAULT}")
    add("--threads", type=int, default=default_threads(), help=f"the target's threads {SHOW_DEFAULT}")
    add("--rounds", type=int, default=3, help=f"how often to measure each kind of trouble {SHOW_DEFAULT}")
    arguments = parser.parse_args()

    with open_office(arguments.target, arguments.threads) as office:
        user = office.new_user(HttpUser)
        time_reply(user)
        quiet = time_reply(user)
        print(f"quiet: {1000 * quiet.mean_gap_s:.0f} ms between tokens, {1000 * quiet.first_token_s:.0f} to the first")
        cases = [(trouble, kind) for trouble in TROUBLES for kind in trouble.users]
        print_table(COLUMNS, (measure_trouble(office, trouble, kind, arguments.rounds) for trouble, kind in cases))
        for kind in (GrpcUser, HttpUser):
            print(
                f"a revoked reply over {kind.transport} ends after {seconds_to_end_revoked_reply(office, kind):.2f} s"
            )
        for ended_s, pace in paces_beside_unread_streams(office, quiet):
            print(
                f"beside 64 unread replies, a reply waited {pace.first_token_s:.1f} s, "
                f"had {1000 * pace.mean_gap_s:.0f} ms between tokens, and ended at {ended_s:.0f} s"
            )


if __name__ == "__main__":
    main()
