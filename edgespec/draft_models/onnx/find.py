"""Finds the graph for a model's name: on disk, in the cache, by exporting, or ready on the hub."""

import hashlib
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from edgespec.config.paths import user_path
from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import UsageError
from edgespec.draft_models.onnx.layout import SETTINGS, STEP, TREE
from edgespec.hub import api
from edgespec.hub.repository import (
    Repository,
    build_from_safetensors,
    download_all,
    list_files,
    parse_repository,
    revision_folder,
)

DEFAULT_PRECISION = "int8"
# What ready exports call each precision, best first.
_READY = {"int8": ("model_int8", "model_quantized", "model_uint8"), "int4": ("model_q4", "model_q4f16")}
# Only names of this form become paths, so that a hub cannot choose where a file lands.
_GRAPH = re.compile(r"(?:onnx/)?(\w[\w.-]{0,95})\.onnx", re.ASCII)
_DATA = r"(?:[._]data(?:_\d{1,3})?)?"


def find_graph(model: str, *, ready: bool = True) -> Path:
    """`model` is a graph's path, `FOLDER[:TAG]` or `owner/repo[:TAG]`. Without `ready`, only an export will do."""
    try:
        path = user_path(model)
        if path.is_file():
            return path
        if model and path.is_dir():
            return _in_folder(path, "", ready)
        stem, _, tag = model.rpartition(":")
        if stem and user_path(stem).is_dir():
            return _in_folder(user_path(stem), tag.lower(), ready)
        if repo := parse_repository(model):
            return _in_folder(_from_hub(repo, ready), "", ready)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot look for the model {model!r}: {error}; check the path and its permissions") from None
    raise UsageError(f"there is no model {model!r}; give a .onnx file, a folder, or owner/repo[:int8|int4]")


def find_static(model: str) -> Path:
    """The folder with the fixed-shape graphs."""
    folder = find_graph(model, ready=False).parent
    if not (folder / STEP).exists():
        raise _not_static(model)
    return folder


def path_key(paths: Iterable[Path], *more: object) -> str:
    """A name in the cache that changes when any of the files does."""
    facts = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr([facts, more]).encode()).hexdigest()[:16]


def _in_folder(folder: Path, tag: str, ready: bool) -> Path:
    if (folder / TREE).exists():
        if tag:
            raise UsageError(f"{folder} is an export already, at one precision; leave out :{tag}")
        return folder / TREE
    names = [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("onnx/*"))]
    if chosen := _choose(str(folder), names, tag or DEFAULT_PRECISION, ready):
        return folder / chosen
    from edgespec.draft_models.onnx.export import export  # Running a graph must not need the package that this does.

    sources = [*sorted(folder.glob("*.safetensors")), *(folder / name for name in SETTINGS if name in names)]
    entry = cache_dir() / "exports" / path_key(sources, precision := tag or DEFAULT_PRECISION)
    return build_once(entry, lambda scratch: export(folder, str(folder), precision, scratch / "export")) / TREE


def _from_hub(repo: Repository, ready: bool) -> Path:
    tag = repo.tag.lower() or DEFAULT_PRECISION
    entry = repo.folder / f"{tag}.export"
    if entry.exists():
        return entry
    files = list_files(repo.name, [each.stem for each in repo.folder.glob("*.export")])
    if chosen := _choose(repo.name, [file.name for file in files], tag, ready):
        print(f"taking the ready export {chosen} of {repo.name}", file=sys.stderr)
        return build_once(entry, lambda scratch: _fetch(chosen, files, scratch))
    from edgespec.draft_models.onnx.export import check, export

    return build_from_safetensors(
        repo.name,
        files,
        entry,
        lambda folder: check(folder, repo.name, tag),
        lambda folder: export(folder, repo.name, tag, folder / "export"),
    )


def _choose(model: str, names: list[str], tag: str, ready: bool) -> str | None:
    """The ready graph among `names` that `tag` means, or None if the model is to be exported."""
    graphs = {graph[1].lower(): name for name in sorted(names) if (graph := _GRAPH.fullmatch(name))}
    exportable = any(name.endswith(".safetensors") for name in names)
    if exportable and tag in _READY:
        return None
    if not (graphs or exportable):
        raise UsageError(f"{model} has neither safetensors nor an ONNX graph, at its top or in onnx/; pick another")
    if not ready and graphs:
        raise _not_static(model)
    only = list(graphs) if len(graphs) == 1 and tag in _READY else []
    for stem in (*_READY.get(tag, [tag]), *only):
        if stem in graphs:
            return graphs[stem]
    tags = [*(_READY if exportable else ()), *graphs]
    raise UsageError(f"{model} has no {tag} export; write {model}:TAG with one of {', '.join(tags)}")


def _fetch(graph: str, files: list[api.File], scratch: Path) -> Path:
    folder = revision_folder(scratch, files[0].revision)
    wanted = [file for file in files if file.name in SETTINGS or re.fullmatch(re.escape(graph) + _DATA, file.name)]
    if not any(file.name == "tokenizer.json" for file in wanted):
        shutil.rmtree(scratch)
        raise UsageError(f"{files[0].repo} has no tokenizer.json; pick another repository")
    download_all({folder / PurePosixPath(file.name).name: file for file in wanted})
    return folder


def _not_static(model: str) -> UsageError:
    return UsageError(f"QNN cannot run a ready export such as {model}; name a model with safetensors, at int8 or int4")
