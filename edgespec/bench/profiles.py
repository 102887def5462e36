"""Measures the target's and the drafter's cost curves on one core, as profiles for the simulator."""

import argparse
from contextlib import closing
from statistics import fmean

import tomli_w

from edgespec.bench.machine import cores, cpu_name, pin
from edgespec.bench.measure import CONTEXT
from edgespec.config import schema
from edgespec.config.profile import Profile
from edgespec.draft_models.loading import parse_drafter
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.timing import measure_curve
from edgespec.server.startup import BATCH_ROWS, SEQUENCES

_REPEATS = 15


def save_profiles(arguments: argparse.Namespace) -> str:
    """Returns the files' paths. Power is not measured."""
    models = {
        "server": (arguments.target, TARGET_QUANT),
        "device": (parse_drafter(arguments.drafter).gguf, DRAFTER_QUANT),
    }
    arguments.profiles.mkdir(parents=True, exist_ok=True)
    pin(cores()[:1])
    paths = []
    for side, (model, quant) in models.items():
        if model:
            path = pull(model, quant)
            with closing(
                Llama(path, cache_tokens=CONTEXT, sequences=SEQUENCES, batch_rows=BATCH_ROWS, threads=1)
            ) as llama:
                curve = measure_curve(llama, BATCH_ROWS, CONTEXT, _REPEATS, fmean)
            profile = Profile(
                steps_s={str(rows): round(seconds, 5) for rows, seconds in curve.seconds_by_rows.items()},
                source=f"Measured by edgespec bench: {model} on one core of {cpu_name()}, kernel {llama.kernel}",
                per_reply_s=round(curve.per_reply_s, 8),
                per_row_s=round(curve.per_row_s, 8),
            )
            paths.append(arguments.profiles / f"{side}.toml")
            paths[-1].write_text(tomli_w.dumps(schema.write(profile)), "utf-8")
    return "\n".join(map(str, paths))
