"""How a table of settings becomes a dataclass, and the other way round."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from edgespec.config import schema
from edgespec.core.errors import UsageError


@dataclass(frozen=True)
class Modem:
    up_j_per_bit: Annotated[float, "0J/bit", "1J/bit"]


@dataclass(frozen=True)
class Handset:
    modem: Literal["lte", "wifi"] | Modem | None = None


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("LTE", "lte"),
        ("none", None),
        ({"up": "438nJ/bit"}, Modem(438e-9)),
        ({"up": "438mJ/Mbit"}, Modem(438e-9)),
        ({"up": "0.438uJ/bit"}, Modem(438e-9)),
    ],
)
def test_a_field_may_be_a_name_or_a_table(written, meant):
    handset = schema.read(Handset, {"modem": written})
    assert handset.modem == meant
    assert schema.read(Handset, schema.write(handset)) == handset


@pytest.mark.parametrize(("written", "message"), [("5g", "modem is '5g'"), ({}, "modem.up is missing")])
def test_a_wrong_name_or_table_is_refused(written, message):
    with pytest.raises(UsageError, match=message):
        schema.read(Handset, {"modem": written})
