"""The three kinds of load. Each prints its figures, and returns the ways in which its calls are allowed to end."""

import asyncio
import math
import time
from argparse import Namespace
from dataclasses import replace
from statistics import median

from benchmarks.load.devices import ReplayedReply
from benchmarks.load.rig import Rig
from benchmarks.load.synthetic import CURVE, MODEL, PROMPT_TOKENS, HintScript, make_hint_scripts
from edgespec.bench.tables import markdown_header, markdown_row

OVERLOAD_REPLY_TOKENS = 64
OVERLOAD_DEVICES = 200
CAPACITY_MULTIPLES = (0.5, 1, 2, 10)

# What a visiting device does, and how often relative to the others.
VISIT_WEIGHTS = {
    "reply": 4,  # It reads a reply to its end.
    "cancel": 4,  # It cancels its reply.
    "vanish": 4,  # Its connection breaks.
    "resume": 2,  # Its connection breaks, and it resumes the reply on a new one.
    "replace": 2,  # It resumes the reply on a new connection while the old one is still open.
    "invalid": 3,  # Its prompt has tokens that are not in the vocabulary.
    "rush": 0.5,  # It opens more replies than a device may have, and cancels them.
}
RUSH_REPLIES = 40
CONCURRENT_VISITS = 8
MEMORY_SAMPLES_PER_TENTH = 20


async def overload(rig: Rig, arguments: Namespace) -> set[str]:
    """Send requests at random times, at multiples of the daemon's capacity, and ignore any retry-after."""
    scripts = make_hint_scripts(OVERLOAD_REPLY_TOKENS)
    with rig.busy_devices(CURVE.max_rows // 2, scripts):
        await asyncio.sleep(arguments.seconds / 2)
        capacity = (await rig.measure_rates(arguments.seconds))["tokens"]
    connections = [await rig.connect() for _ in range(OVERLOAD_DEVICES)]

    async def send_requests(per_s: float, calls: list[asyncio.Task[str]]) -> None:
        next_at = time.monotonic()
        while True:
            next_at += rig.rng.expovariate(per_s)
            await asyncio.sleep(next_at - time.monotonic())
            reply = rig.start_reply(rig.rng.choice(connections), scripts)
            calls.append(asyncio.create_task(reply.outcome()))

    calls = {multiple: [] for multiple in CAPACITY_MULTIPLES}
    rates = {}
    for multiple in CAPACITY_MULTIPLES:
        sending = asyncio.create_task(send_requests(multiple * capacity / OVERLOAD_REPLY_TOKENS, calls[multiple]))
        await asyncio.sleep(arguments.seconds / 2)
        rates[multiple] = await rig.measure_rates(arguments.seconds)
        sending.cancel()

    peak = max(capacity, *(rate["tokens"] for rate in rates.values()))
    print(f"capacity {capacity:.0f} tokens/s")
    print(markdown_header(("offered", "requests", "replies", "refusals", "tokens/s", "of the peak", "daemon's CPU")))
    for multiple, rate in rates.items():
        outcomes = await asyncio.gather(*calls[multiple])
        counts = [len(outcomes), outcomes.count("OK"), outcomes.count("RETRY_AFTER")]
        speeds = [f"{rate['tokens']:.0f}", f"{rate['tokens'] / peak:.0%}", f"{rate['daemon_cpu_s']:.0%}"]
        print(markdown_row([f"{multiple}x", *counts, *speeds]))
    print(f"longest wait for a first token {rig.tally.longest_wait_s:.1f} s")
    return {"OK", "RETRY_AFTER"}


async def churn(rig: Rig, arguments: Namespace) -> set[str]:
    """Watch the daemon's memory while new devices connect, reply, cancel, vanish, resume and get refused."""
    scripts = make_hint_scripts(mean_tokens=24)
    seconds = 60 * arguments.minutes
    ends_at = time.monotonic() + seconds

    async def visit_until_the_end() -> None:
        while time.monotonic() < ends_at:
            (kind,) = rig.rng.choices(list(VISIT_WEIGHTS), list(VISIT_WEIGHTS.values()))
            await _visit(rig, kind, scripts)

    visitors = asyncio.gather(*(visit_until_the_end() for _ in range(CONCURRENT_VISITS)))
    warm_sizes_mb = []
    for tenth in range(1, 11):
        sizes_mb = []
        for _ in range(MEMORY_SAMPLES_PER_TENTH):
            await asyncio.sleep(seconds / 10 / MEMORY_SAMPLES_PER_TENTH)
            sizes_mb.append(rig.daemon_memory_mb)
        print(f"{tenth * arguments.minutes / 10:.3g} min: {median(sizes_mb):.1f} MB", flush=True)
        if tenth > 1:
            warm_sizes_mb += sizes_mb
    await visitors
    low = min(warm_sizes_mb)
    high = max(warm_sizes_mb)
    print(f"after a warm-up of a tenth of the run: {low:.1f} to {high:.1f} MB, a spread of {high / low - 1:.1%}")
    return {"OK", "RETRY_AFTER", "CANCELLED", "BROKEN", "ABORTED", "INVALID_ARGUMENT"}


async def _visit(rig: Rig, kind: str, scripts: list[HintScript]) -> None:
    """Plays one device from its connection to its departure. `kind` is a key of VISIT_WEIGHTS."""
    if kind == "invalid":
        scripts = [replace(scripts[0], prompt=(MODEL.vocabulary_size,) * PROMPT_TOKENS)]
    connection = await rig.connect()
    connections = [connection]
    replies = [rig.start_reply(connection, scripts) for _ in range(RUSH_REPLIES if kind == "rush" else 1)]
    if kind not in ("reply", "invalid"):
        await asyncio.sleep(rig.rng.uniform(0, 0.3))
    if kind in ("cancel", "rush"):
        for reply in replies:
            reply.call.cancel()
    if kind in ("vanish", "resume"):
        connection.transport.abort()
    if kind in ("resume", "replace"):
        connections.append(await rig.connect())
        replies.append(ReplayedReply(connections[-1], replies[0].script, rig.tally, resumes=replies[0]))
    for reply in replies:
        await reply.outcome()
    for connection in connections:
        connection.transport.close()


async def ceiling(rig: Rig, arguments: Namespace) -> set[str]:
    """Find the most tokens a second that the daemon's own code can handle, with a target that costs nothing."""
    scripts = make_hint_scripts(mean_tokens=256, per_message=arguments.per_message)
    with rig.busy_devices(arguments.devices, scripts):
        await asyncio.sleep(arguments.seconds / 4)
        rates = await rig.measure_rates(arguments.seconds)
    tokens = rates["tokens"] or math.nan
    print(f"{tokens:.0f} tokens/s, at {1e6 * rates['daemon_cpu_s'] / tokens:.0f} us of the daemon's CPU each")
    print(f"{rates['hints'] / tokens:.1f} hints read for each token; {rates['accepted'] / tokens:.0%} came from drafts")
    print(f"{tokens / (rates['commits'] or 1):.1f} tokens for each reply in a step")
    print(f"CPU: daemon {rates['daemon_cpu_s']:.0%}, devices {rates['devices_cpu_s']:.0%}")
    return {"OK"}
