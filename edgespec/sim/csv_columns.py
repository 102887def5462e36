"""Reads named columns from a CSV file, as its publisher wrote it or as a spreadsheet saved it again.

A spreadsheet may put a title above the header, change the delimiter, and write numbers for its locale. Each function
says which of these forms it accepts. Every error names the line, and the column if it is about one value.
"""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from edgespec.core.errors import UsageError

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 20
_MAX_SECONDS = 1e12
# The units that may end the name of a column of times, as in "Time (ms)".
_TIME_UNITS_S = {"": 1.0, "s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_TIME_NAMES = ("timestamp", "time", "t", "datetime", "elapsed", "elapsedtime")
# The size of the unit, for each name of a column of times.
_TIME_COLUMNS = {name + unit: size_s for name in _TIME_NAMES for unit, size_s in _TIME_UNITS_S.items()}
TIME_COLUMN = ("Timestamp", *_TIME_COLUMNS, "seconds")
# A spreadsheet stores a date as the days since 1900. These are the years 2000 and 2100.
_SERIAL_DATES = (36_526, 73_051)
# Serial dates with this mean gap are a quarter of an hour apart. As seconds, they would be 10 ms apart.
_MAX_SERIAL_GAP = 0.01
# The 5G dataset writes its times as 2020.02.27_20.35.10.
_DOTTED_DATE = re.compile(r"^(\d{4})[./](\d\d)[./](\d\d)[_ ](\d\d)[.:](\d\d)[.:]")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.\s']\d{3})+")


class CsvValue(NamedTuple):
    """One field's text, and its column's header. `place` names its line and file, for error messages."""

    text: str
    column: str
    place: str

    def seconds(self) -> float:
        """Parses a date with its year first, which is in UTC unless it has a time zone, or else a number.

        The number is in seconds, unless the column's name ends in another unit.
        """
        seconds = _to_float(self.text) * _TIME_COLUMNS.get(_column_name(self.column), 1.0)
        if abs(seconds) < _MAX_SECONDS:
            return seconds
        if not math.isnan(seconds):
            raise self.expected("seconds, or name the unit in the header, as in time_ms")
        try:
            moment = datetime.fromisoformat(_DOTTED_DATE.sub(r"\1-\2-\3 \4:\5:", self.text))
        except ValueError:
            raise self.expected("it as 2024-01-31 12:00:00, or in seconds") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def number(self, lowest: float, highest: float) -> float:
        """Parses a number with a decimal point or a decimal comma."""
        number = _to_float(self.text)
        if not lowest <= number <= highest:
            raise self.expected(f"a number from {lowest:g} to {highest:g}")
        return number

    def count(self, highest: float) -> int:
        """Parses a whole number, which may have thousands separators."""
        digits = re.sub(r"\D", "", self.text) if _GROUPED_THOUSANDS.fullmatch(self.text) else self.text
        number = _to_float(digits)
        if not (0 <= number <= highest and number.is_integer()):
            raise self.expected(f"a whole number from 0 to {highest:g}")
        return int(number)

    def expected(self, what: str) -> UsageError:
        found = repr(self.text[:40]) if self.text else "an empty cell"
        return UsageError(f"{self.place} has {found} in the column {self.column[:40]!r}; write {what}")


class _Table(NamedTuple):
    header: list[str]
    # The rows below the header, each with the number of its line.
    body: Iterator[tuple[int, list[str]]]
    delimiter: str


def read_columns(text: str, path: Path, columns: Sequence[Sequence[str]]) -> list[list[CsvValue]]:
    """Returns each row's values in `columns`. A column is given by the names that it may have, the preferred one first.

    The header is among the first 20 rows, and its case, spaces and punctuation are ignored. The delimiter is the one
    that splits the header into those names. Blank rows and repeats of the header are skipped.
    """
    for table in _candidate_tables(text, path, _DELIMITERS):
        if positions := _find_columns(table.header, columns):
            return _select(table, positions, path)
    wanted = ", ".join(names[0] for names in columns)
    raise UsageError(f"{path} has no header with {wanted}; add one, or give another file")


def read_times(column: Sequence[CsvValue]) -> list[float]:
    """Parses a column of times into seconds. Refuses two forms that only the whole column shows to be ambiguous."""
    times_s = [value.seconds() for value in column]

    has_no_unit = _column_name(column[0].column) in _TIME_NAMES
    earliest, latest = _SERIAL_DATES
    mean_gap = (max(times_s) - min(times_s)) / len(times_s)
    if has_no_unit and earliest <= min(times_s) <= max(times_s) <= latest and 0 < mean_gap < _MAX_SERIAL_GAP:
        raise column[0].expected("it as 2024-01-31 12:00:00 if it is a spreadsheet's date, or name the column time_s")

    # Beside a plain 500, the zeros that end 1,500 or 1.500 are not those of a fraction.
    ungrouped = [value for value in column if not _GROUPED_THOUSANDS.fullmatch(value.text)]
    if ungrouped and all(re.fullmatch("[0-9]{1,3}", value.text) for value in ungrouped):
        for value in column:
            if _GROUPED_THOUSANDS.fullmatch(value.text) and value.text.endswith("0"):
                raise value.expected("times without thousands separators")
    return times_s


def has_columns(text: str, path: Path, columns: Sequence[Sequence[str]]) -> bool:
    """Whether `read_columns` would find a header."""
    return any(_find_columns(table.header, columns) for table in _candidate_tables(text, path, _DELIMITERS))


def read_lone_column(text: str, path: Path, names: Sequence[str]) -> list[CsvValue] | None:
    """Returns the values of a file whose header has one of `names` and no other name, or None for any other file.

    Columns with no name, such as the index that pandas writes, do not count.
    """
    # The comma is tried last, because below a header that has none, it is a decimal comma.
    for table in _candidate_tables(text, path, _DELIMITERS[::-1]):
        named = [field for field in table.header if field.strip()]
        is_split = not set(_DELIMITERS) & set("".join(named))
        if len(named) == 1 and is_split and (positions := _find_columns(table.header, [names])):
            return [value for (value,) in _select(table, positions, path)]
    return None


def _candidate_tables(text: str, path: Path, delimiters: str) -> Iterator[_Table]:
    """Yields each way to read the text: with each delimiter, and with each of the first rows as the header."""
    for delimiter in delimiters:
        rows = _rows(text, path, delimiter)
        for _, header in islice(rows, _MAX_HEADER_ROW):
            yield _Table(header, rows, delimiter)


def _rows(text: str, path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # A line of spaces is a blank line, and not an empty cell.
    lines = (line if line.strip() else "" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for fields in reader:
            yield reader.line_num, fields
    except csv.Error as error:
        raise UsageError(f"{path} is not CSV: {error}; save it as CSV") from None


def _find_columns(header: list[str], columns: Sequence[Sequence[str]]) -> list[int] | None:
    """Returns the position of each column in `header`, or None if one is missing."""
    header_names = [_column_name(field) for field in header]
    positions = []
    for names in columns:
        present = [name for name in map(_column_name, names) if name in header_names]
        if not present:
            return None
        positions.append(header_names.index(present[0]))
    return positions


def _select(table: _Table, positions: list[int], path: Path) -> list[list[CsvValue]]:
    header, body, delimiter = table
    rows = []
    for line_number, fields in body:
        # In a file of one column, a quoted empty cell is how pandas writes a missing value.
        is_missing_value = len(header) == 1 and fields == [""]
        if (_is_blank(fields) and not is_missing_value) or fields == header:
            continue
        place = f"line {line_number} of {path}"
        if not _is_blank(fields[len(header) :]):
            raise UsageError(f"{place} has more cells than the header; quote any with {delimiter}")
        padded = fields + [""] * len(header)
        rows.append([CsvValue(padded[at].strip(), header[at].strip(), place) for at in positions])
    if not rows:
        raise UsageError(f"{path} has a header and no rows; give a whole trace")
    return rows


def _column_name(field: str) -> str:
    # Case folding turns the micro sign into the Greek letter.
    return re.sub(r"[\W_]", "", field.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))


def _is_blank(fields: list[str]) -> bool:
    return not "".join(fields).strip()


def _to_float(text: str) -> float:
    """Returns NaN, which fails every range check, if the text is not a number."""
    try:
        return float(text.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        return math.nan
