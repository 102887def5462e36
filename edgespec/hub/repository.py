"""A repository as a user names it, and the steps from its files on the hub to an entry in the cache."""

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
_FILE_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors", ".onnx")
# Only these fixed names and this pattern become paths, so that a hub cannot choose where a file lands.
_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_SHARD = re.compile(r"model-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
# Settings are fetched before the disk is checked, and are read into memory whole.
_MAX_SETTINGS_BYTES = 100_000_000
# Room for a GGUF's vocabulary, and for whatever else writes to the disk meanwhile.
_SPARE_BYTES = 50_000_000


@dataclass(frozen=True)
class Repository:
    """`name` is owner/repo. `tag` is in upper case, or empty. `folder` is in the cache, and may not exist yet."""

    name: str
    tag: str
    folder: Path


def parse_repository(model: str) -> Repository | None:
    """Reads `owner/repo[:TAG]`. None for anything else, such as `folder/model.gguf`."""
    named = _NAME_AND_TAG.fullmatch(model)
    if not named or (not named[2] and model.lower().endswith(_FILE_SUFFIXES)):
        return None
    return Repository(named[1], (named[2] or "").upper(), cache_dir() / "models" / named[1])


def list_files(repo: str, cached_tags: Collection[str]) -> list[api.File]:
    """The repository's files. If the hub is out of reach, the error offers `cached_tags` instead."""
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
    """Returns `entry`, first making it from the safetensors among `files` if it is absent.

    `check(folder)` reads the settings. It refuses the model, or returns the bytes that `build` will write.
    `build(folder)` has the weights too, and returns the file or subfolder that it made there. The rest is deleted.
    A UsageError from `build` discards the weights; any other failure keeps them for the next try.
    """
    weights = _weights(repo, files)
    settings = [file for file in files if file.name in _SETTINGS]
    for file in settings:
        if file.size_bytes > _MAX_SETTINGS_BYTES:
            raise UsageError(
                f"{file.name} of {repo} is over the limit of {_MAX_SETTINGS_BYTES // 10**6} MB; pick another repository"
            )

    def make(scratch: Path) -> Path:
        folder = revision_folder(scratch, weights[0].revision)
        _keep_only(folder, {file.name for file in settings + weights})
        for file in settings:
            api.download(file, folder / file.name)
        download_all({folder / file.name: file for file in weights}, check(folder))
        try:
            return build(folder)
        except UsageError:
            shutil.rmtree(scratch, ignore_errors=True)
            raise

    return build_once(entry, make)


def revision_folder(scratch: Path, revision: str) -> Path:
    """A folder for one revision's files. What was left of another revision cannot be resumed, and goes."""
    _keep_only(scratch, {revision})
    (scratch / revision).mkdir(exist_ok=True)
    return scratch / revision


def download_all(files: dict[Path, api.File], result_bytes: int = 0) -> None:
    """Fetches each file to its path, if the disk has room for them all and for `result_bytes` more."""
    first = next(iter(files))
    missing_bytes = sum(file.size_bytes - api.bytes_held(path) for path, file in files.items())
    needed, free = missing_bytes + result_bytes + _SPARE_BYTES, shutil.disk_usage(first.parent).free
    if free < needed:
        raise EdgespecError(
            f"{files[first].repo} needs {needed / 1e9:.2f} GB in {cache_dir()}, which has {free / 1e9:.2f} GB free; "
            "free some space or point EDGESPEC_CACHE at another folder"
        )
    for path, file in files.items():
        api.download(file, path)


def _weights(repo: str, files: list[api.File]) -> list[api.File]:
    if whole := [file for file in files if file.name == "model.safetensors"]:
        return whole
    shards = {(int(shard[1]), int(shard[2])): file for file in files if (shard := _SHARD.fullmatch(file.name))}
    if not shards:
        raise UsageError(f"{repo} has no model.safetensors, whole or in shards; pick a repository that has a model")
    count, *others = {count for _, count in shards}
    if others:
        raise UsageError(f"{repo} mixes shards of {count} and of {others[0]} files; pick another repository")
    for number in range(1, count + 1):
        if (number, count) not in shards:
            raise UsageError(f"{repo} lacks model-{number:05}-of-{count:05}.safetensors; pick another repository")
    return list(shards.values())


def _keep_only(folder: Path, names: Collection[str]) -> None:
    for path in folder.iterdir():
        if path.name not in names:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
