"""Describes a GPT-2 checkpoint to the GGUF converter (convert.py)."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import needs_extra
from edgespec.hub import checkpoint
from edgespec.hub.checkpoint import Json, UnusableModel, Weight, positive_float, positive_int

with needs_extra("llama"):
    import gguf

ARCHITECTURE = "GPT2LMHeadModel"

# Each part of a tensor's name in Hugging Face, and what it is called in a GGUF.
_GGUF_NAMES = {
    "h.": "blk.",
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_REQUIRED_VALUES = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
# Some checkpoints have this before the name of every tensor.
_OPTIONAL_PREFIX = "transformer."
_CAUSAL_MASK = re.compile(r".*\.attn\.(masked_)?bias")


class Gpt2:
    """Implements `convert.Architecture`."""

    name = "gpt2"
    gguf_names = _GGUF_NAMES

    def __init__(self, config: Json) -> None:
        checkpoint.require_values(config, _REQUIRED_VALUES)
        self.vocabulary_size = positive_int(config, "vocab_size")
        self._layers = positive_int(config, "n_layer", highest=checkpoint.MAX_LAYERS)
        self._context = positive_int(config, "n_positions")
        self._hidden_size = positive_int(config, "n_embd")
        self._intermediate_size = positive_int(config, "n_inner", default=4 * self._hidden_size)
        self._heads = positive_int(config, "n_head")
        self._norm_epsilon = positive_float(config, "layer_norm_epsilon", default=1e-5)
        if self._hidden_size % self._heads:
            raise UnusableModel(f"its n_embd, {self._hidden_size}, does not divide among {self._heads} heads")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self._hidden_size
        layer_shapes = {
            "ln_1": (hidden,),
            "attn.c_attn": (3 * hidden, hidden),
            "attn.c_proj": (hidden, hidden),
            "ln_2": (hidden,),
            "mlp.c_fc": (self._intermediate_size, hidden),
            "mlp.c_proj": (hidden, self._intermediate_size),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocabulary_size, hidden),
            "wpe.weight": (self._context, hidden),
        }
        for layer in range(self._layers):
            for name, shape in layer_shapes.items():
                shapes[f"h.{layer}.{name}.weight"] = shape
                shapes[f"h.{layer}.{name}.bias"] = shape[:1]
        return shapes | {"ln_f.weight": (hidden,), "ln_f.bias": (hidden,)}

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self._layers)
        writer.add_context_length(self._context)
        writer.add_embedding_length(self._hidden_size)
        writer.add_feed_forward_length(self._intermediate_size)
        writer.add_head_count(self._heads)
        writer.add_layer_norm_eps(self._norm_epsilon)

    def find_weights(self, folder: Path) -> dict[str, Weight]:
        has_prefix = any(name.startswith(_OPTIONAL_PREFIX) for name in checkpoint.tensor_names(folder))
        prefix = _OPTIONAL_PREFIX if has_prefix else ""
        stored_shapes = {
            prefix + name: shape[::-1] if _is_transposed(name) else shape for name, shape in self.shapes().items()
        }
        weights = checkpoint.locate_weights(
            folder, stored_shapes, ARCHITECTURE, lambda name: not _CAUSAL_MASK.fullmatch(name)
        )
        return {name.removeprefix(prefix): weight for name, weight in weights.items()}

    def rows(self, weight: Weight) -> Iterator[NDArray[np.float32]]:
        if _is_transposed(weight.name):
            yield np.ascontiguousarray(np.concatenate(list(weight.chunks())).T)
        else:
            yield from weight.chunks()


def _is_transposed(name: str) -> bool:
    """The checkpoint stores a layer's matrices with a row for each input, and a GGUF with a row for each output."""
    return name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))
