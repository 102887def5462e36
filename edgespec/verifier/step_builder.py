"""Fills the batch for one step of the target model: decode rows, then hints, then chunks of prompts."""

import math
from collections.abc import Mapping, Sequence

from edgespec.core.cost import CostCurve
from edgespec.core.interfaces import Branch, TokenTree
from edgespec.schedulers.rows import Root, RowChoice, StepLoad, choose_prefill_rows, choose_rows
from edgespec.verifier.kv_cache import KVCacheManager
from edgespec.verifier.reply import ServerReply
from edgespec.verifier.status import ReplyStatus

# A prefill of this many tokens gets larger chunks, to its end.
_LONG_PROMPT_TOKENS = 128


class StepBuilder:
    """Builds `trees`, which has a tree of rows for each reply in the step. `running` is by reply id."""

    def __init__(self, running: Mapping[int, ServerReply], curve: CostCurve, kv_cache: KVCacheManager) -> None:
        self.trees: dict[int, TokenTree] = {}
        self._running = running
        self._curve = curve
        self._kv_cache = kv_cache
        self._decoding = self._with_status(ReplyStatus.DECODING)
        self._prefilling = self._with_status(ReplyStatus.PREFILLING)
        # Each decoding reply is sure of one row, so those rows count from the start.
        self._load = StepLoad()
        for reply in self._decoding.values():
            self._load = self._load.plus_reply(1, reply.slot.cached)
        self._drafted_rows = 0

    @property
    def has_decodes(self) -> bool:
        return bool(self._decoding)

    @property
    def free_rows(self) -> int:
        """The rows that drafted tokens may still take. One is kept back for prefill, so that prompts always advance."""
        reserved = 1 if self._prefilling else 0
        return self._curve.max_rows - reserved - self._load.rows

    @property
    def free_cache_tokens(self) -> int:
        """The drafted tokens that the KV cache can still hold during this step."""
        return self._kv_cache.free_tokens - self._drafted_rows

    def add_chain(self, reply_id: int, drafted: Sequence[int]) -> None:
        """Adds a row for a reply's last token, and one for each token of a lockstep draft."""
        branches = [Branch(token, parent) for parent, token in enumerate(drafted)]
        self._add_tree(reply_id, 1, branches)
        self._load = self._load.plus_reply(1 + len(branches), self._running[reply_id].slot.cached)
        self._drafted_rows += len(branches)

    def choose_hints(self, overrun_s: float) -> RowChoice:
        """Chooses the hints that raise the step's expected tokens per second. At least one reply must be decoding.

        `overrun_s` is how much longer than the cost curve any step is expected to take.
        """
        roots = {
            reply_id: Root(reply.hints, reply.position, reply.key, reply.step_end_position, reply.priority)
            for reply_id, reply in self._decoding.items()
        }
        # In a recurrent target, each drafted row saves a snapshot of the state, and chains are padded to the longest.
        # The cost curve shows neither, and with several replies they cost more than hints gain.
        may_draft = self._kv_cache.can_roll_back or len(roots) == 1
        return choose_rows(
            roots,
            self._curve,
            self._load,
            base_tokens=sum(self._running[reply_id].priority for reply_id in (*self.trees, *self._decoding)),
            max_rows=min(self.free_rows, self.free_cache_tokens) if may_draft else 0,
            max_forks=self._kv_cache.free_forks,
            overrun_s=overrun_s,
        )

    def add_decodes(self, overrun_s: float) -> None:
        """Adds each decoding reply's last token, with its chosen hints."""
        if not self._decoding:
            return
        choice = self.choose_hints(overrun_s)
        for reply_id, reply in self._decoding.items():
            branches = choice.branches(reply_id)
            self._add_tree(reply_id, 1, branches)
            self._load = self._load.plus_rows(len(branches), reply.slot.cached)

    def add_prefills(self, slowdown: float) -> None:
        """Adds chunks of prompts, as many rows as can join without slowing the other replies too much.

        A step with prefill is expected to take `slowdown` times as long as the cost curve says.
        """
        if not self._prefilling:
            return
        load = self._load
        if not load.rows and len(self._running) > len(self._prefilling):
            # The others await a lockstep draft, a grammar's mask or an image. They will have to wait for this step too.
            load = StepLoad(rows=1)
        context = max(reply.slot.cached for reply in self._prefilling.values())
        # A lockstep reply, or one that awaits a mask, needs two steps for a token, so it cannot afford long ones.
        all_keep_pace = len(self._running) == len(self._decoding) + len(self._prefilling)
        is_long = max(reply.prefill_tokens for reply in self._prefilling.values()) >= _LONG_PROMPT_TOKENS
        max_rows = self._curve.max_rows - load.rows
        hurry = is_long and all_keep_pace
        rows = choose_prefill_rows(self._curve, load, context, max_rows, hurry=hurry, slowdown=slowdown)

        # Shares are equal. The shortest prompt goes first, so that what it does not need is left for the longer ones.
        shortest_first = sorted(self._prefilling.items(), key=lambda item: item[1].ready_tokens)
        for index, (reply_id, reply) in enumerate(shortest_first):
            share = math.ceil(rows / (len(shortest_first) - index))
            chunk_rows = min(reply.ready_tokens, share)
            if chunk_rows:
                self._add_tree(reply_id, chunk_rows, [])
                rows -= chunk_rows

    def _add_tree(self, reply_id: int, trunk_rows: int, branches: Sequence[Branch]) -> None:
        reply = self._running[reply_id]
        slot = reply.slot
        end = slot.cached + trunk_rows
        trunk = tuple(slot.tokens[slot.cached : end])
        is_sampled = end == len(slot.tokens)
        embeddings = reply.images.embeddings(slot.cached, trunk_rows)
        self.trees[reply_id] = TokenTree(
            slot.id, slot.cached, trunk, tuple(branches), is_sampled, embeddings, slot.checkpoints, slot.lora
        )

    def _with_status(self, status: ReplyStatus) -> dict[int, ServerReply]:
        """Returns the replies that have `status`, less those that must sit this step out."""
        return {
            reply_id: reply
            for reply_id, reply in self._running.items()
            if reply.status is status and not reply.sits_out
        }
