"""The set-ups to compare, and the requests that both the daemon and the simulator get in each."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from edgespec.bench.cases import load_short_texts
from edgespec.bench.machine import cores
from edgespec.bench.timing import DEFAULT_TEMPERATURE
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


def record_samples(prompts: Path, work: Path) -> Samples:
    """The recordings are kept in `work`."""
    texts = load_short_texts(prompts, 2 * PROMPTS)
    if len(texts) < 2 * PROMPTS:
        raise SystemExit(f"{prompts} has {len(texts)} short prompts; give a file with {2 * PROMPTS} or more")

    def record(name: str, sample: list[str], quant: str) -> list[Script]:
        path = work / f"{name}-{quant}.npz"
        if not path.exists():
            sampling = Sampling(0, DEFAULT_TEMPERATURE)
            drafter = f"{DEFAULT_DRAFTER}:{quant}"
            save_recording(
                path, list(make_scripts(DEFAULT_TARGET, drafter, sample, sampling, MAX_TOKENS, len(cores()))), name
            )
        return read_recording(path)

    live, other = (
        list(map(Reply, sample, record(name, sample, DRAFTER_QUANT), record(name, sample, SERVER_DRAFTER_QUANT)))
        for name, sample in (("live", texts[PROMPTS:]), ("other", texts[:PROMPTS]))
    )
    # The simulator finds a recording by its seed, so this one gets a seed that no other has.
    prompt, script, _ = other[0]
    script = replace(script, sampling=replace(script.sampling, seed=PROMPTS))
    return Samples(live, other, Reply(prompt, script, script))


def deal(replies: list[Reply], setup: Setup, round_number: int) -> list[list[Reply]]:
    """Returns the replies that each user asks for in this round, one after another."""
    count = max(PROMPTS // ROUNDS, MIN_REPLIES_PER_USER * setup.users)
    chosen = [replies[(round_number * count + index) % PROMPTS] for index in range(count)]
    return [chosen[user :: setup.users] for user in range(setup.users)]
