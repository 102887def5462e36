"""Reads recorded links and arrivals, and tables of radio measurements."""

import csv
import io
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgespec.config.files import read_text
from edgespec.core.errors import UsageError
from edgespec.core.sampling import Floats

_MISSING = ("", "-", "na", "n/a", "nan", "null")
_HEADER_ROWS = 20


class Series(NamedTuple):
    """Values at ascending points, to interpolate between."""

    points: Floats
    values: Floats


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    reply_tokens: int


def read_link(path: Path) -> Series | tuple[Floats, Floats]:
    """A CSV's dB by seconds, or the seconds at which Mahimahi lets a packet leave: up, and down.

    Either file of a Mahimahi pair names both.
    """
    text = read_text(path)
    if not text.lstrip().partition("\n")[0].strip().isdigit():
        return _snr(text, path)
    own, other = _opportunities(text, path), path.with_suffix(".down" if path.suffix == ".up" else ".up")
    theirs = _opportunities(read_text(other), other) if path.suffix in (".up", ".down") and other.exists() else own
    return (own, theirs) if path.suffix == ".up" else (theirs, own)


def _opportunities(text: str, path: Path) -> Floats:
    times: list[int] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line:
            if not re.fullmatch("[0-9]{1,12}", line) or (times and int(line) < times[-1]):
                raise UsageError(f"line {number} of {path} is {line[:30]!r}; write whole milliseconds that never fall")
            times.append(int(line))
    if not (times and times[-1]):
        raise UsageError(f"{path} has no time after 0; write the millisecond of each packet on a line of its own")
    return np.divide(times, 1e3)


def _snr(text: str, path: Path) -> Series:
    """A missing value is bridged from its neighbours, and rows of one second share it evenly."""
    rows = [
        (_time(time, where), np.nan if snr.lower() in _MISSING else _number(snr, where, -100, 100))
        for where, (time, snr) in _rows(text, path, ("Timestamp", "SNR"))
    ]
    times, values = np.array(sorted(rows, key=lambda row: row[0])).T
    _, firsts, which, counts = np.unique(times, return_index=True, return_inverse=True, return_counts=True)
    tick_s = np.diff(np.unique(times)).min(initial=1)
    times = times - times[0] + (np.arange(len(times)) - firsts[which]) / counts[which] * tick_s
    if not (known := ~np.isnan(values)).any():
        raise UsageError(f"{path} has no value under SNR; give a trace that has some")
    return Series(times, np.interp(times, times[known], values[known]))


def read_arrivals(path: Path) -> list[Arrival]:
    rows = [
        (_time(time, where), *(_number(count, where, 0, 1e9, whole=True) for count in counts))
        for where, (time, *counts) in _rows(read_text(path), path, ("TIMESTAMP", "ContextTokens", "GeneratedTokens"))
    ]
    rows.sort(key=lambda row: row[0])
    return [Arrival(time - rows[0][0], max(1, int(prompt)), max(1, int(reply))) for time, prompt, reply in rows]


def read_bler(path: Path) -> dict[int, Series]:
    """For each MCS, the block error rate by dB, for the largest code block. Sampling noise is made monotone."""
    try:
        curves = {}
        for mcs, entry in _json(path)["category"]["0"]["index"]["1"]["MCS"].items():
            errors = np.array(entry["CBS"][max(entry["CBS"], key=int)]["BLER"], float)
            curves[int(mcs)] = curve = Series(
                np.array(entry["SNR_db"], float), np.maximum.accumulate(errors[::-1])[::-1]
            )
            sound = np.isfinite(curve).all() and (np.diff(curve.points) >= 0).all() and (errors >= 0).all()
            if not (sound and 0 <= int(mcs) <= 27 and np.interp(-np.inf, *curve) <= 1):
                raise ValueError
        return {mcs: curves[mcs] for mcs in range(min(curves), 28) if mcs in curves}
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise UsageError(
            f"{path} is not a table of block error rates; give one like Sionna's PUSCH_table1.json"
        ) from None


def read_channel_parameters(path: Path) -> dict[str, Any]:
    """The keys of a cell that one of Sionna's TR 38.901 files sets. Without sight, its K factor is a placeholder."""
    try:
        table = _json(path)
        keys: dict[str, Any] = {"shadowing": f"{table['sigmaSF']}dB", "shadowing_distance": f"{table['corrDistSF']}m"}
        if table["muK"] or table["sigmaK"]:
            return keys | {"sight": "los", "fading": "rician", "k_factor": f"{table['muK']}dB"}
        return keys | {"sight": "nlos", "fading": "rayleigh"}
    except (LookupError, TypeError):
        raise UsageError(
            f"{path} lacks sigmaSF, corrDistSF, muK or sigmaK; give a file like Sionna's UMi_LoS.json"
        ) from None


def _json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}; fetch it again") from None


def _rows(text: str, path: Path, names: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """Where each row is, and its cells under `names`. The header may follow a title, and have any common delimiter."""
    wanted = [name.lower() for name in names]
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for _, row in zip(range(_HEADER_ROWS), reader, strict=False):
                header = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
                if set(wanted) <= set(header):
                    found = False
                    for cells in reader:
                        if "".join(cells).strip() and cells != row:
                            found, where = True, f"line {reader.line_num} of {path}"
                            if "".join(cells[len(header) :]).strip():
                                raise UsageError(f"{where} has more cells than the header; quote any with {delimiter}")
                            cells += [""] * len(header)
                            yield where, [cells[header.index(name)].strip() for name in wanted]
                    if not found:
                        raise UsageError(f"{path} has a header and no rows; give a whole trace")
                    return
    except csv.Error as error:
        raise UsageError(f"{path} is not CSV: {error}; save it as CSV") from None
    raise UsageError(f"{path} has no header with {', '.join(names)}; add one, or give another file")


def _time(text: str, where: str) -> float:
    """Seconds, from a number of them or a date with its year first."""
    if re.fullmatch(r"[0-9]{1,12}([.,][0-9]+)?", text):
        return float(text.replace(",", "."))
    tidy = re.sub(r"^(\d{4})[./](\d\d)[./](\d\d)[_ ](\d\d)[.:](\d\d)[.:]", r"\1-\2-\3 \4:\5:", text)
    try:
        moment = datetime.fromisoformat(tidy)
    except ValueError:
        raise UsageError(
            f"{where} has the time {text[:40]!r}; write it as 2024-01-31 12:00:00, or in seconds"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _number(text: str, where: str, lowest: float, highest: float, *, whole: bool = False) -> float:
    tidy = text.replace("\N{MINUS SIGN}", "-")
    if whole and re.fullmatch(r"[1-9]\d{0,2}([,.\s']\d{3})+", tidy):
        tidy = re.sub(r"\D", "", tidy)
    try:
        number = float(tidy.replace(",", "."))
    except ValueError:
        number = np.nan
    if not lowest <= number <= highest or (whole and not number.is_integer()):
        raise UsageError(f"{where} has {text[:40]!r}; write a {'whole ' * whole}number from {lowest:g} to {highest:g}")
    return number
