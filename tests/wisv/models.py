"""The real models and the head that the WISV tests share."""

import numpy as np

from edgespec.hub.pull import pull
from edgespec.server.head_file import save_head
from edgespec.server.startup import fingerprint
from edgespec.verifier.lossy import Head
from tests.conftest import SMALL

TARGET = SMALL
# A coarser quantisation of the target model. It agrees with the target often, but not always.
DRAFTER = SMALL.replace("Q8_0", "Q4_0")
STATE_SIZE = 576


def write_lenient_head(path):
    """Writes a head that accepts every mismatch: all its scores are 0, and its threshold is 1."""
    # The target's features are the logit gap, the entropy and the hidden state.
    target_weights = np.zeros(2 + STATE_SIZE)
    save_head(path, Head(target_weights, np.zeros(STATE_SIZE), np.ones(2), fingerprint(pull(TARGET, ""))))
    return path
