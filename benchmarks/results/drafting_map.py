"""Where drafting is faster for one user, by the server's step time and the round trip."""

from benchmarks.results.studies import Table, Workspace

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
CASES = {
    "alone": {"policy": "server-only", "mode": "stream"},
    "stream": {"policy": "joint", "mode": "stream"},
    "lockstep": {"policy": "joint", "mode": "lockstep"},
}


def map_drafting(workspace: Workspace) -> dict[str, Table]:
    scenario = workspace.runs / "drafting-map.toml"
    scenario.write_text(SCENARIO)
    cases = {}
    for step_ms in STEPS_MS:
        for rtt_ms in ROUND_TRIPS_MS:
            point = {
                "server.slowdown": step_ms / PROFILE_STEP_MS,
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
