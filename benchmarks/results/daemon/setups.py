"""The set-ups to compare, and the requests that both the daemon and the simulator get in each."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from edgespec.bench.cases import load_short_texts
from edgespec.bench.machine import cores
from edgespec.bench.timing import DEFAULT_TEMPERATURE
from edgespec.core.errors import UsageError
from edgespec.core.sampling import Sampling
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import DRAFTER_QUANT, SERVER_DRAFTER_QUANT
from edgespec.models.recorded import Script
from edgespec.sim.recording import make_scripts, read_recording, save_recording

PROMPTS = 24
ROUNDS = 3
MAX_TOKENS = 64
# So that one user's prefill meets another's decoding.
MIN_REPLIES_PER_USER = 2


class Setup(NamedTuple):
    users: int
    # "replayed" is a device that plays back recorded guesses, "real" one that runs the draft model, and "HTTP" a plain
    # client, for which the server's prompt lookup is on.
    client: str
    link: str = "rtt=0ms"
    mode: str = "stream"
    server_drafts: bool = False

    @property
    def server_looks_up(self) -> bool:
        return self.server_drafts or self.client == "HTTP"


SETUPS = [
    Setup(1, "replayed", "rtt=20ms"),
    Setup(1, "replayed", "rtt=20ms", "lockstep"),
    Setup(1, "replayed", "rtt=150ms"),
    Setup(2, "replayed", "lte"),
    Setup(4, "replayed", "rtt=20ms,up=64kbit"),
    Setup(4, "replayed", "lte", "lockstep"),
    Setup(8, "replayed", "wifi"),
    Setup(1, "replayed", "rtt=150ms", server_drafts=True),
    Setup(1, "HTTP"),
    Setup(1, "HTTP", server_drafts=True),
    Setup(4, "HTTP", server_drafts=True),
    Setup(1, "real", "rtt=20ms"),
]


class Reply(NamedTuple):
    prompt: str
    # The same reply, with the guesses of a device's draft model and with those of the server's.
    recording: Script
    server_recording: Script


class Samples(NamedTuple):
    """The replies that are run live, as many to other prompts, and one that only fills the prefix cache."""

    live: list[Reply]
    other: list[Reply]
    warm_up: Reply


class Outcome(NamedTuple):
    """What all users received in one round, and the time until the last had it."""

    tokens: int
    commits: int
    seconds: float


def read_texts(prompts: Path) -> list[str]:
    """Returns the prompts of the two samples, and one more for the warm-up."""
    needed = 2 * PROMPTS + 1
    texts = load_short_texts(prompts, needed)
    if len(texts) < needed:
        raise UsageError(f"{prompts} has {len(texts)} short prompts; give a file with {needed} or more")
    return texts


def record_samples(texts: list[str], work: Path) -> Samples:
    """Records the replies to what `read_texts` returned. The recordings are kept in `work`."""

    def record_replies(sample: list[str]) -> list[Reply]:
        return list(
            map(Reply, sample, _record(sample, DRAFTER_QUANT, work), _record(sample, SERVER_DRAFTER_QUANT, work))
        )

    live = record_replies(texts[PROMPTS : 2 * PROMPTS])
    # The simulator finds a recording by its seed, which is its place in the sample. So no other has the warm-up's.
    *other, warm_up = record_replies([*texts[:PROMPTS], texts[-1]])
    return Samples(live, other, warm_up)


def _record(texts: list[str], quant: str, work: Path) -> list[Script]:
    """The file is named for all that the recording depends on, so it is never reused for other prompts or models."""
    request = (DEFAULT_TARGET, f"{DEFAULT_DRAFTER}:{quant}", texts, Sampling(0, DEFAULT_TEMPERATURE), MAX_TOKENS)
    digest = hashlib.sha256(repr(request).encode()).hexdigest()
    path = work / f"recording-{digest[:16]}.npz"
    if not path.exists():
        save_recording(path, list(make_scripts(*request, len(cores()))), f"{DEFAULT_TARGET}, with a {quant} drafter")
    return read_recording(path)


def deal(replies: list[Reply], setup: Setup, round_number: int) -> list[list[Reply]]:
    """Returns the replies that each user asks for in this round, one after another."""
    count = max(PROMPTS // ROUNDS, MIN_REPLIES_PER_USER * setup.users)
    chosen = [replies[(round_number * count + index) % PROMPTS] for index in range(count)]
    return [chosen[user :: setup.users] for user in range(setup.users)]
