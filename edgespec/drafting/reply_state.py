"""What a device knows about one reply. The proposer keeps it up to date, and both decoding modes draft from it."""

import math
from dataclasses import dataclass, field

from edgespec.core.interfaces import Lookup
from edgespec.core.messages import Open, Opened, Plan, Report
from edgespec.core.sampling import History
from edgespec.drafting.stats import DeviceStats
from edgespec.drafting.uplink import Uplink

# The most tokens that the draft model prefills in one pass.
PREFILL_ROWS = 64


@dataclass
class ReplyState:
    request: Open
    stats: DeviceStats
    lookup: Lookup | None
    # The prompt and the committed tokens. It is empty until a server has opened the reply.
    history: History
    # The longest prefix that the draft model can hold. It is 0 while this reply has no draft model.
    model_context: int
    # False if the draft model can score only one path in a pass.
    model_scores_trees: bool = True
    # Whether the draft model has another vocabulary than the target, so that its tokens are mapped.
    model_is_mapped: bool = False

    # The first message of the latest server that took the reply.
    opened: Opened | None = None
    # Whether the draft model writes the reply by itself, with nothing to verify it (see local.py).
    alone: bool = False
    # The time that the draft model has spent on this reply.
    busy_s: float = 0.0
    # The length of the prefix in the draft model's KV cache, or 0 until its prefill is complete.
    prefilled_tokens: int = 0

    # The remaining fields describe the current call, and start afresh when the reply resumes.
    plan: Plan = field(default_factory=lambda: Plan(0))
    uplink: Uplink = field(default_factory=lambda: Uplink(0.0))
    # A moving average of the time that a step takes on the server.
    step_s: float = math.inf
    committed_at: float | None = None
    reported_at: float = 0.0
    reported_backlog_j: float = 0.0

    @property
    def has_model(self) -> bool:
        """Whether there is a draft model, and the reply still fits in its context."""
        return len(self.history.tokens) < self.model_context

    @property
    def model_may_draft(self) -> bool:
        return self.has_model and self.plan.draft_length > 0

    def count_pass(self, seconds: float, now: float) -> None:
        """Counts the time and the energy of a pass of the draft model that has just ended."""
        self.busy_s += seconds
        self.stats.meter.drafted(seconds, now)

    def report(self, token_bytes: float, now: float) -> Report:
        """Builds a report for the server's policy. `token_bytes` is the upload that one drafted token costs."""
        report = self.stats.report(now, self.uplink.rtt_s, 8 * token_bytes, has_model=self.has_model)
        self.reported_backlog_j = report.backlog_j
        return report

    def send_report(self, token_bytes: float, now: float) -> Report:
        """Builds a report that travels as a message of its own, and counts it as sent."""
        self.reported_at = now
        self.uplink.record_message(0, self.plan.uplink_bps, now)
        return self.report(token_bytes, now)
