"""The one owner of cache cells and sequence ids. Running replies come first, then branches, then idle chats."""

import hmac
from dataclasses import dataclass, field
from itertools import count

from edgespec.chat.vocabulary import common_length
from edgespec.core.interfaces import Batch, TokenTree

# A reply is admitted only if this many cells stay free for each one that runs, so that none is paused at once.
_HEADROOM = 32
# A shorter prefix is quicker to read again than to wait for.
_WORTH_A_STEP = 8


@dataclass(eq=False)
class Slot:
    """One sequence in the cache. It holds the first `cached` of `tokens`, and while it runs, has a claim to all."""

    id: int
    credential: bytes
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    # The length of `tokens` when it was last admitted.
    admitted: int = 0

    @property
    def claim(self) -> int:
        return max(len(self.tokens), self.cached)


class KVCacheManager:
    """Unless the cache `rewinds`, only the whole of a kept one can be reused. Shared cells count for each slot."""

    def __init__(self, cache_tokens: int, sequences: int, max_running: int, *, rewinds: bool = True) -> None:
        self._rewinds = rewinds
        self._cache_tokens = cache_tokens
        self._sequences = sequences
        self._max_running = min(sequences, max_running)
        self._running: list[Slot] = []
        self._idle: list[Slot] = []  # oldest first
        self._lent: list[Slot] = []  # idle chats that count as running until the next batch has copied from them
        self._trims: dict[int, int] = {}
        self._copies: list[tuple[int, int, int]] = []
        self._ids = count()

    @property
    def free_tokens(self) -> int:
        """Cells that no running reply has a claim to. Below 0, a reply must pause."""
        return self._cache_tokens - sum(slot.claim for slot in self._running)

    @property
    def spare_sequences(self) -> int:
        return self._sequences - len(self._running)

    def follows_another(self, credential: bytes, tokens: list[int]) -> bool:
        """Whether a running reply is still reading a prefix that `tokens` could share."""
        shared = self._shared(self._running, credential, tokens) if self._rewinds else {}
        return any(length >= slot.cached + _WORTH_A_STEP for slot, length in shared.items())

    def admit(self, credential: bytes, tokens: list[int]) -> Slot | None:
        """A slot that follows `tokens` as they grow, from the longest kept prefix, or None if they must wait."""
        running = len(self._running)
        room = self.free_tokens - len(tokens) - _HEADROOM * running
        if running >= self._max_running or room < 0:
            return None
        slots = self._idle + self._running * self._rewinds
        common = self._shared(slots, credential, tokens).items()
        shared = {slot: min(length, slot.cached) for slot, length in common if self._rewinds or length >= slot.cached}
        # Taking over an idle chat cuts it short. So a common opening, such as a system prompt, is copied, given room.
        taken = [slot for slot in self._idle if 2 * shared.get(slot, -1) >= min(slot.admitted, slot.cached)]
        lendable = [slot for slot in self._idle if running + 1 < self._max_running and slot.claim <= room]
        sources = (slot for slot in taken + self._running + lendable if shared.get(slot))
        source = max(sources, key=shared.__getitem__, default=None)
        if source and source in taken:
            self._idle.remove(slot := source)
            self._trims[slot.id] = slot.cached = shared[slot]
        else:
            slot = Slot(next(self._ids), credential)
            if source:
                slot.cached = shared[source]
                self._copies.append((source.id, slot.id, slot.cached))
                if source in self._idle:
                    self._idle.remove(source)
                    self._running.append(source)
                    self._lent.append(source)
        slot.tokens, slot.admitted = tokens, len(tokens)
        self._running.append(slot)
        return slot

    def rewind(self, slot: Slot, length: int) -> None:
        """For a slot that has held a whole draft while its verdict waited."""
        self._trims[slot.id] = slot.cached = length

    def release(self, slot: Slot) -> None:
        self._running.remove(slot)
        # A paused reply's tokens may go on in another slot, and would then misname a draft that was held in this one.
        if slot.cached > len(slot.tokens):
            self.rewind(slot, len(slot.tokens))
        if slot.credential and slot.cached:
            self._idle.append(slot)
        elif slot.cached:
            self._trims[slot.id] = 0

    def batch(self, trees: tuple[TokenTree, ...]) -> Batch:
        """Evicts idle chats until the trees fit. The batch has every change that the cache has yet to make."""
        cache_tokens = (
            self._cache_tokens
            - sum(tree.rows for tree in trees)
            - sum(slot.cached for slot in self._running + self._idle)
        )
        forks = sum(tree.forks for tree in trees)
        while self._idle and (cache_tokens < 0 or len(self._idle) + forks > self.spare_sequences):
            slot = self._idle.pop(0)
            cache_tokens += slot.cached
            self._trims[slot.id] = 0
        batch = Batch(trees, tuple(self._trims.items()), tuple(self._copies))
        self._trims, self._copies = {}, []
        while self._lent:
            self.release(self._lent.pop())
        return batch

    @staticmethod
    def _shared(slots: list[Slot], credential: bytes, tokens: list[int]) -> dict[Slot, int]:
        own = [slot for slot in slots if credential and hmac.compare_digest(slot.credential, credential)]
        # The last token is always run, for its logits.
        return {slot: min(common_length(slot.tokens, tokens), len(tokens) - 1) for slot in own}
