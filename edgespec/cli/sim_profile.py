"""The command `edgespec sim profile`, which writes a profile for a machine that you cannot measure."""

import argparse
from pathlib import Path

from edgespec.cli.options import SHOW_DEFAULT, whole
from edgespec.config.units import WATTS, Units, parse_quantity
from edgespec.core.errors import UsageError

_COUNT = {"M": 1e6, "B": 1e9, "T": 1e12, "": 1.0}
_NUMBER = {"": 1.0}
_SHARE = {"": 1.0, "%": 0.01}
_FLOPS = {"GFLOPS": 1e9, "TFLOPS": 1e12, "PFLOPS": 1e15, "GFLOP/s": 1e9, "TFLOP/s": 1e12, "GOPS": 1e9, "TOPS": 1e12}
_BYTES_PER_SECOND = {"MB/s": 1e6, "GB/s": 1e9, "TB/s": 1e12, "GiB/s": 2.0**30}
_BYTES = {"B": 1.0, "kB": 1e3, "KB": 1e3, "KiB": 2.0**10, "MB": 1e6, "MiB": 2.0**20}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE.toml", help="the profile to write")
    add("--max-rows", type=whole(8, 4096), default=512, metavar="N", help=f"the largest batch {SHOW_DEFAULT}")

    add = parser.add_argument_group("the model").add_argument
    add("--parameters", required=True, metavar="COUNT", help="its size, as in 8B or 135M")
    add("--bits", required=True, metavar="N", help="bits for each weight: 16 for F16, 8.5 for Q8_0, 4.5 for Q4_0")
    add("--kv-cache", default="0", metavar="SIZE", help="the KV cache of one token, as in 128KiB (default: left out)")

    add = parser.add_argument_group("the processor").add_argument
    add("--flops", required=True, metavar="RATE", help="its peak for dense matmuls, as in 165TFLOPS or 45TOPS")
    add("--bandwidth", required=True, metavar="RATE", help="its memory's peak, as in 1008GB/s")
    add("--compute-efficiency", default="0.4", metavar="SHARE", help=f"the share of --flops reached {SHOW_DEFAULT}")
    add("--memory-efficiency", default="0.6", metavar="SHARE", help=f"the share of --bandwidth reached {SHOW_DEFAULT}")

    add = parser.add_argument_group("a device's power").add_argument
    add("--idle-power", default="0W", metavar="POWER", help=f"its draw at rest {SHOW_DEFAULT}")
    add("--drafting-power", default="0W", metavar="POWER", help=f"what drafting adds to that {SHOW_DEFAULT}")
    add("--radio", choices=("lte", "wifi"), default="wifi", help=f"its radio's energy model {SHOW_DEFAULT}")


def estimate(arguments: argparse.Namespace) -> None:
    """Estimate a profile from a model's size and a processor's FLOPS and memory bandwidth."""
    from dataclasses import replace

    import tomli_w

    from edgespec.config import schema
    from edgespec.config.files import write_whole
    from edgespec.config.profile import Profile
    from edgespec.sim.roofline import Roofline

    def quantity(flag: str, units: Units, lowest: str, highest: str) -> float:
        return parse_quantity(f"--{flag}", getattr(arguments, flag.replace("-", "_")), units, lowest, highest)

    out = arguments.out
    if out.suffix != ".toml" or not out.parent.is_dir():
        raise UsageError(f"cannot save a profile as {out}; give a name that ends in .toml, in a folder that exists")
    roofline = Roofline(
        parameters=quantity("parameters", _COUNT, "1M", "10T"),
        bits_per_weight=quantity("bits", _NUMBER, "1", "32"),
        kv_bytes=quantity("kv-cache", _BYTES, "0B", "100MB"),
        flops=quantity("flops", _FLOPS, "1GFLOPS", "1000PFLOPS"),
        bytes_per_s=quantity("bandwidth", _BYTES_PER_SECOND, "100MB/s", "1000TB/s"),
        compute_efficiency=quantity("compute-efficiency", _SHARE, "1%", "100%"),
        memory_efficiency=quantity("memory-efficiency", _SHARE, "1%", "100%"),
    )
    profile = replace(
        roofline.profile(arguments.max_rows),
        idle_power_w=quantity("idle-power", WATTS, "0W", "1000W"),
        drafting_power_w=quantity("drafting-power", WATTS, "0W", "1000W"),
        radio=arguments.radio,
    )
    table = schema.write(profile)
    try:
        schema.read(Profile, table)
    except UsageError as error:
        raise UsageError(f"the estimate is not a valid profile, so check the flags' units: {error}") from None
    write_whole(out, tomli_w.dumps(table).encode())

    curve = profile.curve()
    decode_rate = 1 / curve.seconds(1)
    prefill_rate = curve.max_rows / curve.seconds(curve.max_rows)
    print(f"{out}: an estimated {decode_rate:,.1f} tokens/s in decode and {prefill_rate:,.0f} in prefill")
    if not profile.drafting_power_w:
        print(
            "A device with this profile drafts for free, which flatters its energy and its power budget; "
            "give --drafting-power and --idle-power. A server's profile needs neither."
        )
