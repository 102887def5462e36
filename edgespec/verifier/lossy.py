"""Lockstep's lossy rules, which may accept a drafted token although the target model picked another.

Such a token is a *mismatch*. Accepting harmless ones saves rounds on a slow link, and may change the text.

- `margin` accepts a mismatch whose logit trails the target's pick by little, compared with the target's entropy.
- `wisv` and `wisv-full` ask a trained linear head. Besides that gap and the entropy, the head reads two hidden states:
  the target's after the drafted token, and the draft model's before it. Under `wisv-full` the device uploads a hidden
  state with every token. Under `wisv` the server asks for those at the mismatches, which costs one more round trip.

All three accept more as the link gets worse.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import Refusal
from edgespec.core.interfaces import TokenTree, TreeResult
from edgespec.core.messages import HEAD_RULES, Commit, Draft, Hints, Mismatches, Open, States
from edgespec.core.sampling import Floats, History
from edgespec.verifier.lockstep import LockstepReply
from edgespec.verifier.reply import TargetInfo, Verdict
from edgespec.verifier.status import ReplyStatus

# A link's badness is one half when a round trip with a kilobyte of upload takes this long.
_HALF_BAD_S = 0.05
_KILOBYTE_BITS = 8000
# Each pair gives a value for a perfect link and one for the worst.
# The share of its training mismatches that a head would accept.
_HEAD_ACCEPT_SHARES = (0.1, 0.6)
# The largest logit gap that the margin rule accepts, for each nat of entropy.
_MARGIN_GAPS = (0.2, 2.5)


def link_badness(rtt_s: float, uplink_bps: float) -> float:
    """Returns 0 for a perfect link, and tends to 1 as one more round costs more. A rate of 0 means unknown."""
    upload_s = _KILOBYTE_BITS / uplink_bps if uplink_bps else 0.0
    round_s = rtt_s + upload_s
    return round_s / (round_s + _HALF_BAD_S)


def within_margin(gap: float, entropy: float, badness: float) -> bool:
    return gap <= entropy * float(np.interp(badness, (0, 1), _MARGIN_GAPS))


@dataclass(frozen=True)
class Head:
    """A linear model that scores how likely a mismatch is to change the answer.

    `quantiles` are those of its scores on held-out examples, evenly spaced from 0 to 1.
    """

    target_weights: Floats
    drafter_weights: Floats
    quantiles: Floats
    # The fingerprint of the target that it was trained for, and the digests of the questions that it was trained on.
    target: bytes = b""
    questions: tuple[str, ...] = ()

    def passes(self, features: Floats, state: Floats, badness: float) -> bool:
        """Whether to accept a mismatch, given the target's `features` and the draft model's hidden `state`."""
        share = np.interp(badness, (0, 1), _HEAD_ACCEPT_SHARES)
        threshold = np.interp(share, np.linspace(0, 1, len(self.quantiles)), self.quantiles)
        return bool(self.target_weights @ features + self.drafter_weights @ state <= threshold)


class DraftReview:
    """Judges the mismatches of one draft, with `head` or else by the margin rule.

    It copies what it needs from the step's result, because it may outlive the step while it waits for hidden states.
    If `states` (by node) are known already, it stops at the first rejected token.
    """

    def __init__(
        self,
        tree: TokenTree,
        result: TreeResult,
        history: History,
        vocabulary: Vocabulary,
        head: Head | None,
        badness: float,
        states: Mapping[int, bytes] | None,
    ) -> None:
        self.tree = tree
        self.states = states or {}
        # The target's features for each mismatch that could be accepted, by node.
        self.mismatches: dict[int, Floats] = {}
        # How many mismatches `pick` has accepted.
        self.relaxed = 0
        self._head = head
        self._badness = badness
        self._target_picks: list[int] = []

        history = replace(history, tokens=list(history.tokens))
        for node, (drafted, _) in enumerate(tree.branches):
            picked = result.pick(node, history)
            self._target_picks.append(picked)
            if picked != drafted:
                # A control token, such as the end of the reply, is never added or dropped.
                if _is_control(picked, vocabulary) or _is_control(drafted, vocabulary):
                    return
                self.mismatches[node] = result.features(node, drafted, picked, history)
                if states is not None and not self._accepts(node):
                    return
            history.tokens.append(drafted)
        self._target_picks.append(result.pick(len(tree.branches), history))

    def pick(self, node: int, _: History) -> int:
        """Returns the token to commit after `node`: the drafted one if it is accepted, or else the target's."""
        if node in self.mismatches and self._accepts(node):
            self.relaxed += 1
            return self.tree.branches[node].token
        return self._target_picks[node]

    def _accepts(self, node: int) -> bool:
        features = self.mismatches[node]
        if not self._head:
            return within_margin(gap=features[0], entropy=features[1], badness=self._badness)
        state = self.states.get(node, b"")
        return bool(state) and self._head.passes(features, np.frombuffer(state, "<f2"), self._badness)


