"""Parses a DRAFTER argument, and loads the draft model that it names."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from edgespec.core.errors import UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.core.messages import ModelInfo
from edgespec.draft_models.backend import Backend
from edgespec.draft_models.kinds import GGUF, kind_of
from edgespec.hub.known_pairs import is_repository

AUTO = "auto"
# A phone's memory limits the draft model's KV cache. Beyond this many tokens, a reply continues without the model.
MAX_CONTEXT = 8192
SMALLEST_BATCH = DraftBatch(prefix=(0,), paths=((),), width=1, vocabulary_size=1, prefill_rows=2)


class Choice(NamedTuple):
    """A parsed DRAFTER argument: the draft model's name, if any, and whether to use n-gram lookup."""

    model: str | None
    lookup: bool

    @property
    def gguf(self) -> str | None:
        """The model's name if it is a GGUF that `pull` can find, or else None."""
        if self.model and self.model != AUTO and kind_of(self.model) is GGUF:
            return self.model
        return None


def parse_drafter(text: str) -> Choice:
    if not text.strip():
        raise UsageError("the drafter is empty; give a model, MODEL+ngram, auto, ngram or none")
    if text in ("none", "ngram"):
        return Choice(None, lookup=text == "ngram")
    return Choice(text.removesuffix("+ngram"), lookup=text.endswith("+ngram") or text == AUTO)


def recommended(target: ModelInfo) -> str | None:
    """Returns the draft model that the server recommends.

    Only a repository is accepted, so that a server cannot point a device at a local file or at an address.
    """
    return target.drafter if is_repository(target.drafter) else None


def load_backend(name: str, context: int, threads: int, loras: Mapping[str, Path] = {}) -> Backend:
    """Loads the draft model `name` with the module for its kind, and warms it up. `loras` are its adapters, by name."""
    kind = kind_of(name)
    load = import_module(f"edgespec.draft_models.{kind.module}").load
    backend: Backend = load(kind.model_name(name), min(context, MAX_CONTEXT), threads, loras)
    # The first pass takes page faults. If it were timed, the draft model would look slow.
    backend.drafter.run(SMALLEST_BATCH)
    return backend
