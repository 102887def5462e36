"""Finds the GGUF file of a vision model's projector, which llama.cpp calls its mmproj.

It lies beside the model in the cache (see pull.py). An empty file there says that the repository has one, so that
starting a model for text alone never needs to ask the hub.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edgespec.config.paths import user_path
from edgespec.config.store import build_once, is_built
from edgespec.core.errors import UsageError
from edgespec.hub import api
from edgespec.hub.gguf_length import is_cut_short
from edgespec.hub.links import short_name
from edgespec.hub.repository import (
    Repository,
    build_from_safetensors,
    download_all,
    list_files,
    parse_repository,
    revision_folder,
)

_ENTRY = "projector.mmproj"
_MARKER = "has-projector"
# Best first. The kernel runs only the first of these.
_TYPES = ("Q8_0", "-F16", "_F16", ".F16", "BF16")


def has_projector(model: str) -> bool:
    """Whether `model`, which has been pulled, is from a repository that has a projector."""
    repo = _repository_of(model)
    return bool(repo and (repo.folder / _MARKER).exists())


def pull_projector(name: str) -> Path:
    """`name` is a path or a repository. Only the first use of a repository's projector needs the network."""
    repo = _repository_of(name)
    if not repo:
        return user_path(name)
    entry = repo.folder / _ENTRY
    if is_built(entry, is_cut_short):
        return entry
    files = list_files(repo.name, ())
    if ready := _ready_projectors(files):
        return build_once(entry, lambda scratch: _download(ready[0], scratch))
    if not any(file.name.endswith(".safetensors") for file in files):
        raise UsageError(f"{repo.name} has no mmproj file; pick a repository that has one")

    from edgespec.hub import convert_projector  # It needs the `llama` extra.

    def build(folder: Path) -> Path:
        return convert_projector.convert(folder, repo.name, folder / _ENTRY)

    return build_from_safetensors(
        repo.name, files, entry, lambda folder: convert_projector.check(folder, repo.name), build
    )


def note_ready_projector(repo: Repository, files: Sequence[api.File]) -> None:
    """Records whether a repository of ready GGUF files has a projector among them."""
    if _ready_projectors(files):
        with suppress(OSError):
            (repo.folder / _MARKER).touch()


def convert_projector_too(repo: Repository, checkpoint: Path) -> None:
    """Converts the projector in a checkpoint, if it has one, while its weights are there for the language model."""
    from edgespec.hub import convert_projector

    if convert_projector.is_vision_model(checkpoint):
        build_once(
            repo.folder / _ENTRY, lambda scratch: convert_projector.convert(checkpoint, repo.name, scratch / _ENTRY)
        )
        (repo.folder / _MARKER).touch()


def _repository_of(name: str) -> Repository | None:
    return None if user_path(name).is_file() else parse_repository(short_name(name))


def _ready_projectors(files: Sequence[api.File]) -> list[api.File]:
    """Returns them best first."""
    ready = [file for file in files if "MMPROJ" in file.name.upper() and file.name.upper().endswith(".GGUF")]
    return sorted(ready, key=lambda file: [kind not in file.name.upper() for kind in _TYPES])


def _download(file: api.File, scratch: Path) -> Path:
    path = revision_folder(scratch, file.revision) / _ENTRY
    download_all({path: file})
    if is_cut_short(path):
        shutil.rmtree(scratch)
        raise UsageError(f"{file.name} of {file.repo} is not a whole GGUF file; give another as --mmproj")
    return path
