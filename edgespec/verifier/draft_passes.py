"""Decides when the server runs its own draft model, and on which nodes of which replies.

Theory of operation
-------------------
The draft model runs between steps, on the target's cores, so each pass delays every reply. A pass therefore runs only
if the tokens that it should add are worth more than the tokens that the server would commit in its time.

Before each pass, the rows of the next step are chosen as if it began now, from the hints of all sources. The nodes that
would get rows are the only ones whose children could. Scoring such a node gains something only if a child turns out
likelier than the *row price*, which is the path probability at which a hint just pays for its row. So:

- With one user, rows are cheap, and two or three passes deepen the tree before most steps.
- Under load, a row costs nearly a token, and no pass runs.
- Where a device's hints have come in time, or prompt lookup is sure, little is left to gain. Passes then only extend
  that tree at its leaves.
- A draft model that is seldom right stops running. Its record fades, so it is tried again now and then.

The draft model reads only a *window* of the text: its first few tokens, and the latest ones. To prefill a long prompt
would cost more than drafting gains in a short reply, and prompt lookup covers what the reply copies from further back.
That prefill comes after the reply's first token, and only if enough of the reply is likely to be left to repay it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from edgespec.core.calibration import SHARED_NOISE_WIDTH
from edgespec.core.cost import CostCurve, Overrun
from edgespec.core.images import without_images
from edgespec.core.interfaces import Candidates, DraftBatch, ReplyDraft
from edgespec.schedulers.rows import RowChoice, TreeNode
from edgespec.verifier.model_hints import ModelHints, TrackRecord
from edgespec.verifier.reply import ServerReply

# The draft model's KV cache has a slot for each of this many replies. Further replies do without it.
SLOTS = 16
# A new window holds this many tokens. It grows with the reply, and starts afresh at _MAX_WINDOW_TOKENS.
_NEW_WINDOW_TOKENS = 64
_MAX_WINDOW_TOKENS = 512
# Every window starts with this many of the prompt's first tokens, on which a transformer's attention rests.
_FIRST_TOKENS = 4
_MAX_DEPTH = 16
_MAX_NODES_PER_REPLY = 4
_MAX_PASSES_PER_STEP = 8
# What the draft model's KV cache must hold: a whole window in every slot, and a deep path in each of its sequences.
# A path is held together with the last few tokens of the window.
SEQUENCES = 2 * _MAX_NODES_PER_REPLY * SLOTS
CACHE_TOKENS = SLOTS * _MAX_WINDOW_TOKENS + SEQUENCES * 2 * _MAX_DEPTH

# The time of a row in a small pass is the slope of the cost curve up to this many rows.
_SMALL_PASS_ROWS = 6
# Hints whose chances add up to c leave 1 - c^this of a pass's gain, which is half of it at 0.93. The curve is
# steep so that the draft model is skipped only where another source is nearly certain.
_CERTAINTY_POWER = 10
# A pass pays by itself for reading up to this many committed tokens. More are an investment, which later passes repay.
_MAX_SMALL_BACKLOG = 8
# To count the steps that can repay it, each is taken to commit this many tokens.
_TOKENS_PER_STEP = 2
# The length that a reply is expected to have before any has ended.
_PRIOR_REPLY_TOKENS = 128
# The weight of the latest value in the running means of reply lengths, and of what a pass would gain.
_LENGTH_SMOOTHING = 0.25
_SMOOTHING = 0.1


@dataclass
class _Window:
    slot: int
    # The number of tokens that are left out, after the first ones.
    skipped: int


class _Offer(NamedTuple):
    """The nodes of one reply that are worth their rows in a pass, and the tokens that they gain beyond that."""

    reply_id: int
    reply: ServerReply
    hints: ModelHints
    nodes: list[TreeNode]
    net_tokens: float


class DraftPasses:
    """Schedules the passes of a draft model whose cost curve is `curve`."""

    def __init__(self, curve: CostCurve, vocabulary_size: int) -> None:
        self.record = TrackRecord()
        self._curve = curve
        # A small pass has a cost for each row, and a fixed one, which is that of reading the weights.
        self._row_s = max(0.0, curve.seconds(_SMALL_PASS_ROWS) - curve.seconds(1)) / (_SMALL_PASS_ROWS - 1)
        self._fixed_s = curve.seconds(1) - self._row_s
        self._prefill_row_s = curve.seconds(curve.max_rows) / curve.max_rows
        self._vocabulary_size = vocabulary_size
        self._windows: dict[int, _Window] = {}
        self._reply_tokens = float(_PRIOR_REPLY_TOKENS)
        # How much longer than the curve says a pass takes, with the work of choosing it and of scoring its result.
        self._overrun = Overrun()
        self._passes_since_step = 0
        # The pass in flight.
        self._offers: list[_Offer] = []

    def begin(self, running: Mapping[int, ServerReply], choice: RowChoice, now: float) -> list[ReplyDraft]:
        """Returns the next pass, or nothing if the step should begin. `choice` has the rows that the step would run."""
        self._overrun.measure(now)
        if self._passes_since_step == _MAX_PASSES_PER_STEP:
            return []
        self._release_slots(running)

        offers = []
        free_slots = SLOTS - len(self._windows)
        for reply_id, nodes in choice.nodes.items():
            reply = running[reply_id]
            hints = reply.model_hints
            has_slot = reply_id in self._windows
            if not (hints and reply.server_may_draft and (has_slot or free_slots)):
                continue
            gains = self._best_gains(reply, hints, nodes, choice)
            gain = sum(gains.values())
            if not self._passes_since_step:
                _track_surplus(hints, gain - self._pass_cost(choice) / len(choice.nodes))
            net_tokens = gain - self._catch_up_cost(reply, hints, choice, has_slot=has_slot)
            if net_tokens > 0:
                offers.append(_Offer(reply_id, reply, hints, list(gains), net_tokens))
                free_slots -= not has_slot
        if sum(offer.net_tokens for offer in offers) <= self._pass_cost(choice):
            return []

        self._passes_since_step += 1
        self._offers = offers
        drafts = [self._draft(offer) for offer in offers]
        if all(draft.unread_tokens <= _MAX_SMALL_BACKLOG for draft in drafts):
            self._overrun.expect(pass_seconds(drafts, self._curve), now)
        return drafts

    def finish(self, results: Sequence[Sequence[Candidates]]) -> None:
        for offer, candidates in zip(self._offers, results, strict=True):
            offer.hints.add([node.path for node in offer.nodes], [node.key for node in offer.nodes], candidates)
        self._offers = []

    def count_step(self) -> None:
        self._passes_since_step = 0
        self._overrun.discard()

    def count_reply(self, tokens: int) -> None:
        """Learns how long replies are on this server, from one that has ended."""
        self._reply_tokens += _LENGTH_SMOOTHING * (tokens - self._reply_tokens)

    def _release_slots(self, running: Mapping[int, ServerReply]) -> None:
        """Frees the slots of replies that have stopped running, or whose windows have fallen too far behind."""
        for reply_id in list(self._windows):
            hints = running[reply_id].model_hints if reply_id in running else None
            if not hints or hints.unread_tokens > _NEW_WINDOW_TOKENS:
                del self._windows[reply_id]

    def _best_gains(
        self, reply: ServerReply, hints: ModelHints, nodes: list[TreeNode], choice: RowChoice
    ) -> dict[TreeNode, float]:
        """Returns the nodes that are most worth scoring, each with the tokens that it gains beyond its row's cost."""
        attention_s = self._curve.per_row_s * min(reply.position, _NEW_WINDOW_TOKENS)
        row_cost = choice.tokens_per_s * (self._row_s + attention_s)
        gains = {}
        for node in nodes:
            if node.may_have_children and len(node.path) < _MAX_DEPTH and not hints.has_scored(node.key):
                gain = _novelty(reply, node) * _expected_gain(node.worth, choice.row_price, hints.hit_rate)
                if gain > row_cost:
                    gains[node] = gain - row_cost
        return dict(sorted(gains.items(), key=itemgetter(1), reverse=True)[:_MAX_NODES_PER_REPLY])

    def _catch_up_cost(self, reply: ServerReply, hints: ModelHints, choice: RowChoice, *, has_slot: bool) -> float:
        """Returns what this pass must pay, in tokens, for the draft model to read the text that it lacks.

        A large backlog costs it nothing if the reply's later passes should repay that, and rules it out otherwise.
        """
        backlog = hints.unread_tokens if has_slot else min(reply.position, _NEW_WINDOW_TOKENS)
        cost = choice.tokens_per_s * backlog * self._prefill_row_s
        if backlog <= _MAX_SMALL_BACKLOG:
            return cost
        return 0.0 if cost <= (hints.mean_surplus or 0.0) * self._steps_left(reply) else math.inf

    def _pass_cost(self, choice: RowChoice) -> float:
        """Returns the tokens that the server would commit in the fixed part of a pass's time."""
        return choice.tokens_per_s * (self._fixed_s + self._overrun.seconds)

    def _steps_left(self, reply: ServerReply) -> float:
        written = reply.position - reply.history.prompt_length
        # A reply that has outlasted the others is expected to go on for as long again.
        tokens_left = min(reply.end_position - reply.position, max(self._reply_tokens - written, written))
        return tokens_left / _TOKENS_PER_STEP

    def _draft(self, offer: _Offer) -> ReplyDraft:
        tokens = without_images(offer.reply.history.tokens, offer.reply.request.placed_images)
        unread = offer.hints.unread_tokens
        window = self._windows.get(offer.reply_id)
        is_new = window is None or len(tokens) - window.skipped > _MAX_WINDOW_TOKENS
        if window is None or is_new:
            taken = {other.slot for other in self._windows.values()}
            slot = window.slot if window else min(set(range(SLOTS)) - taken)
            window = self._windows[offer.reply_id] = _Window(slot, max(0, len(tokens) - _NEW_WINDOW_TOKENS))
            unread = len(tokens) - window.skipped - 1
        batch = DraftBatch(
            prefix=(*tokens[:_FIRST_TOKENS], *tokens[_FIRST_TOKENS + window.skipped :]),
            paths=tuple(node.path for node in offer.nodes),
            width=SHARED_NOISE_WIDTH,
            vocabulary_size=self._vocabulary_size,
            prefill_rows=_MAX_WINDOW_TOKENS,
            prune_vocabulary=True,
        )
        reply = offer.reply
        return ReplyDraft(
            window.slot, is_new, batch, unread, reply.request.sampling.seed, reply.position, reply.slot.id
        )


