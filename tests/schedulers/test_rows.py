import random
from itertools import combinations

import pytest

from edgespec.core.cost import CostCurve
from edgespec.core.hints import HintTable
from edgespec.core.messages import Hint
from edgespec.core.noise import child_key
from edgespec.schedulers.rows import Root, StepLoad, choose_rows
from edgespec.verifier.device_hints import MAX_HELD, DeviceHints

SAWTOOTH = CostCurve({1: 55, 2: 103, 3: 148, 4: 100, 6: 197, 8: 196, 12: 280})
SMOOTH = CostCurve({1: 34, 2: 37, 4: 47, 8: 67, 12: 100})


@pytest.mark.parametrize("curve", [SAWTOOTH, SMOOTH])
@pytest.mark.parametrize("seed", range(15))
def test_the_chosen_rows_are_the_best_by_brute_force(curve, seed):
    rng, table, worth, keys = random.Random(seed), DeviceHints(0), {(): 1.0}, {(): 0}
    for token in range(9):
        parent = rng.choice(list(worth))
        left = 0.95 - sum(worth[path] / worth[parent] for path in worth if path and path[:-1] == parent)
        chance = left * rng.uniform(0.6, 1)
        table.add([Hint(len(parent), keys[parent], token, chance)])
        worth[(*parent, token)], keys[(*parent, token)] = worth[parent] * chance, child_key(keys[parent], token)

    def rate(paths):
        return (1 + sum(worth[path] for path in paths)) / curve.seconds(1 + len(paths))

    subsets = (each for size in range(10) for each in combinations(list(worth)[1:], size))
    best = max(rate(each) for each in subsets if all(len(path) == 1 or path[:-1] in each for path in each))
    branches = choose_rows({0: Root(HintTable([table]), 0, 0, 99)}, curve, StepLoad(1), 1, 11, 11).branches(0)
    paths = [()]
    for token, parent in branches:
        paths.append((*paths[parent], token))
    assert rate(paths[1:]) == pytest.approx(best)


def test_a_source_earns_its_rows_by_its_own_record():
    table = DeviceHints(0)
    for position in range(31):
        table.add([Hint(position, 0, 1, 0.45, source=0)])
        table.add([Hint(position, 0, 2, 0.45, source=1)])
        if position < 30:
            table.commit(0, 1)
    chances = table.children((), 0)
    assert chances[1] == pytest.approx(0.45)
    assert chances[2] < 0.05


def test_a_table_is_bounded_and_expires_by_position():
    table = DeviceHints(10)
    for position in (9, 74, 10**9):
        table.add([Hint(position, 0, 1, 0.5)])
    assert len(table) == 0
    for token in range(5000):
        table.add([Hint(10, 0, token, 0.5)])
    assert len(table) == MAX_HELD
    table.commit(0, 1)
    assert len(table) == 0
