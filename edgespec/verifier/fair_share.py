"""The orders in which replies are admitted and preempted, so that no device gains by opening many.

A reply's *rank* is the number of its device's replies that run, or wait ahead of it. The lowest rank is admitted first
and the highest is preempted first. So every device gets one running reply before any gets a second.

Requests with no device name count as one device. With a single device, or one reply from each, replies are admitted in
order of arrival, and the most recently admitted is preempted first. A shell can replace the order of arrival with its
own, through `Verifier.due_at`.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from edgespec.verifier.reply import ServerReply


class Ranked(NamedTuple):
    reply_id: int
    reply: ServerReply
    rank: int


def admission_order(replies: Mapping[int, ServerReply], running: Mapping[int, ServerReply]) -> list[Ranked]:
    """Returns the `replies` that are not running, with the next to be admitted first. They come in order of arrival."""
    waiting = {reply_id: reply for reply_id, reply in replies.items() if reply_id not in running}
    first_due_first = dict(sorted(waiting.items(), key=lambda item: item[1].due_at))
    held = Counter(reply.request.device for reply in running.values())
    return sorted(_rank(first_due_first, held), key=lambda each: (each.rank, each.reply.due_at, each.reply.ticket))


def preemption_order(running: Mapping[int, ServerReply]) -> list[Ranked]:
    """Returns the `running` replies, with the next to be preempted first. They come in order of admission."""
    newest_first = reversed(_rank(running, Counter()))
    return sorted(newest_first, key=lambda each: -each.rank)


def _rank(replies: Mapping[int, ServerReply], held: Counter[str]) -> list[Ranked]:
    """Numbers each device's replies, counting on from what it holds already."""
    ranked = []
    for reply_id, reply in replies.items():
        ranked.append(Ranked(reply_id, reply, held[reply.request.device]))
        held[reply.request.device] += 1
    return ranked
