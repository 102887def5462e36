"""Turns a model's name into a local file: downloads from Hugging Face, conversion to GGUF, and known pairs."""

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
