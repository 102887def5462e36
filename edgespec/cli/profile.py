"""Time a QNN draft model on a real phone through Qualcomm AI Hub, and write a device profile."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from edgespec.cli.options import SHOW_DEFAULT
from edgespec.config.paths import user_path
from edgespec.core.errors import UsageError
from edgespec.draft_models.kinds import QNN, kind_of

_PREFIX = QNN.prefixes[0]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("drafter", metavar=f"{_PREFIX}MODEL", help="the draft model, whose weights are uploaded to your AI Hub account")
    add("--phone", required=True, metavar="NAME", help='the phone as AI Hub lists it, such as "Samsung Galaxy S24"')
    add("--out", required=True, type=Path, metavar="FILE", help="the profile to write, in TOML")
    add(
        "--like",
        default="zen5-135m",
        metavar="NAME|FILE",
        help=f"the profile to copy the power draw and the radio from, which AI Hub does not measure {SHOW_DEFAULT}",
    )


def run(arguments: argparse.Namespace) -> None:
    import tomli_w

    from edgespec.config import schema
    from edgespec.config.catalog import read_profile
    from edgespec.config.files import write_whole

    kind = kind_of(arguments.drafter)
    model = kind.model_name(arguments.drafter)
    # AI Hub's jobs take many minutes, so the arguments are checked first.
    if kind is not QNN:
        raise UsageError(f"only a QNN drafter can be profiled; write {_PREFIX}{model}")
    out = user_path(arguments.out)
    assumed = read_profile(arguments.like, "device")
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise UsageError(f"cannot write {out}; give a file in a folder that exists and is writable")

    from edgespec.draft_models.aihub import profile_on_phone

    measured = profile_on_phone(model, arguments.phone)
    profile = replace(
        measured,
        source=f"{measured.source}. Power and radio are assumed, as in {arguments.like}",
        idle_power_w=assumed.idle_power_w,
        drafting_power_w=assumed.drafting_power_w,
        radio=assumed.radio,
    )
    write_whole(out, tomli_w.dumps(schema.write(profile)).encode())
    print(out)
