"""What a DRAFTER argument names, and the loading of its model."""

from importlib import import_module
from typing import NamedTuple

from edgespec.core.errors import UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.core.messages import ModelInfo
from edgespec.draft_models.backend import Backend
from edgespec.hub.known_pairs import is_repository

AUTO = "auto"
# A phone's memory bounds the drafter's cache. Past it, a reply goes on without the model.
MAX_CONTEXT = 8192


class Choice(NamedTuple):
    model: str | None
    lookup: bool

    @property
    def gguf(self) -> str | None:
        """The model, if it is one that `pull` finds as a GGUF."""
        return self.model if self.model and self.model != AUTO and _kind(self.model) == "llamacpp" else None


def parse_drafter(text: str) -> Choice:
    if not text.strip():
        raise UsageError("the drafter is empty; give a model, MODEL+ngram, auto, ngram or none")
    if text in ("none", "ngram"):
        return Choice(None, lookup=text == "ngram")
    return Choice(text.removesuffix("+ngram"), lookup=text.endswith("+ngram") or text == AUTO)


def recommended(target: ModelInfo) -> str | None:
    """The drafter that the server names. A server may only name a repository, never a file or an address."""
    return target.drafter if is_repository(target.drafter) else None


def load_backend(name: str, context: int, threads: int) -> Backend:
    """Each kind's module has a `load(name, context, threads)`, and is imported only if it is named."""
    kind = _kind(name)
    load = import_module(f"edgespec.draft_models.{kind}").load
    backend: Backend = load(name.removeprefix(f"{kind}:"), min(context, MAX_CONTEXT), threads)
    # The first pass faults memory in, and would make the drafter look slow.
    backend.drafter.run(DraftBatch((0,), ((),), 1, 1, 2))
    return backend


def _kind(name: str) -> str:
    kinds = {"onnx:": "onnx", "qnn:": "qnn", "http:": "llama_server", "https:": "llama_server"}
    return kinds.get(name[: name.find(":") + 1], "llamacpp")
