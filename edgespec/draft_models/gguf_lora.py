"""Loads a LoRA adapter into a GGUF model, which may be a device's draft model or the daemon's target."""

import tempfile
from pathlib import Path

from edgespec.core.errors import EdgespecError
from edgespec.hub import lora
from edgespec.hub.checkpoint import UnusableModel
from edgespec.models.llamacpp.llama import Llama, Shape


def load_lora(name: str, path: Path, llama: Llama, shape: Shape) -> None:
    base = lora.BaseModel(shape.architecture, shape.layers, shape.head_size)
    with lora.refusing(path), tempfile.TemporaryDirectory() as folder:
        served = Path(folder) / "adapter.gguf"
        try:
            lora.write_for_serving(lora.read_adapter(path, base), shape.architecture, served)
            llama.add_lora(name, served)
        except (EdgespecError, OSError) as error:
            raise UnusableModel(str(error)) from None
