"""Time a QNN drafter on a real phone through Qualcomm AI Hub, and write a device profile."""

import argparse
import os
from pathlib import Path

from edgespec.config.paths import user_path
from edgespec.core.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("drafter", metavar="qnn:MODEL", help="its weights are uploaded to your AI Hub account")
    parser.add_argument("--phone", required=True, metavar="NAME", help='as AI Hub lists it: "Samsung Galaxy S24"')
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the profile to write, in TOML")
    parser.add_argument(
        "--like",
        default="zen5-135m",
        metavar="NAME|FILE",
        help="the profile to take power and radio from, which AI Hub does not measure (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    from dataclasses import replace

    import tomli_w

    from edgespec.config import schema
    from edgespec.config.catalog import read_profile
    from edgespec.config.files import write_whole

    if not arguments.drafter.startswith("qnn:"):
        raise UsageError(f"only a QNN drafter can be profiled; write qnn:{arguments.drafter.removeprefix('onnx:')}")
    # The jobs take many minutes, so these faults are found first.
    out, like = user_path(arguments.out), read_profile(arguments.like, "device")
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise UsageError(f"cannot write {out}; give a file in a folder that exists and is writable")

    from edgespec.draft_models.aihub import profile_on_phone

    timed = profile_on_phone(arguments.drafter.removeprefix("qnn:"), arguments.phone)
    profile = replace(
        timed,
        source=f"{timed.source}. Power and radio are assumed, as in {arguments.like}",
        idle_power_w=like.idle_power_w,
        drafting_power_w=like.drafting_power_w,
        radio=like.radio,
    )
    write_whole(out, tomli_w.dumps(schema.write(profile)).encode())
    print(out)
