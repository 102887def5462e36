"""What a drafter needs from the small files beside a graph."""

from contextlib import AbstractContextManager
from pathlib import Path

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import HORIZON
from edgespec.draft_models.onnx.layout import MAX_CONTEXT
from edgespec.draft_models.onnx.tokenizer_json import read_vocabulary
from edgespec.hub.checkpoint import Unfit, count, read_json, refusing

_GENAI = "genai_config.json"
_MAX_HEAD_SIZE = 4096


class Settings:
    """`context` leaves room for a draft below the model's last position. `head_size` is 0 if no file gives it."""

    def __init__(self, graph: Path) -> None:
        self._graph = graph
        with self._refusing():
            # A repository keeps its graphs in a subfolder.
            found = [folder for folder in graph.absolute().parents[:2] if (folder / "tokenizer.json").exists()]
            if not found:
                raise Unfit("there is no tokenizer.json beside it, or in the folder above")
            self._folder = found[0]
            if genai := read_json(self._folder / _GENAI, required=False):
                trained = count(genai["model"], "context_length", file=_GENAI)
                self.head_size = count(genai["model"]["decoder"], "head_size", highest=_MAX_HEAD_SIZE, file=_GENAI)
            else:
                config = read_json(self._folder / "config.json", required=False)
                trained = count(config, "max_position_embeddings", config.get("n_positions") or MAX_CONTEXT)
                self.head_size = count(config, "head_dim", highest=_MAX_HEAD_SIZE) if config.get("head_dim") else 0
            self.context = min(MAX_CONTEXT, max(1, trained - HORIZON))

    def vocabulary(self, size: int) -> tuple[Vocabulary, list[int]]:
        with self._refusing():
            return read_vocabulary(self._folder, size)

    def _refusing(self) -> AbstractContextManager[None]:
        return refusing(f"use {self._graph}", "keep the model's own tokenizer.json and config.json with its graph")