class LossyReply(LockstepReply):
    """A lockstep reply under a lossy rule. `head` is None for the margin rule."""

    def __init__(self, request: Open, target: TargetInfo, now: float, head: Head | None) -> None:
        super().__init__(request, target, now)
        self._head = head
        # While the status is AWAITING_STATES, this is the review that waits, with the duration of its step.
        self._pending: tuple[DraftReview, float] | None = None

    def verify(self, tree: TokenTree, result: TreeResult, step_s: float, now: float) -> Verdict:
        if self.status is not ReplyStatus.DRAFT_READY:
            return super().verify(tree, result, step_s, now)
        assert self.plan
        badness = link_badness(self.report.rtt_s, self.plan.uplink_bps or self.report.uplink_bps)
        must_ask = self.request.rule == "wisv"
        states = None if must_ask else dict(enumerate(self.draft.states))
        review = DraftReview(tree, result, self.history, self._target.vocabulary, self._head, badness, states)
        if not (must_ask and review.mismatches):
            return self._commit_review(review, step_s, now)
        self._pending = (review, step_s)
        self._wait(ReplyStatus.AWAITING_STATES, now)
        # The whole draft stays in the KV cache until the device has answered.
        question = Mismatches(self.position, tuple(review.mismatches))
        return Verdict(question, last_kept_node=len(tree.branches), drafted=len(tree.branches))

    def _receive_drafted(self, message: Hints | Draft | States, now: float) -> Verdict | None:
        if not isinstance(message, States):
            return super()._receive_drafted(message, now)
        # A reply that was preempted after it asked no longer needs the answer.
        if self.status is not ReplyStatus.AWAITING_STATES or message.position != self.position:
            return None
        assert self._pending
        review, step_s = self._pending
        if len(message.states) != len(review.mismatches):
            raise Refusal(f"{len(review.mismatches)} hidden states were asked for; send one for each offset")
        self._check_states(message.states)
        review.states = dict(zip(review.mismatches, message.states, strict=True))
        return self._commit_review(review, step_s, now)

    def _commit_review(self, review: DraftReview, step_s: float, now: float) -> Verdict:
        verdict = self._commit_path(review.tree, review.pick, None, step_s, now)
        assert isinstance(verdict.message, Commit)
        return verdict._replace(message=replace(verdict.message, relaxed=review.relaxed))

    def _check_draft(self, draft: Draft) -> None:
        super()._check_draft(draft)
        self._check_states(draft.states)

    def _check_states(self, states: Sequence[bytes]) -> None:
        """Each hidden state must be empty, or as many finite 16-bit floats as the head reads."""
        if not self._head:
            return
        size = len(self._head.drafter_weights)
        for state in states:
            if state and len(state) != 2 * size:
                raise Refusal(
                    f"a hidden state has {len(state) / 2:g} values, and the server's head reads {size}; "
                    "use the drafter that it was trained with"
                )
            if not np.isfinite(np.frombuffer(state, "<f2")).all():
                raise Refusal("a hidden state has a value that is not finite; send 16-bit floats, little-endian")


@dataclass(frozen=True)
class LossyRules:
    """The lossy rules that the operator has allowed."""

    allowed: bool
    head: Head | None

    def make_reply(self, request: Open, target: TargetInfo, now: float) -> LossyReply:
        """Raises a Refusal unless this server can follow the request's rule."""
        needs_head = request.rule in HEAD_RULES
        if not self.allowed or (needs_head and not self.head):
            flags = "--lossy --wisv-head FILE" if needs_head else "--lossy"
            reason = f"this server does not allow the {request.rule} rule; use an exact one, or serve with {flags}"
            raise Refusal(reason, "UNIMPLEMENTED")
        if request.rule == "wisv" and target.max_rollback_tokens is not None:
            raise Refusal("a recurrent target cannot hold a draft while it asks; use wisv-full", "UNIMPLEMENTED")
        return LossyReply(request, target, now, self.head if needs_head else None)


def _is_control(token: int, vocabulary: Vocabulary) -> bool:
    return not vocabulary.ordinary[token] or token in vocabulary.ends
