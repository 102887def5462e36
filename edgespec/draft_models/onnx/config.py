"""Reads a model's context length, head size and vocabulary from the JSON files beside its ONNX graph."""

from contextlib import AbstractContextManager
from pathlib import Path

from edgespec.core.messages import HORIZON
from edgespec.draft_models.onnx.layout import MAX_CONTEXT
from edgespec.draft_models.onnx.tokenizer_json import ModelTokens, read_model_tokens
from edgespec.hub.checkpoint import UnusableModel, positive_int, read_json, refusing

_GENAI_CONFIG = "genai_config.json"
_MAX_HEAD_SIZE = 4096


class OnnxConfig:
    """The configuration of the model in `graph`.

    `context` is the longest prefix that leaves room for a draft within the model's trained length. `head_size` is 0 if
    no file gives it.
    """

    def __init__(self, graph: Path) -> None:
        self._graph = graph
        with self._refusing():
            self._folder = _find_config_folder(graph)
            trained_context, self.head_size = _read_sizes(self._folder)
        self.context = min(MAX_CONTEXT, max(1, trained_context - HORIZON))

    def read_tokens(self, vocabulary_size: int) -> ModelTokens:
        with self._refusing():
            return read_model_tokens(self._folder, vocabulary_size)

    def _refusing(self) -> AbstractContextManager[None]:
        return refusing(f"use {self._graph}", "keep the model's own tokenizer.json and config.json with its graph")


def _find_config_folder(graph: Path) -> Path:
    # A repository often keeps its graphs in a subfolder.
    for folder in graph.absolute().parents[:2]:
        if (folder / "tokenizer.json").exists():
            return folder
    raise UnusableModel("there is no tokenizer.json beside it, or in the folder above")


def _read_sizes(folder: Path) -> tuple[int, int]:
    """Returns the trained context length and the head size, from onnxruntime-genai's file or else Hugging Face's."""
    if genai := read_json(folder / _GENAI_CONFIG, required=False):
        context = positive_int(genai["model"], "context_length", file=_GENAI_CONFIG)
        head_size = positive_int(genai["model"]["decoder"], "head_size", highest=_MAX_HEAD_SIZE, file=_GENAI_CONFIG)
        return context, head_size
    config = read_json(folder / "config.json", required=False)
    context = positive_int(config, "max_position_embeddings", config.get("n_positions") or MAX_CONTEXT)
    head_size = positive_int(config, "head_dim", highest=_MAX_HEAD_SIZE) if config.get("head_dim") else 0
    return context, head_size
