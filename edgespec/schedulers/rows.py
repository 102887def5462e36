"""Which hints get a row in the next step, and how much of a prompt joins them."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec.core.cost import CostCurve
from edgespec.core.hints import HintTable
from edgespec.core.interfaces import Branch
from edgespec.core.noise import child_key

# Even where rows are free, a path less likely than this is not worth the walk.
_FLOOR = 0.01
# While replies are running, prompts may make a step this many times longer: they get at most half of the time.
_PROMPT_STRETCH = 2.0


class Root(NamedTuple):
    """Where a reply stands: the next position, the key of what precedes it, and the position at which it must end."""

    hints: HintTable
    position: int
    key: int
    end_position: int
    # What each of its tokens counts for.
    priority: float = 1.0


class StepLoad(NamedTuple):
    """The arguments of a cost curve."""

    rows: int = 0
    reply_context: int = 0
    row_context: int = 0

    def plus(self, rows: int, context: int, *, reply: bool = False) -> "StepLoad":
        return StepLoad(self.rows + rows, self.reply_context + reply * context, self.row_context + rows * context)


def choose_branches(
    roots: Sequence[Root],
    curve: CostCurve,
    load: StepLoad,
    tokens: float,
    max_rows: int,
    max_forks: int,
    extra_s: float = 0,
) -> list[list[Branch]]:
    """Adds up to `max_rows` hints to a step that has `load` and yields `tokens`, for the most tokens per second.

    A row adds its path's probability to the expected tokens. Hints are taken likeliest first, so that parents precede
    their children, and every count is tried, since the curve can be sawtoothed. `extra_s` is added to any step.
    """
    # (-priority * path probability, reply, parent node, token, position, parent key)
    frontier: list[tuple[float, int, int, int, int, int]] = []

    def offer(reply: int, node: int, probability: float, position: int, key: int) -> None:
        # A row only serves to pick the token after it, so the last position needs none.
        hints, _, _, end_position, priority = roots[reply]
        if position < end_position - 1:
            for token, chance in hints.children(position, key).items():
                if probability * chance >= _FLOOR * priority:
                    heapq.heappush(frontier, (-probability * chance, reply, node, token, position, key))

    for reply, root in enumerate(roots):
        offer(reply, 0, root.priority, root.position, root.key)
    branches: list[list[Branch]] = [[] for _ in roots]
    order: list[int] = []
    parents: set[tuple[int, int]] = set()
    best_rate, best_count = tokens / (curve.seconds(*load) + extra_s), 0
    while frontier and len(order) < max_rows:
        negated, reply, parent, token, position, key = heapq.heappop(frontier)
        if (reply, parent) in parents and len(order) - len(parents) >= max_forks:
            continue
        parents.add((reply, parent))
        order.append(reply)
        branches[reply].append(Branch(token, parent))
        offer(reply, len(branches[reply]), -negated, position + 1, child_key(key, token))
        tokens, load = tokens - negated, load.plus(1, position)
        if (rate := tokens / (curve.seconds(*load) + extra_s)) > best_rate:
            best_rate, best_count = rate, len(order)
    for reply in order[best_count:]:
        branches[reply].pop()
    return branches


def choose_prefill_rows(curve: CostCurve, load: StepLoad, context: int, max_rows: int) -> int:
    """How many rows of prompts, at `context`, may join a step that has `load`. At least one, so that they advance."""
    if not load.rows:
        return max_rows
    limit_s = _PROMPT_STRETCH * curve.seconds(*load)
    rows = np.arange(1, max_rows + 1)
    seconds = curve.many_seconds(load.rows + rows, np.array(load.reply_context), load.row_context + rows * context)
    return int(rows[seconds <= limit_s].max(initial=1))
