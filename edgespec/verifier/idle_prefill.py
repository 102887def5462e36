"""Prefill-only requests, which put a prompt in the prefix cache while its user is still typing.

Such a request yields no token, and must cost the replies nothing:

- It runs only in steps that no reply wants, and in chunks so small that a reply which arrives waits about one step.
- Its images are encoded only then too, and before any of its tokens are prefilled.
- It holds a slot only during its own step. Between steps its tokens are part of the prefix cache, where the real
  request will find them, and from which they are the first to be evicted (kv_cache.py).
- It gives way to the next request with its credential, which is the same message with more typed, or the one sent.
  It also gives up if any of its tokens are evicted, or requests that do not fit together would never end.
"""

import hmac
from typing import NamedTuple

from edgespec.core.cost import CostCurve
from edgespec.core.errors import Refusal
from edgespec.core.images import HeldImage
from edgespec.core.interfaces import Batch, TokenTree, TreeResult
from edgespec.core.messages import Commit, FinishReason, Open
from edgespec.schedulers.rows import StepLoad, choose_prefill_rows
from edgespec.verifier.kv_cache import KVCacheManager, PrefixKey, Slot
from edgespec.verifier.prompt_images import PromptImages

# Beyond these numbers of requests, the one that has gone longest without a step gives way.
MAX_WAITING = 64
MAX_WAITING_PER_DEVICE = 16


class _Step(NamedTuple):
    reply_id: int
    slot: Slot
    rows: int
    has_lost_tokens: bool


class IdlePrefill:
    """The prefill-only requests that are open. The methods that may end some return their last commits, by reply id."""

    def __init__(self, curve: CostCurve, kv_cache: KVCacheManager) -> None:
        self._curve = curve
        self._kv_cache = kv_cache
        # In the order of their turns.
        self._requests: dict[int, Open] = {}
        # How many tokens each had in the cache after its last step.
        self._cached: dict[int, int] = {}
        self._step: _Step | None = None

    @property
    def has_step_in_flight(self) -> bool:
        return self._step is not None

    def open(self, reply_id: int, request: Open) -> list[tuple[int, Commit]]:
        if not request.credential:
            raise Refusal("a prefill-only request has no credential, so nothing would be cached; give it one")
        ended = self.give_way_to(request)
        own = [other_id for other_id, other in self._requests.items() if other.device == request.device]
        if len(own) == MAX_WAITING_PER_DEVICE:
            ended.append(self._end(own[0], "stop"))
        elif len(self._requests) == MAX_WAITING:
            ended.append(self._end(next(iter(self._requests)), "stop"))
        self._requests[reply_id] = request
        # A recurrent state cannot be cut back to where the message will differ, so the work would be lost.
        if not self._kv_cache.can_roll_back:
            ended.append(self._end(reply_id, "stop"))
        return ended

    def give_way_to(self, request: Open) -> list[tuple[int, Commit]]:
        outdated = [
            reply_id
            for reply_id, other in self._requests.items()
            if hmac.compare_digest(other.credential, request.credential)
        ]
        return [self._end(reply_id, "stop") for reply_id in outdated]

    def cancel(self, reply_id: int) -> None:
        self._requests.pop(reply_id, None)
        self._cached.pop(reply_id, None)

    def image_to_encode(self) -> HeldImage | None:
        return next((image for request in self._requests.values() for image in _waiting_images(request)), None)

    def end_failed(self) -> list[tuple[int, Commit]]:
        """Ends the requests with an image that could not be encoded. The real request will say so."""
        failed = [
            reply_id
            for reply_id, request in self._requests.items()
            if any(image.failure for image in request.held_images.values())
        ]
        return [self._end(reply_id, "stop") for reply_id in failed]

    def begin(self) -> Batch | None:
        """Schedules a chunk of the request whose turn it is. No reply may be running."""
        ready = (reply_id for reply_id, request in self._requests.items() if not _waiting_images(request))
        reply_id = next(ready, None)
        if reply_id is None:
            return None
        request = self._requests[reply_id] = self._requests.pop(reply_id)
        tokens = list(request.prompt_token_ids)
        slot = self._kv_cache.admit(PrefixKey.of(request), tokens, unsent=True)
        assert slot, "a prompt that is shorter than the context fits in a cache that no reply uses"
        max_rows = self._curve.max_rows - 1
        rows = choose_prefill_rows(self._curve, StepLoad(rows=1), slot.cached, max_rows, hurry=False, slowdown=1.0)
        trunk = tuple(tokens[slot.cached : slot.cached + rows])
        self._step = _Step(reply_id, slot, len(trunk), slot.cached < self._cached.get(reply_id, 0))
        embeddings = PromptImages(request).embeddings(slot.cached, len(trunk))
        tree = TokenTree(slot.id, slot.cached, trunk, sampled=False, embeddings=embeddings, lora=slot.lora)
        return self._kv_cache.make_batch((tree,))

    def finish(self, result: TreeResult) -> list[tuple[int, Commit]]:
        assert self._step
        reply_id, slot, rows, has_lost_tokens = self._step
        self._step = None
        result.keep(0)
        slot.cached += rows
        self._kv_cache.release(slot)
        if reply_id not in self._requests:
            return []
        self._cached[reply_id] = slot.cached
        if not slot.uncached:
            return [self._end(reply_id, "length")]
        return [self._end(reply_id, "stop")] if has_lost_tokens else []

    def _end(self, reply_id: int, reason: FinishReason) -> tuple[int, Commit]:
        request = self._requests[reply_id]
        self.cancel(reply_id)
        return reply_id, Commit(len(request.prompt_token_ids), tokens=(), text="", finish_reason=reason)


def _waiting_images(request: Open) -> list[HeldImage]:
    return [image for image in request.held_images.values() if image.embeddings is None]
