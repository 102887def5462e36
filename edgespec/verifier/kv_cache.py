"""The bookkeeping of the KV cache, with prefix caching. It decides, and the next Batch carries its decisions out.

All replies share one pool of tokens and of sequence ids. Running replies have the first claim on both. Drafted
branches borrow what is left for one step. The slots of finished replies stay as the prefix cache, and are evicted
oldest first. A cached prefix is reused only by requests with the credential that made it, so that timing cannot
reveal one user's prompt to another. The one exception is a request's first `shared` tokens, which are the operator's
system prompt. Those may be copied from any slot. Different images have the same placeholders, so a prefix also ends
where two prompts' images differ. Nothing is reused between requests with different LoRA adapters.

When a reply needs room, tokens that were prefilled for a message which has not been sent yet (idle_prefill.py) are
evicted first. A prefill-only request evicts by age alone. Otherwise, once old chats had filled the cache, two users who
type at once could only evict each other.
"""

import hmac
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from edgespec.chat.vocabulary import common_length
from edgespec.core.images import first_difference
from edgespec.core.interfaces import Batch, TokenTree
from edgespec.core.messages import Open
from edgespec.core.prompt import PlacedImage
from edgespec.verifier.checkpoints import plan_checkpoints

# A reply is admitted only if this many tokens stay free for each running one, so that none is preempted at once.
_HEADROOM_TOKENS = 32
# A shorter prefix is quicker to prefill again than to wait a step for.
_MIN_PREFIX_TO_AWAIT = 8


class PrefixKey(NamedTuple):
    """What decides, besides its tokens, which cached prefixes a request may reuse."""

    credential: bytes
    shared: int = 0
    images: Sequence[PlacedImage] = ()
    lora: str = ""

    @classmethod
    def of(cls, request: Open) -> "PrefixKey":
        return cls(request.credential, request.shared_tokens, request.placed_images, request.lora)


@dataclass(eq=False)
class Slot:
    """One sequence in the KV cache, which holds the first `cached` of `tokens`.

    `tokens` is the running reply's own list, so it grows with each commit.
    """

    id: int
    credential: bytes
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    # The length of `tokens` when the slot was last given to a reply.
    admitted_length: int = 0
    # The slot from which this one's first tokens were copied, if any.
    source_id: int | None = None
    # False once its reply has failed, or one that copied from it.
    copyable: bool = True
    # The cached tokens from here on are there only for prefill-only requests. It is None if no token is.
    unsent_from: int | None = None
    images: Sequence[PlacedImage] = ()
    lora: str = ""
    # A recurrent target's checkpoints, as ascending lengths. Those past `cached` are yet to be saved.
    checkpoints: tuple[int, ...] = ()

    @property
    def next_checkpoint(self) -> int | None:
        return next((length for length in self.checkpoints if length > self.cached), None)

    def checkpoints_within(self, length: int) -> tuple[int, ...]:
        return tuple(each for each in self.checkpoints if each <= length)

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def reserved(self) -> int:
        """The tokens of the pool that are set aside for this slot while it runs."""
        return max(len(self.tokens), self.cached)

    def belongs_to(self, credential: bytes) -> bool:
        return bool(credential) and hmac.compare_digest(self.credential, credential)


