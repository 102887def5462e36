"""Reads the public data formats that a scenario can name: link traces, request arrivals and Sionna's radio tables.

docs/reference/data.md says where each kind of file comes from.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgespec.config.files import read_text
from edgespec.core.errors import UsageError
from edgespec.core.sampling import Floats
from edgespec.sim.csv_columns import read_columns

_MISSING_SNR = ("", "-", "na", "n/a", "nan", "null")
_MAX_TOKENS = 1e9
# The highest modulation and coding scheme (MCS) in the 3GPP table that radio/cell.py uses.
_MAX_MCS = 27


class Series(NamedTuple):
    """A function that is given by its values at ascending points, and interpolated between them."""

    points: Floats
    values: Floats


class PacketTrace(NamedTuple):
    """A Mahimahi trace: the times at which one packet may cross the link, in each direction."""

    up_s: Floats
    down_s: Floats


class Arrival(NamedTuple):
    """One request: when it is made, and the lengths of its prompt and its reply."""

    at_s: float
    prompt_tokens: int
    reply_tokens: int


def read_link(path: Path) -> Series | PacketTrace:
    """Reads a Mahimahi trace, whose lines are plain integers, or else a CSV of the signal-to-noise ratio over time."""
    text = read_text(path)
    first_line = text.lstrip().partition("\n")[0]
    if first_line.strip().isdigit():
        return _parse_mahimahi_pair(text, path)
    return _parse_snr(text, path)


def _parse_mahimahi_pair(text: str, path: Path) -> PacketTrace:
    """Loads both NAME.up and NAME.down, given either. A file with no partner serves for both directions."""
    times_s = _parse_mahimahi(text, path)
    if path.suffix == ".up" and (down := path.with_suffix(".down")).exists():
        return PacketTrace(times_s, _parse_mahimahi(read_text(down), down))
    if path.suffix == ".down" and (up := path.with_suffix(".up")).exists():
        return PacketTrace(_parse_mahimahi(read_text(up), up), times_s)
    return PacketTrace(times_s, times_s)


def _parse_mahimahi(text: str, path: Path) -> Floats:
    times_ms: list[int] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line:
            continue
        if not re.fullmatch("[0-9]{1,12}", line) or (times_ms and int(line) < times_ms[-1]):
            raise UsageError(f"line {number} of {path} is {line[:30]!r}; write whole milliseconds that never fall")
        times_ms.append(int(line))
    if not times_ms or times_ms[-1] == 0:
        raise UsageError(f"{path} has no time after 0; write the millisecond of each packet on a line of its own")
    return np.divide(times_ms, 1e3)


def _parse_snr(text: str, path: Path) -> Series:
    """Returns the ratio in dB against the seconds since the first row. Missing values are interpolated."""
    samples = []
    for time, snr in read_columns(text, path, ("Timestamp", "SNR")):
        time_s = time.seconds()
        snr_db = np.nan if snr.text.lower() in _MISSING_SNR else snr.number(-100, 100)
        samples.append((time_s, snr_db))
    samples.sort(key=lambda sample: sample[0])
    timestamps_s, snrs_db = np.array(samples).T

    known = ~np.isnan(snrs_db)
    if not known.any():
        raise UsageError(f"{path} has no value under SNR; give a trace that has some")
    times_s = timestamps_s - timestamps_s[0] + _offsets_within_tick(timestamps_s)
    return Series(times_s, np.interp(times_s, times_s[known], snrs_db[known]))


def _offsets_within_tick(timestamps_s: Floats) -> Floats:
    """Spreads rows that share a timestamp evenly over one tick of the logger's clock, which is at most a second."""
    distinct_s, first_rows, ticks, rows_per_tick = np.unique(
        timestamps_s, return_index=True, return_inverse=True, return_counts=True
    )
    tick_s = np.diff(distinct_s).min(initial=1)
    rank_in_tick = np.arange(len(timestamps_s)) - first_rows[ticks]
    return np.asarray(rank_in_tick / rows_per_tick[ticks] * tick_s)


def read_arrivals(path: Path) -> list[Arrival]:
    """Reads requests in the format of Azure's LLM inference traces. They are sorted, and the first is at time 0."""
    arrivals = []
    for time, prompt, reply in read_columns(read_text(path), path, ("TIMESTAMP", "ContextTokens", "GeneratedTokens")):
        arrivals.append(Arrival(time.seconds(), max(1, prompt.count(_MAX_TOKENS)), max(1, reply.count(_MAX_TOKENS))))
    arrivals.sort(key=lambda arrival: arrival.at_s)
    start_s = arrivals[0].at_s
    return [arrival._replace(at_s=arrival.at_s - start_s) for arrival in arrivals]


def read_bler(path: Path) -> dict[int, Series]:
    """Reads one of Sionna's tables. Returns the block error rate against the SNR in dB for each MCS, slowest first."""
    try:
        entries = _read_json(path)["category"]["0"]["index"]["1"]["MCS"]
        curves = {int(mcs): _parse_bler_curve(entry) for mcs, entry in entries.items()}
        if min(curves) < 0 or max(curves) > _MAX_MCS:
            raise ValueError
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise UsageError(
            f"{path} is not a table of block error rates; give one like Sionna's PUSCH_table1.json"
        ) from None
    return {mcs: curves[mcs] for mcs in sorted(curves)}


def _parse_bler_curve(entry: Any) -> Series:
    """Takes the curve of the largest code block size. Raises ValueError if it is not a curve of probabilities."""
    largest_block = max(entry["CBS"], key=int)
    measured = np.array(entry["CBS"][largest_block]["BLER"], float)
    # The rates were sampled, so they can rise slightly with the SNR. Link adaptation needs them never to rise.
    error_rates = np.maximum.accumulate(measured[::-1])[::-1]
    curve = Series(np.array(entry["SNR_db"], float), error_rates)
    if not np.isfinite(curve).all() or (np.diff(curve.points) < 0).any():
        raise ValueError
    # np.interp also rejects a curve that is empty or not flat.
    highest_rate = np.interp(-np.inf, *curve)
    if (measured < 0).any() or highest_rate > 1:
        raise ValueError
    return curve


def read_channel_parameters(path: Path) -> dict[str, Any]:
    """Reads one of Sionna's TR 38.901 parameter files, and returns the `cell` keys of a scenario that it sets."""
    table = _read_json(path)
    try:
        shadowing = {"shadowing": f"{table['sigmaSF']}dB", "shadowing_distance": f"{table['corrDistSF']}m"}
        # A file for a channel with no line of sight has zeros for the Rician K factor.
        if table["muK"] or table["sigmaK"]:
            return shadowing | {"sight": "los", "fading": "rician", "k_factor": f"{table['muK']}dB"}
        return shadowing | {"sight": "nlos", "fading": "rayleigh"}
    except (LookupError, TypeError):
        raise UsageError(
            f"{path} lacks sigmaSF, corrDistSF, muK or sigmaK; give a file like Sionna's UMi_LoS.json"
        ) from None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}; fetch it again") from None
