"""Lockstep's lossy rules, under which a drafted token may stand though the target picked another.

A mismatch has features: how far the drafted token's logit trails the pick's (the gap), the target's entropy there and,
for a head, the target's hidden state after the drafted token and the drafter's before it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import Refusal
from edgespec.core.interfaces import TokenTree, TreeResult
from edgespec.core.sampling import Floats, History

# A link is half way to the worst when a round trip with a kilobyte takes this long.
_HALF_WAY_S = 0.05
# On a perfect link and on the worst: the share of its training mismatches that a head would pass, and the margin
# rule's largest gap for each nat of entropy.
_SHARES = (0.1, 0.6)
_GAPS = (0.2, 2.5)


def hardship(rtt_s: float, uplink_bps: float) -> float:
    """From 0 towards 1, as one more round costs more. A rate of 0 is unknown."""
    round_s = rtt_s + (8000 / uplink_bps if uplink_bps else 0.0)
    return round_s / (round_s + _HALF_WAY_S)


def within_margin(gap: float, entropy: float, hardship: float) -> bool:
    return gap <= entropy * float(np.interp(hardship, (0, 1), _GAPS))


@dataclass(frozen=True)
class Head:
    """Scores how likely a mismatch is to change the answer: weights . features.

    `quantiles` are those of its scores on examples that it was not fitted to, evenly spaced from 0 to 1.
    """

    target_weights: Floats
    drafter_weights: Floats
    quantiles: Floats
    # The target's fingerprint, and the digests of the questions that it was trained on.
    target: bytes = b""
    questions: tuple[str, ...] = ()

    def passes(self, features: Floats, state: Floats, hardship: float) -> bool:
        share = np.interp(hardship, (0, 1), _SHARES)
        limit = np.interp(share, np.linspace(0, 1, len(self.quantiles)), self.quantiles)
        return bool(self.target_weights @ features + self.drafter_weights @ state <= limit)


class Review:
    """One round's verdict. It copies what it needs from the step, since it may have to wait for the drafter's states.

    Given `states`, it stops at the first mismatch that falls.
    With no `head`, it is the margin rule's. A control token, such as the reply's end, is never let in or left out.
    """

    def __init__(
        self,
        tree: TokenTree,
        result: TreeResult,
        history: History,
        vocabulary: Vocabulary,
        head: Head | None,
        hardship: float,
        states: Mapping[int, bytes] | None,
    ) -> None:
        self.tree = tree
        # By node: the features of the mismatches that may stand.
        self.mismatches: dict[int, Floats] = {}
        self.states = states or {}
        self.relaxed = 0
        self._head, self._hardship = head, hardship
        self._picks: list[int] = []
        history = replace(history, tokens=list(history.tokens))
        for node, (token, _) in enumerate(tree.branches):
            self._picks.append(pick := result.pick(node, history))
            if pick != token:
                if not all(vocabulary.ordinary[each] and each not in vocabulary.ends for each in (pick, token)):
                    return
                self.mismatches[node] = result.features(node, token, pick, history)
                if states is not None and not self._stands(node):
                    return
            history.tokens.append(token)
        self._picks.append(result.pick(len(tree.branches), history))

    def pick(self, node: int, _: History) -> int:
        if node in self.mismatches and self._stands(node):
            self.relaxed += 1
            return self.tree.branches[node].token
        return self._picks[node]

    def _stands(self, node: int) -> bool:
        features, state = self.mismatches[node], self.states.get(node, b"")
        if not self._head:
            return within_margin(features[0], features[1], self._hardship)
        return bool(state) and self._head.passes(features, np.frombuffer(state, "<f2"), self._hardship)


def check_state(state: bytes, head: Head) -> None:
    if state and len(state) != 2 * len(head.drafter_weights):
        raise Refusal(
            f"a hidden state has {len(state) / 2:g} values, and the server's head reads {len(head.drafter_weights)}; "
            "use the drafter that it was trained with"
        )
    if not np.isfinite(np.frombuffer(state, "<f2")).all():
        raise Refusal("a hidden state has a value that is not finite; send 16-bit floats, little-endian")
