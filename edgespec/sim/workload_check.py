"""Checks that a run can make the requests that its scenario asks for, and warns where it will make others."""

import logging
import math
from collections.abc import Iterator, Sequence

from edgespec.core.errors import UsageError
from edgespec.models.recorded import Script
from edgespec.sim.scenario import Scenario, WorkloadConfig
from edgespec.sim.traces import Arrival

MAX_REQUESTS = 1_000_000
_DEFAULTS = WorkloadConfig()
# The keys that only one kind of arrivals reads, with their fields.
_ARRIVALS_BY_KEY = {
    "think": ("think_s", "closed"),
    "rate": ("rate_per_s", "poisson"),
    "speed": ("speed", "trace"),
    "loop": ("loop", "trace"),
}


def check_workload(scenario: Scenario, arrivals: Sequence[Arrival] | None, recording: Sequence[Script] | None) -> None:
    _check_request_count(scenario, arrivals)
    requests = longest_requests(scenario, arrivals)
    _check_prompts(scenario, requests, recording)
    warnings = [*_ignored_keys(scenario), *_cut_replies(scenario, requests, recording)]
    if (ended_s := trace_ends_early_at(scenario, arrivals)) is not None:
        warnings.append(
            f"workload.trace runs out at {ended_s:.3g} s of {scenario.end_s:g} s, which lowers the goodput; "
            "set workload.loop = true, or shorten the run"
        )
    for warning in warnings:
        logging.getLogger("edgespec").warning("%s", warning)


def trace_period_s(arrivals: Sequence[Arrival]) -> float:
    """Returns the time that a trace covers: up to its last request, and then one mean gap."""
    return arrivals[-1].at_s * len(arrivals) / max(1, len(arrivals) - 1)


def trace_ends_early_at(scenario: Scenario, arrivals: Sequence[Arrival] | None) -> float | None:
    """Returns the time of a trace's last request, if the run goes on past what the trace covers."""
    workload = scenario.workload
    if not arrivals or workload.loop or trace_period_s(arrivals) / workload.speed >= scenario.end_s:
        return None
    return arrivals[-1].at_s / workload.speed


def _check_request_count(scenario: Scenario, arrivals: Sequence[Arrival] | None) -> None:
    workload = scenario.workload
    if workload.arrivals == "poisson" and workload.rate_per_s * scenario.end_s > MAX_REQUESTS:
        raise UsageError(f"workload.rate gives over {MAX_REQUESTS} requests; lower it, or the duration")
    if not (arrivals and workload.loop):
        return
    period_s = trace_period_s(arrivals) / workload.speed
    if not period_s:
        raise UsageError("workload.trace has all its requests at one time, so it cannot loop; unset workload.loop")
    if len(arrivals) * scenario.end_s / period_s > MAX_REQUESTS:
        raise UsageError(f"workload.loop gives over {MAX_REQUESTS} requests; lower workload.speed, or the duration")


def longest_requests(scenario: Scenario, arrivals: Sequence[Arrival] | None) -> list[Arrival]:
    """Returns the requests of a trace that the run reaches, or else the longest request that each group may draw."""
    if arrivals:
        return [each for each in arrivals if each.at_s / scenario.workload.speed <= scenario.end_s]
    lengths = map(scenario.lengths, set(scenario.groups()))
    return [Arrival(0.0, round(prompt.high), round(reply.high)) for prompt, reply in lengths]


def _check_prompts(scenario: Scenario, requests: Sequence[Arrival], recording: Sequence[Script] | None) -> None:
    if recording:
        key = "models.recording"
        longest = max(len(script.prompt) for script in recording)
    else:
        key = "workload.trace" if scenario.workload.trace else "prompt_tokens"
        longest = max(request.prompt_tokens for request in requests)
    # The prompts of real models are not tokenized until the run starts.
    context = scenario.server.context
    if longest >= context and scenario.models.kind != "real":
        raise UsageError(f"{key} has a prompt of {longest} tokens, but server.context is {context}; raise that")


def _ignored_keys(scenario: Scenario) -> Iterator[str]:
    workload = scenario.workload
    for key, (field, arrivals) in _ARRIVALS_BY_KEY.items():
        if workload.arrivals != arrivals and getattr(workload, field) != getattr(_DEFAULTS, field):
            yield f'workload.{key} has no effect here; remove it, or set workload.arrivals = "{arrivals}"'
    sets_prompts = _sets_length(scenario, "prompt_tokens")
    if workload.trace and (sets_prompts or _sets_length(scenario, "reply_tokens")):
        yield "workload.trace gives each request's lengths, so prompt_tokens and reply_tokens are unused; remove them"
    if scenario.models.kind != "synthetic" and (sets_prompts or workload.trace):
        yield (
            f'models.kind = "{scenario.models.kind}" brings its own prompts, so the given prompt lengths are unused; '
            'set it to "synthetic" to use them'
        )


def _cut_replies(scenario: Scenario, requests: Sequence[Arrival], recording: Sequence[Script] | None) -> Iterator[str]:
    longest_reply = max(request.reply_tokens for request in requests)
    longest_recorded = max((script.length for script in recording or ()), default=math.inf)
    if longest_reply > longest_recorded and (scenario.workload.trace or _sets_length(scenario, "reply_tokens")):
        yield (
            f"replies of up to {longest_reply} tokens are cut to the recording's {longest_recorded}; "
            "lower reply_tokens, or record longer replies"
        )
    if recording:
        longest = max(len(script.prompt) + min(script.length, longest_reply) for script in recording)
    elif scenario.models.kind == "real":
        longest = longest_reply
    else:
        longest = max(request.prompt_tokens + request.reply_tokens for request in requests)
    if longest > scenario.server.context:
        yield (
            f"a prompt and its reply have up to {longest} tokens, so server.context = {scenario.server.context} "
            "cuts some replies short; raise it"
        )


def _sets_length(scenario: Scenario, key: str) -> bool:
    by_group = any(getattr(group, key) for group in scenario.devices.values())
    return by_group or getattr(scenario.workload, key) != getattr(_DEFAULTS, key)
