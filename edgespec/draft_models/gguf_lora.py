"""Loads LoRA adapters into a GGUF model, which may be a device's draft model or the daemon's target."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from edgespec.core.errors import EdgespecError
from edgespec.hub import lora
from edgespec.hub.checkpoint import UnusableModel
from edgespec.models.llamacpp.llama import Llama, Shape


def load_loras(paths: Mapping[str, Path], llama: Llama, shape: Shape) -> None:
    base = lora.BaseModel(shape.architecture, shape.layers, shape.head_size)
    for name, path in paths.items():
        with lora.refusing(path), tempfile.TemporaryDirectory() as folder:
            served = Path(folder) / "adapter.gguf"
            try:
                lora.write_for_serving(lora.read_adapter(path, base), shape.architecture, served)
                llama.add_lora(name, served)
            except (EdgespecError, OSError) as error:
                raise UnusableModel(str(error)) from None
