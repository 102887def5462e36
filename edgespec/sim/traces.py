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
from edgespec.sim.csv_columns import TIME_COLUMN, CsvValue, has_columns, read_columns, read_lone_column, read_times

_SNR_COLUMN = ("SNR", "SNR (dB)", "SINR", "SINR (dB)")
_PROMPT_COLUMN = ("ContextTokens", "prompt_tokens", "input_tokens", "request_tokens")
_REPLY_COLUMN = ("GeneratedTokens", "reply_tokens", "output_tokens", "response_tokens", "completion_tokens")
_MISSING_SNR = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_MAX_SNR_DB = 100
# The time between the rows of a trace that has no times. The public 5G traces have the same.
_SNR_PERIOD_S = 1.0
_PLAIN_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_MAX_TOKENS = 1e9
# The highest modulation and coding scheme (MCS) in the 3GPP table that radio/link_adaptation.py uses.
_MAX_MCS = 27
_CHANNEL_FIGURES = ("sigmaSF", "corrDistSF", "muK", "sigmaK")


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
    """Reads a Mahimahi trace, or a CSV of the signal-to-noise ratio (SNR) with or without a column of times."""
    text = read_text(path)
    first_value = _bare_value(text.lstrip().partition("\n")[0])
    if _PLAIN_NUMBER.fullmatch(first_value) or (first_value and first_value.lower() in _MISSING_SNR):
        return _parse_bare_snrs(text, path) if _is_list_of_snrs(text, path) else _parse_mahimahi_pair(text, path)
    has_times = has_columns(text, path, (TIME_COLUMN, _SNR_COLUMN))
    if not has_times and (snrs := read_lone_column(text, path, _SNR_COLUMN)):
        return _evenly_sampled(snrs, path)
    return _parse_timed_snrs(text, path)


def _bare_value(line: str) -> str:
    """Removes the quotes and the closing delimiter that a spreadsheet may put around a line's only value."""
    return line.strip().rstrip(",;").strip('"')


def _is_list_of_snrs(text: str, path: Path) -> bool:
    """Bare numbers such as 5, 10, 15 are valid as SNRs and as Mahimahi's milliseconds, so the file's name decides.

    A Mahimahi trace that has been saved as CSV is still known by its last time, which is too high for an SNR.
    """
    is_named_so = re.search(r"si?nr|\.[ct]sv$", path.name, re.IGNORECASE) and path.suffix not in (".up", ".down")
    last_line = _bare_value(text.rstrip().rpartition("\n")[2])
    ends_in_a_time = re.fullmatch("[0-9]{1,12}", last_line) and int(last_line) > _MAX_SNR_DB
    return bool(is_named_so and not ends_in_a_time)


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
            advice = "write whole milliseconds that never fall, or if these are SNRs, put the header SNR above them"
            raise UsageError(f"line {number} of {path} is {line[:30]!r}; {advice}")
        times_ms.append(int(line))
    if not times_ms or times_ms[-1] == 0:
        raise UsageError(f"{path} has no time after 0; write the millisecond of each packet on a line of its own")
    return np.divide(times_ms, 1e3)


def _parse_bare_snrs(text: str, path: Path) -> Series:
    lines = enumerate(text.split("\n"), 1)
    snrs = [CsvValue(_bare_value(line), "SNR", f"line {number} of {path}") for number, line in lines if line.strip()]
    return _evenly_sampled(snrs, path)


def _evenly_sampled(snrs: list[CsvValue], path: Path) -> Series:
    return _with_gaps_filled(np.arange(len(snrs)) * _SNR_PERIOD_S, np.array([_snr_db(snr) for snr in snrs]), path)


def _parse_timed_snrs(text: str, path: Path) -> Series:
    """Returns the ratio in dB against the seconds since the first row."""
    times, snrs = zip(*read_columns(text, path, (TIME_COLUMN, _SNR_COLUMN)), strict=True)
    samples = list(zip(read_times(times), map(_snr_db, snrs), strict=True))
    samples.sort(key=lambda sample: sample[0])
    timestamps_s, snrs_db = np.array(samples).T
    times_s = timestamps_s - timestamps_s[0] + _offsets_within_tick(timestamps_s)
    return _with_gaps_filled(times_s, snrs_db, path)


def _snr_db(snr: CsvValue) -> float:
    """Returns NaN for a value that is missing."""
    if snr.text.lower() in _MISSING_SNR:
        return np.nan
    return snr._replace(text=snr.text.removesuffix("dB")).number(-_MAX_SNR_DB, _MAX_SNR_DB)


def _with_gaps_filled(times_s: Floats, snrs_db: Floats, path: Path) -> Series:
    known = ~np.isnan(snrs_db)
    if not known.any():
        raise UsageError(f"{path} has no value under SNR; give a trace that has some")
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
    rows = read_columns(read_text(path), path, (TIME_COLUMN, _PROMPT_COLUMN, _REPLY_COLUMN))
    times, prompts, replies = zip(*rows, strict=True)
    arrivals = []
    for at_s, prompt, reply in zip(read_times(times), prompts, replies, strict=True):
        arrivals.append(Arrival(at_s, max(1, prompt.count(_MAX_TOKENS)), max(1, reply.count(_MAX_TOKENS))))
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
    figures = [_figure(table, key) for key in _CHANNEL_FIGURES]
    for key, figure in zip(_CHANNEL_FIGURES, figures, strict=True):
        if not np.isfinite(figure):
            raise UsageError(f"{path} lacks a number for {key}; give a file like Sionna's UMi_LoS.json")
    shadowing_db, distance_m, k_factor_db, k_deviation_db = figures
    shadowing = {"shadowing": f"{shadowing_db}dB", "shadowing_distance": f"{distance_m}m"}
    # A file for a channel with no direct ray has zeros for the Rician K factor.
    if k_factor_db or k_deviation_db:
        return shadowing | {"sight": "los", "fading": "rician", "k_factor": f"{k_factor_db}dB"}
    if _is_outdoor_to_indoor(table, path):
        # TR 38.901 still draws a line of sight for the part of the path that is outdoors.
        return shadowing | {"sight": "random", "fading": "rayleigh", "building": "low-loss"}
    return shadowing | {"sight": "nlos", "fading": "rayleigh"}


def _is_outdoor_to_indoor(table: dict[str, Any], path: Path) -> bool:
    """A file does not say which channel it describes, but the urban O2I ones differ from the rest in their clusters.

    They have 12, each with 4 dB of shadowing (`zeta`). The urban NLOS files have 19 or 20, with 3 dB.
    """
    return "o2i" in path.name.lower() or (_figure(table, "numClusters"), _figure(table, "zeta")) == (12, 4)


def _figure(table: Any, key: str) -> float:
    """Returns NaN if the JSON has no number under `key`."""
    try:
        return float(table[key])
    except (LookupError, TypeError, ValueError, OverflowError):
        return np.nan


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}; fetch it again") from None
