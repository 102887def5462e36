"""Parses a DRAFTER argument, and loads the draft model that it names."""

from importlib import import_module
from typing import NamedTuple

from edgespec.core.errors import UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.core.messages import ModelInfo
from edgespec.draft_models.backend import Backend
from edgespec.hub.known_pairs import is_repository

# Every kind of draft model, by the prefix of its name. A new kind is one module and one row here. Each value is a
# module of this package with `load(name, context, threads) -> Backend`. It is imported only when it is named, so its
# dependencies can be optional.
_MODULE_BY_PREFIX = {
    "": "llamacpp",  # A GGUF file or a repository, which is any name with none of the other prefixes.
    "onnx:": "onnx",
    "qnn:": "qnn",
    "http:": "llama_server",
    "https:": "llama_server",
}

AUTO = "auto"
# A phone's memory limits the draft model's KV cache. Beyond this many tokens, a reply continues without the model.
MAX_CONTEXT = 8192


class Choice(NamedTuple):
    """A parsed DRAFTER argument: the draft model's name, if any, and whether to use n-gram lookup."""

    model: str | None
    lookup: bool

    @property
    def gguf(self) -> str | None:
        """The model's name if it is a GGUF that `pull` can find, or else None."""
        if self.model and self.model != AUTO and _module_for(self.model) == "llamacpp":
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


def load_backend(name: str, context: int, threads: int) -> Backend:
    """Loads the draft model `name` with the module for its prefix, and warms it up."""
    module = _module_for(name)
    load = import_module(f"edgespec.draft_models.{module}").load
    # A prefix is stripped if it is the module's own name. Any other, such as a URL's scheme, is passed on.
    backend: Backend = load(name.removeprefix(f"{module}:"), min(context, MAX_CONTEXT), threads)
    # The first pass takes page faults. If it were timed, the draft model would look slow.
    backend.drafter.run(DraftBatch(prefix=(0,), paths=((),), width=1, vocabulary_size=1, prefill_rows=2))
    return backend


def _module_for(name: str) -> str:
    longest_prefix = max((prefix for prefix in _MODULE_BY_PREFIX if name.startswith(prefix)), key=len)
    return _MODULE_BY_PREFIX[longest_prefix]
