"""The status of a reply on the server, and the one table of how it may change."""

from collections.abc import Mapping
from enum import Enum, auto


class ReplyStatus(Enum):
    # The reply has opened since the last step began.
    NEW = auto()
    # It waits for room in the KV cache. A preempted reply returns here.
    QUEUED = auto()
    # It waits while another reply prefills a prefix that it can then share.
    AWAITING_PREFIX = auto()
    # It has a slot in the KV cache, and more than one of its tokens is still missing there.
    PREFILLING = auto()
    # Only its last token is missing from the KV cache, so every step gives it at least one more.
    DECODING = auto()
    # Lockstep only: the device is drafting.
    AWAITING_DRAFT = auto()
    # Lockstep only: the draft has come, and waits for its round.
    DRAFT_READY = auto()
    # The `wisv` rule only: the draft has run, and the server has asked the device for hidden states.
    AWAITING_STATES = auto()
    # It has ended, for whatever reason. Its slot is freed when the next step begins.
    FINISHED = auto()


# The statuses of replies that the last step left without a slot.
WAITING = (ReplyStatus.QUEUED, ReplyStatus.AWAITING_PREFIX)
# In these, it is a lockstep device's turn to send.
AWAITING_DEVICE = (ReplyStatus.AWAITING_DRAFT, ReplyStatus.AWAITING_STATES)

_ADMITTED = (ReplyStatus.PREFILLING, ReplyStatus.DECODING)
_PREEMPTED = ReplyStatus.QUEUED

# Besides these changes, any reply may keep its status or become FINISHED.
TRANSITIONS: Mapping[ReplyStatus, tuple[ReplyStatus, ...]] = {
    ReplyStatus.NEW: (*WAITING, *_ADMITTED),
    ReplyStatus.QUEUED: (ReplyStatus.AWAITING_PREFIX, *_ADMITTED),
    ReplyStatus.AWAITING_PREFIX: (ReplyStatus.QUEUED, *_ADMITTED),
    ReplyStatus.PREFILLING: (ReplyStatus.DECODING, ReplyStatus.AWAITING_DRAFT, _PREEMPTED),
    ReplyStatus.DECODING: (ReplyStatus.AWAITING_DRAFT, _PREEMPTED),
    ReplyStatus.AWAITING_DRAFT: (ReplyStatus.DRAFT_READY, _PREEMPTED),
    ReplyStatus.DRAFT_READY: (ReplyStatus.AWAITING_DRAFT, ReplyStatus.AWAITING_STATES, _PREEMPTED),
    ReplyStatus.AWAITING_STATES: (ReplyStatus.AWAITING_DRAFT, _PREEMPTED),
    ReplyStatus.FINISHED: (),
}
