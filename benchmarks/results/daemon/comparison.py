"""Compares the simulator's goodput with a live daemon's.

The daemon has one core and its clients have the other. In each round, the users work through a fixed list of requests.
The simulator then gets the same list, with a recording of the models' logits for it.

A shared machine's speed changes by half within seconds. So each round is simulated in three ways:

- The *blind* run has only the cost curves that were measured before and after the set-up's rounds.
- The *scaled* run multiplies the curve of each of the server's models by one factor: the time that its passes took in
  the live round, over the time that the curve gives for those same passes.
- The last run is blind too, and has a recording of other prompts.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.results.daemon.live import Rig
from benchmarks.results.daemon.setups import ROUNDS, SETUPS, Outcome, Reply, Samples, Setup, deal, record_samples
from benchmarks.results.daemon.simulated import Profiles, mean_profile, simulate_round
from benchmarks.results.daemon.timed_daemon import Pass
from benchmarks.results.studies import Table, Workspace
from edgespec.bench.testbed import Testbed
from edgespec.config.profile import Profile
from edgespec.core.cost import CostCurve

COLUMNS = (
    "users",
    "client",
    "link",
    "mode",
    "server drafts",
    "measured tokens/s",
    "error, scaled",
    "in tokens per commit",
    "error, blind",
    "blind, on other prompts",
)


class LiveRound(NamedTuple):
    outcome: Outcome
    passes: list[Pass]
    # The curves of the target and of the server's draft model, just before the round and just after it.
    curves: list[tuple[CostCurve, CostCurve]]


def compare_with_daemon(workspace: Workspace, texts: list[str]) -> dict[str, Table]:
    samples = record_samples(texts, workspace.runs)
    rounds, device = _run_live(samples, workspace.runs)
    return {"daemon": (COLUMNS, [_table_row(setup, rounds[setup], samples, device) for setup in SETUPS])}


def _run_live(samples: Samples, work: Path) -> tuple[dict[Setup, list[LiveRound]], Profile]:
    """Returns the rounds of each set-up, and the profile of the devices' draft model."""
    rounds = defaultdict(list)
    with Testbed() as testbed:
        rig = Rig(testbed, work)
        before = rig.measure_curves()
        for number in range(ROUNDS):
            for setup in SETUPS:
                outcome, passes = asyncio.run(rig.run(setup, deal(samples.live, setup, number), samples.warm_up))
                after = rig.measure_curves()
                rounds[setup].append(LiveRound(outcome, passes, [before, after]))
                before = after
                print(*setup, f"{outcome.tokens / outcome.seconds:.1f} tokens/s", file=sys.stderr)
    return rounds, mean_profile([rig.device_curve])


def _table_row(setup: Setup, rounds: list[LiveRound], samples: Samples, device: Profile) -> list[object]:
    target_curves, drafter_curves = zip(*(pair for each in rounds for pair in each.curves), strict=True)
    profiles = Profiles(mean_profile(target_curves), mean_profile(drafter_curves), device)

    def simulate(replies: list[Reply], profiles_by_round: list[Profiles]) -> Outcome:
        return _total(
            simulate_round(setup, deal(replies, setup, number), samples.warm_up, each)
            for number, each in enumerate(profiles_by_round)
        )

    live = _total(each.outcome for each in rounds)
    scaled_profiles = [
        profiles._replace(
            target=_scaled(profiles.target, each.passes, "target"),
            server_drafter=_scaled(profiles.server_drafter, each.passes, "drafter"),
        )
        for each in rounds
    ]
    scaled = simulate(samples.live, scaled_profiles)
    blind = simulate(samples.live, [profiles] * ROUNDS)
    other = simulate(samples.other, [profiles] * ROUNDS)
    goodput = live.tokens / live.seconds
    scaled_error, *blind_errors = (
        f"{each.tokens / each.seconds / goodput - 1:+.1%}" for each in (scaled, blind, other)
    )
    return [
        setup.users,
        setup.client,
        "" if setup.client == "HTTP" else f"`{setup.link}`",
        setup.mode,
        "yes" if setup.server_drafts else "no",
        f"{goodput:.1f}",
        scaled_error,
        f"{(scaled.tokens / scaled.commits) / (live.tokens / live.commits) - 1:+.1%}",
        *blind_errors,
    ]


def _scaled(profile: Profile, passes: list[Pass], model: str) -> Profile:
    curve = profile.curve()
    measured_s = 0.0
    expected_s = 0.0
    for each in passes:
        if each.model == model:
            rows, contexts = np.transpose(each.replies)
            measured_s += each.seconds
            expected_s += float(curve.many_seconds(rows.sum(), contexts.sum(), rows @ contexts))
    return mean_profile([profile.curve(measured_s / expected_s)]) if expected_s else profile


def _total(outcomes: Iterable[Outcome]) -> Outcome:
    return Outcome(*map(sum, zip(*outcomes, strict=True)))
