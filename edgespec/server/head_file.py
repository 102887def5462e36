"""A trained head's file, which is JSON."""

import json
from pathlib import Path

import numpy as np

from edgespec.config.files import read_text, write_whole
from edgespec.core.errors import UsageError, check_format
from edgespec.verifier.lossy import Head

FORMAT = 1
_ARRAYS = ("target_weights", "drafter_weights", "quantiles")


def save_head(path: Path, head: Head) -> None:
    table = {"format": FORMAT, "labels": "model-labelled", "target": head.target.hex(), "questions": head.questions}
    write_whole(path, json.dumps(table | {name: getattr(head, name).tolist() for name in _ARRAYS}).encode())


def read_head(path: Path) -> Head:
    text = read_text(path)
    try:
        table = json.loads(text)
        check_format(path, table["format"], FORMAT)
        ours, theirs, quantiles = arrays = [np.array(table[name], np.float64) for name in _ARRAYS]
        if not all(each.ndim == 1 and len(each) and abs(each).max() < 1e30 for each in arrays):
            raise ValueError
        return Head(ours, theirs, quantiles, bytes.fromhex(table["target"]), tuple(map(str, table["questions"])))
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise UsageError(f"{path} is damaged, or not a head; make one with `edgespec wisv train`") from None


def check_fit(head: Head, target: bytes, state_size: int) -> None:
    if head.target != target or len(head.target_weights) != 2 + state_size:
        raise UsageError("the head was trained on another target; give `edgespec wisv train` this one as --target")
