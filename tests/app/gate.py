"""A policy file that also makes the daemon's target print "waiting" after two steps, and wait for SIGUSR1."""

import itertools
import signal
import threading

from edgespec.models.target import DecoderTarget
from edgespec.schedulers.baselines import Fixed

_step_numbers = itertools.count()
_opened = threading.Event()
_run = DecoderTarget.run


def run_behind_gate(target, batch):
    if next(_step_numbers) == 2:
        print("waiting", flush=True)
        _opened.wait()
    return _run(target, batch)


DecoderTarget.run = run_behind_gate
signal.signal(signal.SIGUSR1, lambda *_: _opened.set())


class Gated(Fixed):
    pass
