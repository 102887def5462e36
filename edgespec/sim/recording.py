"""A file of scripts: a NumPy archive with no pickles in it."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import numpy as np

from edgespec.config.files import read_bytes, write_whole
from edgespec.core.errors import UsageError, check_format, needs_extra
from edgespec.core.interfaces import Candidates
from edgespec.core.sampling import Sampling
from edgespec.models.plain import ROWS
from edgespec.models.recorded import Script, record

FORMAT = 1
MAX_TOKEN_ID = 1 << 20
_MAX_UNPACKED_BYTES = 1 << 30
_CONTEXT = 8192
_TOGETHER = 12


def make_scripts(
    target: str, drafter: str, texts: Sequence[str], settings: Sampling, length: int, threads: int
) -> Iterator[Script]:
    """Each reply has the next seed."""
    with needs_extra("server"):
        from edgespec.sim.model_pair import ModelPair

    with ExitStack() as stack:
        pair = ModelPair(stack, target, drafter, texts, ROWS, threads)
        if (cells := max(map(len, pair.prompts)) + length) > _CONTEXT:
            raise UsageError(f"a prompt with its reply has {cells} tokens, and may have {_CONTEXT}; shorten either")
        together = min(_TOGETHER, _CONTEXT // cells)
        pair.target.resize(together * cells)
        pair.drafter.resize(cells)
        requests = [(each, replace(settings, seed=settings.seed + index)) for index, each in enumerate(pair.prompts)]
        for start in range(0, len(requests), together):
            yield from record(
                pair.target, pair.drafter, requests[start : start + together], length, pair.vocabulary.ends
            )


def save_recording(path: Path, scripts: Sequence[Script], source: str) -> None:
    arrays = {
        "format": np.array(FORMAT),
        "source": np.array(source),
        "seeds": np.array([script.sampling.seed for script in scripts], np.uint64),
        "temperatures": np.array([script.sampling.temperature for script in scripts]),
        "prompt_lengths": np.array([len(script.prompt) for script in scripts]),
        "lengths": np.array([script.length for script in scripts]),
        "prompts": np.concatenate([script.prompt for script in scripts]).astype(np.uint32),
    }
    for side in ("target", "drafter"):
        arrays[f"{side}_ids"] = np.concatenate([getattr(script, side).ids for script in scripts])
        arrays[f"{side}_logits"] = np.concatenate([getattr(script, side).logits for script in scripts])
    data = io.BytesIO()
    np.savez_compressed(data, allow_pickle=False, **arrays)
    write_whole(path, data.getvalue())


def read_recording(path: Path) -> list[Script]:
    data = io.BytesIO(read_bytes(path))
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(data).infolist()) > _MAX_UNPACKED_BYTES:
            raise UsageError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES >> 20} MB; record fewer replies")
        data.seek(0)
        arrays = dict(np.load(data, allow_pickle=False))
        check_format(path, arrays["format"].item(), FORMAT)
        prompts = _split(arrays["prompts"], arrays["prompt_lengths"], "u", 1)
        target, drafter = (
            map(
                Candidates,
                _split(arrays[f"{side}_ids"], arrays["lengths"], "u", 2),
                _split(arrays[f"{side}_logits"].reshape(arrays[f"{side}_ids"].shape), arrays["lengths"], "f", 2),
            )
            for side in ("target", "drafter")
        )
        settings = list(map(Sampling, arrays["seeds"].tolist(), arrays["temperatures"].tolist()))
        if len({each.seed for each in settings}) < len(settings):
            raise ValueError
        tokens = (tuple(prompt.tolist()) for prompt in prompts)
        return list(starmap(Script, zip(tokens, settings, target, drafter, strict=True)))
    except UsageError:
        raise
    except Exception:  # zipfile, its decompressors and NumPy each have many errors for a damaged file.
        raise UsageError(f"{path} is damaged, or not a recording; make one with `edgespec sim record`") from None


def _split(values: np.ndarray, lengths: np.ndarray, kind: str, dimensions: int) -> list[np.ndarray]:
    """`kind` is NumPy's letter: "u" for ids, and "f" for logits."""
    fits = values.dtype.kind == kind and values.ndim == dimensions and float(abs(values).max()) < MAX_TOKEN_ID
    if not (fits and lengths.min() > 0 and lengths.sum() == len(values)):
        raise ValueError
    return np.split(values, lengths.cumsum()[:-1])