def pass_seconds(drafts: Sequence[ReplyDraft], curve: CostCurve) -> float:
    """Returns how long a pass should take on a draft model with this cost curve."""
    rows = [draft.unread_tokens + len(draft.batch.paths) for draft in drafts]
    contexts = [len(draft.batch.prefix) - draft.unread_tokens for draft in drafts]
    row_context = sum(count * context for count, context in zip(rows, contexts, strict=True))
    full_batches, rest = divmod(sum(rows) - 1, curve.max_rows)
    return full_batches * curve.seconds(curve.max_rows) + curve.seconds(rest + 1, sum(contexts), row_context)


def _track_surplus(hints: ModelHints, surplus: float) -> None:
    """Keeps the mean of what a step's first pass would gain this reply, whether or not that pass runs."""
    surplus = max(0.0, surplus)
    if hints.mean_surplus is None:
        hints.mean_surplus = surplus
    hints.mean_surplus += _SMOOTHING * (surplus - hints.mean_surplus)


def _novelty(reply: ServerReply, node: TreeNode) -> float:
    """Returns the share of a pass's gain at `node` that the hints which are already there leave to be won.

    A device mostly runs the same draft model, so its hints leave only what they miss. On prompt lookup's guess, the
    draft model is a second opinion, which is of use unless that guess is nearly certain.
    """
    device_chance = min(1.0, sum(reply.device_hints.children(node.path, node.key).values()))
    return (1 - device_chance) * (1 - node.children_chance**_CERTAINTY_POWER)


def _expected_gain(worth: float, row_price: float, hit_rate: float) -> float:
    """Returns the mean of max(0, worth * c - row_price), where c is the chance of a node's best child.

    c is not known before the pass. It is taken to have the distribution P(c < x) = x^k, whose mean is `hit_rate`. That
    is the simplest one on [0, 1] that can have any mean, and it gives this expectation in closed form.
    """
    least_chance = row_price / worth
    if least_chance >= 1:
        return 0.0
    power = 1 / (1 - min(hit_rate, 0.99))  # This is k + 1.
    gain: float = worth * (1 - least_chance - (1 - least_chance**power) / power)
    return gain
