"""Compares the simulator's goodput with a live daemon's, on prompts that the simulator's recording does not hold.

The daemon has one core and the devices the other. One core cannot draft for several phones, so most rows replay each
prompt's recorded guesses at the device profile's speed, over real connections. The rest run the real drafter.

A shared machine's speed drifts by tens of percent. So the settings take turns with measurements of the cost curves.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean

import tomli_w

import edgespec
from benchmarks.replay import Replay
from edgespec import sim
from edgespec.bench.processes import daemon, pin
from edgespec.cli.options import cores
from edgespec.config import schema
from edgespec.config.catalog import read_profile
from edgespec.core.sampling import Sampling
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.sim.prompts import load_prompts
from edgespec.sim.recording import make_scripts, read_recording, save_recording

PROMPTS, TOKENS, WARMUP_S, ROUNDS = 24, 64, 2.5, 3
# Users, link, mode, and whether the drafter is real.
SETTINGS = [
    (1, "rtt=20ms", "stream", True),
    (1, "rtt=20ms", "stream", False),
    (1, "rtt=20ms", "lockstep", True),
    (1, "rtt=20ms", "lockstep", False),
    (1, "rtt=150ms", "stream", False),
    (2, "lte", "stream", False),
    (4, "rtt=20ms,up=64kbit", "stream", False),
    (4, "lte", "lockstep", False),
    (8, "wifi", "stream", False),
]


async def live(address, setting, replies, curve, seconds):
    users, link, mode, real = setting
    tokens = 0

    async def device(client, first):
        nonlocal tokens
        for text, script in cycle(replies[first:] + replies[:first]):
            if not real:
                client._engine.supervisor.drafter.start(script)
            # The simulator keeps no prefix between replies.
            client._engine.cache_secret = b""
            settings = {"seed": script.sampling.seed, "max_tokens": script.length, "mode": mode, "rule": "coupled"}
            settings["server_lookup"] = False
            async for chunk in client.generate(text, **settings):
                tokens += len(chunk.tokens)

    async with AsyncExitStack() as stack:
        tasks = []
        for user in range(users):
            client = await stack.enter_async_context(
                edgespec.connect_async(address, drafter=DEFAULT_DRAFTER if real else "none", link=link)
            )
            if not real:
                client._engine.supervisor = Replay(curve, client._engine.target)
            tasks.append(asyncio.create_task(device(client, user * len(replies) // users)))
        await asyncio.sleep(WARMUP_S)
        before, began_at = tokens, time.monotonic()
        await asyncio.sleep(seconds)
        goodput = (tokens - before) / (time.monotonic() - began_at)
        for task in tasks:
            task.cancel()
    return goodput


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="JSON lines, such as Spec-Bench's")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "edgespec-validate"))
    parser.add_argument("--seconds", type=float, default=15, help="for each setting, in each round")
    options = parser.parse_args()
    work = options.work.absolute()
    work.mkdir(exist_ok=True)

    # Short prompts, or the comparison would be of the two samples' prompt lengths.
    texts = [prompt.text for prompt in load_prompts(options.prompts) if len(prompt.text) < 400]
    samples = {"simulated": texts[:PROMPTS], "live": texts[PROMPTS : 2 * PROMPTS]}
    for name, sample in samples.items():
        if not (work / f"{name}.npz").exists():
            scripts = make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, sample, Sampling(0, 0.7), TOKENS, len(cores()))
            save_recording(work / f"{name}.npz", list(scripts), name)
    replies = list(zip(samples["live"], read_recording(work / "live.npz"), strict=True))
    measured, profiles = {setting: [] for setting in SETTINGS}, {"server": [], "device": []}
    with daemon(DEFAULT_TARGET, cores()[:1]) as (address, _):
        pin(cores()[-1:])
        for turn, setting in enumerate(SETTINGS * ROUNDS):
            if turn % 3 == 0:
                subprocess.check_output([sys.executable, "-m", "edgespec", "bench", "--profiles", work])
                for side, each in profiles.items():
                    each.append(read_profile(str(work / f"{side}.toml"), side))
            first = turn // len(SETTINGS) * PROMPTS // ROUNDS
            curve = mean_profile(profiles["device"]).curve()
            goodput = asyncio.run(live(address, setting, replies[first:] + replies[:first], curve, options.seconds))
            measured[setting].append(goodput)
            print(*setting, f"{goodput:.2f} tokens/s", file=sys.stderr)
    for side, each in profiles.items():
        (work / f"{side}.toml").write_text(tomli_w.dumps(schema.write(mean_profile(each))))
    (work / "scenario.toml").write_text(f"""
        duration = "5min"
        rule = "coupled"
        server = {{ profile = "server.toml", overhead = "3ms", latency = "4ms" }}
        models = {{ kind = "recording", recording = "simulated.npz" }}
        workload.reply_tokens = {TOKENS}
        devices.phones.profile = "device.toml"
    """)

    print("| users | link | mode | live drafter | measured (range) | simulated | error |\n" + "|---" * 7 + "|")
    for (users, link, mode, real), rounds in measured.items():
        changes = {"users": users, "mode": mode, "devices.phones.link": link}
        simulated = sim.run(work / "scenario.toml", changes).goodput_tokens_per_s
        print(
            f"| {users} | `{link}` | {mode} | {'real' if real else 'replayed'} "
            f"| {fmean(rounds):.1f} ({min(rounds):.1f} to {max(rounds):.1f}) "
            f"| {simulated:.1f} | {simulated / fmean(rounds) - 1:+.1%} |"
        )


def mean_profile(profiles):
    return replace(
        profiles[0],
        steps_s={rows: round(fmean(each.steps_s[rows] for each in profiles), 5) for rows in profiles[0].steps_s},
        per_reply_s=round(fmean(each.per_reply_s for each in profiles), 8),
        per_row_s=round(fmean(each.per_row_s for each in profiles), 8),
    )


if __name__ == "__main__":
    main()
