"""Kinds of device and their settings: speed against the device's own compute"""

import asyncio
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from itertools import product
from statistics import geometric_mean
from unittest.mock import patch

from benchmarks.serving.rig import DRAFTER, TEMPERATURES, TOKENS, generate, print_table
from edgespec.bench.runs import Case
from edgespec.device.supervisor import DrafterSupervisor
from edgespec.drafting.proposer import Proposer

PROMPTS = 6
_run, _begin = DrafterSupervisor.run, Proposer.begin


async def at_half_speed(worker, batch):
    began_at = time.monotonic()
    candidates = await _run(worker, batch)
    await asyncio.sleep(time.monotonic() - began_at)
    return candidates


def after_the_prompt(device, now):
    return device.state.committed_at and _begin(device, now)


def run(rig, prompts):
    address = rig.serve()

    def row(drafter=DRAFTER, at=address, change=None, **settings):
        return rig.client(at, drafter), change or nullcontext(), settings

    rows = {
        "no drafter": row("none", server_lookup=False),
        "the default": row(),
        "`--set floor=0.04`": row(at=rig.serve("--set=floor=0.04")),
        "width 4": row(change=patch("edgespec.drafting.proposer.NODES_PER_PASS", 4)),
        "the drafter at half speed": row(change=patch.object(DrafterSupervisor, "run", at_half_speed)),
        "the drafter at Q4_0": row(DRAFTER.replace("+", ":Q4_0+")),
        "SmolLM2-360M drafting": row(DRAFTER.replace("135M", "360M")),
        "idle while the server reads the prompt": row(change=patch.object(Proposer, "begin", after_the_prompt)),
        "lockstep": row(mode="lockstep"),
    }
    totals = defaultdict(list)
    for (seed, prompt), temperature in product(enumerate(prompts[:PROMPTS]), TEMPERATURES):
        case = Case(prompt.text, seed, temperature, TOKENS)
        for name, (client, change, settings) in rows.items():
            with change:
                reply = generate(client, case, **settings)
                tokens = sum(len(chunk.tokens) for chunk in reply)
            totals[name].append((reply.totals.tokens_per_s, reply.totals.drafter_busy_s, tokens))
            print(seed, name, totals[name][-1], file=sys.stderr)

    def cells(name):
        speeds, busy_s, tokens = zip(*totals[name], strict=True)
        gains = [speed / alone for speed, (alone, *_) in zip(speeds, totals["no drafter"], strict=True) if alone]
        return name, f"{geometric_mean(gains):.2f}x", f"{1000 * sum(busy_s) / sum(tokens):.1f} ms"

    print_table(("device", "against no drafter", "drafter per token"), map(cells, list(rows)[1:]))
