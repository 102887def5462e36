"""Where drafting is faster for one user, by the server's step time and the round trip."""

from benchmarks.results.studies import Table, Workspace
from edgespec.config.catalog import read_profile

STEPS_MS = (5, 10, 20, 40, 80, 160)
ROUND_TRIPS_MS = (5, 20, 50, 150, 600)
# This profile's whole cost curve is scaled to each step time.
SERVER_PROFILE = "h100-70b"
SCENARIO = f"""
warmup = "0s"
models.kind = "recording"
server.profile = "{SERVER_PROFILE}"
devices.phone.profile = "iphone17-gpu"
"""
CASES = {
    "alone": {"policy": "server-only", "mode": "stream"},
    "stream": {"policy": "joint", "mode": "stream"},
    "lockstep": {"policy": "joint", "mode": "lockstep"},
}


def map_drafting(workspace: Workspace) -> dict[str, Table]:
    scenario = workspace.runs / "drafting-map.toml"
    scenario.write_text(SCENARIO)
    profile_step_ms = 1e3 * read_profile(SERVER_PROFILE, "server").curve().seconds(1)
    cases = {}
    for step_ms in STEPS_MS:
        for rtt_ms in ROUND_TRIPS_MS:
            point = {
                "server.slowdown": step_ms / profile_step_ms,
                "duration": f"{2 * step_ms + 30}s",
                "devices.phone.link": f"rtt={rtt_ms}ms",
            }
            cases |= {(step_ms, rtt_ms, name): point | case for name, case in CASES.items()}
    runs = workspace.run(str(scenario), cases, seeds=1)

    def speedups(step_ms: int, rtt_ms: int) -> str:
        alone, stream, lockstep = (runs[step_ms, rtt_ms, name][0].goodput_tokens_per_s for name in CASES)
        return f"{stream / alone:.2f} ({lockstep / alone:.2f})"

    rows = [[f"{step} ms", *(speedups(step, rtt) for rtt in ROUND_TRIPS_MS)] for step in STEPS_MS]
    return {"drafting-map": (["step", *(f"{rtt} ms" for rtt in ROUND_TRIPS_MS)], rows)}
