"""Reads a LoRA adapter from a PEFT folder.

An adapter adds `b @ a` to some of a model's matrices. Here `b` always includes the adapter's scale.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.hub import checkpoint
from edgespec.hub.checkpoint import Json, UnusableModel

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_REQUIRED_VALUES = {
    "peft_type": "LORA",
    "use_dora": False,
    "fan_in_fan_out": False,
    "alora_invocation_tokens": None,
    "layer_replication": None,
}
_BASE_CHANGING_METHODS = ("pissa", "olora", "corda", "loftq")
_PEFT_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])(?:\.default)?\.weight")


class Factors(NamedTuple):
    """`a` is rank by inputs, and `b` is outputs by rank. For a mixture of experts, each has one more leading axis."""

    a: NDArray[np.float32]
    b: NDArray[np.float32]


def read_peft(folder: Path) -> dict[str, Factors]:
    """Returns the factors by the name of their module in transformers, such as model.layers.0.mlp.up_proj."""
    config = checkpoint.read_json(folder / CONFIG_FILE)
    checkpoint.require_values(config, _REQUIRED_VALUES)
    if str(config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_METHODS):
        raise UnusableModel(f"it was made by {config['init_lora_weights']}, which changes the base model's weights")
    if not (folder / WEIGHTS_FILE).exists():
        raise UnusableModel(f"it has no {WEIGHTS_FILE}")
    matrices: dict[str, dict[str, NDArray[np.float32]]] = {}
    for weight in checkpoint.all_weights(folder / WEIGHTS_FILE):
        named = _PEFT_TENSOR.fullmatch(weight.name)
        if not named or len(weight.shape) != 2:
            raise UnusableModel(f"its tensor {weight.name} is no low-rank factor")
        matrices.setdefault(named["module"], {})[named["factor"]] = np.concatenate(list(weight.chunks()))
    if lone := [module for module, pair in matrices.items() if len(pair) < 2]:
        raise UnusableModel(f"{lone[0]} lacks one of its two factors")
    return {
        module: Factors(pair["A"], pair["B"] * _peft_scale(config, module, rank=len(pair["A"])))
        for module, pair in matrices.items()
    }


def _peft_scale(config: Json, module: str, rank: int) -> np.float32:
    alpha = config["lora_alpha"]
    for pattern, value in (config.get("alpha_pattern") or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = value
                break
        except re.error:
            raise UnusableModel(f"its alpha_pattern has {pattern!r}, which is no regular expression") from None
    return np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
