import pytest

from edgespec.config.units import BITS_PER_SECOND, BY_SUFFIX, NOISE_DENSITY, SECONDS, WATTS, parse_quantity
from edgespec.core.errors import UsageError

DBM = BY_SUFFIX["_dbm"]


def si(text, units):
    unit = next(iter(units))
    return parse_quantity("key", text, units, f"-1e15{unit}", f"1e15{unit}")


def delay(text):
    return parse_quantity("delay", text, SECONDS, "0ms", "10s")


@pytest.mark.parametrize("text", ["20ms", " 20 ms ", "20MS", "0.02s", ".02s", "2e4us", "+20.ms"])
def test_every_spelling_gives_si_units(text):
    assert delay(text) == pytest.approx(0.02)


def test_both_limits_are_allowed_and_zero_needs_no_unit():
    assert (delay("0"), delay("10000ms")) == (0, 10)


@pytest.mark.parametrize("text", ["", "20", "ms", "20m", "nans", "infs", "1_0ms", "1.2.3s", "1s\n2s"])
def test_text_that_is_not_a_quantity_is_refused_in_one_line_with_the_units(text):
    with pytest.raises(UsageError, match=r"\Acannot read delay=.*\(us, ms, s, min\)\Z"):
        delay(text)


@pytest.mark.parametrize("text", ["-1us", "10.001s", "1e999s"])
def test_a_value_out_of_range_is_refused_with_the_limits(text):
    with pytest.raises(UsageError, match="from 0ms to 10s"):
        delay(text)


@pytest.mark.parametrize(
    ("units", "text", "value"),
    [
        (DBM, "200mW", 23.0103),
        (DBM, "0.2 W", 23.0103),
        (DBM, "200mw", 23.0103),
        (DBM, "1\N{MICRO SIGN}W", -30),
        (DBM, "-7dBW", 23),
        (WATTS, "23dBm", 0.199526),
        (WATTS, "3dBW", 1.99526),
        (NOISE_DENSITY, "-174dBm/Hz", -174),
        (NOISE_DENSITY, "\N{EN DASH}174\N{THIN SPACE}dBm / Hz", -174),
        (NOISE_DENSITY, "-204dBW/Hz", -174),
        (NOISE_DENSITY, "-114dBm/MHz", -174),
        (NOISE_DENSITY, "3.98107E-21W/Hz", -174),
        (SECONDS, "1h", 3600),
        (SECONDS, "1.5 Hours", 5400),
        (SECONDS, "30 sec", 30),
        (BITS_PER_SECOND, "5 Mbit/s", 5e6),
        (BITS_PER_SECOND, "5Mbps", 5e6),
        (BITS_PER_SECOND, "64kb/s", 64e3),
        (BY_SUFFIX["_mps"], "36kph", 10),
        (BY_SUFFIX["_mps"], "60mph", 26.8224),
        (BY_SUFFIX["_hz"], "5 MHz", 5e6),
        (BY_SUFFIX["_per_s"], "1800/h", 0.5),
        (BY_SUFFIX["_db"], "8dBi", 8),
        (BY_SUFFIX["_j"], "2Wh", 7200),
    ],
)
def test_any_usual_unit_of_the_dimension_is_converted(units, text, value):
    assert si(text, units) == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(
    ("units", "text"),
    [
        (DBM, "200MW"),
        (WATTS, "200MW"),
        (BY_SUFFIX["_j"], "5MJ"),
        (BITS_PER_SECOND, "5MB/s"),
        (BITS_PER_SECOND, "5MBps"),
        (BITS_PER_SECOND, "5mbps"),
        (DBM, "-174dBm/Hz"),
        (DBM, "23dB"),
        (NOISE_DENSITY, "1e-13W"),
        (BY_SUFFIX["_db"], "3dBm"),
        (BY_SUFFIX["_m"], "1h"),
    ],
)
def test_a_unit_that_could_mean_something_else_is_refused(units, text):
    with pytest.raises(UsageError, match="give a number and its unit"):
        si(text, units)


@pytest.mark.parametrize(("units", "text"), [(DBM, "0W"), (DBM, "-1mW"), (WATTS, "9999dBm")])
def test_a_power_with_no_value_on_the_other_scale_is_out_of_range(units, text):
    with pytest.raises(UsageError, match="out of range"):
        si(text, units)
