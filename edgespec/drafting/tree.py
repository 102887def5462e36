"""Stream mode's tree of guesses: which nodes to grow, and which to send as hints.

A node's depth counts from the last commit, which is the root at depth 0. `late` is how many tokens the server will have
committed, at least, before it can use a hint that is sent now.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from edgespec.core.interfaces import Candidates, Lookup, Match
from edgespec.core.messages import HORIZON, PASS_FLOORS, Hint, Plan
from edgespec.core.noise import PROMPT_KEY, child_key, gumbel, hash32
from edgespec.core.sampling import History, apply_penalties, entropy, filtered_indices
from edgespec.drafting.calibration import Scores
from edgespec.drafting.stats import DeviceStats

MODEL, LOOKUP = 0, 1
NODES_PER_PASS = 8
# Below this chance given its parent, a token would not get a row even if its parent were sure.
_MIN_CHANCE = 0.02
# The typical chance of a first guess. A node that is too shallow to be used is worth only what may grow from it.
_DECAY = 0.7
# A token that the drafter's filters cut may still pass the target's. It trails by this many more logits.
_FILTERED_GAP = 1.5
# Where lookup is this sure, the model rests.
_SURE = 0.97
# A hint is sent again if its chance has moved by this much.
_RESEND_CHANGE = 0.2
# A message costs the server far more than a hint does. So hints wait until their paths' chances add up to this.
_MESSAGE_WORTH = 0.2


@dataclass(eq=False, slots=True)
class Node:
    key: int
    chance: float = 1.0
    source: int = MODEL
    sent_chance: float | None = None
    children: dict[int, "Node"] = field(default_factory=dict)
    looked_up: bool = False
    match: Match | None = None
    scores: Scores | None = None


Path = tuple[int, ...]


class _Survey(NamedTuple):
    plan: Plan
    late: int
    # (path probability, path) of the nodes that are left for the model to score.
    leaves: list[tuple[float, Path]]
    # (path probability, path, node, parent), likeliest last.
    unsent: list[tuple[float, Path, Node, Node]]


class DraftTree:
    """Follows `history`, which the caller extends after each call to `advance`."""

    def __init__(self, history: History, end_position: int, stats: DeviceStats, lookup: Lookup | None) -> None:
        self._history = history
        self._end_position = end_position
        self._stats, self._calibration = stats, stats.calibration
        self._lookup = lookup
        key = PROMPT_KEY
        for token in history.tokens[history.prompt_length :]:
            key = child_key(key, token)
        self._root = Node(key)
        self._survey: _Survey | None = None

    def advance(self, tokens: Sequence[int]) -> None:
        """Learns from a commit, and drops the branches that it killed."""
        for token in tokens:
            root = self._root
            guess = root.match and root.match.token
            if root.scores:
                chances = self._calibration.learn(root.scores, token)
                guess, self._stats.entropy = root.scores.ids[chances.argmax()], entropy(chances)
            self._stats.count(1, guess is not None, guess == token)
            if root.match:
                self._calibration.lookup.learn(root.match, token)
            self._root = root.children.get(token) or Node(child_key(root.key, token))
        self._survey = None

    def frontier(self, plan: Plan, late: int, count: int) -> list[Path]:
        """The `count` paths that are most worth a pass of the model."""
        leaves = self._surveyed(plan, late).leaves
        worth = [(probability * _DECAY ** max(0, late - len(path)), path) for probability, path in leaves]
        worth.sort(reverse=True)
        del worth[count:]
        # The root is always grown: however long the round trip, nothing else can be.
        if self._root.scores and sum(value for value, _ in worth) < PASS_FLOORS * plan.probability_floor:
            return []
        return [path for _, path in worth]

    def grow(self, position: int, paths: Sequence[Path], candidates: Sequence[Candidates]) -> None:
        """Adds the model's candidates after `paths`, which began at `position`. Commits may have passed them since."""
        history, sampling = self._history, self._history.sampling
        passed = tuple(history.tokens[position:])
        live = {
            path[len(passed) :]: each
            for path, each in zip(paths, candidates, strict=True)
            if path[: len(passed)] == passed
        }
        if not live:
            return
        ids = np.array([each.ids for each in live.values()])
        scores = np.array(
            [apply_penalties(each.ids, each.logits, history, path) for path, each in live.items()], np.float64
        )
        if not sampling.greedy:
            for row in scores if sampling.filtered else ():
                row[filtered_indices(row, sampling)] += _FILTERED_GAP
            positions = np.array([[len(history.tokens) + len(path)] for path in live], np.uint32)
            scores += sampling.temperature * gumbel(hash32(sampling.seed, positions, ids))
        scores -= scores.max(1, keepdims=True)
        nodes = [reduce(lambda node, token: node.children[token], path, self._root) for path in live]
        matches = []
        for node, tokens, gaps in zip(nodes, ids.tolist(), scores, strict=True):
            match = node.match
            matches.append((tokens.index(match.token), match) if match and match.token in tokens else None)
            node.scores = Scores(tokens, gaps, matches[-1])
            for child in node.children.values():
                child.chance = 0.0
        chances = self._calibration.chances(scores, matches)
        likely = (chances >= _MIN_CHANCE).nonzero()
        for row, token, chance in zip(likely[0].tolist(), ids[likely].tolist(), chances[likely].tolist(), strict=True):
            if token in nodes[row].children:
                nodes[row].children[token].chance = chance
            else:
                nodes[row].children[token] = Node(child_key(nodes[row].key, token), chance)
        self._survey = None

    def hints(self, plan: Plan, late: int, count: int) -> tuple[Hint, ...]:
        """Takes up to `count` of the likeliest hints that the server lacks and can still use."""
        unsent, before = self._surveyed(plan, late).unsent, len(self._history.tokens) - 1
        if sum(reach for reach, *_ in unsent) < _MESSAGE_WORTH:
            return ()
        hints: list[Hint] = []
        while unsent and len(hints) < count:
            _, path, node, parent = unsent.pop()
            node.sent_chance = node.chance
            hints.append(Hint(before + len(path), parent.key, path[-1], node.chance, node.source))
        return tuple(hints)

    def _surveyed(self, plan: Plan, late: int) -> _Survey:
        """Walks over the nodes above the floor, unless nothing has changed. Lookup extends them on the way."""
        if self._survey and self._survey.plan is plan and self._survey.late == late:
            return self._survey
        survey = self._survey = _Survey(plan, late, [], [])
        # The reply's last position needs no hint.
        max_depth = min(HORIZON, (late + 1) * plan.draft_length, self._end_position - len(self._history.tokens) - 1)
        stack: list[tuple[float, Path, Node]] = [(1.0, (), self._root)] if max_depth > 0 else []
        while stack:
            probability, path, node = stack.pop()
            if self._lookup and not node.looked_up:
                node.looked_up, node.match = True, self._lookup(self._history.tokens, path)
                if match := node.match:
                    chance = self._calibration.lookup.chance(match)
                    node.children[match.token] = Node(child_key(node.key, match.token), chance, LOOKUP)
            if node.scores is None and not (node.match and node.children[node.match.token].chance >= _SURE):
                survey.leaves.append((probability, path))
            for token, child in node.children.items():
                reach, sent = probability * child.chance, child.sent_chance
                if sent or reach >= plan.probability_floor:
                    longer = (*path, token)
                    if len(longer) > late and (sent is None or abs(child.chance - sent) > _RESEND_CHANGE):
                        survey.unsent.append((reach, longer, child, node))
                    if len(longer) < max_depth:
                        stack.append((reach, longer, child))
        survey.unsent.sort(key=itemgetter(0))
        return survey
