"""The device's side of one reply: a state machine with no I/O, clock or model.

Send what `open` returns. Then call `begin`, run the drafter on the batch, and call `finish`, over and over.
Messages may arrive at any time, also between the two. When `begin` gives None, wait for the next one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgespec.core.errors import EdgespecError
from edgespec.core.interfaces import Candidates, DraftBatch, Lookup
from edgespec.core.messages import (
    DEFAULT_FLOOR,
    HEAD_RULES,
    HINT_BYTES,
    WEIGHTED_RULES,
    Commit,
    Down,
    Hints,
    Mismatches,
    Open,
    Opened,
    Plan,
    Report,
    Resume,
    States,
    Up,
)
from edgespec.core.sampling import History
from edgespec.drafting.lockstep_round import LockstepRound
from edgespec.drafting.stats import DeviceStats
from edgespec.drafting.tree import NODES_PER_PASS, DraftTree
from edgespec.drafting.uplink import Uplink

DEFAULT_TOP_K = 32
_REPORT_PERIOD_S = 0.5
# Bounds the tree, whatever the plan.
_MIN_FLOOR = 0.002
# Shared noise seldom lifts a token from further down than this.
_STREAM_WIDTH = 48
_READ_ROWS = 64
# A report, and the framing of a draft.
_ROUND_BYTES = 100


class Proposer:
    """`model_context` is the longest prefix that the drafter's model can hold, or 0 without one.

    `top_k` is how many weights go with each token of a lockstep draft.
    """

    def __init__(
        self,
        request: Open,
        stats: DeviceStats,
        model_context: int,
        lookup: Lookup | None,
        top_k: int = DEFAULT_TOP_K,
    ) -> None:
        self.model_context = model_context
        # False if the model scores one path a pass.
        self.trees = True
        self.busy_s = 0.0
        self.request = request
        self.plan = Plan(0)
        self._stats, self._effort = stats, stats.effort
        self._top_k = top_k
        self._lookup = lookup
        self._rng = np.random.default_rng([request.sampling.seed, 0])
        self._opened: Opened | None = None
        self._history = History(request.sampling, 0, [])
        self._text_bytes = 0
        # These last as long as one call does.
        self._tree: DraftTree | None = None
        self._round: LockstepRound | None = None
        self._uplink = Uplink(0.0)
        self._drafted = 0
        # The hidden states of the last draft, by offset.
        self._states: dict[int, bytes] = {}
        self._step_s = math.inf
        self._opened_at = self._reported_at = 0.0
        self._committed_at: float | None = None
        self._pass: tuple[DraftBatch, DraftTree | LockstepRound | None, float] | None = None
        # How much of the reply the model has read, or 0 while it is still reading.
        self._read = 0

    def open(self, now: float) -> Open:
        """The first message of a call. Once the reply has opened, it is a resume."""
        self._tree = self._round = self._committed_at = None
        self.plan = Plan(0)
        self._opened_at = self._reported_at = now
        request = replace(self.request, report=self._report(now))
        if not self._opened:
            return request
        tokens = tuple(self._history.tokens[self._history.prompt_length :])
        resume = Resume(self._opened.model.fingerprint, tokens, self._text_bytes)
        return replace(request.with_token_ids(self._opened.prompt), resume=resume)

    def receive(self, message: Down, now: float) -> list[Up]:
        if isinstance(message, Opened):
            self._start(message, now)
        elif not self._opened:
            raise EdgespecError("the server did not start with Opened; check that it is an edgespec daemon")
        elif isinstance(message, Plan):
            self._follow(message)
        elif isinstance(message, Mismatches):
            states = tuple(self._states.get(offset, b"") for offset in message.offsets)
            self._uploaded(8 * sum(map(len, states)), now)
            return [States(message.position, states)]
        elif isinstance(message, Commit):
            self._advance(message, self._opened, now)
            if message.finish_reason:
                self._tree = self._round = None
                self.plan = Plan(0)
                return []
            # In lockstep, a report goes with each draft instead.
            if self._tree and now >= self._reported_at + _REPORT_PERIOD_S:
                return self._reports(now) + self._flush(now)
        return self._flush(now)

    def begin(self, now: float) -> DraftBatch | None:
        if not (self._opened and self._has_model and self.plan.draft_length):
            return None
        work: DraftTree | LockstepRound | None = self._tree or self._round
        width = self._top_k if self.request.rule in WEIGHTED_RULES and not self._tree else _STREAM_WIDTH
        if self._tree:
            count = NODES_PER_PASS if self.trees else 1
            paths = [] if self._effort.resting else self._tree.frontier(self.plan, self._late(now), count)
        elif self._round:
            paths = [tuple(self._round.tokens)]
        else:
            paths = [] if self._read else [()]  # Lockstep: read the prompt while the server does.
        if not paths:
            return None
        # A first pass is short, so that a drafter which is too slow is found out cheaply.
        quick = self._effort.pass_s is not None and (self._effort.pass_s <= self._step_s or not self._tree)
        prefill_rows = _READ_ROWS if quick else NODES_PER_PASS
        size, states = self._opened.model.vocabulary_size, self.request.rule in HEAD_RULES
        batch = DraftBatch(
            tuple(self._history.tokens),
            tuple(paths),
            width,
            size,
            prefill_rows,
            states,
            prune_vocabulary=bool(self._tree),
        )
        self._pass = batch, work, now
        return batch

    def finish(self, candidates: Sequence[Candidates], now: float) -> list[Up]:
        assert self._pass
        batch, work, began_at = self._pass
        first, self.busy_s = not self.busy_s, self.busy_s + now - began_at
        self._stats.meter.drafted(now - began_at, now)
        # A pass that catches up after a rest is no measure of the next, and would make the rest last.
        caught_up = bool(candidates) and len(batch.prefix) - self._read <= NODES_PER_PASS
        timed, self._read = batch.prefill_rows <= NODES_PER_PASS or caught_up, len(batch.prefix) if candidates else 0
        self._effort.spend(now - began_at, self._step_s, timed=timed, free=self._committed_at is None or not self._tree)
        if candidates and self._tree and work is self._tree:
            self._tree.grow(len(batch.prefix), batch.paths, candidates)
        elif candidates and self._round and work is self._round:
            self._round.extend(candidates[0])
        return (self._reports(now) if first and self.plan.draft_length else []) + self._flush(now)

    @property
    def rtt_s(self) -> float:
        return self._uplink.rtt_s

    @property
    def _has_model(self) -> bool:
        return len(self._history.tokens) < self.model_context

    def _start(self, opened: Opened, now: float) -> None:
        if not self._opened:
            self._history = History(self.request.sampling, len(opened.prompt), list(opened.prompt))
        self._opened, self._step_s = opened, max(1e-6, opened.step_s)
        self._follow(opened.plan)
        self._uplink = Uplink(now - self._opened_at)
        if self.request.mode == "stream":
            self._tree = DraftTree(self._history, opened.end_position, self._stats, self._lookup)

    def _follow(self, plan: Plan) -> None:
        floor = max(_MIN_FLOOR, plan.probability_floor or DEFAULT_FLOOR)
        self.plan = replace(plan, probability_floor=floor) if self.request.mode == "stream" else plan

    def _advance(self, commit: Commit, opened: Opened, now: float) -> None:
        if commit.position != len(self._history.tokens):
            raise EdgespecError(
                f"the server sent position {commit.position} after {len(self._history.tokens) - 1}; report this fault"
            )
        # The first step also read the prompt, so its time says nothing about the next.
        if self._committed_at is not None:
            self._step_s = max(1e-6, self._step_s + 0.25 * (commit.step_s - self._step_s))
        self._committed_at = now
        self._effort.earn(commit.accepted, self._step_s, now)
        self._uplink.acknowledge(commit, now)
        if self._tree:
            self._tree.advance(commit.tokens)
        else:
            self._stats.count(len(commit.tokens), min(self._drafted, len(commit.tokens)), commit.accepted)
        self._history.tokens += commit.tokens
        self._text_bytes += len(commit.text.encode())
        if self.request.mode == "lockstep":
            self._round = LockstepRound(self._history, opened.end_position, self.plan, self.request.rule, self._rng)

    def _late(self, now: float) -> int:
        """The steps that will have begun since the last commit when a hint that is sent now arrives."""
        if self._committed_at is None:
            return 1
        # If the next commit is overdue, the server is slower than it was, and no further on.
        waited_s = min(now - self._committed_at, self._step_s)
        return 1 + int((waited_s + self._uplink.rtt_s) / (1.2 * self._step_s))

    def _flush(self, now: float) -> list[Up]:
        if self._tree and (room := self._uplink.room(now)):
            if hints := self._tree.hints(self.plan, self._late(now), room):
                self._uplink.sent(len(hints), self.plan.uplink_bps, now)
                return [Hints(hints)]
        elif (round_ := self._round) and not (self._has_model and self.plan.draft_length and not round_.complete):
            self._look_up(round_)
            self._round, self._drafted, self._states = None, len(round_.tokens), dict(enumerate(round_.states))
            if round_.entropies:
                self._stats.entropy = sum(round_.entropies) / len(round_.entropies)
            report = self._report(now)
            for _ in range(2):
                self._uploaded(self._drafted * report.token_bits, now)
            return [report, round_.draft()]
        return []

    def _uploaded(self, bits: float, now: float) -> None:
        """In lockstep, the round trip counts from the end of the upload, which policies reckon apart."""
        rate_bps = self.plan.uplink_bps or self._stats.channel(now)[0] or math.inf
        self._uplink.sent(0, 0.0, now + bits / rate_bps)

    def _look_up(self, round_: LockstepRound) -> None:
        while self._lookup and not round_.complete and (match := self._lookup(self._history.tokens, round_.tokens)):
            round_.extend(Candidates(np.array([match.token], np.uint32), np.zeros(1)))

    def _reports(self, now: float) -> list[Up]:
        self._reported_at = now
        self._uplink.sent(0, self.plan.uplink_bps, now)
        return [self._report(now)]

    def _report(self, now: float) -> Report:
        # An id takes up to 3 bytes, and most weights 1.
        rule = self.request.rule
        weights = 0 if rule not in WEIGHTED_RULES else self._top_k if self._has_model else 1
        drafted_bytes = 3 + 4 * weights + len(self._states.get(0, b"")) * (rule == "wisv-full")
        token_bytes = (
            HINT_BYTES if self.request.mode == "stream" else drafted_bytes + _ROUND_BYTES / max(1, self._drafted)
        )
        return self._stats.report(now, self._uplink.rtt_s, 8 * token_bytes, has_model=self._has_model)