class KVCacheManager:
    """Hands out slots from a pool of `cache_tokens` tokens and `sequences` sequence ids.

    `can_roll_back` is False for a recurrent model. Its slots can be cut short or copied only at their checkpoints
    (checkpoints.py). Tokens that two slots share are counted once for each.
    """

    def __init__(self, cache_tokens: int, sequences: int, max_running: int, *, can_roll_back: bool = True) -> None:
        self._cache_tokens = cache_tokens
        self._sequences = sequences
        self._max_running = min(sequences, max_running)
        self.can_roll_back = can_roll_back
        self._running: list[Slot] = []
        # The prefix cache, oldest first.
        self._idle: list[Slot] = []
        # Idle slots that count as running until the next batch has copied from them, so that they are not evicted.
        self._pinned: list[Slot] = []
        # The changes that the next batch must make, in the form that Batch describes.
        self._trims: dict[int, int] = {}
        self._copies: list[tuple[int, int, int]] = []
        self._slot_ids = count()

    @property
    def free_tokens(self) -> int:
        """The tokens that no running reply has reserved. If this is negative, a reply must be preempted."""
        return self._cache_tokens - sum(slot.reserved for slot in self._running)

    @property
    def free_forks(self) -> int:
        """How often the draft trees of one step may fork. Each fork borrows a sequence id."""
        return self._free_sequences if self.can_roll_back else 0

    @property
    def usage(self) -> float:
        """The share of the pool that running replies have reserved."""
        return 1 - self.free_tokens / self._cache_tokens

    def prefix_is_coming(self, key: PrefixKey, tokens: list[int]) -> bool:
        """Whether a running reply is still prefilling a prefix of `tokens` that is worth waiting for."""
        common = _common_lengths((slot for slot in self._running if slot.copyable), key, tokens)
        if self.can_roll_back:
            return any(length >= slot.cached + _MIN_PREFIX_TO_AWAIT for slot, length in common.items())
        return any(slot.next_checkpoint and slot.next_checkpoint <= length for slot, length in common.items())

    def has_room(self, tokens: list[int], without: Sequence[Slot] = ()) -> bool:
        """Whether `tokens` could be admitted, once the running slots in `without` were released."""
        return len(self._running) - len(without) < self._max_running and self._room_after(tokens, without) >= 0

    def admit(self, key: PrefixKey, tokens: list[int], *, unsent: bool = False) -> Slot | None:
        """Returns a slot for `tokens` that starts with their longest cached prefix, or None if there is no room.

        `unsent` says that the tokens are those of a prefill-only request.
        """
        if not self.has_room(tokens):
            return None
        room = self._room_after(tokens)
        common = _common_lengths(self._idle + self._running, key, tokens)
        hits = {slot: self._reusable(slot, length) for slot, length in common.items()}
        own_idle = [slot for slot in self._idle if slot.belongs_to(key.credential)]
        # A recurrent state can be taken over where it ends, although it cannot be copied there.
        whole = {slot: slot.cached for slot in own_idle if common[slot] >= slot.cached}
        takeable = {slot: whole.get(slot, hits[slot]) for slot in own_idle}
        takeable = {slot: length for slot, length in takeable.items() if _may_take_over(slot, length, key.shared)}
        hits |= takeable
        can_pin = len(self._running) + 1 < self._max_running
        # Pinning makes a slot the newest. So of equal hits the newest is taken, which leaves the order as it was.
        pinnable = [slot for slot in reversed(self._idle) if can_pin and slot.reserved <= room]
        copyable = [slot for slot in self._running + pinnable if slot.copyable]
        # Among equally long hits the first wins, so the order is from the cheapest source to the dearest.
        candidates = [slot for slot in (*takeable, *copyable) if hits[slot]]
        source = max(candidates, key=hits.__getitem__, default=None)

        if source and source in takeable:
            slot = source
            slot.copyable = True
            self._idle.remove(slot)
            self.roll_back(slot, hits[slot])
        else:
            slot = Slot(next(self._slot_ids), key.credential, lora=key.lora)
            if source:
                self._copy_prefix(source, slot, hits[source])
        if not self.can_roll_back:
            parting = max((min(length, other.admitted_length) for other, length in common.items()), default=0)
            slot.checkpoints = plan_checkpoints(slot.checkpoints, slot.cached, len(tokens), key.shared, parting)
        slot.tokens = tokens
        slot.images = key.images
        slot.admitted_length = len(tokens)
        if not unsent:
            slot.unsent_from = None
        elif slot.unsent_from is None or slot.unsent_from > slot.cached:
            slot.unsent_from = slot.cached
        self._running.append(slot)
        return slot

    def roll_back(self, slot: Slot, length: int) -> None:
        """Cuts a slot's cache to its first `length` tokens."""
        slot.cached = length
        slot.checkpoints = slot.checkpoints_within(length)
        self._trims[slot.id] = length

    def distrust(self, slot: Slot) -> None:
        """Keeps the running slot of a reply that has failed out of the prefix cache, since it may hold NaNs.

        They may have come with a copied prefix, so its source is not copied again. The source's own chat may still take
        it over, and will then find out.
        """
        slot.credential = b""
        slot.copyable = False
        for other in self._running + self._idle:
            if other.id == slot.source_id:
                other.copyable = False

    def release(self, slot: Slot) -> None:
        """Moves a running slot into the prefix cache. With no credential nobody could reuse it, so it is freed."""
        self._running.remove(slot)
        # The slot may still hold a draft that awaited its verdict. If its reply was preempted, `tokens` goes on growing
        # in another slot, and would then claim that the cache holds other tokens than it does.
        if slot.cached > len(slot.tokens):
            self.roll_back(slot, len(slot.tokens))
        slot.checkpoints = slot.checkpoints_within(slot.cached)
        if slot.credential and slot.cached:
            self._idle.append(slot)
        elif slot.cached:
            self._trims[slot.id] = 0

    def make_batch(self, trees: tuple[TokenTree, ...]) -> Batch:
        """Evicts from the prefix cache until `trees` fit. Returns them with every change that is still to be made."""
        cached = sum(slot.cached for slot in self._running + self._idle)
        spare_tokens = self._cache_tokens - cached - sum(tree.rows for tree in trees)
        is_for_replies = any(slot.unsent_from is None for slot in self._running if slot not in self._pinned)
        if spare_tokens < 0 and is_for_replies:
            spare_tokens += self._evict_unsent(-spare_tokens)
        forks = sum(tree.forks for tree in trees)
        while self._idle and (spare_tokens < 0 or len(self._idle) + forks > self._free_sequences):
            evicted = min(self._idle, key=lambda slot: not (is_for_replies and slot.unsent_from == 0))
            self._idle.remove(evicted)
            spare_tokens += evicted.cached
            self._trims[evicted.id] = 0
        batch = Batch(trees, tuple(self._trims.items()), tuple(self._copies))
        self._trims = {}
        self._copies = []
        while self._pinned:
            self.release(self._pinned.pop())
        return batch

    @property
    def _free_sequences(self) -> int:
        return self._sequences - len(self._running)

    def _evict_unsent(self, wanted: int) -> int:
        """Evicts up to `wanted` tokens from the ends of unsent messages. Returns how many it found."""
        evicted = 0
        for slot in self._idle:
            if slot.unsent_from is not None and (tokens := min(wanted - evicted, slot.cached - slot.unsent_from)):
                self.roll_back(slot, slot.cached - tokens)
                evicted += tokens
        self._idle = [slot for slot in self._idle if slot.cached]
        return evicted

    def _room_after(self, tokens: list[int], without: Sequence[Slot] = ()) -> int:
        """Returns the tokens that would be left, beyond the headroom, if `tokens` replaced the slots in `without`."""
        free_tokens = self.free_tokens + sum(slot.reserved for slot in without)
        return free_tokens - len(tokens) - _HEADROOM_TOKENS * (len(self._running) - len(without))

    def _reusable(self, slot: Slot, common: int) -> int:
        """Returns how many tokens `slot` could supply to a prompt that starts with the same `common` tokens."""
        length = min(common, slot.cached)
        return length if self.can_roll_back else max(slot.checkpoints_within(length), default=0)

    def _copy_prefix(self, source: Slot, destination: Slot, length: int) -> None:
        destination.cached = length
        destination.checkpoints = source.checkpoints_within(length)
        destination.source_id = source.id
        self._copies.append((source.id, destination.id, length))
        if source in self._idle:
            self._idle.remove(source)
            self._running.append(source)
            self._pinned.append(source)


def _may_take_over(slot: Slot, hit_tokens: int, shared: int) -> bool:
    """Taking an idle slot over cuts off the rest of its chat.

    That is right when the hit covers at least half of that chat's prompt, as its next turn does. A shorter hit, such as
    a system prompt, is copied instead. The shared tokens do not count, since every chat starts with them.
    """
    start = min(shared, hit_tokens)
    return hit_tokens - start >= (min(slot.admitted_length, slot.cached) - start) / 2


def _common_lengths(slots: Iterable[Slot], key: PrefixKey, tokens: list[int]) -> dict[Slot, int]:
    """Returns the length of the prefix that `tokens` has in common with each slot, as far as it may be reused."""
    # The last token must always run, because its logits are needed.
    own_prefix = tokens[:-1]
    shared_prefix = own_prefix[: key.shared]
    lengths = {}
    for slot in slots:
        length = common_length(slot.tokens, own_prefix if slot.belongs_to(key.credential) else shared_prefix)
        lengths[slot] = int(min(length, first_difference(slot.images, key.images))) if slot.lora == key.lora else 0
    return lengths
