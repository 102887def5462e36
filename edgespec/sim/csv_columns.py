"""Reads named columns from a CSV file, as its publisher wrote it or as a spreadsheet saved it again.

A spreadsheet may put a title above the header, change the delimiter, and write numbers for its locale. Each function
says which of these forms it accepts. Every error names the line.
"""

import csv
import io
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from edgespec.core.errors import UsageError

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 20
_SECONDS = re.compile(r"[0-9]{1,12}([.,][0-9]+)?")
# The 5G dataset writes its times as 2020.02.27_20.35.10.
_DOTTED_DATE = re.compile(r"^(\d{4})[./](\d\d)[./](\d\d)[_ ](\d\d)[.:](\d\d)[.:]")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.\s']\d{3})+")


class CsvValue(NamedTuple):
    """One field's text. `place` names its line and file, for error messages."""

    text: str
    place: str

    def seconds(self) -> float:
        """Parses a number of seconds, or a date with its year first. A date with no time zone is in UTC."""
        if _SECONDS.fullmatch(self.text):
            return _to_float(self.text)
        try:
            moment = datetime.fromisoformat(_DOTTED_DATE.sub(r"\1-\2-\3 \4:\5:", self.text))
        except ValueError:
            raise UsageError(
                f"{self.place} has the time {self.text[:40]!r}; write it as 2024-01-31 12:00:00, or in seconds"
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def number(self, lowest: float, highest: float) -> float:
        """Parses a number with a decimal point or a decimal comma."""
        number = _to_float(self.text)
        if not lowest <= number <= highest:
            raise self._expected(f"a number from {lowest:g} to {highest:g}")
        return number

    def count(self, highest: float) -> int:
        """Parses a whole number, which may have thousands separators."""
        digits = re.sub(r"\D", "", self.text) if _GROUPED_THOUSANDS.fullmatch(self.text) else self.text
        number = _to_float(digits)
        if not (0 <= number <= highest and number.is_integer()):
            raise self._expected(f"a whole number from 0 to {highest:g}")
        return int(number)

    def _expected(self, what: str) -> UsageError:
        return UsageError(f"{self.place} has {self.text[:40]!r}; write {what}")


def read_columns(text: str, path: Path, names: Sequence[str]) -> list[list[CsvValue]]:
    """Returns each row's values under `names`, in that order.

    The header is among the first 20 rows, and its case, spaces and punctuation are ignored. The delimiter is the one
    that splits the header into those names. Blank rows and repeats of the header are skipped.
    """
    wanted = [_column_name(name) for name in names]
    try:
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for _, header in zip(range(_MAX_HEADER_ROW), reader, strict=False):
                if set(wanted) <= set(map(_column_name, header)):
                    body = [(reader.line_num, fields) for fields in reader]
                    return _select(header, body, wanted, path, delimiter)
    except csv.Error as error:
        raise UsageError(f"{path} is not CSV: {error}; save it as CSV") from None
    raise UsageError(f"{path} has no header with {', '.join(names)}; add one, or give another file")


def _select(
    header: list[str], body: list[tuple[int, list[str]]], wanted: list[str], path: Path, delimiter: str
) -> list[list[CsvValue]]:
    names = [_column_name(field) for field in header]
    columns = [names.index(name) for name in wanted]
    rows = []
    for line_number, fields in body:
        if _is_blank(fields) or fields == header:
            continue
        place = f"line {line_number} of {path}"
        if not _is_blank(fields[len(header) :]):
            raise UsageError(f"{place} has more cells than the header; quote any with {delimiter}")
        padded = fields + [""] * len(header)
        rows.append([CsvValue(padded[column].strip(), place) for column in columns])
    if not rows:
        raise UsageError(f"{path} has a header and no rows; give a whole trace")
    return rows


def _column_name(field: str) -> str:
    return re.sub(r"[\W_]", "", field.lower())


def _is_blank(fields: list[str]) -> bool:
    return not "".join(fields).strip()


def _to_float(text: str) -> float:
    """Returns NaN, which fails every range check, if the text is not a number."""
    try:
        return float(text.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        return math.nan
