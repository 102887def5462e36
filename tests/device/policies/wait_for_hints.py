"""A policy file that also makes the daemon's target model so slow that a device's hints always arrive in time.

A daemon never waits for hints. So whether they are accepted normally depends on the speeds of the two sides, and on
whether the measured cost curve makes extra rows worth their time. Here neither matters:

- The cost curve is flat and very high. Every hint gets a row, and the device never finds its drafter too slow to use.
- A step that has no hints to verify lasts until the device has hinted at the next `AHEAD` tokens after it.

Only steps within the first `HELD_TOKENS` of a reply are held, so a reply must be longer than that by over `AHEAD`.
Replies must not overlap.
"""

import threading

from edgespec.core.cost import CostCurve
from edgespec.core.messages import Cancel, Hints
from edgespec.models.target import DecoderTarget
from edgespec.schedulers.baselines import Fixed
from edgespec.verifier.verifier import Verifier

AHEAD = 3
HELD_TOKENS = 12
_GIVE_UP_S = 60

_hints_arrived = threading.Condition()
_reply_id = None
_furthest_hint = 0
_prompt_length = None
_init = Verifier.__init__
_receive = Verifier.receive
_run = DecoderTarget.run


def init_with_a_flat_curve(verifier, model, vocabulary, curve, *arguments, **options):
    _init(verifier, model, vocabulary, CostCurve({1: 3000.0, curve.max_rows: 3000.0}), *arguments, **options)


def receive_and_note_hints(verifier, reply_id, message, now):
    global _furthest_hint, _prompt_length, _reply_id
    if reply_id != _reply_id and not isinstance(message, Cancel):
        _reply_id = reply_id
        _furthest_hint = 0
        _prompt_length = None
    outgoing = _receive(verifier, reply_id, message, now)
    if isinstance(message, Hints):
        with _hints_arrived:
            _furthest_hint = max(_furthest_hint, *(hint.position for hint in message.hints))
            _hints_arrived.notify()
    return outgoing


def run_and_wait_for_hints(target, batch):
    global _prompt_length
    results = _run(target, batch)
    for tree in batch.trees:
        if not tree.sampled or tree.branches:
            continue
        position = tree.start + len(tree.trunk)
        if _prompt_length is None:
            _prompt_length = position
        if position < _prompt_length + HELD_TOKENS:
            wait_for_a_hint_at(position + AHEAD)
    return results


def wait_for_a_hint_at(position):
    with _hints_arrived:
        assert _hints_arrived.wait_for(lambda: _furthest_hint >= position, _GIVE_UP_S), "no hints came"


Verifier.__init__ = init_with_a_flat_curve
Verifier.receive = receive_and_note_hints
DecoderTarget.run = run_and_wait_for_hints


class WaitingForHints(Fixed):
    pass
