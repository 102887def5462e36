"""Quantities as people type them, such as `20ms` or `5mbit`, read into SI units."""

import re
from collections.abc import Mapping

from edgespec.core.errors import UsageError

Units = Mapping[str, float]

SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
# Not `mbps`, which means megabits to most people and megabytes to tc.
BITS_PER_SECOND = {"bit": 1.0, "kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
FRACTION = {"%": 0.01}
WATTS = {"mW": 1e-3, "W": 1.0}
# By the ending of a name, longest first.
BY_SUFFIX: Mapping[str, Units] = {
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
_TYPESET = str.maketrans({"\N{MICRO SIGN}": "u", "\N{GREEK SMALL LETTER MU}": "u", "\N{MINUS SIGN}": "-", "\xa0": " "})


def parse_quantity(name: str, text: str, units: Units, lowest: str, highest: str) -> float:
    """The value of the setting `name`, which must lie within limits that are written in the same units."""
    value, low, high = (_value(name, each, units) for each in (text, lowest, highest))
    if not low <= value <= high:
        raise UsageError(f"{name}={text.strip()!r} is out of range; give a value from {lowest} to {highest}")
    return value


def format_quantity(value: float, units: Units) -> str:
    """In the unit that suits it. It reads back as the same value."""
    texts = {f"{value / size:.15g}{unit}": abs(value / size) for unit, size in units.items()}
    return min(texts, key=lambda text: (_value("", text, units) != value, not 1 <= texts[text] < 1000, len(text)))


def _value(name: str, text: str, units: Units) -> float:
    if match := _QUANTITY.fullmatch(text.translate(_TYPESET).lower()):
        number, sizes = float(match[1]), {unit.lower(): size for unit, size in units.items()}
        if match[2] in sizes:
            return float(f"{number * sizes[match[2]]:.15g}")
        if number == 0 and not match[2]:
            return 0.0
    wanted = "a number" if "" in units else f"a number and its unit ({', '.join(units)})"
    raise UsageError(f"cannot read {name}={text.strip()!r}; give {wanted}")
