"""Saves and loads a trained WISV head as JSON. The lossy `wisv` rules use the head to judge a mismatched token."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.config.files import read_text, write_whole
from edgespec.core.errors import UsageError, check_format
from edgespec.verifier.lossy import Head

FORMAT = 1
_MAX_MAGNITUDE = 1e30
# The head has this many weights for the target besides those for its hidden state.
_SCALAR_FEATURES = 2


def save_head(path: Path, head: Head) -> None:
    table = {
        "format": FORMAT,
        "labels": "model-labelled",
        "target": head.target.hex(),
        "questions": head.questions,
        "target_weights": head.target_weights.tolist(),
        "drafter_weights": head.drafter_weights.tolist(),
        "quantiles": head.quantiles.tolist(),
    }
    write_whole(path, json.dumps(table).encode())


def read_head(path: Path) -> Head:
    text = read_text(path)
    try:
        table = json.loads(text)
        check_format(path, table["format"], FORMAT)
        return Head(
            target_weights=_read_vector(table["target_weights"]),
            drafter_weights=_read_vector(table["drafter_weights"]),
            quantiles=_read_vector(table["quantiles"]),
            target=bytes.fromhex(table["target"]),
            questions=tuple(map(str, table["questions"])),
        )
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise UsageError(f"{path} is damaged, or not a head; make one with `edgespec wisv train`") from None


def check_fit(head: Head, target: bytes, state_size: int) -> None:
    """Raises a UsageError unless the head was trained on the model whose fingerprint is `target`."""
    if head.target != target or len(head.target_weights) != _SCALAR_FEATURES + state_size:
        raise UsageError("the head was trained on another target; give `edgespec wisv train` this one as --target")


def _read_vector(values: list[float]) -> NDArray[np.float64]:
    vector = np.array(values, np.float64)
    # A NaN fails the comparison too.
    if not (vector.ndim == 1 and len(vector) and abs(vector).max() < _MAX_MAGNITUDE):
        raise ValueError("not a list of finite numbers")
    return vector
