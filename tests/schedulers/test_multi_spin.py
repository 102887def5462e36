from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import spearmanr

from edgespec.schedulers.bandwidth import BandwidthProblem
from edgespec.schedulers.multi_spin import LengthProblem, MultiSpin, UniformMultiSpin
from tests.schedulers.cells import CURVES, brute_force, goodput, random_cell


def planned(policy, cell):
    plans = policy.plan(None, cell)[1].values()
    lengths, shares = [plan.draft_length for plan in plans], [plan.uplink_share for plan in plans]
    assert sum(shares) == pytest.approx(1)
    return lengths, shares


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("count", "max_length"), [(2, 12), (3, 5), (4, 3)])
def test_small_cells_are_within_a_thousandth_of_brute_force(seed, count, max_length):
    cell = random_cell(seed, count)
    for policy, uniform in ((MultiSpin(max_length), False), (UniformMultiSpin(max_length), True)):
        best = brute_force(cell, max_length, uniform=uniform)
        assert goodput(cell, *planned(policy, cell)) == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("kind", [MultiSpin, UniformMultiSpin])
@pytest.mark.parametrize(("seed", "count"), [(0, 20), (2, 20), (4, 60), (6, 200)])
def test_large_cells_are_within_a_thousandth_of_cvxpy(kind, seed, count):
    cell = random_cell(seed, count)
    lengths, shares = planned(kind(), cell)
    _, convex = BandwidthProblem(cell).solve_with_cvxpy(np.array(lengths))
    assert any(lengths)
    assert goodput(cell, lengths, shares) == pytest.approx(goodput(cell, lengths, convex), rel=1e-3)
    selected = planned(kind(solver="cvxpy"), cell)
    assert goodput(cell, *selected) == pytest.approx(goodput(cell, lengths, shares), rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_band_time_and_private_links_in_one_cell_agree_with_cvxpy(seed):
    cell = random_cell(seed, 9)
    kinds = [{}, {"snr": 0.0}, {"shared": False}]
    cell = replace(cell, devices={id_: replace(each, **kinds[id_ % 3]) for id_, each in cell.devices.items()})
    lengths = np.random.default_rng(seed).integers(0, 6, 9)
    assert BandwidthProblem(cell).solve(lengths)[0] == pytest.approx(
        BandwidthProblem(cell).solve_with_cvxpy(lengths)[0], rel=1e-4
    )


def test_a_length_each_is_never_worse_than_one_for_all():
    for seed in range(20):
        cell = random_cell(seed, 40)
        assert goodput(cell, *planned(MultiSpin(), cell)) >= 0.999 * LengthProblem(cell, 16).uniform()[1]


def test_with_one_length_weaker_channels_and_slower_devices_get_more_bandwidth():
    cell = random_cell(0, 20, CURVES[2], pass_s=0.01)
    assert spearmanr(planned(UniformMultiSpin(), cell)[1], cell.column("snr")).statistic == pytest.approx(-1)
    cell = random_cell(0, 20, CURVES[2], snr=3.0, uplink_bps=2e7)
    assert spearmanr(planned(UniformMultiSpin(), cell)[1], cell.column("pass_s")).statistic == pytest.approx(1)


def test_with_a_length_each_higher_acceptance_gets_more_bandwidth():
    cell = random_cell(0, 20, CURVES[2], pass_s=0.01, snr=3.0, uplink_bps=2e7)
    assert spearmanr(planned(MultiSpin(), cell)[1], cell.column("acceptance")).statistic > 0.9
