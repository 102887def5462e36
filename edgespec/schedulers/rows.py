"""Chooses the rows of the next step: which hints to verify, and how large a chunk of prefill to add.

A row for a hint yields one more token if that hint and all its ancestors are accepted. So it is worth its *path
probability*, the product of the chances along its path. It also makes the step longer, by what the cost curve says.
The best set of rows is the one with the most expected tokens per second, over all replies together.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec.core.cost import CostCurve
from edgespec.core.hints import HintTable
from edgespec.core.interfaces import Branch
from edgespec.core.noise import child_key

# Even where rows are free, a path that is less likely than this is not worth the time to consider it.
_MIN_PATH_PROBABILITY = 0.01
# Prefill may make a step this many times longer, so it takes at most half of the time from decoding replies.
_MAX_PREFILL_SLOWDOWN = 2.0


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


def choose_branches(
    roots: Sequence[Root],
    curve: CostCurve,
    load: StepLoad,
    base_tokens: float,
    max_rows: int,
    max_forks: int,
    overrun_s: float = 0,
) -> list[list[Branch]]:
    """Returns the hints to verify for each root, at most `max_rows` in all.

    With no hints, the step has `load` and yields `base_tokens`. It takes `overrun_s` longer than the curve says.
    Hints are added likeliest first, so a parent always precedes its children. Every count of them is tried, because the
    cost curve can be sawtoothed.
    """
    # A heap of (-worth, index of the root, parent node, token, position, parent key), where a hint's worth is its
    # path probability times its reply's priority. These are plain tuples because this loop runs before every step.
    frontier: list[tuple[float, int, int, int, int, int]] = []

    def offer_children(root_index: int, node: int, worth: float, position: int, key: int) -> None:
        hints, _, _, end_position, priority = roots[root_index]
        # A hint's row serves to pick the token after it, so a hint at the last position needs none.
        if position < end_position - 1:
            for token, chance in hints.children(position, key).items():
                if worth * chance >= _MIN_PATH_PROBABILITY * priority:
                    heapq.heappush(frontier, (-worth * chance, root_index, node, token, position, key))

    for root_index, root in enumerate(roots):
        offer_children(root_index, 0, root.priority, root.position, root.key)

    branches: list[list[Branch]] = [[] for _ in roots]
    # For each hint that has been added, in order, the index of its root.
    added: list[int] = []
    nodes_with_a_child: set[tuple[int, int]] = set()
    expected_tokens = base_tokens
    best_rate = expected_tokens / (curve.seconds(*load) + overrun_s)
    best_count = 0
    while frontier and len(added) < max_rows:
        negated_worth, root_index, parent, token, position, key = heapq.heappop(frontier)
        forks = len(added) - len(nodes_with_a_child)
        if (root_index, parent) in nodes_with_a_child and forks >= max_forks:
            continue
        nodes_with_a_child.add((root_index, parent))
        added.append(root_index)
        branches[root_index].append(Branch(token, parent))
        offer_children(root_index, len(branches[root_index]), -negated_worth, position + 1, child_key(key, token))

        expected_tokens -= negated_worth
        load = load.plus_rows(1, position)
        rate = expected_tokens / (curve.seconds(*load) + overrun_s)
        if rate > best_rate:
            best_rate = rate
            best_count = len(added)

    for root_index in added[best_count:]:
        branches[root_index].pop()
    return branches


def choose_prefill_rows(curve: CostCurve, load: StepLoad, context: int, max_rows: int) -> int:
    """Returns how many rows of prefill, at `context` tokens, may join a step that has `load`. It is at least one."""
    if not load.rows:
        return max_rows
    limit_s = _MAX_PREFILL_SLOWDOWN * curve.seconds(*load)
    rows = np.arange(1, max_rows + 1)
    seconds = curve.many_seconds(load.rows + rows, np.array(load.reply_context), load.row_context + rows * context)
    return int(rows[seconds <= limit_s].max(initial=1))
