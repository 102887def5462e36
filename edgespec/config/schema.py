"""Reads a table of settings into a dataclass, and writes a dataclass back as a table.

The dataclass is the schema. A field's name gives its key and its units, and `Annotated` gives its limits. So the field

    rtt_s: Annotated[float, "0ms", "10s"] = 0.02

is set by `rtt = "20ms"`, and holds seconds. A field may be a number, a bool, a string, a `Literal`, a `Span`, a dict, a
nested dataclass, or one of these or None. A union of a `Literal` and a dataclass takes either a name or a table. Any
value may also be given as text, as it is on a command line.
"""

from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from edgespec.config.units import BY_SUFFIX, NOISE_DENSITY, Units, format_quantity, parse_quantity, split_quantity
from edgespec.core.errors import UsageError, suggest

_T = TypeVar("_T")
# The lowest and highest value of a field, as `Annotated` gives them. Empty if it gives none.
_Limits = tuple[Any, ...]
# A number that has no unit may also be written as a percentage.
_UNITLESS = {"": 1.0, "%": 0.01}


class Span(NamedTuple):
    """A range to draw from uniformly, written `"100m..500m"`. A single value is a range whose ends are equal."""

    low: float
    high: float

    def at(self, fraction: float) -> float:
        return self.low + fraction * (self.high - self.low)


def read(kind: type[_T], table: object, where: str = "") -> _T:
    """Returns the dataclass `kind`, filled in from `table`.

    Errors put `where` before each key that they name. For a nested table it is that table's key and a dot: "cell.".
    """
    if not isinstance(table, Mapping):
        raise _not_a_table(where.removesuffix("."))
    fields_by_key = _fields_by_key(kind)
    annotations = get_type_hints(kind, include_extras=True)
    values = {}
    for key, value in table.items():
        if key not in fields_by_key:
            advice = suggest(key, fields_by_key) if fields_by_key else "there are none to set"
            raise UsageError(f"unknown key {where + key!r}; {advice}")
        name = fields_by_key[key].name
        values[name] = _read_value(annotations[name], value, where + key, _units_of(name))
    for key, field in fields_by_key.items():
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in values:
            raise UsageError(f"the key {where}{key} is missing; add it")
    return kind(**values)


def write(value: Any, units: Units | None = None) -> Any:
    """The inverse of `read`. Defaults are written too, but a None is left out, because TOML cannot express it."""
    if is_dataclass(value):
        table = {}
        for field in fields(value):
            if field.init and getattr(value, field.name) is not None:
                table[_key_of(field.name)] = write(getattr(value, field.name), _units_of(field.name))
        return table
    if isinstance(value, Mapping):
        return {str(key): write(item, units) for key, item in value.items() if item is not None}
    if isinstance(value, Span):
        low = write(value.low, units)
        high = write(value.high, units)
        return low if low == high else f"{low}..{high}"
    return format_quantity(value, units) if units else value


def _fields_by_key(kind: type) -> dict[str, Field[Any]]:
    """A class that is not a dataclass, such as a user's policy with no parameters, has no fields to set."""
    if not is_dataclass(kind):
        return {}
    return {_key_of(field.name): field for field in fields(kind) if field.init}


def _unit_suffix(field_name: str) -> str:
    return next((suffix for suffix in BY_SUFFIX if field_name.endswith(suffix)), "")


def _key_of(field_name: str) -> str:
    return field_name.removesuffix(_unit_suffix(field_name))


def _units_of(field_name: str) -> Units | None:
    if field_name == "noise_dbm":
        return NOISE_DENSITY
    return BY_SUFFIX.get(_unit_suffix(field_name))


def _read_value(kind: Any, value: Any, key: str, units: Units | None, limits: _Limits = ()) -> Any:
    """Converts `value` to the type annotation `kind`. Errors call the value `key`."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is Annotated:
        return _read_value(arguments[0], value, key, units, limits=arguments[1:])
    if origin in (Union, UnionType):
        if NoneType in arguments and value in (None, "none"):
            return None
        return _read_value(_member_for(value, arguments), value, key, units, limits)
    if origin is Literal:
        return _read_choice(value, key, arguments)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise _not_a_table(key)
        return {name: _read_value(arguments[1], item, f"{key}.{name}", units, limits) for name, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return read(kind, value, f"{key}.")
    if kind is Span:
        return _read_span(value, key, units, limits)
    if kind is float:
        return _read_number(value, key, units, limits)
    if kind is int:
        return _read_whole_number(value, key, units, limits)
    if kind is bool:
        return _read_bool(value, key)
    if kind is str and not isinstance(value, str):
        raise UsageError(f"{key} is {value!r}; give text, in quotes")
    return value


def _member_for(value: object, members: tuple[Any, ...]) -> Any:
    """Chooses among the members of a union. A table is read as its dataclass, and anything else as another member."""
    kinds = [member for member in members if member is not NoneType]
    fitting = [kind for kind in kinds if is_dataclass(kind) == isinstance(value, Mapping)]
    return (fitting or kinds)[0]


def _read_choice(value: object, key: str, choices: tuple[Any, ...]) -> Any:
    by_spelling = {str(choice).lower(): choice for choice in choices}
    spelling = str(value).strip().lower()
    if spelling not in by_spelling:
        raise UsageError(f"{key} is {value!r}; {suggest(spelling, by_spelling)}")
    return by_spelling[spelling]


def _read_span(value: object, key: str, units: Units | None, limits: _Limits) -> Span:
    written_ends = value if type(value) is list else str(value).split("..")
    if units and len(written_ends) == 2:
        written_ends = _with_shared_unit(str(written_ends[0]), str(written_ends[1]))
    ends = [_read_number(end, key, units, limits) for end in written_ends]
    if not 1 <= len(ends) <= 2 or ends[0] > ends[-1]:
        raise UsageError(f"{key} is {value!r}; give one value, or a range as LOW..HIGH")
    return Span(ends[0], ends[-1])


def _with_shared_unit(low: str, high: str) -> list[str]:
    """A range such as "100..500m" writes its unit only once."""
    low_quantity = split_quantity(low)
    high_quantity = split_quantity(high)
    if low_quantity and high_quantity and not low_quantity[1]:
        return [low + high_quantity[1], high]
    return [low, high]


def _read_number(value: object, key: str, units: Units | None, limits: _Limits) -> float:
    units = units or _UNITLESS
    if not limits:
        any_unit = next(iter(units))
        limits = (f"-1e15{any_unit}", f"1e15{any_unit}")
    lowest, highest = limits
    return parse_quantity(key, str(value), units, str(lowest), str(highest))


def _read_whole_number(value: object, key: str, units: Units | None, limits: _Limits) -> int:
    number = _read_number(value, key, units, limits)
    if not number.is_integer():
        raise UsageError(f"{key} is {value!r}; give a whole number")
    return int(number)


def _read_bool(value: object, key: str) -> bool:
    spelling = str(value).lower()
    if spelling not in ("true", "false"):
        raise UsageError(f"{key} is {value!r}; give true or false")
    return spelling == "true"


def _not_a_table(key: str) -> UsageError:
    return UsageError(f"{key} must be a table; write [{key}] and its keys below")
