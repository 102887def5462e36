"""`edgespec bench`: one user's decoding speed on edgespec and on llama-server, with each server on one core."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edgespec.bench import peer
from edgespec.bench.machine import cores, cpu_name, peak_memory_bytes
from edgespec.bench.processes import ServerProcess
from edgespec.bench.runs import NO_DRAFTER, PEER, PEER_BEST, TUNING, BenchRun, Case, Results
from edgespec.bench.testbed import CACHE_TOKENS, Testbed
from edgespec.bench.timing import TEMPERATURES, take_turns, time_reply
from edgespec.core.errors import UsageError
from edgespec.draft_models.loading import parse_drafter
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.sim.prompts import load_prompts
from edgespec.wire.link import parse_link

_DEFAULT_LINKS = ("rtt=20ms", "rtt=50ms", "rtt=150ms")
_PROMPTS = 12
_QUICK_PROMPTS = 6
_TUNING_PROMPTS = 6
# Spec-Bench's prompts are loaded so that each run of this many has one from every task.
_TASKS = 6

Contender = Callable[[Case], BenchRun]


@dataclass(frozen=True)
class BenchSettings:
    """The flags of `edgespec bench`. `links` holds the values of --link, and is empty for the default ones."""

    target: str
    drafter: str
    peer: str | None
    links: Sequence[str]
    prompts: Path | None
    count: int | None
    max_tokens: int
    quick: bool
    out: Path


def measure(settings: BenchSettings) -> Results:
    """Runs every case that `settings.out` does not hold yet. All servers stay up, so that they can take turns."""
    links = list(dict.fromkeys(settings.links or _DEFAULT_LINKS))
    for link in links:
        parse_link(link)
    if len(cores()) < 2:
        raise UsageError("the benchmark needs a core for the server and one for the device; run it where there are two")
    if settings.peer:
        peer.check(settings.peer)
    cases, tuning_cases = _choose_cases(settings)
    draft_model_name = parse_drafter(settings.drafter).gguf
    target = pull(settings.target, TARGET_QUANT)
    draft_model = pull(draft_model_name, DRAFTER_QUANT) if draft_model_name else None
    results = Results(settings.out, _describe_setup(settings, cases))

    with Testbed() as testbed:
        contenders: dict[str, Contender] = {}
        if settings.peer and peer.is_url(settings.peer):
            contenders[PEER] = partial(peer.time_reply, settings.peer)
        elif settings.peer:
            program = _PeerProgram(settings.peer, target, draft_model)
            _tune_peer(testbed, program, tuning_cases, results, quick=settings.quick)
            contenders |= _peer_contenders(testbed, program, results.best_setting() or "")
        contenders |= _edgespec_contenders(testbed, settings, links)
        take_turns(contenders, cases, skip=results.has, on_result=results.add)
    return results


def _choose_cases(settings: BenchSettings) -> tuple[list[Case], list[Case]]:
    """Returns the cases to report, and the cases on which to find the peer's best setting."""
    texts = [prompt.text for prompt in load_prompts(settings.prompts)]
    count = settings.count or min(len(texts), _QUICK_PROMPTS if settings.quick else _PROMPTS)
    if count > len(texts):
        raise UsageError(
            f"--count is {count}, but there are {len(texts)} prompts; lower it, or give more with --prompts"
        )
    first_cases = []
    reported = []
    for seed, text in enumerate(texts[: count + _TUNING_PROMPTS]):
        # On every server, a prompt's second case hits the prefix cache. So the temperatures take turns at going first.
        greedy_first = (seed + seed // _TASKS) % 2 == 0
        temperatures = TEMPERATURES if greedy_first else TEMPERATURES[::-1]
        cases = [Case(text, seed, temperature, settings.max_tokens) for temperature in temperatures]
        first_cases.append(cases[0])
        if seed < count:
            reported += cases[:1] if settings.quick else cases
    # With no prompts to spare, the peer is tuned on the reported ones, which can only favour it.
    return reported, first_cases[-_TUNING_PROMPTS:]


def _describe_setup(settings: BenchSettings, cases: list[Case]) -> dict[str, Any]:
    """Returns the version, and all that must be the same for saved runs to be resumed."""
    digest = hashlib.sha256(repr(cases).encode()).hexdigest()[:8]
    return {
        "version": version("edgespec"),
        "cpu": cpu_name(),
        "target": settings.target,
        "drafter": settings.drafter,
        "max_tokens": settings.max_tokens,
        "quick": settings.quick,
        "prompts": f"{len(cases)} cases, {digest}",
    }


@dataclass(frozen=True)
class _PeerProgram:
    """A llama-server executable, and the models that it loads."""

    path: str
    target: Path
    draft_model: Path | None

    def serving(self, setting: str, on_cores: Sequence[int]) -> AbstractContextManager[ServerProcess]:
        return peer.serving(
            self.path, self.target, setting, cores=on_cores, cache_tokens=CACHE_TOKENS, draft_model=self.draft_model
        )


def _tune_peer(testbed: Testbed, program: _PeerProgram, cases: list[Case], results: Results, *, quick: bool) -> None:
    """Times llama-server with each of its candidate settings in turn, and saves the runs in `results`."""
    candidates = [setting for setting in peer.SETTINGS if program.draft_model or not peer.needs_draft_model(setting)]
    if quick:
        candidates = candidates[:1]
        cases = cases[:1]
    for setting in candidates:
        row = TUNING + setting
        if all(results.has(row, case) for case in cases):
            continue
        with program.serving(setting, testbed.server_core) as server:
            contender = _with_memory(server, partial(peer.time_reply, server.address))
            take_turns({row: contender}, cases, skip=results.has, on_result=results.add)


def _peer_contenders(testbed: Testbed, program: _PeerProgram, best_setting: str) -> dict[str, Contender]:
    def start(setting: str, on_cores: Sequence[int]) -> Contender:
        server = testbed.enter_context(program.serving(setting, on_cores))
        return _with_memory(server, partial(peer.time_reply, server.address))

    return {
        PEER: start("", testbed.server_core),
        PEER_BEST: start(best_setting, testbed.server_core),
        "llama-server, both cores": start("", testbed.server_core + testbed.device_core),
    }


def _edgespec_contenders(testbed: Testbed, settings: BenchSettings, links: list[str]) -> dict[str, Contender]:
    """Starts one daemon, and connects a device to it for each row."""
    server = testbed.serve(settings.target)

    def device(drafter: str, link: str | None, on_cores: Sequence[int] | None = None, **options: Any) -> Contender:
        client = testbed.connect(server, drafter, link, on_cores)
        return _with_memory(server, partial(time_reply, client, **options))

    drafter = settings.drafter
    contenders = {
        NO_DRAFTER: device("none", links[0], server_lookup=False),
        "edgespec, only the server's lookup": device("none", links[0]),
        "edgespec, lockstep on the server's core": device(drafter, None, testbed.server_core, mode="lockstep"),
        f"edgespec, lockstep over {links[0]}": device(drafter, links[0], mode="lockstep"),
    }
    for link in links:
        contenders[f"edgespec, stream over {link}"] = device(drafter, link)
    return contenders


def _with_memory(server: ServerProcess, contender: Contender) -> Contender:
    """Adds the server's peak memory to each of the contender's runs."""
    return lambda case: contender(case)._replace(memory_bytes=peak_memory_bytes(server.pid))
