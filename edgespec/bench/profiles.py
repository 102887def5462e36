"""Measures the cost curves of the target and the draft model on one core, and saves them as simulator profiles."""

from contextlib import closing
from pathlib import Path
from statistics import fmean

import tomli_w

from edgespec.bench.machine import cores, cpu_name, pinned
from edgespec.bench.testbed import CACHE_TOKENS
from edgespec.config import schema
from edgespec.config.profile import Profile
from edgespec.draft_models.loading import parse_drafter
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.timing import measure_curve
from edgespec.server.startup import BATCH_ROWS, SEQUENCES

_REPEATS = 15


def save_profiles(target: str, drafter: str, folder: Path) -> list[Path]:
    """Writes server.toml, and device.toml if the drafter has a GGUF model. Returns their paths.

    The profiles hold no power figures, because those are not measured.
    """
    models = {"server": (target, TARGET_QUANT)}
    if draft_model := parse_drafter(drafter).gguf:
        models["device"] = (draft_model, DRAFTER_QUANT)
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    with pinned(cores()[:1]):
        for side, (model, quant) in models.items():
            path = folder / f"{side}.toml"
            write_profile(path, measure_profile(model, quant))
            paths.append(path)
    return paths


def write_profile(path: Path, profile: Profile) -> None:
    path.write_text(tomli_w.dumps(schema.write(profile)), "utf-8")


def measure_profile(model: str, quant: str) -> Profile:
    """Times the model's forward passes on one thread. `quant` applies if its name gives no quantisation."""
    llama = Llama(pull(model, quant), cache_tokens=CACHE_TOKENS, sequences=SEQUENCES, batch_rows=BATCH_ROWS, threads=1)
    with closing(llama):
        curve = measure_curve(llama, BATCH_ROWS, CACHE_TOKENS, _REPEATS, fmean)
    return Profile(
        steps_s={str(rows): round(seconds, 5) for rows, seconds in curve.seconds_by_rows.items()},
        source=f"Measured by edgespec bench: {model} on one core of {cpu_name()}, kernel {llama.kernel}",
        per_reply_s=round(curve.per_reply_s, 8),
        per_row_s=round(curve.per_row_s, 8),
    )
