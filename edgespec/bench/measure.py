"""`edgespec bench`: one user's decoding speed on edgespec and on its peers, with all cores and with one."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edgespec.bench import peer
from edgespec.bench.machine import cores, cpu_name, peak_memory_bytes
from edgespec.bench.peer import Peer, PeerModels
from edgespec.bench.peer_settings import PLAIN, Setting
from edgespec.bench.processes import ServerProcess
from edgespec.bench.runs import BEST, PLAIN_CLIENT, BenchRun, Case, Results, row_name, tuning_prefix
from edgespec.bench.testbed import CACHE_TOKENS, Testbed, drafter_flags
from edgespec.bench.timing import TEMPERATURES, take_turns, time_http_reply, time_reply
from edgespec.core.errors import UsageError
from edgespec.draft_models.loading import parse_drafter
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.sim.prompts import load_prompts
from edgespec.wire.link import parse_link

_DEFAULT_LINKS = ("rtt=20ms", "rtt=50ms", "rtt=150ms")
_PROMPTS = 12
_QUICK_PROMPTS = 6
_TUNING_PROMPTS = 6
# Spec-Bench's prompts are loaded so that each run of this many has one from every task.
_TASKS = 6
# On one core, a peer tries only this many of its settings, if it has tried them all on all cores.
_FINALISTS = 3

Contender = Callable[[Case], BenchRun]


@dataclass(frozen=True)
class BenchSettings:
    """The flags of `edgespec bench`. `links` holds the values of --link, and is empty for the default ones."""

    target: str
    drafter: str
    peers: Sequence[str]
    cores: str
    links: Sequence[str]
    prompts: Path | None
    count: int | None
    max_tokens: int
    quick: bool
    out: Path


def measure(settings: BenchSettings) -> Results:
    """Runs every case that `settings.out` does not hold yet.

    The servers that get all cores are up together, so that they can take turns. Those that get one core follow.
    """
    links = list(dict.fromkeys(settings.links or _DEFAULT_LINKS))
    for link in links:
        parse_link(link)
    if len(cores()) < 2 and settings.cores != "all":
        raise UsageError(
            "the benchmark needs a core for the server and one for the device; run it where there are two, "
            "or give --cores all"
        )
    peers = peer.identify_all(settings.peers)
    cases, tuning_cases = _choose_cases(settings)
    models = PeerModels(pull(settings.target, TARGET_QUANT), parse_drafter(settings.drafter).gguf)
    results = Results(settings.out, _describe_setup(settings, cases))

    for all_cores in {"all": [True], "one": [False], "both": [True, False]}[settings.cores]:
        with Testbed(all_cores=all_cores) as testbed:
            best_settings = [
                _tune(testbed, each, models, tuning_cases, results, quick=settings.quick) for each in peers
            ]
            contenders: dict[str, Contender] = {}
            for each, best_setting in zip(peers, best_settings, strict=True):
                contenders |= _peer_contenders(testbed, each, models, best_setting)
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


def _tune(
    testbed: Testbed, rival: Peer, models: PeerModels, cases: list[Case], results: Results, *, quick: bool
) -> Setting | None:
    """Times a peer with each of its candidate settings in turn. Returns the best, or None if it is running already."""
    if rival.url:
        return None
    candidates = [setting for setting in rival.kind.settings if models.draft_model or not setting.draft_quant]
    if quick:
        candidates = candidates[:1]
        cases = cases[:1]

    def ranked(prefix: str) -> list[Setting]:
        return sorted(candidates, key=lambda setting: -results.mean_speed(prefix + setting.label))

    all_cores_prefix = tuning_prefix(row_name(rival.name, all_cores=True))
    if not testbed.all_cores and all(results.rows.get(all_cores_prefix + setting.label) for setting in candidates):
        candidates = ranked(all_cores_prefix)[:_FINALISTS]
    prefix = tuning_prefix(row_name(rival.name, all_cores=testbed.all_cores))
    for setting in candidates:
        row = prefix + setting.label
        if all(results.has(row, case) for case in cases):
            continue
        with peer.serving(rival, models, setting, cores=testbed.server_cores, cache_tokens=CACHE_TOKENS) as server:
            contender = _with_memory(server, partial(peer.time_reply, server.address))
            take_turns({row: contender}, cases, skip=results.has, on_result=results.add)
    return ranked(prefix)[0]


def _peer_contenders(
    testbed: Testbed, rival: Peer, models: PeerModels, best_setting: Setting | None
) -> dict[str, Contender]:
    if not best_setting:
        return {rival.name: partial(peer.time_reply, rival.url)}

    def start(setting: Setting) -> Contender:
        serving = peer.serving(rival, models, setting, cores=testbed.server_cores, cache_tokens=CACHE_TOKENS)
        server = testbed.enter_context(serving)
        return _with_memory(server, partial(peer.time_reply, server.address))

    row = row_name(rival.name, all_cores=testbed.all_cores)
    return {row: start(PLAIN), f"{row}, {BEST}": start(best_setting)}


def _edgespec_contenders(testbed: Testbed, settings: BenchSettings, links: list[str]) -> dict[str, Contender]:
    """Starts a daemon that runs the draft model and one that does not, and connects a client for each row."""
    # Where the peers get no draft model, nor does the daemon.
    drafting = testbed.serve(settings.target, *(drafter_flags(settings.drafter) or ["--server-drafting=off"]))
    not_drafting = testbed.serve(settings.target, "--server-drafting=off")

    def http_client(server: ServerProcess) -> Contender:
        return _with_memory(server, partial(time_http_reply, server.http_url))

    def device(server: ServerProcess, drafter: str, link: str | None, **options: Any) -> Contender:
        return _with_memory(server, partial(time_reply, testbed.connect(server, drafter, link), **options))

    contenders = {
        "no drafter": device(not_drafting, "none", None, server_lookup=False),
        "only the server's lookup": http_client(not_drafting),
        PLAIN_CLIENT: http_client(drafting),
    }
    # A device needs a core of its own.
    if not testbed.all_cores:
        drafter = settings.drafter
        contenders[f"lockstep over {links[0]}"] = device(not_drafting, drafter, links[0], mode="lockstep")
        contenders[f"stream over {links[0]}"] = device(not_drafting, drafter, links[0])
        for link in links:
            contenders[f"both draft over {link}"] = device(drafting, drafter, link)
    name = row_name("edgespec", all_cores=testbed.all_cores)
    return {f"{name}, {client}": contender for client, contender in contenders.items()}


def _with_memory(server: ServerProcess, contender: Contender) -> Contender:
    """Adds the server's peak memory to each of the contender's runs."""
    return lambda case: contender(case)._replace(memory_bytes=peak_memory_bytes(server.pid))
