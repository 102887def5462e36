"""The hint source that holds what the server's own draft model has predicted for one reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgespec.core.calibration import MIN_CHANCE, Calibration, HitRate, Scores, find_agreement, score_gaps
from edgespec.core.hints import Path
from edgespec.core.interfaces import Candidates
from edgespec.core.messages import Source
from edgespec.core.sampling import History
from edgespec.verifier.lookup_hints import LookupHints

# How often a draft model's best guess is right before anything is known, and how many guesses that belief counts for.
_PRIOR_HIT_RATE = 0.65
_PRIOR_GUESSES = 3
# A reply starts from the hit rate of all replies, which counts for this many guesses of its own.
_REPLY_PRIOR_GUESSES = 24
_SHARE_SMOOTHING = 0.1


@dataclass
class TrackRecord:
    """What all replies together have shown about the server's draft model."""

    calibration: Calibration = field(default_factory=Calibration)
    hit_rate: HitRate = field(default_factory=HitRate)

    @property
    def expected_hit_rate(self) -> float:
        return self.hit_rate.estimate(_PRIOR_HIT_RATE, _PRIOR_GUESSES)


class _ScoredNode(NamedTuple):
    # The position of the token that follows the node.
    position: int
    scores: Scores
    children: dict[int, float]


class ModelHints:
    """The nodes of a reply's draft tree that the draft model has scored. `draft_passes.py` chooses them.

    As on a device, the scores get the noise that the target will sample with, and calibration turns them into chances.
    """

    name: Source = "server_model"

    def __init__(self, history: History, record: TrackRecord, lookup: LookupHints | None) -> None:
        # The committed tokens that the draft model has yet to read before it can score the last one.
        self.unread_tokens = len(history.tokens) - 1
        # The tokens that a pass gains in a step, less its cost, on average. It is None until one has been considered.
        self.mean_surplus: float | None = None
        # The share of the reply's recent steps before which the draft model scored any of its nodes.
        self.drafted_share = 0.0
        self._scored_since_step = False
        self._history = history
        self._record = record
        self._lookup = lookup
        self._hit_rate = HitRate()
        self._nodes: dict[int, _ScoredNode] = {}

    @property
    def hit_rate(self) -> float:
        """The chance that the draft model's best guess is right in this reply."""
        return self._hit_rate.estimate(self._record.expected_hit_rate, _REPLY_PRIOR_GUESSES)

    def has_scored(self, key: int) -> bool:
        return key in self._nodes

    def add(self, paths: Sequence[Path], keys: Sequence[int], candidates: Sequence[Candidates]) -> None:
        """Takes the draft model's candidates after each of the nodes with these paths and keys."""
        position = len(self._history.tokens)
        self._nodes = {key: node for key, node in self._nodes.items() if node.position >= position}
        self.unread_tokens = 0
        self._scored_since_step = True

        ids = np.array([row.ids for row in candidates])
        gaps = score_gaps(self._history, dict(zip(paths, candidates, strict=True)), ids)
        scores = []
        for path, key, tokens, node_gaps in zip(paths, keys, ids.tolist(), gaps, strict=True):
            match = self._lookup.match(path, key) if self._lookup else None
            scores.append(Scores(tokens, node_gaps, find_agreement(tokens, match)))
        chances = self._record.calibration.chances(gaps, [each.agreement for each in scores])
        for path, key, node_scores, node_chances in zip(paths, keys, scores, chances.tolist(), strict=True):
            pairs = zip(node_scores.ids, node_chances, strict=True)
            children = {token: chance for token, chance in pairs if chance >= MIN_CHANCE}
            self._nodes[key] = _ScoredNode(position + len(path), node_scores, children)

    def count_step(self) -> None:
        self.drafted_share += _SHARE_SMOOTHING * (self._scored_since_step - self.drafted_share)
        self._scored_since_step = False

    def children(self, path: Path, key: int) -> Mapping[int, float]:
        node = self._nodes.get(key)
        return node.children if node else {}

    def commit(self, parent_key: int, token: int) -> float:
        node = self._nodes.get(parent_key)
        is_hit = False
        if node:
            self.unread_tokens = 0
            chances = self._record.calibration.learn(node.scores, token)
            is_hit = node.scores.ids[chances.argmax()] == token
        else:
            self.unread_tokens += 1
        for hit_rate in (self._hit_rate, self._record.hit_rate):
            hit_rate.count(tokens=1, guesses=node is not None, hits=is_hit)
        return node.children.get(token, 0.0) if node else 0.0
