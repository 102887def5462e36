"""Lockstep mode on the device: classic speculative decoding, in which the two sides take turns.

After each commit the device drafts one chain of tokens (lockstep_round.py) and sends it as a Draft. The server waits
for that, verifies it by the request's rule, and commits again.

WISV's rules judge a rejected token by the draft model's hidden state. Under `wisv-full` every state goes with the
draft. Under `wisv` the device keeps them, and sends only those that the server asks for with Mismatches.
"""

from collections.abc import Sequence

import numpy as np

from edgespec.core.calibration import SHARED_NOISE_WIDTH
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import HEAD_RULES, WEIGHTED_RULES, Commit, Down, Mismatches, Opened, Plan, States, Up
from edgespec.drafting.lockstep_round import LockstepRound
from edgespec.drafting.reply_state import PREFILL_ROWS, ReplyState
from edgespec.drafting.tree import NODES_PER_PASS

# The upload that a round costs besides its tokens: a report, and the framing of a draft.
_ROUND_BYTES = 100
# On the wire, a token id takes up to 3 bytes, and most weights take 1.
_ID_BYTES = 3
_WEIGHT_BYTES = 1


class LockstepMode:
    """Drafts one chain after each commit. The methods are those of `DraftingMode` in proposer.py.

    Under the rules that need the draft distribution, each token goes with the weights of `top_k` candidates.
    """

    # The server waits for every draft, so the draft model cannot skip its turn.
    is_charged = False

    def __init__(self, state: ReplyState, top_k: int) -> None:
        self._state = state
        self._rule = state.request.rule
        self._top_k = top_k
        self._rng = np.random.default_rng([state.request.sampling.seed, 0])
        # The round that is being drafted. It is None while the server has the turn.
        self._round: LockstepRound | None = None
        # The round that the running pass was begun for.
        self._pass_round: LockstepRound | None = None
        # The length of the last draft that was sent, and its hidden states by offset.
        self._sent_length = 0
        self._sent_states: dict[int, bytes] = {}

    @property
    def token_bytes(self) -> float:
        size = _ID_BYTES
        if self._rule in WEIGHTED_RULES:
            # A token from prompt lookup is its own only candidate.
            weights = self._top_k if self._state.has_model else 1
            size += weights * (_ID_BYTES + _WEIGHT_BYTES)
        elif self._rule == "wisv-full":
            size += len(self._sent_states.get(0, b""))
        return size + _ROUND_BYTES / max(1, self._sent_length)

    def start(self, opened: Opened) -> None:
        """Does nothing, because the first round follows the call's first commit."""

    def stop(self) -> None:
        self._round = None

    def adopt(self, plan: Plan) -> None:
        self._state.plan = plan

    def advance(self, commit: Commit, opened: Opened) -> None:
        state = self._state
        guesses = min(self._sent_length, len(commit.tokens))
        state.stats.hit_rate.count(len(commit.tokens), guesses, commit.accepted)
        self._round = LockstepRound(state.history, opened.end_position, state.plan, self._rule, self._rng)

    def next_batch(self, opened: Opened, now: float) -> DraftBatch | None:
        state = self._state
        if self._round:
            path = tuple(self._round.tokens)
        elif not state.prefilled_tokens:
            path = ()  # The draft model prefills the prompt while the target does.
        else:
            return None
        self._pass_round = self._round
        # The very first pass is short, so that it measures the draft model's speed.
        speed_known = state.stats.effort.pass_s is not None
        return DraftBatch(
            prefix=tuple(state.history.tokens),
            paths=(path,),
            width=self._top_k if self._rule in WEIGHTED_RULES else SHARED_NOISE_WIDTH,
            vocabulary_size=opened.model.vocabulary_size,
            images=opened.images,
            lora=state.request.lora,
            prefill_rows=PREFILL_ROWS if speed_known else NODES_PER_PASS,
            states=self._rule in HEAD_RULES,
        )

    def add_candidates(self, batch: DraftBatch, candidates: Sequence[Candidates]) -> None:
        if self._round and self._round is self._pass_round:
            self._round.extend(candidates[0])

    def answer(self, message: Down, now: float) -> list[Up]:
        if isinstance(message, Mismatches):
            return [self._send_states(message, now)]
        return self.flush(now)

    def flush(self, now: float) -> list[Up]:
        """Sends the round's draft, once the draft model has finished it or cannot go on."""
        if not self._round:
            return []
        if self._state.model_may_draft and not self._round.complete:
            return []
        finished = self._round
        self._round = None
        self._extend_by_lookup(finished)
        return self._send_draft(finished, now)

    def _extend_by_lookup(self, round_: LockstepRound) -> None:
        lookup = self._state.lookup
        while lookup and not round_.complete:
            match = lookup(self._state.history.tokens, round_.tokens)
            if not match:
                return
            round_.extend(Candidates(np.array([match.token], np.uint32), np.zeros(1)))

    def _send_draft(self, round_: LockstepRound, now: float) -> list[Up]:
        self._sent_length = len(round_.tokens)
        self._sent_states = dict(enumerate(round_.states))
        if round_.entropies:
            self._state.stats.entropy = sum(round_.entropies) / len(round_.entropies)
        report = self._state.report(self.token_bytes, now)
        messages: list[Up] = [report, round_.draft()]
        for _ in messages:
            self._record_upload(self._sent_length * report.token_bits, now)
        return messages

    def _send_states(self, mismatches: Mismatches, now: float) -> States:
        states = tuple(self._sent_states.get(offset, b"") for offset in mismatches.offsets)
        self._record_upload(8 * sum(map(len, states)), now)
        return States(mismatches.position, states)

    def _record_upload(self, bits: float, now: float) -> None:
        """Counts a message as sent when its upload ends. Policies add the upload to the round trip themselves."""
        state = self._state
        rate_bps = state.plan.uplink_bps or state.stats.channel(now)[0]
        upload_s = bits / rate_bps if rate_bps else 0.0
        state.uplink.record_message(0, 0.0, now + upload_s)
