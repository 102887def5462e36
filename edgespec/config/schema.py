"""Reads tables of settings into dataclasses, and writes them back.

A field's name gives its key and its units: `rtt_s` is written `rtt = "20ms"`. `Annotated[float, lowest, highest]` gives
its limits. Any value may also come as text, as from a command line.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from edgespec.config.units import BY_SUFFIX, Units, format_quantity, parse_quantity
from edgespec.core.errors import UsageError, suggest

_T = TypeVar("_T")
_PLAIN = {"": 1.0, "%": 0.01}


class Span(NamedTuple):
    """One value, or a range to draw from evenly: `"100m..500m"`."""

    low: float
    high: float

    def at(self, fraction: float) -> float:
        return self.low + fraction * (self.high - self.low)


def read(kind: type[_T], table: object, where: str = "") -> _T:
    """`where` is the table's own key, with a dot after it."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{where[:-1]} must be a table; write [{where[:-1]}] and its keys below")
    known = {_split(field.name)[0]: field for field in (fields(kind) if is_dataclass(kind) else ()) if field.init}
    hints, values = get_type_hints(kind, include_extras=True), {}
    for key, value in table.items():
        if key not in known:
            raise UsageError(
                f"unknown key {where + key!r}; {suggest(key, known) if known else 'there are none to set'}"
            )
        name = known[key].name
        values[name] = _read(hints[name], value, where + key, _split(name)[1])
    for key, field in known.items():
        if field.name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise UsageError(f"the key {where}{key} is missing; add it")
    return kind(**values)


def write(value: Any, units: Units | None = None) -> Any:
    """What `read` would turn into `value`, with every default spelled out."""
    if is_dataclass(value):
        given = ((*_split(field.name), getattr(value, field.name)) for field in fields(value) if field.init)
        return {key: write(each, units) for key, units, each in given if each is not None}
    if isinstance(value, Mapping):
        return {str(key): write(each, units) for key, each in value.items() if each is not None}
    if isinstance(value, Span):
        low, high = (write(each, units) for each in value)
        return low if low == high else f"{low}..{high}"
    return format_quantity(value, units) if units else value


def _split(name: str) -> tuple[str, Units | None]:
    suffix = next((suffix for suffix in BY_SUFFIX if name.endswith(suffix)), "")
    return name.removesuffix(suffix), BY_SUFFIX.get(suffix)


def _read(kind: Any, value: Any, key: str, units: Units | None, limits: tuple[Any, ...] = ()) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _read(arguments[0], value, key, units, arguments[1:])
    if origin in (Union, UnionType):
        if NoneType in arguments and value in (None, "none"):
            return None
        return _read(arguments[0], value, key, units, limits)
    if origin is Literal:
        spelled = {str(choice).lower(): choice for choice in arguments}
        if (word := str(value).strip().lower()) not in spelled:
            raise UsageError(f"{key} is {value!r}; {suggest(word, spelled)}")
        return spelled[word]
    if origin is dict:
        if not isinstance(value, Mapping):
            raise UsageError(f"{key} must be a table; write [{key}] and its keys below")
        return {name: _read(arguments[1], each, f"{key}.{name}", units, limits) for name, each in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return read(kind, value, f"{key}.")
    if kind is Span:
        ends = [
            _number(each, key, units, limits) for each in (value if type(value) is list else str(value).split(".."))
        ]
        if not 1 <= len(ends) <= 2 or ends[0] > ends[-1]:
            raise UsageError(f"{key} is {value!r}; give one value, or a range as LOW..HIGH")
        return Span(ends[0], ends[-1])
    if kind in (int, float):
        number = _number(value, key, units, limits)
        if kind is int and not number.is_integer():
            raise UsageError(f"{key} is {value!r}; give a whole number")
        return kind(number)
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise UsageError(f"{key} is {value!r}; give true or false")
        return str(value).lower() == "true"
    if kind is str and not isinstance(value, str):
        raise UsageError(f"{key} is {value!r}; give text, in quotes")
    return value


def _number(value: object, key: str, units: Units | None, limits: tuple[Any, ...]) -> float:
    unit = next(iter(units or _PLAIN))
    lowest, highest = limits or (f"-1e15{unit}", f"1e15{unit}")
    return parse_quantity(key, str(value), units or _PLAIN, str(lowest), str(highest))
