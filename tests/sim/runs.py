"""What the simulator's tests share: a short run's settings, the public data, and a way to read a table."""

from pathlib import Path

import numpy as np
import pytest

REPOSITORY = Path(__file__).parents[2]
DATA = REPOSITORY.parent / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the public data is not beside the checkout")

SCENARIOS = ["multi-spin", "gelato", "mixed-cell", "commute", "crowd", "office-gpu"]
SHORT = {"duration": "8s", "warmup": "3s"}


def column(rows, name):
    return np.array([row[name] for row in rows])
