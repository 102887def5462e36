"""Compares the simulator's goodput with a live daemon's, on prompts that the simulator's recording does not hold.

The daemon has one core and the devices have the other. One core cannot draft for several phones, so most rows replay
the draft model's recorded logits, at its measured speed and over real connections. The rest run the real draft model.

A shared machine's speed drifts by tens of percent, so the cost curves are measured again between the live runs. The
simulator then uses their mean.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.replay import attach_recorded_drafter
from edgespec import AsyncClient, connect_async, sim
from edgespec.bench.machine import cores
from edgespec.bench.profiles import measure_profile, write_profile
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import DEFAULT_TEMPERATURE
from edgespec.config.profile import Profile
from edgespec.core.cost import CostCurve
from edgespec.core.sampling import Sampling
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT
from edgespec.models.recorded import Script
from edgespec.sim.prompts import load_prompts
from edgespec.sim.recording import make_scripts, read_recording, save_recording

PROMPTS = 24
# With longer prompts, the comparison would mostly be of the two samples' prompt lengths.
MAX_PROMPT_CHARACTERS = 400
MAX_TOKENS = 64
WARMUP_S = 2.5
ROUNDS = 3
RUNS_BETWEEN_PROFILES = 3
COLUMNS = ("users", "link", "mode", "live drafter", "measured (range)", "simulated", "error")
SCENARIO = f"""
duration = "5min"
rule = "coupled"
server = {{ profile = "server.toml", overhead = "3ms", latency = "4ms" }}
models = {{ kind = "recording", recording = "simulated.npz" }}
workload.reply_tokens = {MAX_TOKENS}
devices.phones.profile = "device.toml"
"""

# A prompt's text, and the recording of the reply to it.
RecordedReply = tuple[str, Script]


class Setup(NamedTuple):
    users: int
    link: str
    mode: str
    drafter: str


SETUPS = [
    Setup(1, "rtt=20ms", "stream", "real"),
    Setup(1, "rtt=20ms", "stream", "replayed"),
    Setup(1, "rtt=20ms", "lockstep", "real"),
    Setup(1, "rtt=20ms", "lockstep", "replayed"),
    Setup(1, "rtt=150ms", "stream", "replayed"),
    Setup(2, "lte", "stream", "replayed"),
    Setup(4, "rtt=20ms,up=64kbit", "stream", "replayed"),
    Setup(4, "lte", "lockstep", "replayed"),
    Setup(8, "wifi", "stream", "replayed"),
]


def record_samples(prompts: Path, work: Path) -> list[RecordedReply]:
    """Records one sample of prompts for the simulator and another for the live runs, and returns the live one."""
    texts = [prompt.text for prompt in load_prompts(prompts) if len(prompt.text) < MAX_PROMPT_CHARACTERS]
    samples = {"simulated": texts[:PROMPTS], "live": texts[PROMPTS : 2 * PROMPTS]}
    sampling = Sampling(0, DEFAULT_TEMPERATURE)
    for name, sample in samples.items():
        path = work / f"{name}.npz"
        if not path.exists():
            scripts = make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, sample, sampling, MAX_TOKENS, len(cores()))
            save_recording(path, list(scripts), name)
    return list(zip(samples["live"], read_recording(work / "live.npz"), strict=True))


def starting_at(replies: list[RecordedReply], first: int) -> list[RecordedReply]:
    return replies[first:] + replies[:first]


async def generate_forever(
    client: AsyncClient, setup: Setup, replies: list[RecordedReply], curve: CostCurve, on_tokens: Callable[[int], None]
) -> None:
    recorded = attach_recorded_drafter(client, curve) if setup.drafter == "replayed" else None
    # The simulator has no prefix cache between replies, so the daemon must keep none for this client.
    client._engine.cache_secret = b""
    for text, script in cycle(replies):
        if recorded:
            recorded.start(script)
        seed = script.sampling.seed
        reply = client.generate(
            text, seed=seed, max_tokens=script.length, mode=setup.mode, rule="coupled", server_lookup=False
        )
        async for chunk in reply:
            on_tokens(len(chunk.tokens))


async def live_goodput(
    address: str, setup: Setup, replies: list[RecordedReply], curve: CostCurve, seconds: float
) -> float:
    token_counts: list[int] = []
    drafter = DEFAULT_DRAFTER if setup.drafter == "real" else "none"
    async with AsyncExitStack() as stack:
        tasks = []
        for user in range(setup.users):
            client = await stack.enter_async_context(connect_async(address, drafter=drafter, link=setup.link))
            own_replies = starting_at(replies, user * len(replies) // setup.users)
            tasks.append(asyncio.create_task(generate_forever(client, setup, own_replies, curve, token_counts.append)))
        await asyncio.sleep(WARMUP_S)
        token_counts.clear()
        began_at = time.monotonic()
        await asyncio.sleep(seconds)
        goodput = sum(token_counts) / (time.monotonic() - began_at)
        for task in tasks:
            if task.done():
                task.result()  # It can only have ended with an error, which this raises.
            task.cancel()
    return goodput


def mean_profile(profiles: list[Profile]) -> Profile:
    first = profiles[0]
    return replace(
        first,
        steps_s={rows: round(fmean(profile.steps_s[rows] for profile in profiles), 5) for rows in first.steps_s},
        per_reply_s=round(fmean(profile.per_reply_s for profile in profiles), 8),
        per_row_s=round(fmean(profile.per_row_s for profile in profiles), 8),
    )


def measure_live(replies: list[RecordedReply], seconds: float, work: Path) -> dict[Setup, list[float]]:
    """Returns each set-up's goodput in each round, and writes the mean profiles to `work`."""
    goodputs: dict[Setup, list[float]] = {setup: [] for setup in SETUPS}
    server_profiles = []
    device_profiles = []
    with Testbed() as testbed:
        server = testbed.serve(DEFAULT_TARGET, "--server-drafting=off", cache_tokens=None)
        for turn, setup in enumerate(SETUPS * ROUNDS):
            if turn % RUNS_BETWEEN_PROFILES == 0:
                server_profiles.append(measure_profile(DEFAULT_TARGET, TARGET_QUANT))
                device_profiles.append(measure_profile(DEFAULT_DRAFTER, DRAFTER_QUANT))
            round_number = turn // len(SETUPS)
            round_replies = starting_at(replies, round_number * PROMPTS // ROUNDS)
            curve = mean_profile(device_profiles).curve()
            goodput = asyncio.run(live_goodput(server.address, setup, round_replies, curve, seconds))
            goodputs[setup].append(goodput)
            print(*setup, f"{goodput:.2f} tokens/s", file=sys.stderr)
    write_profile(work / "server.toml", mean_profile(server_profiles))
    write_profile(work / "device.toml", mean_profile(device_profiles))
    return goodputs


def compare(scenario: Path, setup: Setup, live_rounds: list[float]) -> list[object]:
    """Simulates the set-up, and returns its row of the table."""
    overrides = {"users": setup.users, "mode": setup.mode, "devices.phones.link": setup.link}
    simulated = sim.run(scenario, overrides).goodput_tokens_per_s
    live = fmean(live_rounds)
    return [
        setup.users,
        f"`{setup.link}`",
        setup.mode,
        setup.drafter,
        f"{live:.1f} ({min(live_rounds):.1f} to {max(live_rounds):.1f})",
        f"{simulated:.1f}",
        f"{simulated / live - 1:+.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validate", description=__doc__)
    add = parser.add_argument
    add("prompts", type=Path, help="JSON lines, such as Spec-Bench's")
    add(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir(), "edgespec-validate"),
        help="the folder for the recordings, the profiles and the scenario (default: %(default)s)",
    )
    add("--seconds", type=float, default=15, help="the length of each live run (default: %(default)s)")
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    work.mkdir(exist_ok=True)

    replies = record_samples(arguments.prompts, work)
    goodputs = measure_live(replies, arguments.seconds, work)
    scenario = work / "scenario.toml"
    scenario.write_text(SCENARIO)
    print_table(COLUMNS, (compare(scenario, setup, rounds) for setup, rounds in goodputs.items()))


if __name__ == "__main__":
    main()
