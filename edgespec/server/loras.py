"""Loads the LoRA adapters that the operator has named into the target."""

from collections.abc import Mapping
from pathlib import Path

from edgespec.draft_models.gguf_lora import load_lora
from edgespec.models.llamacpp.llama import Llama, Shape


def load_loras(paths: Mapping[str, Path], llama: Llama, shape: Shape) -> None:
    for name, path in paths.items():
        load_lora(name, path, llama, shape)
