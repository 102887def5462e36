import pytest

from edgespec.config.units import SECONDS, parse_quantity
from edgespec.core.errors import UsageError


def delay(text):
    return parse_quantity("delay", text, SECONDS, "0ms", "10s")


@pytest.mark.parametrize("text", ["20ms", " 20 ms ", "20MS", "0.02s", ".02s", "2e4us", "+20.ms"])
def test_every_spelling_gives_si_units(text):
    assert delay(text) == pytest.approx(0.02)


def test_both_limits_are_allowed_and_zero_needs_no_unit():
    assert (delay("0"), delay("10000ms")) == (0, 10)


@pytest.mark.parametrize("text", ["", "20", "ms", "20h", "nans", "infs", "1_0ms", "1.2.3s", "1s\n2s"])
def test_text_that_is_not_a_quantity_is_refused_in_one_line_with_the_units(text):
    with pytest.raises(UsageError, match=r"\Acannot read delay=.*\(us, ms, s, min\)\Z"):
        delay(text)


@pytest.mark.parametrize("text", ["-1us", "10.001s", "1e999s"])
def test_a_value_out_of_range_is_refused_with_the_limits(text):
    with pytest.raises(UsageError, match="from 0ms to 10s"):
        delay(text)
