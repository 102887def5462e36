import numpy as np
import pytest

from edgespec.images.pruning import choose_visual_tokens

AXES = np.eye(16)


def test_copies_of_a_kept_token_give_way_to_anything_new():
    things = AXES[[0] * 20 + [1] * 20 + [2] * 20 + [3, 4]]
    kept = choose_visual_tokens(things, AXES[[0]], 4)
    assert len({tuple(things[index]) for index in kept}) == 4


def test_of_equal_tokens_the_one_that_the_question_is_about_is_kept():
    for asked in range(8):
        assert choose_visual_tokens(AXES[:8], AXES[[asked, 15]], 1).tolist() == [asked]


def test_of_equally_relevant_tokens_the_one_that_stands_out_is_kept():
    visual = AXES[:8].copy()
    visual[5] *= 4
    assert choose_visual_tokens(visual, AXES[[15]], 1).tolist() == [5]


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_give_that_many_distinct_indices_in_order(seed):
    rng = np.random.default_rng(seed)
    rows, rank = rng.integers(1, 40), rng.integers(0, 6)
    visual = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, 16))
    count = rng.integers(1, rows + 1)
    kept = choose_visual_tokens(visual, rng.normal(size=(3, 16)), count).tolist()
    assert kept == sorted(set(kept))
    assert len(kept) == count
