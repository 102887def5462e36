"""Virtual time, and its shell around the verifier."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from edgespec.core.cost import CostCurve
from edgespec.core.errors import Refusal
from edgespec.core.interfaces import Target, TreeResult
from edgespec.core.messages import Cancel, Down, Up
from edgespec.verifier.verifier import Outgoing, Verifier

# The server's end of a call.
Call = Callable[[Up | Cancel], None]


class Clock:
    """Events at the same time run in the order in which they were set."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(time, self.now), next(self._order), event))

    def run(self, until: float = math.inf) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, event = heapq.heappop(self._events)
            event()
        self.now = self.now if until == math.inf else until


class SimulatedServer:
    """Each step takes the time that `curve` gives it, and `overhead_s`. What it sends leaves `latency_s` later."""

    def __init__(
        self,
        clock: Clock,
        verifier: Verifier,
        target: Target,
        curve: CostCurve,
        overhead_s: float = 0,
        latency_s: float = 0,
    ) -> None:
        self._clock = clock
        self._verifier = verifier
        self._target = target
        self._curve, self._overhead_s, self._latency_s = curve, overhead_s, latency_s
        self._calls: list[Callable[[Down | Refusal], None]] = []
        self._stepping = False
        self._wake_at: float | None = None

    def call(self, send: Callable[[Down | Refusal], None]) -> Call:
        reply_id = len(self._calls)
        self._calls.append(send)
        return partial(self._receive, reply_id)

    def _receive(self, reply_id: int, message: Up | Cancel) -> None:
        self._send(self._verifier.receive(reply_id, message, self._clock.now))
        self._step()

    def _step(self) -> None:
        if self._stepping:
            return
        now = self._clock.now
        self._send(self._verifier.expire(now))
        if batch := self._verifier.begin(now):
            self._stepping = True
            self._clock.at(
                now + batch.seconds(self._curve) + self._overhead_s, partial(self._finish, self._target.run(batch))
            )
        elif (wake_at := self._verifier.wake_at()) not in (None, self._wake_at):
            assert wake_at is not None
            self._wake_at = wake_at
            self._clock.at(wake_at, self._step)

    def _finish(self, results: Sequence[TreeResult]) -> None:
        self._send(self._verifier.finish(results, self._clock.now))
        self._stepping = False
        self._step()

    def _send(self, outgoing: list[Outgoing]) -> None:
        for reply_id, message in outgoing:
            self._clock.at(self._clock.now + self._latency_s, partial(self._calls[reply_id], message))
