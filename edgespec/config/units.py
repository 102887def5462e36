"""Converts between quantities as people type them, such as `20ms` or `5mbit`, and numbers in SI units.

A table of `Units` has the spellings that edgespec writes and that its errors list. More are read: other names for the
same dimension, such as `1h` or `60mph`, and a power in dBm where watts are wanted, or the other way round.
"""

import math
import re
from collections.abc import Callable, Mapping

from edgespec.core.errors import UsageError

# Each unit's spelling, and its size in SI units.
Units = Mapping[str, float]

SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
BITS_PER_SECOND = {"bit": 1.0, "kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
FRACTION = {"%": 0.01}
WATTS = {"mW": 1e-3, "W": 1.0}
# Stored scenarios write a noise density as plain dBm.
NOISE_DENSITY = {"dBm": 1.0, "dBm/Hz": 1.0}
# The units of a setting, by the suffix of its name. The first match counts, so `_per_s` must come before `_s`.
BY_SUFFIX: Mapping[str, Units] = {
    "_per_s": {"/min": 1 / 60, "/s": 1.0},
    "_bps": BITS_PER_SECOND,
    "_dbm": {"dBm": 1.0},
    "_mps": {"km/h": 1 / 3.6, "m/s": 1.0},
    "_db": {"dB": 1.0},
    "_hz": {"Hz": 1.0, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9},
    "_j": {"nJ": 1e-9, "mJ": 1e-3, "J": 1.0},
    "_m": {"m": 1.0, "km": 1e3},
    "_s": SECONDS,
    "_w": WATTS,
}

# Further spellings that are read. Each table joins the `Units` that have its key, and its sizes are in SI units too.
_OTHER_SPELLINGS: Mapping[str, Units] = {
    "s": {
        "ns": 1e-9,
        "usec": 1e-6,
        **dict.fromkeys(("msec", "millisecond", "milliseconds"), 1e-3),
        **dict.fromkeys(("sec", "secs", "second", "seconds"), 1.0),
        **dict.fromkeys(("mins", "minute", "minutes"), 60.0),
        **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
        **dict.fromkeys(("d", "day", "days"), 86400.0),
    },
    "/s": {"/sec": 1.0, "/second": 1.0, "/minute": 1 / 60, **dict.fromkeys(("/h", "/hr", "/hour"), 1 / 3600)},
    # There is no `mbps` in small letters, because Linux's tc means megabytes by it.
    "bit": {
        **dict.fromkeys(("bit/s", "b/s", "bps"), 1.0),
        **dict.fromkeys(("kbit/s", "kb/s", "Kb/s", "kbps", "Kbps"), 1e3),
        **dict.fromkeys(("Mbit/s", "Mb/s", "Mbps"), 1e6),
        **dict.fromkeys(("Gbit/s", "Gb/s", "Gbps"), 1e9),
    },
    "m/s": {**dict.fromkeys(("kph", "kmh", "kmph", "km/hr"), 1 / 3.6), "mph": 0.44704, "m/sec": 1.0},
    "m": {"cm": 0.01, **dict.fromkeys(("metre", "metres", "meter", "meters"), 1.0), "ft": 0.3048, "mi": 1609.344},
    "dB": {"dBi": 1.0},
    "W": {"uW": 1e-6, "watt": 1.0, "watts": 1.0, "kW": 1e3},
    "J": {"pJ": 1e-12, "uJ": 1e-6, "kJ": 1e3, "mWh": 3.6, "Wh": 3600.0},
}


def dbm_to_watts(dbm: float) -> float:
    # The cap is far beyond every limit, and keeps the power from overflowing.
    return float(10 ** (min(dbm, 3000) / 10 - 3))


def _watts_to_dbm(watts: float) -> float:
    return 10 * math.log10(watts) + 30 if watts > 0 else -math.inf


# Units that take more than a factor to convert. Only the first table whose key is among the `Units` joins them, so a
# noise density takes no plain watts, which would be the noise of a whole band.
_CONVERSIONS: Mapping[str, Mapping[str, Callable[[float], float]]] = {
    "dBm/Hz": {
        "dBW/Hz": lambda dbw: dbw + 30,
        "dBm/MHz": lambda dbm: dbm - 60,
        "W/Hz": _watts_to_dbm,
        "mW/Hz": lambda milliwatts: _watts_to_dbm(milliwatts / 1e3),
    },
    "dBm": {
        "dBW": lambda dbw: dbw + 30,
        "uW": lambda microwatts: _watts_to_dbm(microwatts / 1e6),
        "mW": lambda milliwatts: _watts_to_dbm(milliwatts / 1e3),
        "W": _watts_to_dbm,
    },
    "W": {"dBm": dbm_to_watts, "dBW": lambda dbw: dbm_to_watts(dbw + 30)},
}

# A unit may be written in either case, except for these. MW is not mW, and MB/s is not Mb/s.
_CASE_MATTERS = re.compile(r"M[WJ].*|(?i:[kmgt]i?b|([kmgt]i?)?b(ps|/s))")
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*(?: / \S+)?)", re.ASCII)
# Characters that come with a quantity that is pasted from a document.
_TO_ASCII = str.maketrans(
    dict.fromkeys("\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}", "u")
    | dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
)


