"""The files of an ONNX export, and the sizes that are fixed when it is made. They are a stored format."""

from edgespec.core.messages import HORIZON

# All three graphs share one file of weights.
WEIGHTS_FILE = "weights.data"
# Copied from the model's folder, where it has them.
CONFIG_FILES = ("config.json", "genai_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
# The graph for the CPU, with dynamic shapes.
TREE_GRAPH = "tree.onnx"
# The graphs for QNN, with static shapes. The prefill graph computes no logits.
DECODE_GRAPH = "step.onnx"
PREFILL_GRAPH = "prompt.onnx"

STATIC_ROWS = {DECODE_GRAPH: 8, PREFILL_GRAPH: 64}
STATIC_CACHE_TOKENS = 2048
# The part of a static KV cache that is kept for drafted tokens.
STATIC_DRAFT_TOKENS = 2 * HORIZON
# The RoPE tables cover no longer a context than this.
MAX_CONTEXT = 8192

# Each graph may have a twin that takes a LoRA adapter as inputs of this rank. It is made when it is first needed.
LORA_RANK = 32
LORA_INPUT_PREFIX = "lora."


def lora_graph_name(graph_name: str) -> str:
    return f"lora{LORA_RANK}-{graph_name}"


def lora_input_names(module: str) -> tuple[str, str]:
    """Returns the inputs for a module's two factors, which are [its inputs, rank] and [rank, its outputs]."""
    return f"{LORA_INPUT_PREFIX}{module}.a", f"{LORA_INPUT_PREFIX}{module}.b"
