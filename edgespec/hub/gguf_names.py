"""Tells from a repository's file names which ready GGUFs it offers, and which of them a user means."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.core.errors import UsageError
from edgespec.hub.split import part_name, read_part_name

_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9](?:_[A-Z0-9]{1,3}){1,4}|BF16|FP?16|FP?32|MXFP4)(?![A-Z0-9])")
# Vision projectors and draft heads, which do not run without the model beside them.
_SIDECAR = re.compile(r"MMPROJ|(^|/)(MTP|EAGLE3|DFLASH|DSPARK)[-_./]")
# Elsewhere in a name these words can also belong to the model itself, and then every file has them.
_MAYBE_SIDECAR = re.compile(r"(?<![A-Z0-9])(MTP|EAGLE3|DFLASH|DSPARK|DRAFT)(?![A-Z0-9])")
# A tag names a file in the cache, so it cannot be empty or one of Windows's devices, nor start with a dot or dash.
_UNFIT_START = re.compile(r"^(?=[.-]|$|(CON|PRN|AUX|NUL|COM[0-9]|LPT[0-9])(\.|$))")


@dataclass(frozen=True)
class Offer:
    """One model. `tag` is its quantisation if no other offer has the same, and else its `name`."""

    tag: str
    name: str
    quant: str
    files: tuple[str, ...]  # Every part that it needs, whether or not the repository has it.


def find_offers(paths: Sequence[str]) -> list[Offer]:
    present = set(paths)
    ggufs = [path for path in sorted(present) if _is_model(path.upper())]
    ggufs = [path for path in ggufs if not _MAYBE_SIDECAR.search(path.upper())] or ggufs
    forms = set()
    for path in ggufs:
        stem, _, count = read_part_name(path) or (path[: -len(".gguf")], 0, 0)
        forms.add((count, stem, "" if count else path))

    # A model may be there both whole and split. The complete form with the fewest files wins.
    models: dict[str, tuple[str, ...]] = {}
    for count, stem, whole in sorted(forms):
        # One part more than the repository has files is enough to find a missing one.
        numbers = range(1, min(count, len(present) + 1) + 1)
        files = tuple(part_name(stem, number, count) for number in numbers) or (whole,)
        name = _name(stem)
        if name not in models or (present.issuperset(files) and not present.issuperset(models[name])):
            models[name] = files
    quants = {name: ["", *_QUANT.findall(name)][-1] for name in models}
    uses = Counter(quants.values())
    return [
        Offer(quant if quant and uses[quant] == 1 else name, name, quant, models[name])
        for name, quant in quants.items()
    ]


def choose(repo: str, offers: list[Offer], wanted: Sequence[str]) -> Offer:
    """The offer for the first of the tags in `wanted` that fits any."""
    for tag in wanted:
        ending = tag.removesuffix(".GGUF")
        found = (
            [offer for offer in offers if offer.tag == tag]
            or [offer for offer in offers if offer.quant == tag]
            or [offer for offer in offers if offer.quant == f"UD-{tag}"]
            or [offer for offer in offers if f"-{offer.name}".endswith((f"-{ending}", f".{ending}"))]
        )
        if len(found) > 1:
            raise unknown_tag(repo, f"{len(found)} {tag} files", sorted(offer.tag for offer in found))
        if found:
            return found[0]
    raise unknown_tag(repo, f"no {wanted[0]} file", sorted(offer.tag for offer in offers))


def unknown_tag(repo: str, has: str, tags: Sequence[str]) -> UsageError:
    return UsageError(f"{repo} has {has}; write {repo}:QUANT with one of {', '.join(tags)}")


def _is_model(path: str) -> bool:
    # An importance matrix is a GGUF too. A model that was made with one also names its quantisation.
    matrix = "IMATRIX" in path and (path.rpartition("/")[2].startswith("IMATRIX") or not _QUANT.search(path))
    return path.endswith(".GGUF") and not matrix and not _SIDECAR.search(path)


def _name(stem: str) -> str:
    """A file's path as a tag that a user can type, without the folders that only repeat the end of its name."""
    *folders, name = stem.upper().split("/")
    words = [*(folder for folder in folders if not name.endswith(folder)), name]
    return _UNFIT_START.sub("_", re.sub(r"[^A-Z0-9_.-]", "_", "-".join(words))[-95:])
