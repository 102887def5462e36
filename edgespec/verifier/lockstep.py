"""Lockstep mode on the server: classic speculative decoding, in which each reply waits for one draft a round.

After each commit the device drafts a chain of tokens and uploads it, and the reply gets no rows until then. A round
verifies the drafts of many replies in one step. It starts when every lockstep reply has a draft, or when the policy's
barrier has passed since the first draft came.
"""

from collections.abc import Mapping

import numpy as np

from edgespec.core.errors import Refusal
from edgespec.core.hints import HintSource
from edgespec.core.interfaces import TokenTree, TreeResult
from edgespec.core.messages import WEIGHTED_RULES, Draft, Hints, Open, States
from edgespec.verifier.reply import ServerReply, TargetInfo, Verdict, wrong_mode_refusal
from edgespec.verifier.status import AWAITING_DEVICE, ReplyStatus
from edgespec.verifier.step_builder import StepBuilder

DRAFT_TIMEOUT_S = 60.0


class LockstepReply(ServerReply):
    """A reply under one of the exact lockstep rules: `rejection`, `block` or `coupled`."""

    def __init__(self, request: Open, target: TargetInfo, now: float) -> None:
        super().__init__(request, target, now)
        # The latest draft. It is the current one while the status is DRAFT_READY.
        self.draft = Draft(self.position, ())
        # When the reply last began to wait for its device, or for its round.
        self.waiting_since = now
        # One generator serves the whole reply, so that every round has fresh draws.
        self._rng = np.random.default_rng([request.sampling.seed, self.position, 1])

    def verify(self, tree: TokenTree, result: TreeResult, step_s: float, now: float) -> Verdict:
        if not (tree.branches and self.draft.weights):
            # With no weights to compare, a drafted token is accepted if the target picks it, as in stream mode.
            return super().verify(tree, result, step_s, now)
        # The step may have had rows for only the start of the draft.
        length = len(tree.branches)
        draft = Draft(self.position, self.draft.tokens[:length], self.draft.weights[:length])
        tokens = result.verify_draft(draft, self.request.rule, self.history, self._rng)
        return self._commit_path(tree, lambda node, _: tokens[node], result, step_s, now, max_accepted=len(tokens) - 1)

    def _make_hint_sources(self) -> list[HintSource]:
        return []

    def _after_commit(self, now: float) -> None:
        self._wait(ReplyStatus.AWAITING_DRAFT, now)

    def _wait(self, status: ReplyStatus, now: float) -> None:
        self.set_status(status)
        self.waiting_since = now

    def _receive_drafted(self, message: Hints | Draft | States, now: float) -> Verdict | None:
        if isinstance(message, Hints):
            raise wrong_mode_refusal()
        # A draft is stale if the reply was preempted meanwhile, and has since moved on without it.
        if isinstance(message, Draft) and message.position >= self.position:
            self._check_draft(message)
            if self.status is ReplyStatus.AWAITING_DRAFT:
                self.draft = message
                self._wait(ReplyStatus.DRAFT_READY, now)
        return None

    def _check_draft(self, draft: Draft) -> None:
        if draft.position > self.position or self.status in (ReplyStatus.DRAFT_READY, ReplyStatus.AWAITING_STATES):
            raise Refusal(f"a draft came out of turn; send one after each commit, now for position {self.position}")
        needs_weights = self.request.rule in WEIGHTED_RULES
        needs_states = self.request.rule == "wisv-full"
        if draft.tokens and (bool(draft.weights) != needs_weights or bool(draft.states) != needs_states):
            raise Refusal(
                "only the rejection and block rules take weights, and wisv-full hidden states, and they need them; "
                "follow the request's rule"
            )
        self._check_token_ids(draft.tokens)
        for weights in draft.weights:
            self._check_token_ids(weights.tokens)


class LockstepRounds:
    """Decides when a round starts, and which drafts it holds. Each method takes all replies, by id."""

    def __init__(self) -> None:
        # Whether the last round had too few rows for all the drafts that passed the barrier.
        self._overflowed = False
        # The replies of the step in flight, if it is a round behind a barrier.
        self._behind_barrier: list[int] = []

    def add_drafts(self, step: StepBuilder, replies: Mapping[int, ServerReply], barrier_s: float, now: float) -> None:
        """Adds the waiting drafts to `step`, oldest first, if a round is due. Those that do not fit run in the next."""
        wait_s = 0.0 if self._overflowed else barrier_s
        self._overflowed = False
        self._behind_barrier = []
        ready = _ready(replies)
        if not ready:
            return
        first_came_at = min(reply.waiting_since for reply in ready.values())
        if now < first_came_at + wait_s and _with_status(replies, AWAITING_DEVICE):
            return
        for reply_id, reply in sorted(ready.items(), key=lambda item: item[1].waiting_since):
            if step.trees and len(reply.draft.tokens) >= step.free_rows:
                self._overflowed = True
                break
            # The rules stay exact as long as a draft is cut at a length that does not depend on its tokens.
            length = min(step.free_rows - 1, step.free_cache_tokens, reply.step_end_position - reply.position - 1)
            step.add_chain(reply_id, reply.draft.tokens[:length])
        if barrier_s:
            self._behind_barrier = list(step.trees)

    def passed_barrier(self, replies: Mapping[int, ServerReply]) -> bool:
        """Whether the step in flight is a round behind a barrier. The policy plans again after each of those."""
        return any(reply_id in replies for reply_id in self._behind_barrier)

    def timeouts(self, replies: Mapping[int, ServerReply], now: float) -> list[tuple[int, Refusal]]:
        """Returns a refusal for each reply whose device has been silent for too long."""
        reason = f"no draft came for {DRAFT_TIMEOUT_S:.0f} s; send one after each commit, or use stream mode"
        return [
            (reply_id, Refusal(reason, "DEADLINE_EXCEEDED"))
            for reply_id, reply in _with_status(replies, AWAITING_DEVICE).items()
            if now >= reply.waiting_since + DRAFT_TIMEOUT_S
        ]

    def next_deadline(self, replies: Mapping[int, ServerReply], barrier_s: float) -> float | None:
        """Returns the earliest time at which a barrier passes or a device times out."""
        ready = _ready(replies)
        silent = _with_status(replies, AWAITING_DEVICE)
        deadlines = [reply.waiting_since + barrier_s for reply in ready.values()]
        deadlines += [reply.waiting_since + DRAFT_TIMEOUT_S for reply in silent.values()]
        return min(deadlines, default=None)


def _ready(replies: Mapping[int, ServerReply]) -> dict[int, LockstepReply]:
    """Returns the replies whose drafts can run. One that awaits its grammar's mask holds up no round."""
    drafted = _with_status(replies, (ReplyStatus.DRAFT_READY,))
    return {reply_id: reply for reply_id, reply in drafted.items() if not reply.awaits_mask}


def _with_status(replies: Mapping[int, ServerReply], statuses: tuple[ReplyStatus, ...]) -> dict[int, LockstepReply]:
    return {
        reply_id: reply
        for reply_id, reply in replies.items()
        if reply.status in statuses and isinstance(reply, LockstepReply)
    }
