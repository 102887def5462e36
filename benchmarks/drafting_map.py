"""Simulates where drafting is faster, by the server's step time and the round trip.

Each cell is one user's goodput with a drafting phone, as a ratio to the server alone: in stream mode, and in brackets
in lockstep mode.
"""

import argparse
import tempfile
from pathlib import Path

from edgespec import sim
from edgespec.bench.tables import print_table

STEPS_MS = (5, 10, 20, 40, 80, 160)
ROUND_TRIPS_MS = (5, 20, 50, 150, 600)
SCENARIO = """
warmup = "0s"
models.kind = "recording"
server.profile = "h100-70b"
devices.phone.profile = "iphone17-gpu"
"""
# The one-row step of that server profile. Its whole cost curve is scaled to each step time.
PROFILE_STEP_MS = 38.64


def speedups(scenario: Path, step_ms: int, rtt_ms: int) -> str:
    overrides = {
        "server.slowdown": step_ms / PROFILE_STEP_MS,
        "duration": f"{2 * step_ms + 30}s",
        "devices.phone.link": f"rtt={rtt_ms}ms",
    }

    def goodput(**case: str) -> float:
        return sim.run(scenario, overrides | case).goodput_tokens_per_s

    server_only = goodput(policy="server-only")
    return f"{goodput(mode='stream') / server_only:.2f} ({goodput(mode='lockstep') / server_only:.2f})"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scenario = Path(folder, "map.toml")
        scenario.write_text(SCENARIO)
        columns = ["step", *(f"{rtt} ms" for rtt in ROUND_TRIPS_MS)]
        rows = ([f"{step} ms", *(speedups(scenario, step, rtt) for rtt in ROUND_TRIPS_MS)] for step in STEPS_MS)
        print_table(columns, rows)


if __name__ == "__main__":
    main()
