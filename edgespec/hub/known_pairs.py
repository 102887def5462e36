"""Recommends a draft model for a target model. The two must share a vocabulary."""

from typing import NamedTuple

from edgespec.hub import DEFAULT_DRAFTER
from edgespec.hub.repository import parse_repository


class _DraftModel(NamedTuple):
    name: str
    parameters: float


_SMOLLM2 = _DraftModel(DEFAULT_DRAFTER, 135e6)
_LLAMA3 = _DraftModel("bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_0", 1.24e9)
_QWEN2 = _DraftModel("Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0", 0.49e9)
_QWEN3 = _DraftModel("Qwen/Qwen3-0.6B-GGUF:Q8_0", 0.6e9)
_GEMMA3 = _DraftModel("ggml-org/gemma-3-270m-it-GGUF:Q8_0", 0.27e9)

# The key is the target's GGUF architecture and its vocabulary size, which together identify its family.
_DRAFT_MODELS = {
    ("llama", 49152): _SMOLLM2,
    ("llama", 128256): _LLAMA3,
    ("qwen2", 151936): _QWEN2,
    ("qwen2", 152064): _QWEN2,
    ("qwen3", 151936): _QWEN3,
    ("qwen3moe", 151936): _QWEN3,
    ("gemma3", 262144): _GEMMA3,
    ("gemma3", 262208): _GEMMA3,
}
# A draft model must be at least this many times smaller than its target, or it cannot stay ahead of it.
_MIN_SIZE_RATIO = 4


def recommend(architecture: str, vocabulary_size: int, parameters: int) -> str:
    """Returns the name of a draft model for the target that the arguments describe, or "" if none is known."""
    draft_model = _DRAFT_MODELS.get((architecture, vocabulary_size))
    if draft_model and parameters >= _MIN_SIZE_RATIO * draft_model.parameters:
        return draft_model.name
    return ""


def is_repository(name: str) -> bool:
    """Whether a draft model's name has the form `[onnx:]owner/repo[:TAG]`, as opposed to a path or a URL."""
    return parse_repository(name.removeprefix("onnx:")) is not None
