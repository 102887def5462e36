"""Stream mode on the device: it drafts continuously, and sends hints without waiting for the server."""

from collections.abc import Sequence
from dataclasses import replace

from edgespec.core.calibration import SHARED_NOISE_WIDTH
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import DEFAULT_FLOOR, HINT_BYTES, Commit, Down, Hints, Opened, Plan, Up
from edgespec.drafting.reply_state import PREFILL_ROWS, ReplyState
from edgespec.drafting.tree import NODES_PER_PASS, DraftTree

_REPORT_PERIOD_S = 0.5
# The policy keeps a device to its power budget by the backlog that it reports, so a growing one is reported sooner.
_MAX_UNREPORTED_J = 0.25
# The lowest floor that a plan can set. It bounds the size of the tree.
_MIN_FLOOR = 0.002
# Lateness takes steps to be this much longer than their mean. When in doubt it is thus too low, which wastes a hint.
# One that is too high would hold back a hint that the server could have used.
_STEP_TIME_MARGIN = 1.2


class StreamMode:
    """Grows a draft tree ahead of the server, and streams its nodes as hints. It is a `proposer.DraftingMode`."""

    token_bytes = HINT_BYTES

    def __init__(self, state: ReplyState) -> None:
        self._state = state
        # Each call has a tree of its own, since a new call's server has none of the old hints.
        self._tree: DraftTree | None = None
        # The tree that the running pass was chosen from.
        self._pass_tree: DraftTree | None = None

    @property
    def is_charged(self) -> bool:
        # Until the first commit, the draft model's passes overlap the server's prefill.
        return self._tree is not None and self._state.committed_at is not None

    def start(self, opened: Opened) -> None:
        state = self._state
        self._tree = DraftTree(state.history, opened.end_position, state.stats, state.lookup)

    def stop(self) -> None:
        self._tree = None

    def adopt(self, plan: Plan) -> None:
        floor = max(_MIN_FLOOR, plan.probability_floor or DEFAULT_FLOOR)
        self._state.plan = replace(plan, probability_floor=floor)

    def advance(self, commit: Commit, opened: Opened) -> None:
        if self._tree:
            self._tree.advance(commit.tokens)

    def next_batch(self, opened: Opened, now: float) -> DraftBatch | None:
        state = self._state
        effort = state.stats.effort
        if not self._tree or effort.resting:
            return None
        max_paths = NODES_PER_PASS if state.model_scores_trees else 1
        paths = self._tree.frontier(state.plan, self._lateness(now), max_paths)
        if not paths:
            return None
        self._pass_tree = self._tree
        # Prefill stays short until the draft model has proved quicker than the server, so a slow one is found cheaply.
        proved_quick = effort.pass_s is not None and effort.pass_s <= state.step_s
        return DraftBatch(
            prefix=tuple(state.history.tokens),
            paths=tuple(paths),
            width=SHARED_NOISE_WIDTH,
            vocabulary_size=opened.model.vocabulary_size,
            images=opened.images,
            lora=state.request.lora,
            prefill_rows=PREFILL_ROWS if proved_quick else NODES_PER_PASS,
            prune_vocabulary=True,
        )

    def add_candidates(self, batch: DraftBatch, candidates: Sequence[Candidates]) -> None:
        if self._tree and self._tree is self._pass_tree:
            self._tree.grow(len(batch.prefix), batch.paths, candidates)

    def answer(self, message: Down, now: float) -> list[Up]:
        messages: list[Up] = []
        if self._tree and isinstance(message, Commit) and self._report_is_due(now):
            messages.append(self._state.send_report(self.token_bytes, now))
        return messages + self.flush(now)

    def flush(self, now: float) -> list[Up]:
        state = self._state
        max_hints = state.uplink.room_for_hints(now)
        if not (self._tree and max_hints):
            return []
        hints = self._tree.take_hints(state.plan, self._lateness(now), max_hints)
        if not hints:
            return []
        state.uplink.record_message(len(hints), state.plan.uplink_bps, now)
        return [Hints(hints)]

    def _report_is_due(self, now: float) -> bool:
        state = self._state
        backlog_growth_j = state.stats.meter.backlog_j - state.reported_backlog_j
        return now >= state.reported_at + _REPORT_PERIOD_S or backlog_growth_j > _MAX_UNREPORTED_J

    def _lateness(self, now: float) -> int:
        """Returns how many steps the server will have begun since the last commit, when a hint sent now arrives."""
        state = self._state
        if state.committed_at is None:
            return 1
        # If the next commit is overdue, the server has slowed down and is no further on. So at most one step counts.
        since_commit_s = min(now - state.committed_at, state.step_s)
        return 1 + int((since_commit_s + state.uplink.rtt_s) / (_STEP_TIME_MARGIN * state.step_s))
