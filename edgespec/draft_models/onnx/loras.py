"""Turns a draft model's LoRA adapters into the values of its graph's inputs (see lora_graph.py).

The graph is frozen, and its inputs have one rank. An adapter of a lower rank is padded with zeros, a module that it
leaves alone gets only zeros, and so does every module when there is no adapter.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.draft_models.onnx.layout import LORA_INPUT_PREFIX, LORA_RANK, lora_input_names
from edgespec.draft_models.onnx.runtime import Session
from edgespec.hub.checkpoint import UnusableModel, refusing
from edgespec.hub.peft import read_peft

# The values of a graph's inputs, by name.
Feeds = dict[str, NDArray[Any]]

_ADVICE = f"give the PEFT folder of a plain LoRA of this draft model's layers, with a rank of at most {LORA_RANK}"


def read_lora_feeds(paths: Mapping[str, Path], session: Session, dtype: type) -> dict[str, Feeds]:
    """Returns each adapter's feeds by its name, and under "" those for no adapter. A plain graph has empty feeds."""
    inputs = [tensor for tensor in session.get_inputs() if tensor.name.startswith(LORA_INPUT_PREFIX)]
    zeros: Feeds = {tensor.name: np.zeros(tensor.shape, dtype) for tensor in inputs}
    feeds = {"": zeros}
    for name, path in paths.items():
        with refusing(f"draft with the adapter {path}", _ADVICE):
            feeds[name] = zeros | _read_factors(path, zeros)
    return feeds


def _read_factors(folder: Path, zeros: Feeds) -> Feeds:
    try:
        adapter = read_peft(folder)
    except OSError as error:
        raise UnusableModel(str(error)) from None
    if not adapter:
        raise UnusableModel("it has no tensors")
    feeds = {}
    for module, (a, b) in adapter.items():
        a_name, b_name = lora_input_names(module)
        if a_name not in zeros:
            raise UnusableModel(f"it changes {module}, for which the draft model's graph has no input")
        _check_shapes(module, a, b, inputs=zeros[a_name].shape[0], outputs=zeros[b_name].shape[1])
        dtype = zeros[a_name].dtype
        # The comparison is false for a NaN too. The reader has checked `a`, but `b` has been scaled since.
        if not np.abs(b).max() <= np.finfo(dtype).max:
            raise UnusableModel(f"its lora_alpha takes {module} beyond the range of {dtype}")
        padding = (0, LORA_RANK - len(a))
        feeds[a_name] = np.ascontiguousarray(np.pad(a.T, [(0, 0), padding]), dtype)
        feeds[b_name] = np.ascontiguousarray(np.pad(b.T, [padding, (0, 0)]), dtype)
    return feeds


def _check_shapes(module: str, a: NDArray[Any], b: NDArray[Any], inputs: int, outputs: int) -> None:
    if (len(b), a.shape[1]) != (outputs, inputs):
        raise UnusableModel(
            f"it is for another base model, whose {module} is {len(b)} by {a.shape[1]} and not {outputs} by {inputs}"
        )
    if len(a) != b.shape[1]:
        raise UnusableModel(f"the two factors of {module} differ in rank")
    if len(a) > LORA_RANK:
        raise UnusableModel(f"{module} has the rank {len(a)}")
