"""`edgespec sim profile`, against hand arithmetic and against the built-in profiles."""

import argparse

import pytest

from edgespec.cli import sim_profile
from edgespec.config.catalog import read_profile
from edgespec.core.errors import UsageError

# Reading the weights takes 2 GB / 100 GB/s = 20 ms, and a row takes 2 GFLOP / 1.25 TFLOPS = 1.6 ms.
ROUND = (
    "--parameters 1B --bits 16 --flops 2.5TFLOPS --compute-efficiency 50% --bandwidth 200GB/s --memory-efficiency .5"
)


@pytest.fixture
def estimate(tmp_path):
    def run(flags):
        parser = argparse.ArgumentParser()
        sim_profile.add_arguments(parser)
        sim_profile.estimate(parser.parse_args(["--out", str(tmp_path / "out.toml"), *flags.split()]))
        return read_profile(str(tmp_path / "out.toml"), "device")

    return run


def test_a_pass_takes_the_longer_of_reading_and_computing(estimate, capsys):
    profile = estimate(f"{ROUND} --kv-cache 100kB")
    curve = profile.curve()
    assert [curve.seconds(rows) for rows in (1, 12, 13, 100, 512)] == pytest.approx([0.02, 0.02, 0.0208, 0.16, 0.8192])
    assert curve.seconds(1, reply_context=1000) == pytest.approx(0.021)
    assert profile.source.startswith("Estimated")
    assert "an estimated 50.0 tokens/s in decode and 625 in prefill" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flops", "steps_s"), [("100GFLOPS", {"1": 0.04, "8": 0.32}), ("1PFLOPS", {"1": 0.02, "8": 0.02})]
)
def test_one_limit_may_hold_at_every_batch_size(estimate, flops, steps_s):
    assert estimate(f"{ROUND} --flops {flops} --max-rows 8").steps_s == steps_s


def test_a_device_has_its_power_and_radio_or_is_said_to_draft_for_free(estimate, capsys):
    estimate(f"{ROUND} --idle-power 500mW")
    assert "drafts for free" in capsys.readouterr().out
    profile = estimate(f"{ROUND} --idle-power 500mW --drafting-power 4W --radio lte")
    assert (profile.idle_power_w, profile.drafting_power_w, profile.radio) == (0.5, 4, "lte")
    assert "for free" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "folder", "machine", "ratios"),
    [
        ("rtx4090-8b", "server", "8.03B 16 165TFLOPS 1008GB/s", (1.46, 2.28)),
        ("rtx4090x8-70b", "server", "70.6B 16 165TFLOPS 1008GB/s", (1.51, 2.53)),
        ("a100-7b", "server", "6.74B 16 312TFLOPS 2TB/s", (0.83, 0.55)),
        ("h100-70b", "server", "69B 4.5 756TFLOPS 2TB/s", (0.84, 0.39)),
        ("iphone17-gpu", "device", "0.6B 4.5 5TFLOPS 76.8GB/s", (0.73, 0.56)),
    ],
)
def test_the_error_against_a_quoted_profile_is_what_the_manual_says(estimate, name, folder, machine, ratios):
    quoted = read_profile(name, folder).curve()
    estimated = estimate("--parameters {} --bits {} --flops {} --bandwidth {}".format(*machine.split())).curve()
    actual_ratios = [estimated.seconds(rows) / quoted.seconds(rows) for rows in (1, quoted.max_rows)]
    assert actual_ratios == pytest.approx(ratios, abs=0.005)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--parameters 8", "--parameters='8' is out of range"),
        ("--bandwidth 1008Gb/s", "cannot read --bandwidth=.*GB/s"),
        ("--flops 165", "cannot read --flops=.*TFLOPS"),
        ("--memory-efficiency 60", "from 1% to 100%"),
        ("--parameters 10T --flops 1GFLOPS", "check the flags' units"),
        ("--out missing/gpu.toml", "a folder that exists"),
    ],
)
def test_a_mistake_names_its_cause_and_writes_nothing(estimate, tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        estimate(f"{ROUND} {flags}")
    assert not list(tmp_path.iterdir())
