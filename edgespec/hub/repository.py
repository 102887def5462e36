"""Parses a repository's name, and downloads its files into a scratch folder of the cache.

These steps are the same whether the cache entry is a GGUF (pull.py) or an ONNX graph (draft_models/onnx/).
"""

import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub import api

_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_NAME_AND_TAG = re.compile(rf"({_WORD}/{_WORD})(?::({_WORD}))?")
_MODEL_FILE_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors", ".onnx")
# Only these fixed names and this pattern become local paths, so that a hub cannot choose where a file is written.
_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
)
# Qwen3.5 has the longer stem, as in model.safetensors-00001-of-00004.safetensors.
_SHARD = re.compile(r"(model|model\.safetensors)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
# Config files need a limit, because they are downloaded before the disk space is checked, and are read into memory.
_MAX_CONFIG_BYTES = 100_000_000
# Disk space to allow for a GGUF's vocabulary, and for whatever else writes to the disk meanwhile.
_SPARE_BYTES = 50_000_000


@dataclass(frozen=True)
class Repository:
    """A Hugging Face repository, as a user named it."""

    # owner/repo
    name: str
    # What the user wrote after the colon, in upper case, or "".
    tag: str
    # The repository's folder in the cache, which may not exist yet.
    folder: Path


def parse_repository(model: str) -> Repository | None:
    """Parses `owner/repo[:TAG]`. Returns None for anything else, such as `folder/model.gguf`."""
    match = _NAME_AND_TAG.fullmatch(model)
    if not match:
        return None
    name, tag = match.groups(default="")
    if not tag and name.lower().endswith(_MODEL_FILE_SUFFIXES):
        return None
    return Repository(name, tag.upper(), cache_dir() / "models" / name)


def list_files(repo: str, cached_tags: Collection[str]) -> list[api.File]:
    """Lists a repository's files. If the hub cannot be reached, the error suggests the `cached_tags`."""
    try:
        return api.list_files(repo)
    except UsageError:
        raise
    except EdgespecError as error:
        if not cached_tags:
            raise EdgespecError(f"{error} (the cache has nothing of it)") from error
        tags = sorted(cached_tags)
        raise EdgespecError(
            f"{error}; the cache has it only at {', '.join(tags)}, so you can also write {repo}:{tags[0]}"
        ) from error


def build_from_safetensors(
    repo: str, files: list[api.File], entry: Path, check: Callable[[Path], int], build: Callable[[Path], Path]
) -> Path:
    """Returns the cache's `entry`, after building it from the safetensors among `files` if it does not exist.

    The config files are downloaded first, so that an unsupported model is refused before its weights are fetched.

    - `check(folder)` is called once the config files are there. It raises a UsageError to refuse the model, or
      returns the number of bytes that `build` will write.
    - `build(folder)` is called once the weights are there too. It returns the file or subfolder that it made in
      `folder`, and the rest is deleted. If it raises a UsageError, the weights are of no use and are deleted too.
      After any other failure they are kept for the next try.
    """
    weight_files = _weight_files(repo, files)
    config_files = [file for file in files if file.name in _CONFIG_FILES]
    for file in config_files:
        if file.size_bytes > _MAX_CONFIG_BYTES:
            raise UsageError(
                f"{file.name} of {repo} is over the limit of {_MAX_CONFIG_BYTES // 10**6} MB; pick another repository"
            )

    def download_and_build(scratch: Path) -> Path:
        folder = revision_folder(scratch, weight_files[0].revision)
        _delete_all_but(folder, {file.name for file in config_files + weight_files})
        for file in config_files:
            api.download(file, folder / file.name)
        result_bytes = check(folder)
        download_all({folder / file.name: file for file in weight_files}, result_bytes)
        try:
            return build(folder)
        except UsageError:
            shutil.rmtree(scratch, ignore_errors=True)
            raise

    return build_once(entry, download_and_build)


def revision_folder(scratch: Path, revision: str) -> Path:
    """Returns the subfolder of `scratch` for one revision, and deletes those of others, which cannot be resumed."""
    _delete_all_but(scratch, {revision})
    folder = scratch / revision
    folder.mkdir(exist_ok=True)
    return folder


def download_all(files: dict[Path, api.File], result_bytes: int = 0) -> None:
    """Downloads each file to its path, after checking that the disk has room for them all and `result_bytes` more."""
    first_path, first_file = next(iter(files.items()))
    missing_bytes = sum(file.size_bytes - api.downloaded_bytes(path) for path, file in files.items())
    needed_bytes = missing_bytes + result_bytes + _SPARE_BYTES
    free_bytes = shutil.disk_usage(first_path.parent).free
    if free_bytes < needed_bytes:
        raise EdgespecError(
            f"{first_file.repo} needs {needed_bytes / 1e9:.2f} GB in {cache_dir()}, "
            f"which has {free_bytes / 1e9:.2f} GB free; free some space or point EDGESPEC_CACHE at another folder"
        )
    for path, file in files.items():
        api.download(file, path)


def _weight_files(repo: str, files: list[api.File]) -> list[api.File]:
    """Returns model.safetensors, or else its complete set of shards."""
    if whole := [file for file in files if file.name == "model.safetensors"]:
        return whole
    shards = {}
    for file in files:
        if match := _SHARD.fullmatch(file.name):
            stem = match[1]
            shards[int(match[2]), int(match[3])] = file
    if not shards:
        raise UsageError(f"{repo} has no model.safetensors, whole or in shards; pick a repository that has a model")
    total, *other_totals = {total for _, total in shards}
    if other_totals:
        raise UsageError(f"{repo} mixes shards of {total} and of {other_totals[0]} files; pick another repository")
    for number in range(1, total + 1):
        if (number, total) not in shards:
            raise UsageError(f"{repo} lacks {stem}-{number:05}-of-{total:05}.safetensors; pick another repository")
    return list(shards.values())


def _delete_all_but(folder: Path, names: Collection[str]) -> None:
    for path in folder.iterdir():
        if path.name in names:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
