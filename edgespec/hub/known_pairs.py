"""Which drafter suits which target."""

from edgespec.hub import DEFAULT_DRAFTER
from edgespec.hub.repository import parse_repository

# By architecture and vocabulary size: a drafter, and its parameters.
_DRAFTERS = {
    ("llama", 49152): (DEFAULT_DRAFTER, 135e6),
    ("llama", 128256): ("bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_0", 1.24e9),
    **dict.fromkeys([("qwen2", 151936), ("qwen2", 152064)], ("Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0", 0.49e9)),
    **dict.fromkeys([("qwen3", 151936), ("qwen3moe", 151936)], ("Qwen/Qwen3-0.6B-GGUF:Q8_0", 0.6e9)),
    **dict.fromkeys([("gemma3", 262144), ("gemma3", 262208)], ("ggml-org/gemma-3-270m-it-GGUF:Q8_0", 0.27e9)),
}
# A drafter that is not so many times smaller than its target cannot stay ahead of it.
_MIN_RATIO = 4


def recommend(architecture: str, vocabulary_size: int, parameters: int) -> str:
    """Empty if none is known."""
    name, size = _DRAFTERS.get((architecture, vocabulary_size), ("", 0))
    return name if parameters >= _MIN_RATIO * size else ""


def is_repository(name: str) -> bool:
    return parse_repository(name.removeprefix("onnx:")) is not None
