"""Runs the benchmark. All servers stay up and take turns on each case, so that a slow minute slows every row."""

import argparse
import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version

from tqdm import tqdm

from edgespec.bench import peer
from edgespec.bench.machine import cores, cpu_name, peak_memory_bytes, pin
from edgespec.bench.processes import daemon
from edgespec.bench.runs import ALONE, PEER, PEER_BEST, TUNING, BenchRun, Case, Results
from edgespec.core.errors import UsageError
from edgespec.core.messages import Mode
from edgespec.device.sync import Client, connect
from edgespec.draft_models.loading import parse_drafter
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.sim.prompts import load_prompts
from edgespec.wire.link import parse_link

CONTEXT = 4096
_TEMPERATURES = (0.0, 0.7)
_TUNING_PROMPTS = 6

Rows = dict[str, Callable[[Case], BenchRun]]


def measure(arguments: argparse.Namespace) -> Results:
    links = list(dict.fromkeys(arguments.link or ["rtt=20ms", "rtt=50ms", "rtt=150ms"]))
    for link in links:
        parse_link(link)
    if len(cores()) < 2:
        raise UsageError("the benchmark needs a core for the server and one for the device; run it where there are two")
    if arguments.peer:
        peer.check(arguments.peer)
    cases, tuning = _cases(arguments)
    model = parse_drafter(arguments.drafter).gguf
    target, drafter = pull(arguments.target, TARGET_QUANT), pull(model, DRAFTER_QUANT) if model else None
    setup = {name: getattr(arguments, name) for name in ("target", "drafter", "max_tokens", "quick")}
    setup["prompts"] = f"{len(cases)} cases, {hashlib.sha256(repr(cases).encode()).hexdigest()[:8]}"
    results = Results(arguments.out, {"version": version("edgespec"), "cpu": cpu_name()} | setup)
    server_core, device_core = cores()[:1], cores()[-1:]
    pin(device_core)

    with ExitStack() as stack:
        rows: Rows = {}
        if arguments.peer and peer.is_url(arguments.peer):
            rows[PEER] = partial(peer.reply, arguments.peer)
        elif arguments.peer:

            def start(stack: ExitStack, on: Sequence[int], setting: str = "") -> Callable[[Case], BenchRun]:
                url, pid = stack.enter_context(peer.started(arguments.peer, target, drafter, on, CONTEXT, setting))
                return lambda case: peer.reply(url, case)._replace(memory_bytes=peak_memory_bytes(pid))

            settings = [each for each in peer.SETTINGS if drafter or "draft-simple" not in each]
            for setting in settings[:1] if arguments.quick else settings:
                sample = tuning[:1] if arguments.quick else tuning
                if not all(results.has(TUNING + setting, case) for case in sample):
                    with ExitStack() as trial:
                        _run({TUNING + setting: start(trial, server_core, setting)}, sample, results)
            rows[PEER] = start(stack, server_core)
            rows[PEER_BEST] = start(stack, server_core, results.best_setting() or "")
            rows["llama-server, both cores"] = start(stack, server_core + device_core)

        address, pid = stack.enter_context(
            daemon(arguments.target, server_core, f"--context={CONTEXT}", f"--cache-tokens={CONTEXT}")
        )

        def device(
            on: Sequence[int], drafter: str, link: str | None, mode: Mode, lookup: bool = True
        ) -> Callable[[Case], BenchRun]:
            pin(on)
            client = stack.enter_context(connect(address, drafter=drafter, link=link))
            return lambda case: _reply(client, mode, lookup, case)._replace(memory_bytes=peak_memory_bytes(pid))

        rows[ALONE] = device(device_core, "none", links[0], "stream", lookup=False)
        rows["edgespec, only the server's lookup"] = device(device_core, "none", links[0], "stream")
        rows["edgespec, lockstep on the server's core"] = device(server_core, arguments.drafter, None, "lockstep")
        rows[f"edgespec, lockstep over {links[0]}"] = device(device_core, arguments.drafter, links[0], "lockstep")
        for link in links:
            rows[f"edgespec, stream over {link}"] = device(device_core, arguments.drafter, link, "stream")
        _run(rows, cases, results)
    return results


def _cases(arguments: argparse.Namespace) -> tuple[list[Case], list[Case]]:
    """The cases to report, and others on which to find the peer's best setting."""
    texts = [prompt.text for prompt in load_prompts(arguments.prompts)]
    count = arguments.count or min(len(texts), 6 if arguments.quick else 12)
    if count > len(texts):
        raise UsageError(
            f"--count is {count}, but there are {len(texts)} prompts; lower it, or give more with --prompts"
        )
    # A prompt's second case finds it cached, on every server. The temperatures take turns at going first.
    each = [
        [Case(text, seed, _TEMPERATURES[(seed + seed // 6 + turn) % 2], arguments.max_tokens) for turn in range(2)]
        for seed, text in enumerate(texts[: count + _TUNING_PROMPTS])
    ]
    # With no prompts to spare, the peer is tuned on those that are reported, which can only favour it.
    tuning = [pair[0] for pair in each[-_TUNING_PROMPTS:]]
    return [case for pair in each[:count] for case in pair[: 1 if arguments.quick else 2]], tuning


def _run(rows: Rows, cases: list[Case], results: Results) -> None:
    missing = [(row, case) for case in cases for row in rows if not results.has(row, case)]
    for row, case in (progress := tqdm(missing, unit="reply", leave=False, disable=None)):
        progress.set_description(row[:50])
        results.add(row, case, rows[row](case))


def _reply(client: Client, mode: Mode, lookup: bool, case: Case) -> BenchRun:
    reply = client.generate(
        case.text,
        mode=mode,
        server_lookup=lookup,
        seed=case.seed,
        temperature=case.temperature,
        max_tokens=case.max_tokens,
    )
    tokens = sum(len(chunk.tokens) for chunk in reply)
    totals = reply.totals
    return BenchRun(tokens, totals.tokens_per_s, totals.accepted, totals.uplink_bytes, totals.drafter_busy_s)
