"""The page's draft tree is a second implementation, so it is held to the protocol's vectors and to the first one."""

import random
import re
from pathlib import Path

import numpy as np
import pytest

from edgespec.core.interfaces import Candidates
from edgespec.core.messages import Plan
from edgespec.core.sampling import History, Sampling, pick
from edgespec.drafting.stats import DeviceStats
from edgespec.drafting.tree import DraftTree
from tests.fakes import Hashing, guesser, key_of
from tests.page.node import run_job

PROTOCOL = (Path(__file__).parents[2] / "protos/README.md").read_text()


def vectors(columns):
    rows = re.findall(rf"^\|((?: [-\d.]+ \|){{{columns}}})$", PROTOCOL, re.MULTILINE)
    assert rows
    return [row.replace("|", " ").split() for row in rows]


def test_keys_and_noise_are_those_of_the_protocol():
    keys = [[int(value) for value in row] for row in vectors(3)]
    assert run_job("keys", keys) == [key for *_, key in keys]
    noise = vectors(5)
    computed = run_job("noise", [[seed, int(position), int(token)] for seed, position, token, *_ in noise])
    assert computed == pytest.approx([float(row[4]) for row in noise], abs=1e-11)


def write_trace(seed):
    """Drives the Python tree at random. Returns the calls in the form that tree.js takes, and their results."""
    rng = random.Random(seed)
    history = History(Sampling(rng.getrandbits(53), rng.choice([0, 0.7, 1.5])), 3, [1, 2, 3, 4][: rng.choice([3, 4])])
    text = {"tokens": list(history.tokens), "prompt_length": 3, "end_position": 60} | vars(history.sampling)
    tree = DraftTree(history, 60, DeviceStats(), lookup=None)
    calls, results = [], []

    def record(result, *call):
        calls.append(call)
        results.append(result)

    while len(history.tokens) < 58:
        plan = Plan(rng.choice([0, 2, 8, 8]), rng.choice([0.002, 0.02, 0.08]))
        lateness = rng.randint(1, 3)
        for _ in range(rng.randrange(5)):
            paths = tree.frontier(plan, lateness, 3)
            record([list(path) for path in paths], "frontier", vars(plan), lateness, 3)
            for path in paths:
                logits = guesser().logits(key_of([*history.tokens, *path]))
                tree.grow(len(history.tokens), [path], [Candidates(np.arange(16, dtype=np.uint32), logits)])
                record(None, "grow", path, {"ids": list(range(16)), "logits": logits.tolist()})
            hints = [[*hint[:3], pytest.approx(hint.probability)] for hint in tree.take_hints(plan, lateness, 512)]
            record(hints, "takeHints", vars(plan), lateness)
        token = pick(Hashing().logits(key_of(history.tokens)), history)
        history.tokens.append(token)
        tree.advance([token])
        record(None, "advance", [token])
    return {"text": text, "calls": calls}, results


def test_it_expands_the_same_nodes_and_sends_the_same_hints_as_the_python_tree():
    traces, expected = zip(*map(write_trace, range(10)), strict=True)
    assert (
        sum(len(result) for call, result in zip(traces[0]["calls"], expected[0], strict=True) if call[0] == "takeHints")
        > 50
    )
    assert run_job("trees", traces) == list(expected)


def test_the_page_rests_while_the_servers_draft_model_supplies_the_text_and_wakes_when_it_stops():
    rests = run_job("redundancy", [1, 0, 0, 0, 0, 0, 0, 0, 0, 0] + [2, 0] * 10 + [0] * 20)
    assert not any(rests[:10])
    assert all(rests[13:35])
    assert not rests[-1]
