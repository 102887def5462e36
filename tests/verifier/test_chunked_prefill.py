"""The size of a long prompt's chunks, while another reply is being read."""

from itertools import pairwise
from statistics import median

import pytest

from edgespec.core.cost import CostCurve
from tests.fakes import Hashing, World, request

ROWS = {1: 0.03, 128: 0.6}
PER_REPLY_S = 10e-6


@pytest.mark.parametrize("believed_per_row_s", [0, 2.5e-6, 10e-6])
def test_a_reader_keeps_reading_speed_and_no_more_even_if_the_curve_is_wrong_about_attention(believed_per_row_s):
    world = World(Hashing(cache_tokens=4096), curve=CostCurve(ROWS, PER_REPLY_S, believed_per_row_s))
    world.server._curve = CostCurve(ROWS, PER_REPLY_S, 2.5e-6)
    reader = world.phone().ask(request(max_tokens=300))
    world.clock.run(0.5)
    newcomer = world.phone().ask(request(1, prompt=[2] * 1900, max_tokens=1))
    world.clock.run()

    prefilled_at = newcomer.commits[0][0]
    late_commits_at = [at for at, _ in reader.commits if prefilled_at / 2 < at < prefilled_at]
    assert 0.17 < median(later - earlier for earlier, later in pairwise(late_commits_at)) < 0.2
