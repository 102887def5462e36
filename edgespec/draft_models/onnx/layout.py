"""The files of an export, and its fixed sizes."""

from edgespec.core.messages import HORIZON

WEIGHTS = "weights.data"
SETTINGS = ("config.json", "genai_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
# The graph for the CPU, and the two for QNN.
TREE, STEP, PROMPT = "tree.onnx", "step.onnx", "prompt.onnx"
STATIC_ROWS = {STEP: 8, PROMPT: 64}
STATIC_CELLS = 2048
# The part of a fixed cache that is kept for drafts.
SPARE_CELLS = 2 * HORIZON
# The rotary tables are made for no more.
MAX_CONTEXT = 8192
