"""Chooses the rows of the next step: which hints to verify, and how large a chunk of prefill to add.

A row for a hint yields one more token if that hint and all its ancestors are accepted. So it is worth its *path
probability*, the product of the chances along its path. It also makes the step longer, by what the cost curve says.
The best set of rows is the one with the most expected tokens per second, over all replies together.
"""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edgespec.core.cost import CostCurve
from edgespec.core.hints import HintTable, Path
from edgespec.core.interfaces import Branch
from edgespec.core.noise import child_key

# Even where rows are free, a path that is less likely than this is not worth the time to consider it.
_MIN_PATH_PROBABILITY = 0.01
# Prefill may make a step this many times longer, so it takes at most half of the time from decoding replies.
_MAX_PREFILL_SLOWDOWN = 2.0
# That would double a long wait. With steps of this length, the other replies still come faster than people read.
_READING_STEP_S = 0.19


class Root(NamedTuple):
    """The root of one reply's draft tree: the position of its next token, and the key of the tokens before that."""

    hints: HintTable
    position: int
    key: int
    # One past the last position that the step may commit.
    end_position: int
    # How much each of this reply's tokens counts.
    priority: float = 1.0


class StepLoad(NamedTuple):
    """The size of a step, as the arguments of `CostCurve.seconds`."""

    rows: int = 0
    reply_context: int = 0
    row_context: int = 0

    def plus_reply(self, rows: int, context: int) -> "StepLoad":
        """Adds a reply that has `context` tokens in the KV cache, and `rows` rows in the step."""
        return StepLoad(self.rows + rows, self.reply_context + context, self.row_context + rows * context)

    def plus_rows(self, rows: int, context: int) -> "StepLoad":
        """Adds rows to a reply that is counted already."""
        return StepLoad(self.rows + rows, self.reply_context, self.row_context + rows * context)


class TreeNode(NamedTuple):
    """A node of a draft tree that gets a row. The root is the reply's last token, and has no parent."""

    path: Path
    key: int
    # Its path probability, times its reply's priority.
    worth: float
    # The index of its parent among its reply's nodes.
    parent: int
    # False at the last position, where a child's row would have no token to pick.
    may_have_children: bool
    # The sum of its children's chances.
    children_chance: float


class RowChoice(NamedTuple):
    # The nodes that get rows, by reply id. Each list starts with the root, and has a parent before its children.
    nodes: dict[int, list[TreeNode]]
    # The expected goodput of the step, with each token weighted by its reply's priority.
    tokens_per_s: float
    # The worth that one more hint would need in order to get a row.
    row_price: float

    def branches(self, reply_id: int) -> list[Branch]:
        return [Branch(node.path[-1], node.parent) for node in self.nodes[reply_id][1:]]


def choose_rows(
    roots: Mapping[int, Root],
    curve: CostCurve,
    load: StepLoad,
    base_tokens: float,
    max_rows: int,
    max_forks: int,
    overrun_s: float = 0,
) -> RowChoice:
    """Chooses the hints to verify under each root, at most `max_rows` in all. `roots` is by reply id.

    With no hints, the step has `load` and yields `base_tokens`. It takes `overrun_s` longer than the curve says.
    Hints are added likeliest first, so a parent always precedes its children. The cost curve can be sawtoothed, so that
    goes on past the first row that does not pay, until no later one could.
    """
    nodes: dict[int, list[TreeNode]] = {reply_id: [] for reply_id in roots}
    # A heap of (-worth, reply id, parent node, token). These are plain tuples because this runs before every step.
    frontier: list[tuple[float, int, int, int]] = []

    def add_node(reply_id: int, path: Path, key: int, worth: float, parent: int) -> None:
        root = roots[reply_id]
        may_have_children = root.position + len(path) < root.end_position - 1
        children = root.hints.children(path, key) if may_have_children else {}
        for token, chance in children.items():
            if worth * chance >= _MIN_PATH_PROBABILITY * root.priority:
                heapq.heappush(frontier, (-worth * chance, reply_id, len(nodes[reply_id]), token))
        nodes[reply_id].append(TreeNode(path, key, worth, parent, may_have_children, sum(children.values())))

    for reply_id, root in roots.items():
        add_node(reply_id, (), root.key, root.priority, -1)

    # For each hint that has been added, in order, the id of its reply.
    added: list[int] = []
    nodes_with_a_child: set[tuple[int, int]] = set()
    expected_tokens = base_tokens
    best_rate = expected_tokens / (curve.seconds(*load) + overrun_s)
    best_count = 0
    best_load = load
    least_worth = math.inf
    while frontier and len(added) < max_rows:
        negated_worth, reply_id, parent, token = heapq.heappop(frontier)
        worth = -negated_worth
        if worth <= best_rate * curve.cheapest_row_s(load.rows):
            break
        forks = len(added) - len(nodes_with_a_child)
        if (reply_id, parent) in nodes_with_a_child and forks >= max_forks:
            continue
        nodes_with_a_child.add((reply_id, parent))
        added.append(reply_id)
        parent_node = nodes[reply_id][parent]
        add_node(reply_id, (*parent_node.path, token), child_key(parent_node.key, token), worth, parent)

        expected_tokens += worth
        load = load.plus_rows(1, roots[reply_id].position + len(parent_node.path))
        rate = expected_tokens / (curve.seconds(*load) + overrun_s)
        if rate > best_rate:
            best_rate = rate
            best_count = len(added)
            best_load = load
            least_worth = worth

    for reply_id in added[best_count:]:
        nodes[reply_id].pop()
    # A new hint either pays for a further row, or takes that of the least likely hint.
    further_row_price = best_rate * _next_row_s(curve, best_load) if best_count < max_rows else math.inf
    return RowChoice(nodes, best_rate, min(further_row_price, least_worth))


def _next_row_s(curve: CostCurve, load: StepLoad) -> float:
    """Returns what one more row adds to a step. It is a mean over two rows, because a measured curve is noisy."""
    rows = min(2, curve.max_rows - load.rows)
    longer_s = curve.seconds(*load.plus_rows(rows, load.row_context // load.rows))
    return max(0.0, longer_s - curve.seconds(*load)) / rows


def choose_prefill_rows(
    curve: CostCurve, load: StepLoad, context: int, max_rows: int, *, hurry: bool, slowdown: float
) -> int:
    """Returns how many rows of prefill, at `context` tokens, may join a step that has `load`. It is at least one.

    With `hurry`, the other replies may be slowed down to reading speed. A step with prefill is expected to take
    `slowdown` times as long as the curve says.
    """
    if not load.rows:
        return max_rows
    limit_s = _MAX_PREFILL_SLOWDOWN * curve.seconds(*load)
    if hurry:
        limit_s = max(limit_s, _READING_STEP_S / slowdown)
    rows = np.arange(1, max_rows + 1)
    load = load.plus_reply(0, context)
    seconds = curve.many_seconds(load.rows + rows, np.array(load.reply_context), load.row_context + rows * context)
    return int(rows[seconds <= limit_s].max(initial=1))
