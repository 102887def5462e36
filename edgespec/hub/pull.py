"""Finds the GGUF file for a model's name: on disk, in the cache, ready on the hub, or by converting."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from edgespec.config.paths import user_path
from edgespec.config.store import build_once
from edgespec.core.errors import UsageError
from edgespec.hub import api
from edgespec.hub.gguf_names import Offer, choose, find_offers, unknown_tag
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

_FOUR_BITS = ("Q4_K_M", "Q4_0", "Q4_K_S", "Q4_K_XL", "Q4_K", "IQ4_NL", "IQ4_XS", "Q4_1", "MXFP4")
_FIVE_BITS = ("Q5_K_M", "Q5_K_S", "Q5_0")
_FLOATS = ("F16", "FP16", "BF16")
# A target's size decides whether it fits. A drafter is small anyway, and its errors cost accepted tokens.
_FALLBACKS = {
    TARGET_QUANT: (*_FOUR_BITS, *_FIVE_BITS, "Q6_K", "Q8_0", *_FLOATS),
    DRAFTER_QUANT: ("Q6_K", *_FIVE_BITS, *_FOUR_BITS, *_FLOATS),
}
# Made from an F16 conversion by llama.cpp's quantiser.
_K_QUANTS = ("Q4_K_M", "Q5_K_M", "Q6_K")


def pull(model: str, default_quant: str) -> Path:
    """The GGUF file, or its first part, for a path or `owner/repo[:QUANT]`. Only a first use needs the network."""
    default_quant = default_quant.upper()
    try:
        path = user_path(model)
        if path.is_file():
            return parts(path)[0]
        if not (repo := parse_repository(model)):
            problem = "is a folder" if model and path.is_dir() else "is not a file"
            raise UsageError(f"the model {model!r} {problem}; give the path of a GGUF file, or owner/repo[:QUANT]")
        asked = repo.tag or default_quant
        # Notes name the tag that a request led to, so that its file is found without the network. `only` is for a
        # repository with one model, which serves as target and drafter alike.
        note, only = repo.folder / f"{asked}.{'alias' if repo.tag else 'default'}", repo.folder / "only"
        cached = {entry.stem: entry for suffix in ("split", "gguf") for entry in repo.folder.glob(f"*.{suffix}")}
        for tag in (_read_note(note), asked, "" if repo.tag else _read_note(only)):
            if tag in cached:
                return _first_file(cached[tag])
        if not repo.tag and path.parent.is_dir():
            raise UsageError(
                f"the folder {path.parent} has no file {path.name}; "
                f"give the path of a GGUF file, or write {repo.name}:{asked} for the repository of that name"
            )
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot look for the model {model!r}: {error}; check the path and its permissions") from None

    files = list_files(repo.name, cached)
    offers = find_offers([file.name for file in files])
    if not offers:
        return _convert(repo, asked, files)
    if len(offers) == 1 and not repo.tag:
        offer, note = offers[0], only
    else:
        offer = choose(repo.name, offers, [asked] if repo.tag else [asked, *_FALLBACKS.get(asked, ())])
    if offer.tag != asked:
        print(f"taking {repo.name}:{offer.tag} for {asked}", file=sys.stderr)
    entry = cached.get(offer.tag) or _fetch(repo, offer, files)
    if offer.tag != asked or note == only or note.exists():
        # Without its note the model still runs, and the next start asks the hub again.
        with suppress(OSError):
            note.write_text(offer.tag)
    return _first_file(entry)


def _read_note(note: Path) -> str:
    return note.read_text(errors="replace").strip() if note.exists() else ""


def _first_file(entry: Path) -> Path:
    if entry.suffix == ".gguf":
        return entry
    if not (found := sorted(entry.glob("model-*.gguf"))):
        raise UsageError(f"{entry} has none of its parts; delete the folder and pull again")
    try:
        return parts(found[0])[0]
    except UsageError as error:
        raise UsageError(f"{error}, or delete the folder and pull again") from None


def _fetch(repo: Repository, offer: Offer, files: list[api.File]) -> Path:
    listed, count = {file.name: file for file in files}, len(offer.files)
    for name in offer.files:
        if name not in listed:
            raise UsageError(f"{repo.name} lacks {name!r}, a part of its {offer.tag}; pick another quantisation")

    def build(scratch: Path) -> Path:
        folder = revision_folder(scratch, files[0].revision)
        wanted = {folder / part_name("model", n, count): listed[name] for n, name in enumerate(offer.files, 1)}
        download_all(wanted)
        for path, file in wanted.items():
            with path.open("rb") as stream:
                magic = stream.read(4)
            if magic != b"GGUF":
                shutil.rmtree(scratch)
                raise UsageError(f"{file.name} of {repo.name} is not a GGUF file; pick another quantisation")
        return folder if count > 1 else next(iter(wanted))

    return build_once(repo.folder / f"{offer.tag}.{'split' if count > 1 else 'gguf'}", build)


def _convert(repo: Repository, quant: str, files: list[api.File]) -> Path:
    if not any(file.name.endswith(".safetensors") for file in files):
        raise UsageError(f"{repo.name} has neither a GGUF nor model.safetensors; pick a repository that has one")

    from edgespec.hub import convert  # A ready GGUF must not need the extra that this module does.

    direct = quant in convert.QUANTS
    if not direct:
        if quant not in _K_QUANTS:
            raise unknown_tag(repo.name, f"no {quant} file", [*convert.QUANTS, *_K_QUANTS])
        from edgespec.models.llamacpp.quantize import quantize

    def check(folder: Path) -> int:
        # No tensor of a K mix is larger than at Q8_0.
        return sum(convert.check(folder, repo.name, each) for each in ([quant] if direct else ["F16", "Q8_0"]))

    def build(folder: Path) -> Path:
        converted, quantised = folder / "model.gguf", folder / "quantised.gguf"
        convert.convert(folder, repo.name, quant if direct else "F16", converted)
        if direct:
            return converted
        quantize(converted, quant, quantised)
        return quantised

    return build_from_safetensors(repo.name, files, repo.folder / f"{quant}.gguf", check, build)
