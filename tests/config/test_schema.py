"""How a table of settings becomes a dataclass, and the other way round."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from edgespec.config import schema
from edgespec.config.schema import Span
from edgespec.core.errors import UsageError


@dataclass(frozen=True)
class Modem:
    up_bit_j: Annotated[float, "0J", "1J"]


@dataclass(frozen=True)
class Handset:
    modem: Literal["lte", "wifi"] | Modem | None = None


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("LTE", "lte"),
        ("none", None),
        ({"up_bit": "438nJ"}, Modem(438e-9)),
        ({"up_bit": "0.438uJ"}, Modem(438e-9)),
    ],
)
def test_a_field_may_be_a_name_or_a_table(written, meant):
    handset = schema.read(Handset, {"modem": written})
    assert handset.modem == meant
    assert schema.read(Handset, schema.write(handset)) == handset


@pytest.mark.parametrize(("written", "message"), [("5g", "modem is '5g'"), ({}, "modem.up_bit is missing")])
def test_a_wrong_name_or_table_is_refused(written, message):
    with pytest.raises(UsageError, match=message):
        schema.read(Handset, {"modem": written})


@dataclass(frozen=True)
class Site:
    noise_dbm: float = -174.0
    power_dbm: Span = Span(0, 0)
    distance_m: Span = Span(1, 1)
    share: Span = Span(0, 1)


@pytest.mark.parametrize(
    ("table", "site"),
    [
        ({"distance": "100..500m"}, Site(distance_m=Span(100, 500))),
        ({"distance": [1, "2 km"]}, Site(distance_m=Span(1000, 2000))),
        ({"distance": "100m .. 1.5km"}, Site(distance_m=Span(100, 1500))),
        ({"power": "10dBm..1W"}, Site(power_dbm=Span(10, 30))),
        ({"power": "10..100mW"}, Site(power_dbm=Span(10, 20))),
        ({"share": "0.5..90%"}, Site(share=Span(0.5, 0.9))),
    ],
)
def test_a_range_may_mix_its_units_or_write_one_for_both_ends(table, site):
    assert schema.read(Site, table) == site


def test_only_the_noise_is_a_density_and_it_is_written_in_plain_dbm():
    assert schema.write(schema.read(Site, {"noise": "-170dBm/Hz"}))["noise"] == "-170dBm"
    with pytest.raises(UsageError, match="cannot read power="):
        schema.read(Site, {"power": "-170dBm/Hz"})
