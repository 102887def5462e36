"""Times replies, and lets several contenders take turns on the same cases."""

import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

from tqdm import tqdm

from edgespec.bench.chat_api import post_chat, read_events
from edgespec.bench.runs import BenchRun, Case
from edgespec.device.sync import Client, Reply

DEFAULT_TEMPERATURE = 0.7
# Half of a benchmark's replies are greedy.
TEMPERATURES = (0.0, DEFAULT_TEMPERATURE)

_Result = TypeVar("_Result")


def start_reply(client: Client, case: Case, **settings: Any) -> Reply:
    return client.generate(
        case.text, seed=case.seed, temperature=case.temperature, max_tokens=case.max_tokens, **settings
    )


def time_reply(client: Client, case: Case, **settings: Any) -> BenchRun:
    """Generates one whole reply. Its speed is that of decoding, so it leaves out the time to the first token."""
    reply = start_reply(client, case, **settings)
    tokens = sum(len(chunk.tokens) for chunk in reply)
    totals = reply.totals
    return BenchRun(tokens, totals.tokens_per_s, totals.accepted, totals.uplink_bytes, totals.drafter_busy_s)


def stream_token_counts(client: Client, case: Case, **settings: Any) -> Generator[int, None, None]:
    """Streams a reply, and yields the number of tokens in each chunk. Closing the generator cancels the reply."""
    for chunk in start_reply(client, case, **settings):
        if chunk.tokens:
            yield len(chunk.tokens)


def time_http_reply(url: str, case: Case) -> BenchRun:
    """Streams one whole reply from edgespec's chat completions route, and times its decoding as the client sees it."""
    arrivals = [(time.monotonic(), totals) for totals in _stream_http_totals(url, case)]
    first_at, first = arrivals[0]
    last_at, last = arrivals[-1]
    tokens_per_s = (last["tokens"] - first["tokens"]) / (last_at - first_at) if len(arrivals) > 1 else 0.0
    return BenchRun(last["tokens"], tokens_per_s, last["accepted"])


def stream_http_token_counts(url: str, case: Case) -> Generator[int, None, None]:
    """Like `stream_token_counts`, for a plain HTTP client."""
    received = 0
    for totals in _stream_http_totals(url, case):
        yield totals["tokens"] - received
        received = totals["tokens"]


def _stream_http_totals(url: str, case: Case) -> Generator[dict[str, Any], None, None]:
    """Yields the reply's totals so far, with each event that brings tokens."""
    received = 0
    with post_chat(url, case, stream=True, edgespec=True) as response:
        for event in read_events(response):
            totals = event.get("edgespec", {})
            if totals.get("tokens", 0) > received:
                received = totals["tokens"]
                yield totals


def speed_ratios(runs: Sequence[BenchRun], baseline: Sequence[BenchRun]) -> list[float]:
    """Compares two contenders case by case. It leaves out replies of one token, which have no speed."""
    pairs = zip(runs, baseline, strict=True)
    return [run.tokens_per_s / base.tokens_per_s for run, base in pairs if run.tokens_per_s and base.tokens_per_s]


def describe_ratios(runs: Sequence[BenchRun], baseline: Sequence[BenchRun]) -> str:
    """Returns the median of `speed_ratios` and their range, for a table."""
    ratios = speed_ratios(runs, baseline)
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _log_result(name: str, case: Case, result: object) -> None:
    tqdm.write(f"{name}, seed {case.seed}, temperature {case.temperature}: {result}", sys.stderr)


def take_turns(
    contenders: Mapping[str, Callable[[Case], _Result]],
    cases: Sequence[Case],
    *,
    skip: Callable[[str, Case], bool] = lambda name, case: False,
    on_result: Callable[[str, Case, _Result], None] = _log_result,
) -> dict[str, list[_Result]]:
    """Runs every contender on the first case, then every one on the second, and so on.

    Returns each contender's results in the order of the cases. `on_result` gets each one as soon as it is known.
    """
    results: dict[str, list[_Result]] = {name: [] for name in contenders}
    turns = [(name, case) for case in cases for name in contenders if not skip(name, case)]
    progress = tqdm(turns, unit="reply", leave=False, disable=None)
    for name, case in progress:
        progress.set_description(name[:50])
        result = contenders[name](case)
        results[name].append(result)
        on_result(name, case, result)
    return results
