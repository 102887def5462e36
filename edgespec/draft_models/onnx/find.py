"""Resolves a model's name to an ONNX graph on disk, and exports or downloads one if it must.

A model with safetensors is exported by edgespec, whose graphs can draft trees. A "ready" graph is one that another
exporter made, and that the model's folder or repository already holds.
"""

import hashlib
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from edgespec.config.paths import user_path
from edgespec.config.store import build_once, cache_dir, is_built
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.draft_models.onnx.layout import CONFIG_FILES, DECODE_GRAPH, TREE_GRAPH, lora_graph_name
from edgespec.hub import api
from edgespec.hub.links import short_name
from edgespec.hub.repository import (
    Repository,
    build_from_safetensors,
    download_all,
    list_files,
    parse_repository,
    revision_folder,
)

DEFAULT_PRECISION = "int8"
# The usual file stems of ready graphs at each precision, best first.
_READY_STEMS = {"int8": ("model_int8", "model_quantized", "model_uint8"), "int4": ("model_q4", "model_q4f16")}
# Only names of this form become paths, so that a hub cannot choose where a file lands.
_GRAPH_NAME = re.compile(r"(?:onnx/)?(\w[\w.-]{0,95})\.onnx", re.ASCII)
# What a graph's external data files add to its name. It also matches nothing, for the graph itself.
_DATA_SUFFIX = r"(?:[._]data(?:_\d{1,3})?)?"


def find_graph(model: str, *, allow_ready: bool = True) -> Path:
    """Returns the graph for `model`, which is a graph's path, `FOLDER[:TAG]` or `owner/repo[:TAG]`.

    A tag is a precision, or the file stem of a ready graph. Without `allow_ready`, a ready graph is not chosen.
    """
    try:
        path = user_path(model)
        if path.is_file():
            return path
        if model and path.is_dir():
            return _in_folder(path, "", allow_ready)
        stem, _, tag = model.rpartition(":")
        if stem and user_path(stem).is_dir():
            return _in_folder(user_path(stem), tag.lower(), allow_ready)
        if repo := parse_repository(short_name(model)):
            return _in_folder(_from_hub(repo, allow_ready), "", allow_ready)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot look for the model {model!r}: {error}; check the path and its permissions") from None
    raise UsageError(f"there is no model {model!r}; give a .onnx file, a folder, or owner/repo[:int8|int4]")


def find_static(model: str) -> Path:
    """Returns the folder of an export that has the static-shape graphs for QNN."""
    folder = find_graph(model, allow_ready=False).parent
    if not (folder / DECODE_GRAPH).exists():
        raise _not_static_error(model)
    return folder


def find_lora_graph(graph: Path) -> Path:
    """Returns the twin of an export's `graph` that takes an adapter as inputs, and makes it on first use.

    It is kept in the export's folder, because ONNX Runtime looks for a graph's weights only there.
    """
    if not graph.with_name(DECODE_GRAPH).exists():
        raise UsageError(
            f"{graph} is a ready export, which takes no adapters; name a model with safetensors, at int8 or int4"
        )

    def build(scratch: Path) -> Path:
        from edgespec.draft_models.onnx.lora_graph import write_lora_graph

        return write_lora_graph(graph, scratch / graph.name)

    try:
        return build_once(graph.with_name(lora_graph_name(graph.name)), build)
    except EdgespecError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        raise UsageError(
            f"cannot add a graph for adapters to {graph.parent}: {error.__cause__.strerror}; "
            "copy the export to a folder that you can write to"
        ) from None


def path_key(paths: Iterable[Path], *more: object) -> str:
    """Returns a cache key that changes whenever one of the files does, or one of the values in `more`."""
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr([stamps, more]).encode()).hexdigest()[:16]


def _in_folder(folder: Path, tag: str, allow_ready: bool) -> Path:
    if (folder / TREE_GRAPH).exists():
        if tag:
            raise UsageError(f"{folder} is an export already, at one precision; leave out :{tag}")
        return folder / TREE_GRAPH
    tag = tag or DEFAULT_PRECISION
    names = [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("onnx/*"))]
    if ready_graph := _choose_ready_graph(str(folder), names, tag, allow_ready):
        return folder / ready_graph

    # The exporter needs the onnx package. It is imported late, so that running a graph does not.
    from edgespec.draft_models.onnx.export import export

    sources = [*sorted(folder.glob("*.safetensors")), *(folder / name for name in CONFIG_FILES if name in names)]
    entry = cache_dir() / "exports" / path_key(sources, tag)
    return build_once(entry, lambda scratch: export(folder, str(folder), tag, scratch / "export")) / TREE_GRAPH


def _from_hub(repo: Repository, allow_ready: bool) -> Path:
    """Returns the folder in the cache that holds the repository's graph, and fills it on first use."""
    tag = repo.tag.lower() or DEFAULT_PRECISION
    entry = repo.folder / f"{tag}.export"
    if is_built(entry):
        return entry
    cached_tags = [path.stem for path in repo.folder.glob("*.export")]
    files = list_files(repo.name, cached_tags)
    if ready_graph := _choose_ready_graph(repo.name, [file.name for file in files], tag, allow_ready):
        print(f"taking the ready export {ready_graph} of {repo.name}", file=sys.stderr)
        return build_once(entry, lambda scratch: _download_ready_graph(ready_graph, files, scratch))

    from edgespec.draft_models.onnx.export import check, export

    return build_from_safetensors(
        repo.name,
        files,
        entry,
        lambda folder: check(folder, repo.name, tag),
        lambda folder: export(folder, repo.name, tag, folder / "export"),
    )


def _choose_ready_graph(model: str, names: list[str], tag: str, allow_ready: bool) -> str | None:
    """Returns the ready graph that `tag` selects among the files `names`, or None if the model should be exported."""
    is_precision = tag in _READY_STEMS
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    if has_safetensors and is_precision:
        return None

    matches = (_GRAPH_NAME.fullmatch(name) for name in sorted(names))
    graph_by_stem = {match[1].lower(): match[0] for match in matches if match}
    if not (graph_by_stem or has_safetensors):
        raise UsageError(f"{model} has neither safetensors nor an ONNX graph, at its top or in onnx/; pick another")
    if graph_by_stem and not allow_ready:
        raise _not_static_error(model)
    for stem in _READY_STEMS.get(tag, [tag]):
        if stem in graph_by_stem:
            return graph_by_stem[stem]
    # A model's only graph serves for any precision.
    if is_precision and len(graph_by_stem) == 1:
        return next(iter(graph_by_stem.values()))

    tags = [*_READY_STEMS, *graph_by_stem] if has_safetensors else list(graph_by_stem)
    raise UsageError(f"{model} has no {tag} export; write {model}:TAG with one of {', '.join(tags)}")


def _download_ready_graph(graph: str, files: list[api.File], scratch: Path) -> Path:
    """Downloads a ready graph, its external data and the model's JSON files into one folder."""
    folder = revision_folder(scratch, files[0].revision)
    graph_files = re.compile(re.escape(graph) + _DATA_SUFFIX)
    wanted = [file for file in files if file.name in CONFIG_FILES or graph_files.fullmatch(file.name)]
    if not any(file.name == "tokenizer.json" for file in wanted):
        shutil.rmtree(scratch)
        raise UsageError(f"{files[0].repo} has no tokenizer.json; pick another repository")
    download_all({folder / PurePosixPath(file.name).name: file for file in wanted})
    return folder


def _not_static_error(model: str) -> UsageError:
    return UsageError(f"QNN cannot run a ready export such as {model}; name a model with safetensors, at int8 or int4")
