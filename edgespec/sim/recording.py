"""Records a real pair of models' logits, and saves and loads them (`.npz`).

The file is a NumPy archive without pickles. The arrays of all replies are concatenated, and `prompt_lengths` and
`lengths` say where to split them.
"""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgespec.config.files import read_bytes, write_whole
from edgespec.core.errors import UsageError, check_format, needs_extra
from edgespec.core.interfaces import Candidates
from edgespec.core.sampling import Sampling
from edgespec.models.plain import ROWS
from edgespec.models.recorded import Script, record

FORMAT = 1
# A file's token ids and logits must all be smaller than this.
_MAX_MAGNITUDE = 1 << 20
_MAX_UNPACKED_BYTES = 1 << 30
# The most tokens that the target's KV cache holds while recording, and the most replies that it decodes in one batch.
_MAX_CACHE_TOKENS = 8192
_MAX_BATCH_REPLIES = 12


def make_scripts(
    target: str, drafter: str, texts: Sequence[str], settings: Sampling, length: int, threads: int
) -> Iterator[Script]:
    """Records a reply of up to `length` tokens to each text. The replies' seeds count up from `settings.seed`."""
    with needs_extra("server"):
        from edgespec.sim.model_pair import ModelPair

    with ExitStack() as stack:
        pair = ModelPair(stack, target, drafter, texts, ROWS, threads)
        longest = max(map(len, pair.prompts)) + length
        if longest > _MAX_CACHE_TOKENS:
            raise UsageError(
                f"a prompt with its reply has {longest} tokens, and may have {_MAX_CACHE_TOKENS}; shorten either"
            )
        batch_size = min(_MAX_BATCH_REPLIES, _MAX_CACHE_TOKENS // longest)
        pair.target.resize(batch_size * longest)
        pair.drafter.resize(longest)
        requests = [(each, replace(settings, seed=settings.seed + index)) for index, each in enumerate(pair.prompts)]
        for start in range(0, len(requests), batch_size):
            batch = requests[start : start + batch_size]
            yield from record(pair.target, pair.drafter, batch, length, pair.vocabulary.ends)


def save_recording(path: Path, scripts: Sequence[Script], source: str) -> None:
    """Writes the scripts to `path`. `source` is a note that says which models they came from."""
    data = io.BytesIO()
    np.savez_compressed(
        data,
        allow_pickle=False,
        format=np.array(FORMAT),
        source=np.array(source),
        seeds=np.array([script.sampling.seed for script in scripts], np.uint64),
        temperatures=np.array([script.sampling.temperature for script in scripts]),
        prompt_lengths=np.array([len(script.prompt) for script in scripts]),
        lengths=np.array([script.length for script in scripts]),
        prompts=np.concatenate([script.prompt for script in scripts]).astype(np.uint32),
        target_ids=np.concatenate([script.target.ids for script in scripts]),
        target_logits=np.concatenate([script.target.logits for script in scripts]),
        drafter_ids=np.concatenate([script.drafter.ids for script in scripts]),
        drafter_logits=np.concatenate([script.drafter.logits for script in scripts]),
    )
    write_whole(path, data.getvalue())


def read_recording(path: Path) -> list[Script]:
    data = read_bytes(path)
    try:
        unpacked_bytes = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if unpacked_bytes > _MAX_UNPACKED_BYTES:
            raise UsageError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES >> 20} MB; record fewer replies")
        arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        check_format(path, arrays["format"].item(), FORMAT)
        return _parse_scripts(arrays)
    except UsageError:
        raise
    except Exception:  # zipfile, its decompressors and NumPy each have many errors for a damaged file.
        raise UsageError(f"{path} is damaged, or not a recording; make one with `edgespec sim record`") from None


def _parse_scripts(arrays: dict[str, np.ndarray]) -> list[Script]:
    seeds = arrays["seeds"].tolist()
    # The replayed target finds each reply by its seed.
    if len(set(seeds)) < len(seeds):
        raise ValueError
    temperatures = arrays["temperatures"].tolist()
    prompts = _split_by_reply(arrays["prompts"], arrays["prompt_lengths"], dtype_kind="u", dimensions=1)
    targets = _parse_candidates(arrays["target_ids"], arrays["target_logits"], arrays["lengths"])
    drafters = _parse_candidates(arrays["drafter_ids"], arrays["drafter_logits"], arrays["lengths"])
    replies = zip(prompts, seeds, temperatures, targets, drafters, strict=True)
    return [
        Script(tuple(prompt.tolist()), Sampling(seed, temperature), target, drafter)
        for prompt, seed, temperature, target, drafter in replies
    ]


def _parse_candidates(ids: np.ndarray, logits: np.ndarray, lengths: np.ndarray) -> list[Candidates]:
    ids_by_reply = _split_by_reply(ids, lengths, dtype_kind="u", dimensions=2)
    logits_by_reply = _split_by_reply(logits.reshape(ids.shape), lengths, dtype_kind="f", dimensions=2)
    return list(map(Candidates, ids_by_reply, logits_by_reply))


def _split_by_reply(values: np.ndarray, lengths: np.ndarray, dtype_kind: str, dimensions: int) -> list[np.ndarray]:
    """Raises ValueError unless the array has this form. `dtype_kind` is "u" for unsigned integers or "f" for floats."""
    has_form = values.dtype.kind == dtype_kind and values.ndim == dimensions
    if not (has_form and float(abs(values).max()) < _MAX_MAGNITUDE):
        raise ValueError
    if not (lengths.min() > 0 and lengths.sum() == len(values)):
        raise ValueError
    return np.split(values, lengths.cumsum()[:-1])
