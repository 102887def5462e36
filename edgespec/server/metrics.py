"""Prometheus metrics, under vLLM's names where they mean the same, and the HTTP port that serves them."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from threading import Thread
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgespec.core.errors import Refusal
from edgespec.core.messages import Commit, Down, Opened
from edgespec.verifier.verifier import Verifier

_BUCKETS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
# By the name of the verifier's own count.
_GAUGES = {
    "running": ("vllm:num_requests_running", "Replies that hold cache"),
    "waiting": ("vllm:num_requests_waiting", "Replies that are queued or paused"),
    "cache_usage": ("vllm:kv_cache_usage_perc", "The share of the cache that running replies hold, from 0 to 1"),
}
_COUNTERS = {
    "prompt_tokens": ("vllm:prompt_tokens", "Tokens of prompts that were admitted"),
    "tokens": ("vllm:generation_tokens", "Committed tokens"),
    "drafted": ("vllm:spec_decode_num_draft_tokens", "Drafted tokens that got a row"),
    "accepted": ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were committed"),
    "relaxed": ("edgespec_relaxed_tokens", "Committed tokens that a lossy rule let stand"),
    "looked_up": ("vllm:prefix_cache_queries", "Tokens that were looked for in the cache"),
    "reused": ("vllm:prefix_cache_hits", "Tokens that were found there"),
    "preempted": ("vllm:num_preemptions", "Pauses of replies for want of cache"),
}


@dataclass
class CallStats:
    """One call, so far. `outcome` is a finish reason or a status, once there is one."""

    began_at: float
    committed_at: float = 0.0
    ttft_s: float = 0.0
    prompt_tokens: int = 0
    tokens: int = 0
    accepted: int = 0
    outcome: str = ""


class Metrics(Collector):
    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self.registry = CollectorRegistry()
        self._finished: Counter[str] = Counter()
        self._refused: Counter[str] = Counter()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            family = Histogram(name, meaning, ["model_name"], registry=self.registry, buckets=_BUCKETS_S)
            return family.labels(verifier.model.name)

        self._first = histogram("vllm:time_to_first_token_seconds", "From a call's start to its first commit")
        self._between = histogram("vllm:inter_token_latency_seconds", "Between a reply's commits")
        self._whole = histogram("vllm:e2e_request_latency_seconds", "From a call's start to its last commit")
        self.steps = histogram("edgespec_step_seconds", "Forward passes of the target")

    def sent(self, record: CallStats, message: Down | Refusal, now: float) -> None:
        if isinstance(message, Commit):
            if record.committed_at:
                self._between.observe(now - record.committed_at)
            else:
                record.ttft_s = now - record.began_at
                self._first.observe(record.ttft_s)
            record.committed_at, record.outcome = now, message.finish_reason or ""
            record.tokens, record.accepted = record.tokens + len(message.tokens), record.accepted + message.accepted
            if message.finish_reason:
                self._whole.observe(now - record.began_at)
        elif isinstance(message, Opened):
            record.prompt_tokens = len(message.prompt)
        elif isinstance(message, Refusal):
            record.outcome = message.status

    def refused(self, status: str) -> None:
        self._refused[status] += 1

    def ended(self, record: CallStats, now: float) -> dict[str, Any]:
        """Returns the call's figures, for the log."""
        outcome = record.outcome or "abort"
        (self._refused if outcome.isupper() else self._finished)[outcome] += 1
        counts = {name: getattr(record, name) for name in ("prompt_tokens", "tokens", "accepted")}
        return {
            "outcome": outcome,
            **counts,
            "ttft_s": round(record.ttft_s, 3),
            "seconds": round(now - record.began_at, 3),
        }

    def collect(self) -> Iterator[Metric]:
        model, counts = self._verifier.model.name, self._verifier.counts
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for count, (name, meaning) in table.items():
                family = kind(name, meaning, labels=["model_name"])
                family.add_metric([model], getattr(counts, count))
                yield family
        for name, meaning, label, counter in (
            ("vllm:request_success", "Replies that ended", "finished_reason", self._finished),
            ("edgespec_refusals", "Calls that ended in an error", "status", self._refused),
        ):
            family = CounterMetricFamily(name, meaning, labels=["model_name", label])
            for value, total in counter.copy().items():
                family.add_metric([model, value], total)
            yield family


def serve_metrics(host: str, port: int, metrics: Metrics, serving: Callable[[], bool]) -> ThreadingHTTPServer:
    """/health is 404 during a drain, at which HAProxy keeps the running calls and sends no more."""

    class Handler(MetricsHandler):
        registry, timeout = metrics.registry, 10

        def do_GET(self) -> None:
            if self.path.partition("?")[0] == "/metrics":
                return super().do_GET()
            self.send_response(200 if self.path == "/health" and serving() else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """A health checker hangs up as soon as it has the status."""

    server = Server((host, port), Handler)
    Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server
