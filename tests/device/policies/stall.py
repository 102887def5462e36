"""A policy file that also makes the daemon's target model hang after a few steps, so that no long reply can finish.

The daemon prints "stalled" when that happens, and "cancelled" when a call ends early.
"""

import itertools
import threading

from edgespec.core.messages import Cancel
from edgespec.models.target import DecoderTarget
from edgespec.schedulers.baselines import Fixed
from edgespec.verifier.verifier import Verifier

STEPS = 5
_step_numbers = itertools.count()
_run = DecoderTarget.run
_receive = Verifier.receive


def run_until_stalled(target, batch):
    if next(_step_numbers) == STEPS:
        print("stalled", flush=True)
        threading.Event().wait()
    return _run(target, batch)


def receive_and_print_cancels(verifier, reply_id, message, now):
    if isinstance(message, Cancel):
        print("cancelled", flush=True)
    return _receive(verifier, reply_id, message, now)


DecoderTarget.run = run_until_stalled
Verifier.receive = receive_and_print_cancels


class Stalling(Fixed):
    pass
