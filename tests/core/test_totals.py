"""A reply's figures, as `record_commit` adds them up."""

import pytest

from edgespec.core.engine import Totals, record_commit
from edgespec.core.messages import Commit


@pytest.mark.parametrize("first_commit_tokens", [1, 6])
def test_the_speed_counts_only_the_tokens_that_came_after_the_first_commit(first_commit_tokens):
    totals = Totals(seed=0)
    record_commit(totals, Commit(10, (1,) * first_commit_tokens, ""), 2.0)
    assert totals.tokens_per_s == 0
    record_commit(totals, Commit(10 + first_commit_tokens, (1, 1, 1), ""), 2.5)
    assert (totals.ttft_s, totals.tokens_per_s) == (2.0, 6.0)
