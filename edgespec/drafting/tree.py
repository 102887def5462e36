"""Stream mode's draft tree: which nodes the draft model expands, and which of them are sent as hints.

Theory of operation
-------------------
The root is the committed text, at depth 0. Every other node is a drafted token that may follow its parent. A node's
*chance* is the probability that the target picks its token, given its parent. Its *path probability* is the product of
the chances from the root down to it, which is the probability that the reply passes through it. So it is also the
number of tokens that the server can expect to gain from verifying that node.

Growing. `frontier` picks the leaves with the highest path probability, the draft model scores them all in one pass, and
`grow` gives them children. It adds to the logits the same Gumbel noise that the target will sample with, so the best
score predicts the target's actual sample and not only its likeliest token. Calibration (in core/) turns the
scores into chances. Prompt lookup needs no pass, so it adds its one guess to each node as soon as a walk reaches it.

The floor. The server's plan sets a floor on path probability. A node below it is neither expanded nor sent, unless it
has been sent before. It stays in the tree, and rises above the floor if commits confirm its ancestors.

Sending. A *hint* is a node on the wire: its position, its parent's key, its token and its chance. *Lateness* is the
number of steps that the server will have begun before a hint that is sent now arrives. Each commits at least one token,
so `take_hints` sends only the nodes that lie deeper than that, likeliest first. Shallower nodes are still expanded, for
their descendants' sake.

Pruning. On a commit, `advance` moves the root down along the committed tokens, and all other branches are dropped. If
the target picked a token that the tree lacks, the tree starts again from a bare root. Each committed token also tells
calibration how good its chances were.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from edgespec.core.calibration import MIN_CHANCE, Scores, find_agreement, score_gaps
from edgespec.core.hints import Path
from edgespec.core.interfaces import Candidates, Lookup, Match
from edgespec.core.messages import HORIZON, MIN_PASS_VALUE_IN_FLOORS, Hint, Plan
from edgespec.core.noise import PROMPT_KEY, Ids, child_key
from edgespec.core.sampling import Floats, History, entropy
from edgespec.drafting.stats import DeviceStats

# The sources of hints. The server keeps a record of how often each one is right.
MODEL_SOURCE = 0
LOOKUP_SOURCE = 1
NODES_PER_PASS = 8
# The typical chance of a best child. A leaf that is too shallow to be used is worth only what may grow from it, so it
# is discounted by this for each level that it lacks.
_DECAY = 0.7
# The draft model skips a node where prompt lookup's guess has at least this chance.
_SURE = 0.97
# A hint is sent again if its chance has moved by more than this.
_RESEND_CHANGE = 0.2
# A message costs the server far more than a hint does. So hints wait until their path probabilities add up to this.
_MESSAGE_WORTH = 0.2


@dataclass(eq=False, slots=True)
class Node:
    # The hash of the reply's tokens up to and including this one, by which hints name their parent.
    key: int
    chance: float = 1.0
    source: int = MODEL_SOURCE
    # The chance that the server was last told, or None if the node has not been sent.
    sent_chance: float | None = None
    children: dict[int, "Node"] = field(default_factory=dict)
    # Whether prompt lookup has been asked what follows this node, and its answer.
    looked_up: bool = False
    match: Match | None = None
    # The draft model's scores for what follows, once it has expanded the node.
    scores: Scores | None = None


class _Survey(NamedTuple):
    """What one walk over the tree found, for a given plan and lateness."""

    plan: Plan
    lateness: int
    # The path probability and the path of each node that the draft model has yet to expand.
    leaves: list[tuple[float, Path]]
    # The path probability, path, node and parent of each hint that the server lacks, with the likeliest last.
    unsent: list[tuple[float, Path, Node, Node]]


class DraftTree:
    """The tree after `history`. Whenever the caller extends `history`, it passes the new tokens to `advance`."""

    def __init__(self, history: History, end_position: int, stats: DeviceStats, lookup: Lookup | None) -> None:
        self._history = history
        self._end_position = end_position
        self._stats = stats
        self._calibration = stats.calibration
        self._lookup = lookup
        key = PROMPT_KEY
        for token in history.tokens[history.prompt_length :]:
            key = child_key(key, token)
        self._root = Node(key)
        self._cached_survey: _Survey | None = None

    def frontier(self, plan: Plan, lateness: int, max_paths: int) -> list[Path]:
        """Returns the paths to the leaves that are most worth expanding, or none if they are not worth a pass."""
        leaves = self._survey(plan, lateness).leaves
        valued = [(probability * _DECAY ** max(0, lateness - len(path)), path) for probability, path in leaves]
        best = sorted(valued, reverse=True)[:max_paths]
        # The root is always expanded. However long the round trip is, nothing else can grow until it has been.
        pass_value = sum(value for value, _ in best)
        if self._root.scores and pass_value < MIN_PASS_VALUE_IN_FLOORS * plan.probability_floor:
            return []
        return [path for _, path in best]

    def grow(self, position: int, paths: Sequence[Path], candidates: Sequence[Candidates]) -> None:
        """Gives children to the leaves at `paths`. The root was at `position` when those paths were chosen."""
        # Commits may have arrived during the pass. Only the paths that agree with them are still in the tree.
        committed = tuple(self._history.tokens[position:])
        surviving = {
            path[len(committed) :]: path_candidates
            for path, path_candidates in zip(paths, candidates, strict=True)
            if path[: len(committed)] == committed
        }
        if not surviving:
            return
        ids = np.array([path_candidates.ids for path_candidates in surviving.values()])
        gaps = score_gaps(self._history, surviving, ids)
        self._expand([self._node_at(path) for path in surviving], ids, gaps)
        self._cached_survey = None

    def take_hints(self, plan: Plan, lateness: int, max_hints: int) -> tuple[Hint, ...]:
        """Returns the likeliest hints that the server lacks and can still use, and marks them as sent."""
        unsent = self._survey(plan, lateness).unsent
        if sum(probability for probability, *_ in unsent) < _MESSAGE_WORTH:
            return ()
        root_position = len(self._history.tokens) - 1
        hints: list[Hint] = []
        while unsent and len(hints) < max_hints:
            _, path, node, parent = unsent.pop()
            node.sent_chance = node.chance
            hints.append(Hint(root_position + len(path), parent.key, path[-1], node.chance, node.source))
        return tuple(hints)

    def advance(self, tokens: Sequence[int]) -> None:
        """Moves the root past committed tokens, which drops every branch that disagrees with them."""
        for token in tokens:
            self._learn(self._root, token)
            self._root = self._root.children.get(token) or Node(child_key(self._root.key, token))
        self._cached_survey = None

    def _learn(self, node: Node, token: int) -> None:
        """Updates calibration and the acceptance rate, given that the target picked `token` after `node`."""
        best_guess = None
        if node.scores:
            chances = self._calibration.learn(node.scores, token)
            best_guess = node.scores.ids[chances.argmax()]
            self._stats.entropy = entropy(chances)
        elif node.match:
            best_guess = node.match.token
        self._stats.hit_rate.count(tokens=1, guesses=best_guess is not None, hits=best_guess == token)
        if node.match:
            self._calibration.lookup.learn(node.match, token)

    def _node_at(self, path: Path) -> Node:
        node = self._root
        for token in path:
            node = node.children[token]
        return node

    def _expand(self, nodes: list[Node], ids: Ids, gaps: Floats) -> None:
        """Gives each node a child for each of its likely candidates. `ids` and `gaps` have one row for each node."""
        agreements = []
        for node, tokens, node_gaps in zip(nodes, ids.tolist(), gaps, strict=True):
            agreement = find_agreement(tokens, node.match)
            agreements.append(agreement)
            node.scores = Scores(tokens, node_gaps, agreement)
            # The calibrated chances below replace the one that prompt lookup gave its guess.
            for child in node.children.values():
                child.chance = 0.0
        chances = self._calibration.chances(gaps, agreements)
        likely = (chances >= MIN_CHANCE).nonzero()
        for row, token, chance in zip(likely[0].tolist(), ids[likely].tolist(), chances[likely].tolist(), strict=True):
            parent = nodes[row]
            if token in parent.children:
                parent.children[token].chance = chance
            else:
                parent.children[token] = Node(child_key(parent.key, token), chance)

    def _survey(self, plan: Plan, lateness: int) -> _Survey:
        """Returns the last walk's result if nothing has changed since, and otherwise walks again."""
        survey = self._cached_survey
        if not (survey and survey.plan is plan and survey.lateness == lateness):
            survey = self._cached_survey = self._walk(plan, lateness)
        return survey

    def _walk(self, plan: Plan, lateness: int) -> _Survey:
        """Visits the nodes above the floor, and collects leaves and unsent hints. Prompt lookup extends the tree."""
        survey = _Survey(plan, lateness, [], [])
        # The reply's last position needs no hint, since every step yields one token that was not drafted.
        positions_left = self._end_position - len(self._history.tokens) - 1
        # The plan's draft length is the depth for each step ahead: those that are missed, and the one that verifies.
        max_depth = min(HORIZON, (lateness + 1) * plan.draft_length, positions_left)
        if max_depth <= 0:
            return survey
        stack: list[tuple[float, Path, Node]] = [(1.0, (), self._root)]
        while stack:
            probability, path, node = stack.pop()
            if self._lookup and not node.looked_up:
                self._add_lookup_guess(self._lookup, node, path)
            if node.scores is None and not _lookup_is_sure(node):
                survey.leaves.append((probability, path))
            for token, child in node.children.items():
                child_probability = probability * child.chance
                if child_probability < plan.probability_floor and not child.sent_chance:
                    continue
                child_path = (*path, token)
                is_news = child.sent_chance is None or abs(child.chance - child.sent_chance) > _RESEND_CHANGE
                if is_news and len(child_path) > lateness:
                    survey.unsent.append((child_probability, child_path, child, node))
                if len(child_path) < max_depth:
                    stack.append((child_probability, child_path, child))
        survey.unsent.sort(key=itemgetter(0))
        return survey

    def _add_lookup_guess(self, lookup: Lookup, node: Node, path: Path) -> None:
        node.looked_up = True
        node.match = lookup(self._history.tokens, path)
        if node.match:
            token = node.match.token
            chance = self._calibration.lookup.chance(node.match)
            node.children[token] = Node(child_key(node.key, token), chance, LOOKUP_SOURCE)


def _lookup_is_sure(node: Node) -> bool:
    return node.match is not None and node.children[node.match.token].chance >= _SURE
