"""Finds the GGUF file for a model's name. It tries a local path, the cache, a ready GGUF on the hub, then conversion.

The cache has a folder for each repository, `models/OWNER/REPO/`. Its layout is a stored format:

    TAG.gguf        a model in one file, such as Q4_0.gguf
    TAG.split/      a model in parts, named model-00001-of-00003.gguf and so on
    TAG.alias       a pointer: the entry that was taken when a user wrote owner/repo:TAG
    QUANT.default   a pointer: the entry that was taken when a user wrote no tag, and the default was QUANT
    only            a pointer: the repository's one model, which is taken whatever the default is
    projector.mmproj, has-projector   a vision model's projector, and the mark that there is one (projectors.py)

A pointer is a text file that holds the tag of an entry. It lets the same request find that entry with no network.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from edgespec.config.paths import user_path
from edgespec.config.store import build_once, is_built
from edgespec.core.errors import UsageError
from edgespec.hub import api
from edgespec.hub.gguf_length import is_cut_short, is_gguf
from edgespec.hub.gguf_names import ReadyGguf, choose, find_ready_ggufs, tag_error
from edgespec.hub.links import short_name
from edgespec.hub.projectors import convert_projector_too, note_ready_projector
from edgespec.hub.repository import (
    Repository,
    build_from_safetensors,
    download_all,
    list_files,
    parse_repository,
    revision_folder,
)
from edgespec.hub.split import part_name, parts

TARGET_QUANT = "Q4_0"
DRAFTER_QUANT = "Q8_0"
# On the server, every reply waits for the draft model, so its speed counts for more than its precision.
SERVER_DRAFTER_QUANT = "Q4_0"

# Some publishers give only the number of bits, as in Phi-3-mini-4k-instruct-q4.gguf.
_FOUR_BITS = ("Q4_K_M", "Q4_0", "Q4_K_S", "Q4_K_XL", "Q4_K", "IQ4_NL", "IQ4_XS", "Q4_1", "MXFP4", "Q4")
_FIVE_BITS = ("Q5_K_M", "Q5_K_S", "Q5_0", "Q5")
_SIX_BITS = ("Q6_K", "Q6")
_FLOATS = ("F16", "FP16", "BF16")
# What to take, best first, when a repository lacks the default. A target model should be small, so that it fits in
# memory. A draft model is small anyway, and should be precise, because its errors lower the acceptance rate.
_FALLBACKS = {
    TARGET_QUANT: (*_FOUR_BITS, *_FIVE_BITS, *_SIX_BITS, "Q8_0", "Q8", *_FLOATS),
    DRAFTER_QUANT: ("Q8", *_SIX_BITS, *_FIVE_BITS, *_FOUR_BITS, *_FLOATS),
}
# convert.py cannot write these. They are made by converting to F16, and then running llama.cpp's quantiser.
_MIXES = ("Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_1", "Q4_K_M", "Q5_1", "Q5_K_M", "Q6_K")
_ONLY_POINTER = "only"


def pull(model: str, default_quant: str) -> Path:
    """Returns the GGUF file for `model`, which is a path, `owner/repo[:QUANT]` or an address on the hub.

    Of a split model, it is part 1. Only the first use of a repository's model needs the network.
    """
    try:
        path = user_path(model)
        if path.is_file():
            return parts(path)[0]
        repo = parse_repository(short_name(model))
        if not repo:
            problem = "is a folder" if model and path.is_dir() else "is not a file"
            raise UsageError(f"the model {model!r} {problem}; give the path of a GGUF file, or owner/repo[:QUANT]")
        tag = repo.tag or default_quant.upper()
        entry = _find_cached(repo, tag, _cached_entries(repo))
        if entry and is_built(entry, _lacks_data):
            return _first_file(entry)
        cached = {name: entry for name, entry in _cached_entries(repo).items() if is_built(entry, _lacks_data)}
        # `folder/name` has the form of a repository, but if the folder exists, it is more likely a mistyped path.
        if not repo.tag and path.parent.is_dir():
            raise UsageError(
                f"the folder {path.parent} has no file {path.name}; "
                f"give the path of a GGUF file, or write {repo.name}:{tag} for the repository of that name"
            )
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot look for the model {model!r}: {error}; check the path and its permissions") from None

    files = list_files(repo.name, cached)
    if ggufs := find_ready_ggufs([file.name for file in files]):
        entry = _pull_ready_gguf(repo, tag, ggufs, files, cached)
        note_ready_projector(repo, files)
        return _first_file(entry)
    return _convert(repo, tag, files)


def _cached_entries(repo: Repository) -> dict[str, Path]:
    """Returns the repository's entries in the cache, by tag."""
    entries = [*repo.folder.glob("*.split"), *repo.folder.glob("*.gguf")]
    return {entry.stem: entry for entry in entries}


