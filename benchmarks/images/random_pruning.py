"""The baseline for CoVSpec's choice of visual tokens: as many, chosen at random."""

from contextlib import AbstractContextManager
from unittest.mock import patch

import numpy as np

from edgespec.device import drafter_process
from edgespec.draft_models import sight


def _choose_at_random(visual: np.ndarray, query: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(len(visual), count, replace=False))


def in_this_process() -> AbstractContextManager[object]:
    return patch.object(sight, "choose_visual_tokens", _choose_at_random)


def in_new_drafters() -> AbstractContextManager[object]:
    """A draft model's process that starts inside this block runs the `main` below."""
    return patch.object(drafter_process, "__name__", __name__)


def main() -> None:
    with in_this_process():
        drafter_process.main()