def parse_quantity(name: str, text: str, units: Units, lowest: str, highest: str) -> float:
    """Returns `text`, the value of the setting `name`, in SI units. The limits are quantities too, such as "10s"."""
    value = _to_si(name, text, units)
    if not _to_si(name, lowest, units) <= value <= _to_si(name, highest, units):
        raise UsageError(f"{name}={text.strip()!r} is out of range; give a value from {lowest} to {highest}")
    return value


def format_quantity(value: float, units: Units) -> str:
    """Writes `value` in the unit that suits it best.

    Above all, the text should parse back to the same value. Next, its number should be from 1 to 1000. Last, it should
    be short.
    """
    ranks = {}
    for unit, size in units.items():
        number = value / size
        text = f"{number:.15g}{unit}"
        is_inexact = _to_si("", text, units) != value
        is_unwieldy = not 1 <= abs(number) < 1000
        ranks[text] = (is_inexact, is_unwieldy, len(text))
    return min(ranks, key=lambda text: ranks[text])


def split_quantity(text: str) -> tuple[float, str] | None:
    """Returns the number and the unit as they are written, or None if `text` does not start with a number."""
    match = _QUANTITY.fullmatch(text.translate(_TO_ASCII).strip())
    return (float(match[1]), match[2].replace(" ", "")) if match else None


def _to_si(name: str, text: str, units: Units) -> float:
    """Zero needs no unit."""
    if quantity := split_quantity(text):
        number, unit = quantity
        value = _convert(number, unit, units)
        if value is not None:
            # Rounding to 15 digits removes the error of the conversion, so that 9ms equals 0.009s.
            return float(f"{value:.15g}")
        if number == 0 and not unit:
            return 0.0
    wanted = "a number" if list(units)[:1] == [""] else f"a number and its unit ({', '.join(units)})"
    raise UsageError(f"cannot read {name}={text.strip()!r}; give {wanted}")


def _convert(number: float, unit: str, units: Units) -> float | None:
    """Returns None if `unit` does not measure what `units` do."""
    for sizes in (units, *(_OTHER_SPELLINGS.get(known, {}) for known in units)):
        for spelling, size in sizes.items():
            if _is_spelling_of(unit, spelling):
                return number * size
    conversions = next((table for known, table in _CONVERSIONS.items() if known in units), {})
    for spelling, convert in conversions.items():
        if _is_spelling_of(unit, spelling):
            return convert(number)
    return None


def _is_spelling_of(written: str, unit: str) -> bool:
    return written == unit or (written.lower() == unit.lower() and not _CASE_MATTERS.fullmatch(written))
