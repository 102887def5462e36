"""Runs a round in the simulator, with the same requests in the same order as the live one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.results.daemon.setups import Outcome, Reply, Setup
from edgespec.bench.testbed import CACHE_TOKENS
from edgespec.config.profile import Profile
from edgespec.core.cost import CostCurve
from edgespec.core.interfaces import Candidates
from edgespec.core.messages import Open
from edgespec.core.prompt import TokensPrompt
from edgespec.models.recorded import Script
from edgespec.models.vocab_pruning import BLOCK, working_blocks
from edgespec.sim.experiment import prepare
from edgespec.sim.scenario import load_scenario
from edgespec.sim.simulation import build
from edgespec.sim.sources import ReplaySource
from edgespec.sim.virtual_time import Clock

# What the daemon's own code adds to a step and to a round trip, as measured on a Zen 5.
SOFTWARE_TIMES = {"overhead": "3ms", "latency": "4ms"}
_VOCABULARY_SIZE = 49152
_PRUNED_LOGIT = -1e3


class Profiles(NamedTuple):
    target: Profile
    server_drafter: Profile
    device: Profile


def mean_profile(curves: Sequence[CostCurve]) -> Profile:
    return Profile(
        {str(rows): fmean(curve.seconds_by_rows[rows] for curve in curves) for rows in curves[0].seconds_by_rows},
        per_reply_s=fmean(curve.per_reply_s for curve in curves),
        per_row_s=fmean(curve.per_row_s for curve in curves),
    )


def _pruned(script: Script) -> Script:
    """Drops the guesses that a live draft model cannot make, since it prunes its vocabulary."""
    text = script.prompt + tuple(script.tokens)
    ids = script.drafter.ids.copy()
    logits = script.drafter.logits.copy()
    for index in range(script.length):
        blocks = working_blocks(text[: len(script.prompt) + index], _VOCABULARY_SIZE)
        if blocks is not None:
            logits[index, ~blocks[ids[index] // BLOCK]] = _PRUNED_LOGIT
    order = np.argsort(-logits, kind="stable")
    return replace(script, drafter=Candidates(np.take_along_axis(ids, order, 1), np.take_along_axis(logits, order, 1)))


def simulate_round(setup: Setup, replies_by_user: list[list[Reply]], warm_up: Reply, profiles: Profiles) -> Outcome:
    is_http = setup.client == "HTTP"
    changes = {
        "policy": "joint",
        "mode": setup.mode,
        "rule": "coupled",
        "server": SOFTWARE_TIMES | {"lookup": True, "context": CACHE_TOKENS, "cache_tokens": CACHE_TOKENS},
        "devices": {"phones": {"count": setup.users, "link": setup.link, "drafts": not is_http}},
    }
    experiment = replace(
        prepare(load_scenario("wisv", changes)),
        server=profiles.target,
        server_drafter=profiles.server_drafter if setup.server_drafts else None,
        profiles={"phones": profiles.device},
    )
    scripts = [_pruned(reply.server_recording) for replies in ([warm_up], *replies_by_user) for reply in replies]
    source = ReplaySource(experiment.scenario, [0.0] * setup.users, scripts, filled=False)
    clock = Clock()
    phones = build(experiment, source, clock, source.server_drafter() if setup.server_drafts else None)
    records = []

    def ask(user: int, replies: list[Reply]) -> None:
        if not replies:
            return
        script = replies[0].recording
        source.drafters[user].start(_pruned(script) if setup.client == "real" else script)
        request = Open(
            TokensPrompt(script.prompt),
            script.sampling,
            script.length,
            mode=setup.mode,
            rule="coupled",
            credential=b"shared" if is_http else b"",
            no_lookup=not setup.server_looks_up,
        )
        records.append(phones[user].ask(request, partial(ask, user, replies[1:])))

    if is_http:
        ask(0, [warm_up])
        clock.run()
        records.clear()
    began_at = clock.now
    for user, replies in enumerate(replies_by_user):
        ask(user, replies)
    clock.run()
    ended_at = max(record.commits[-1][0] for record in records)
    tokens = sum(len(record.tokens) for record in records)
    return Outcome(tokens, sum(len(record.commits) for record in records), ended_at - began_at)
