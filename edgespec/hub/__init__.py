"""Turns a model's name into a local file, by downloading it from Hugging Face and converting it if need be.

pull.py is the way in. It uses gguf_names.py to choose among a repository's ready GGUFs, convert.py to make a GGUF from
safetensors, and api.py to list and download files.
"""

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For SmolVLM, this is up to four tiles. Its own default is up to sixteen.
DEFAULT_IMAGE_TOKENS = 256
# The share of an image's tokens that a draft model sees, if it can see.
DEFAULT_IMAGE_SHARE = 0.25
