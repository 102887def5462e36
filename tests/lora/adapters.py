"""Random LoRA adapters for the tiny checkpoint of tests/hub, and that checkpoint with one merged in."""

import numpy as np

from edgespec.hub.convert import convert
from tests.hub.mock_hub import save, tiny_model

# The kernel's attention takes heads of this size.
MODEL = tiny_model(head_dim=64)
ALL_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def base_gguf(folder, quant="Q8_0"):
    convert(save(MODEL, folder), "owner/tiny", quant, folder / "base.gguf")
    return folder / "base.gguf"


def peft_adapter(seed=0, rank=8, modules=ALL_MODULES, model=MODEL, **config):
    """Returns the files that PEFT saves, as plain data for a test to edit."""
    rng = np.random.default_rng(seed)
    factors = {}
    for name, weight in model["model.safetensors"].items():
        module = name.removesuffix(".weight")
        if module.endswith(modules):
            for factor, shape in ("A", (rank, weight.shape[1])), ("B", (weight.shape[0], rank)):
                # Multiples of 1/256 are exact in bfloat16.
                values = np.round(rng.normal(0, 0.1, shape) * 256) / 256
                factors[f"base_model.model.{module}.lora_{factor}.weight"] = values.astype(np.float32)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": False} | config
    return {"adapter_config.json": config, "adapter_model.safetensors": factors}


def merged(adapter, scale_of=lambda module: 2, model=MODEL):
    weights = dict(model["model.safetensors"])
    factors = adapter["adapter_model.safetensors"]
    for name, a in factors.items():
        if ".lora_A" in name:
            module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            b = factors[name.replace("lora_A", "lora_B")]
            weights[f"{module}.weight"] = weights[f"{module}.weight"] + scale_of(module) * b @ a
    return model | {"model.safetensors": weights}