def _find_cached(repo: Repository, tag: str, cached: dict[str, Path]) -> Path | None:
    candidates = [_read_pointer(_pointer_path(repo, tag)), tag]
    if not repo.tag:
        candidates.append(_read_pointer(repo.folder / _ONLY_POINTER))
    return next((cached[candidate] for candidate in candidates if candidate in cached), None)


def _pointer_path(repo: Repository, tag: str) -> Path:
    suffix = "alias" if repo.tag else "default"
    return repo.folder / f"{tag}.{suffix}"


def _read_pointer(pointer: Path) -> str:
    return pointer.read_text(errors="replace").strip() if pointer.exists() else ""


def _first_file(entry: Path) -> Path:
    """Returns the file of a cache entry that llama.cpp must be given."""
    if entry.suffix == ".gguf":
        return entry
    return min(entry.glob("model-*.gguf"))


def _lacks_data(entry: Path) -> bool:
    """Returns whether a file of a cache entry has been cut short, or one of its parts has gone."""
    if entry.suffix == ".gguf":
        return is_cut_short(entry)
    present = sorted(entry.glob("model-*.gguf"))
    try:
        return not present or any(map(is_cut_short, parts(present[0])))
    except UsageError:
        return True


def _pull_ready_gguf(
    repo: Repository, tag: str, ggufs: list[ReadyGguf], files: list[api.File], cached: dict[str, Path]
) -> Path:
    """Chooses among `ggufs`, downloads the choice unless it is cached, and records it. Returns the cache entry."""
    takes_only_model = len(ggufs) == 1 and not repo.tag
    if takes_only_model:
        gguf = ggufs[0]
        pointer = repo.folder / _ONLY_POINTER
    else:
        fallbacks = () if repo.tag else _FALLBACKS.get(tag, ())
        gguf = choose(repo.name, ggufs, [tag, *fallbacks])
        pointer = _pointer_path(repo, tag)
    if gguf.tag != tag:
        print(f"taking {repo.name}:{gguf.tag} for {tag}", file=sys.stderr)

    entry = cached.get(gguf.tag) or _download(repo, gguf, files)
    # A pointer that exists is rewritten, because it may name an entry that has been deleted.
    if gguf.tag != tag or takes_only_model or pointer.exists():
        # If the pointer cannot be written, the model still runs, and the next start asks the hub again.
        with suppress(OSError):
            pointer.write_text(gguf.tag)
    return entry


def _download(repo: Repository, gguf: ReadyGguf, files: list[api.File]) -> Path:
    """Downloads every part of `gguf` into the cache, and returns the entry."""
    files_by_name = {file.name: file for file in files}
    for name in gguf.files:
        if name not in files_by_name:
            raise UsageError(f"{repo.name} lacks {name!r}, a part of its {gguf.tag}; pick another quantisation")
    total = len(gguf.files)
    is_split = total > 1

    def build(scratch: Path) -> Path:
        folder = revision_folder(scratch, files[0].revision)
        paths = [folder / part_name("model", number, total) for number in range(1, total + 1)]
        downloads = {path: files_by_name[name] for path, name in zip(paths, gguf.files, strict=True)}
        download_all(downloads)
        for path, file in downloads.items():
            if not is_gguf(path) or is_cut_short(path):
                shutil.rmtree(scratch)
                raise UsageError(
                    f"{file.name} of {repo.name} is not a GGUF file, or not a whole one; pick another quantisation"
                )
        return folder if is_split else paths[0]

    suffix = "split" if is_split else "gguf"
    return build_once(repo.folder / f"{gguf.tag}.{suffix}", build)


def _convert(repo: Repository, quant: str, files: list[api.File]) -> Path:
    """Downloads the repository's safetensors, converts them to a GGUF in the cache, and returns that entry."""
    if not any(file.name.endswith(".safetensors") for file in files):
        raise UsageError(f"{repo.name} has neither a GGUF nor model.safetensors; pick a repository that has one")

    # These imports need the `llama` extra, which a user who pulls only ready GGUFs need not have.
    from edgespec.hub import convert

    is_mix = quant in _MIXES
    if is_mix:
        from edgespec.models.llamacpp.quantize import quantize
    elif quant not in convert.QUANTS:
        raise tag_error(repo.name, f"no {quant} file", [*convert.QUANTS, *_MIXES])

    def check(folder: Path) -> int:
        if is_mix:
            # The disk must hold the F16 file and the result. No tensor of these mixes is larger than at Q8_0.
            return convert.check(folder, repo.name, "F16") + convert.check(folder, repo.name, "Q8_0")
        return convert.check(folder, repo.name, quant)

    def build(folder: Path) -> Path:
        convert_projector_too(repo, folder)
        converted = folder / "model.gguf"
        if not is_mix:
            convert.convert(folder, repo.name, quant, converted)
            return converted
        quantised = folder / "quantised.gguf"
        convert.convert(folder, repo.name, "F16", converted)
        quantize(converted, quant, quantised)
        return quantised

    return build_from_safetensors(repo.name, files, repo.folder / f"{quant}.gguf", check, build)
