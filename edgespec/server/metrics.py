"""Prometheus metrics, and the HTTP port that serves them. A metric has vLLM's name wherever it means the same."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from threading import Thread
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Histogram, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgespec.core.errors import Refusal
from edgespec.core.messages import Commit, Down, Opened, Source
from edgespec.verifier.verifier import Verifier

_BUCKETS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
# These map a field of the verifier's `counts` to the name and the help text of its metric.
_GAUGES = {
    "running": ("vllm:num_requests_running", "Replies that hold KV cache"),
    "waiting": ("vllm:num_requests_waiting", "Replies that are queued or preempted"),
    "cache_usage": ("vllm:kv_cache_usage_perc", "The share of the KV cache that running replies hold, from 0 to 1"),
}
_COUNTERS = {
    "prompt_tokens": ("vllm:prompt_tokens", "Tokens in the prompts that were admitted"),
    "tokens": ("vllm:generation_tokens", "Committed tokens"),
    "drafts": ("vllm:spec_decode_num_drafts", "Times that a step verified any drafted tokens for a reply"),
    "drafted": ("vllm:spec_decode_num_draft_tokens", "Drafted tokens that the target verified"),
    "accepted": ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were accepted"),
    "relaxed": ("edgespec_relaxed_tokens", "Tokens that a lossy rule accepted though the target picked another"),
    "passes": ("edgespec_draft_passes", "Forward passes of the server's draft model"),
    "pass_seconds": ("edgespec_draft_seconds", "Time that the server's draft model has taken"),
    "looked_up": ("vllm:prefix_cache_queries", "Tokens that were looked up in the prefix cache"),
    "reused": ("vllm:prefix_cache_hits", "Tokens that were found in the prefix cache"),
    "preempted": ("vllm:num_preemptions", "Times that a reply was preempted because the KV cache was full"),
}


@dataclass
class CallStats:
    """What one call has done so far."""

    began_at: float
    prefill_only: bool = False
    last_commit_at: float = 0.0
    ttft_s: float = 0.0
    prompt_tokens: int = 0
    tokens: int = 0
    accepted: int = 0
    # How the call ends, or empty until that is settled. It is a finish reason, a Refusal's status (in capitals),
    # "prefill_only" for such a request, "unread" if the device stopped reading, or "abort" for any other end.
    outcome: str = ""

    def log_fields(self, now: float) -> dict[str, Any]:
        return {
            "outcome": self.outcome,
            "prompt_tokens": self.prompt_tokens,
            "tokens": self.tokens,
            "accepted": self.accepted,
            "ttft_s": round(self.ttft_s, 3),
            "seconds": round(now - self.began_at, 3),
        }


class Metrics(Collector):
    """The daemon's metrics. The verifier's counts are read only during a scrape, so they cost a step nothing."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._finished: Counter[str] = Counter()
        self._refused: Counter[str] = Counter()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def histogram(name: str, help_text: str) -> Histogram:
            family = Histogram(name, help_text, ["model_name"], registry=self.registry, buckets=_BUCKETS_S)
            return family.labels(verifier.model.name)

        self._ttft = histogram("vllm:time_to_first_token_seconds", "Time from a call's start to its first commit")
        self._inter_token = histogram("vllm:inter_token_latency_seconds", "Time between a reply's commits")
        self._end_to_end = histogram("vllm:e2e_request_latency_seconds", "Time from a call's start to its last commit")
        self.step_seconds = histogram("edgespec_step_seconds", "Time of one step, with its sampling")

    def record_message(self, stats: CallStats, message: Down | Refusal, now: float) -> None:
        """Updates a call's `stats` and the latency histograms for a message that is on its way to the device."""
        if isinstance(message, Commit) and stats.prefill_only:
            stats.outcome = "prefill_only"
        elif isinstance(message, Commit):
            if stats.last_commit_at:
                self._inter_token.observe(now - stats.last_commit_at)
            else:
                stats.ttft_s = now - stats.began_at
                self._ttft.observe(stats.ttft_s)
            stats.last_commit_at = now
            stats.tokens += len(message.tokens)
            stats.accepted += message.accepted
            if message.finish_reason:
                stats.outcome = message.finish_reason
                self._end_to_end.observe(now - stats.began_at)
        elif isinstance(message, Opened):
            stats.prompt_tokens = len(message.prompt)
        elif isinstance(message, Refusal):
            stats.outcome = message.status

    def count_outcome(self, outcome: str) -> None:
        """Counts a call that has ended. `outcome` is as in `CallStats`, so one in capitals is a Refusal's status."""
        totals = self._refused if outcome.isupper() else self._finished
        totals[outcome] += 1

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, help_text) in table.items():
                family = kind(name, help_text, labels=["model_name"])
                family.add_metric([self._verifier.model.name], getattr(self._verifier.counts, field))
                yield family
        accepted = self._verifier.counts.accepted_by_source
        by_source = Counter[str]({source: accepted[source] for source in get_args(Source)})
        yield self._labelled_counter("edgespec_accepted_tokens", "Accepted tokens, by drafter", "source", by_source)
        yield self._labelled_counter("vllm:request_success", "Replies that ended", "finished_reason", self._finished)
        yield self._labelled_counter("edgespec_refusals", "Calls that ended in an error", "status", self._refused)

    def _labelled_counter(self, name: str, help_text: str, label: str, totals: Counter[str]) -> Metric:
        family = CounterMetricFamily(name, help_text, labels=["model_name", label])
        # A scrape runs on another thread, during which the event loop may add a key.
        for value, total in totals.copy().items():
            family.add_metric([self._verifier.model.name, value], total)
        return family


def serve_metrics(host: str, port: int, metrics: Metrics, is_serving: Callable[[], bool]) -> ThreadingHTTPServer:
    """Serves /metrics and /health on a background thread.

    During a drain /health answers 404, which tells HAProxy to keep the running calls and send no new ones.
    """

    class Handler(MetricsHandler):
        registry = metrics.registry
        timeout = 10

        def do_GET(self) -> None:
            if self.path.partition("?")[0] == "/metrics":
                super().do_GET()
                return
            healthy = self.path == "/health" and is_serving()
            self.send_response(200 if healthy else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """Prints nothing, because a health checker hangs up as soon as it has the status."""

    server = Server((host, port), Handler)
    Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server
