"""Works out from a repository's file names which ready GGUF models it has, and which of them a user means.

A user writes `owner/repo:TAG`. Given these files, the tags are:

    Qwen3-8B-Q4_K_M.gguf                      Q4_K_M
    Q8_0/Qwen3-8B-Q8_0-00001-of-00002.gguf    Q8_0, together with its second part
    chat-F16.gguf                             CHAT-F16, because F16 alone would be ambiguous
    base-F16.gguf                             BASE-F16
    mmproj-F16.gguf                           none, because it is not a language model

A tag also names the model's entry in the cache, so a change to these rules would orphan entries. The patterns below
are matched against paths in upper case.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.core.errors import UsageError
from edgespec.hub.split import parse_part_name, part_name

_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9](?:_[A-Z0-9]{1,3}){1,4}|BF16|FP?16|FP?32|MXFP4)(?![A-Z0-9])")
# A sidecar is a vision projector or a draft head: a GGUF that does not run without the model beside it.
_SIDECAR = re.compile(r"MMPROJ|(^|/)(MTP|EAGLE3|DFLASH|DSPARK)[-_./]")
# Later in a name, these words mark a sidecar too, unless every file has them. Then they are part of the model's name.
_MAYBE_SIDECAR = re.compile(r"(?<![A-Z0-9])(MTP|EAGLE3|DFLASH|DSPARK|DRAFT)(?![A-Z0-9])")
# Matches the start of a name that is unsafe for a file: it is empty, starts with a dot or dash, or is a Windows device.
_UNSAFE_START = re.compile(r"^(?=[.-]|$|(CON|PRN|AUX|NUL|COM[0-9]|LPT[0-9])(\.|$))")
_MAX_NAME_LENGTH = 95


@dataclass(frozen=True)
class ReadyGguf:
    """One model in a repository, whether it is one file or is split into parts."""

    # The quantisation, if no other model in the repository has the same one. Otherwise, the name.
    tag: str
    # The file's path, in a form that a user can type.
    name: str
    # The quantisation that the name gives, or "".
    quant: str
    # Every file that the model needs, even one that the repository lacks.
    files: tuple[str, ...]


def find_ready_ggufs(paths: Sequence[str]) -> list[ReadyGguf]:
    """Returns the models among the `paths` of a repository's files."""
    files_by_name = _group_parts(_model_paths(paths), set(paths))
    quants = {name: _quant_in(name) for name in files_by_name}
    models_per_quant = Counter(quants.values())
    ggufs = []
    for name, quant in quants.items():
        tag = quant if quant and models_per_quant[quant] == 1 else name
        ggufs.append(ReadyGguf(tag, name, quant, files_by_name[name]))
    return ggufs


def choose(repo: str, ggufs: list[ReadyGguf], tags: Sequence[str]) -> ReadyGguf:
    """Returns the model for the first of `tags` that matches any. Raises a UsageError if it matches several."""
    for tag in tags:
        matches = _best_matches(ggufs, tag)
        if len(matches) > 1:
            raise tag_error(repo, f"{len(matches)} {tag} files", sorted(gguf.tag for gguf in matches))
        if matches:
            return matches[0]
    raise tag_error(repo, f"no {tags[0]} file", sorted(gguf.tag for gguf in ggufs))


def tag_for_file(path: str) -> str:
    """Returns a tag that selects the model which the GGUF file at `path` is, or is a part of."""
    part = parse_part_name(path)
    return _typable_name(part.stem if part else path[: -len(".gguf")])


def tag_for_folder(path: str) -> str:
    """Returns the quantisation that a folder is named for, or ""."""
    return _quant_in(path.upper())


def tag_error(repo: str, what_it_has: str, valid_tags: Sequence[str]) -> UsageError:
    return UsageError(f"{repo} has {what_it_has}; write {repo}:QUANT with one of {', '.join(valid_tags)}")


def _best_matches(ggufs: list[ReadyGguf], tag: str) -> list[ReadyGguf]:
    """Tries each meaning that `tag` can have, from the strictest to the loosest."""
    name_ending = tag.removesuffix(".GGUF")
    by_tag = [gguf for gguf in ggufs if gguf.tag == tag]
    by_quant = [gguf for gguf in ggufs if gguf.quant == tag]
    # UD marks Unsloth's dynamic variant of a quantisation.
    by_dynamic_quant = [gguf for gguf in ggufs if gguf.quant == f"UD-{tag}"]
    by_name = [gguf for gguf in ggufs if f"-{gguf.name}".endswith((f"-{name_ending}", f".{name_ending}"))]
    return by_tag or by_quant or by_dynamic_quant or by_name


def _model_paths(paths: Sequence[str]) -> list[str]:
    candidates = [path for path in paths if _may_be_model(path.upper())]
    certain = [path for path in candidates if not _MAYBE_SIDECAR.search(path.upper())]
    return certain or candidates


def _may_be_model(path: str) -> bool:
    return path.endswith(".GGUF") and not _is_importance_matrix(path) and not _SIDECAR.search(path)


def _is_importance_matrix(path: str) -> bool:
    """A model that was quantised with such a matrix may have the word in its name too, but beside a quantisation."""
    file_name = path.rpartition("/")[2]
    return file_name.startswith("IMATRIX") or ("IMATRIX" in path and not _QUANT.search(path))


def _group_parts(model_paths: list[str], present: set[str]) -> dict[str, tuple[str, ...]]:
    """Returns the files of each model, by its name. `present` holds every path in the repository.

    A repository may have one model both whole and split. The complete form with the fewest files is then taken.
    """
    whole_paths = set()
    split_models = set()
    for path in model_paths:
        if part := parse_part_name(path):
            split_models.add((part.total, part.stem))
        else:
            whole_paths.add((path[: -len(".gguf")], path))

    forms: list[tuple[str, tuple[str, ...]]] = [(stem, (path,)) for stem, path in sorted(whole_paths)]
    for total, stem in sorted(split_models):
        # A name can claim 99,999 parts. One more than the repository has files is enough to show that one is missing.
        listed = min(total, len(present) + 1)
        forms.append((stem, tuple(part_name(stem, number, total) for number in range(1, listed + 1))))

    files_by_name: dict[str, tuple[str, ...]] = {}
    for stem, files in forms:
        name = _typable_name(stem)
        earlier = files_by_name.get(name)
        if earlier is None or (present.issuperset(files) and not present.issuperset(earlier)):
            files_by_name[name] = files
    return files_by_name


def _quant_in(name: str) -> str:
    quants: list[str] = _QUANT.findall(name)
    return quants[-1] if quants else ""


def _typable_name(stem: str) -> str:
    """Turns a path into one safe word. A folder that only repeats the end of the file's name is left out."""
    *folders, file_name = stem.upper().split("/")
    telling_folders = [folder for folder in folders if not file_name.endswith(folder)]
    name = re.sub(r"[^A-Z0-9_.-]", "_", "-".join([*telling_folders, file_name]))
    return _UNSAFE_START.sub("_", name[-_MAX_NAME_LENGTH:])
