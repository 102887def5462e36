"""The speedup from several kinds of device and settings, against the time that each spends on drafting.

The server does not run its own draft model here, so that the devices alone make the difference.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

from benchmarks.serving.streams import DRAFTER, LINK, MAX_TOKENS
from edgespec.bench.cases import at_each_temperature
from edgespec.bench.processes import ServerProcess
from edgespec.bench.runs import BenchRun, Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import speed_ratios, take_turns, time_reply
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.device.supervisor import DrafterSupervisor
from edgespec.drafting.proposer import Proposer
from edgespec.hub import DEFAULT_TARGET
from edgespec.sim.prompts import TaskPrompt

PROMPTS = 6
BASELINE = "no drafter"


def half_speed() -> AbstractContextManager[object]:
    """Makes each pass of the draft model take twice as long."""
    run_pass = DrafterSupervisor.run

    async def run_slowly(supervisor: DrafterSupervisor, batch: DraftBatch) -> Sequence[Candidates]:
        began_at = time.monotonic()
        candidates = await run_pass(supervisor, batch)
        await asyncio.sleep(time.monotonic() - began_at)
        return candidates

    return patch.object(DrafterSupervisor, "run", run_slowly)


def idle_during_prefill() -> AbstractContextManager[object]:
    """Keeps the draft model from running until the server's first commit."""
    begin = Proposer.begin

    def begin_after_first_commit(proposer: Proposer, now: float) -> DraftBatch | None:
        return begin(proposer, now) if proposer.state.committed_at else None

    return patch.object(Proposer, "begin", begin_after_first_commit)


def run(testbed: Testbed, prompts: Sequence[TaskPrompt]) -> None:
    default_server = testbed.serve(DEFAULT_TARGET, "--server-drafting=off")

    def device(
        drafter: str = DRAFTER,
        server: ServerProcess = default_server,
        patched: AbstractContextManager[object] | None = None,
        **settings: Any,
    ) -> Callable[[Case], BenchRun]:
        client = testbed.connect(server, drafter, LINK)

        def time_case(case: Case) -> BenchRun:
            with patched or nullcontext():
                return time_reply(client, case, **settings)

        return time_case

    contenders = {
        BASELINE: device("none", server_lookup=False),
        "the default": device(),
        "`--set floor=0.04`": device(server=testbed.serve(DEFAULT_TARGET, "--server-drafting=off", "--set=floor=0.04")),
        "width 4": device(patched=patch("edgespec.drafting.stream.NODES_PER_PASS", 4)),
        "the drafter at half speed": device(patched=half_speed()),
        "the drafter at Q4_0": device(DRAFTER.replace("+", ":Q4_0+")),
        "SmolLM2-360M drafting": device(DRAFTER.replace("135M", "360M")),
        "idle during the server's prefill": device(patched=idle_during_prefill()),
        "lockstep": device(mode="lockstep"),
    }
    cases = at_each_temperature(prompts[:PROMPTS], MAX_TOKENS)
    results = take_turns(contenders, cases)

    baseline = results.pop(BASELINE)
    rows = []
    for name, runs in results.items():
        speedup = geometric_mean(speed_ratios(runs, baseline))
        drafting_s = sum(run.drafter_busy_s for run in runs) / sum(run.tokens for run in runs)
        rows.append([name, f"{speedup:.2f}x", f"{1000 * drafting_s:.1f} ms"])
    print_table(("device", "against no drafter", "drafter per token"), rows)
