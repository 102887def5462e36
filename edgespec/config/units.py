"""Converts between quantities as people type them, such as `20ms` or `5mbit`, and numbers in SI units."""

import re
from collections.abc import Mapping

from edgespec.core.errors import UsageError

# Each unit's spelling, and its size in SI units.
Units = Mapping[str, float]

SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
# There is no `mbps`, because it means megabits to most people but megabytes to Linux's tc.
BITS_PER_SECOND = {"bit": 1.0, "kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
FRACTION = {"%": 0.01}
WATTS = {"mW": 1e-3, "W": 1.0}
# The units of a setting, by the suffix of its name. The first match counts, so `_per_s` must come before `_s`.
BY_SUFFIX: Mapping[str, Units] = {
    "_j_per_bit": {"nJ/bit": 1e-9, "uJ/bit": 1e-6, "mJ/Mbit": 1e-9, "J/bit": 1.0},
    "_per_s": {"/min": 1 / 60, "/s": 1.0},
    "_bps": BITS_PER_SECOND,
    "_dbm": {"dBm": 1.0},
    "_mps": {"km/h": 1 / 3.6, "m/s": 1.0},
    "_db": {"dB": 1.0},
    "_hz": {"Hz": 1.0, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9},
    "_j": {"mJ": 1e-3, "J": 1.0},
    "_m": {"m": 1.0, "km": 1e3},
    "_s": SECONDS,
    "_w": WATTS,
}

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(\S*)\s*", re.ASCII)
# Characters that come with a quantity that is pasted from a document.
_TO_ASCII = str.maketrans(
    {"\N{MICRO SIGN}": "u", "\N{GREEK SMALL LETTER MU}": "u", "\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " "}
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


def _to_si(name: str, text: str, units: Units) -> float:
    """A unit may be written in either case, and zero needs no unit."""
    if match := _QUANTITY.fullmatch(text.translate(_TO_ASCII).lower()):
        number = float(match[1])
        unit = match[2]
        sizes = {spelling.lower(): size for spelling, size in units.items()}
        if unit in sizes:
            # Rounding to 15 digits removes the error of the multiplication, so that 9ms equals 0.009s.
            return float(f"{number * sizes[unit]:.15g}")
        if number == 0 and not unit:
            return 0.0
    wanted = "a number" if "" in units else f"a number and its unit ({', '.join(units)})"
    raise UsageError(f"cannot read {name}={text.strip()!r}; give {wanted}")
