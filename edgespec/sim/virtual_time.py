"""The simulator's clock, and the shell that runs the real verifier on it in place of the daemon."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from edgespec.core.cost import CostCurve
from edgespec.core.errors import Refusal
from edgespec.core.interfaces import Candidates, Target, TimedDrafter, TreeResult
from edgespec.core.messages import Cancel, Commit, Down, Mismatches, Open, Up
from edgespec.sim.round_timer import TURN_MESSAGES, ServerTurn, Turns
from edgespec.verifier.draft_passes import pass_seconds
from edgespec.verifier.verifier import Verifier


class Silence:
    """Tells a phone's shell that its server will never answer again. No real message does, so it must time out."""


# The two ends of a simulated call. Calling one hands a message to the server, or to the device, with no delay.
Call = Callable[[Up | Cancel], None]
SendDown = Callable[[Down | Refusal | Silence], None]


class Clock:
    """A queue of events in virtual time. Events at the same time run in the order in which they were scheduled."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time: float, event: Callable[[], None]) -> None:
        """Schedules `event`. A time in the past means now."""
        heapq.heappush(self._events, (max(time, self.now), next(self._order), event))

    def run(self, until: float = math.inf) -> None:
        """Runs the events up to the time `until`, or by default until none is left."""
        while self._events and self._events[0][0] <= until:
            self.now, _, event = heapq.heappop(self._events)
            event()
        if until != math.inf:
            self.now = until


@dataclass
class _Caller:
    """The device's end of a call, and the server's present turn in it."""

    send: SendDown
    turns: Turns | None
    turn: ServerTurn


class SimulatedServer:
    """Runs a verifier and its target in virtual time.

    A step takes the time that `curve` gives for its batch, plus `overhead_s`. A message leaves after `latency_s`.
    """

    # How a phone's error messages name this server.
    address = "the simulator"
    number = 0

    def __init__(
        self,
        clock: Clock,
        verifier: Verifier,
        target: Target,
        curve: CostCurve,
        overhead_s: float = 0,
        latency_s: float = 0,
        drafter: TimedDrafter | None = None,
    ) -> None:
        self._clock = clock
        self.verifier = verifier
        self._target = target
        self._curve = curve
        self._overhead_s = overhead_s
        self._latency_s = latency_s
        self._drafter = drafter
        # The index is the reply's id in the verifier.
        self._callers: list[_Caller] = []
        # The time of the draft model's passes since the last step.
        self._drafting_s = 0.0
        self._step_is_running = False
        self._wake_at: float | None = None
        # The time of all steps and passes so far, including the whole of one that runs, and when the last ends.
        self._busy_s = 0.0
        self._busy_until = 0.0
        # Once the server has failed, this is what any call gets.
        self._failure: Refusal | Silence | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def busy_s(self) -> float:
        """The time that it has spent in steps and passes, up to now."""
        return self._busy_s - max(0.0, self._busy_until - self._clock.now)

    def fail(self, answer: Refusal | Silence) -> None:
        """Stops for good, in the middle of any step. Every open call gets `answer`, and so does every later one."""
        self._busy_s = self.busy_s
        self._busy_until = self._clock.now
        self._failure = answer
        self._send([(reply_id, answer) for reply_id in self.verifier.replies])

    def call(self, send: SendDown, turns: Turns | None = None) -> Call:
        """Starts a call. The server's messages go to `send`, and the device's go to the function that is returned.

        For each Commit and Mismatches that is sent, `turns` gets an account of the server's time.
        """
        reply_id = len(self._callers)
        self._callers.append(_Caller(send, turns, ServerTurn(self._clock.now)))
        return partial(self._receive, reply_id)

    def _receive(self, reply_id: int, message: Up | Cancel) -> None:
        if self._failure:
            if isinstance(message, Open):
                self._send([(reply_id, self._failure)])
            return
        if isinstance(message, TURN_MESSAGES):
            self._callers[reply_id].turn.began_at = self._clock.now
        self._send(self.verifier.receive(reply_id, message, self._clock.now))
        self._begin_step()

    def _begin_step(self) -> None:
        if self._step_is_running or self._failure:
            return
        now = self._clock.now
        self._send(self.verifier.expire(now))
        self._send(self.verifier.collect_masks(now))
        if drafts := self.verifier.begin_pass(now):
            assert self._drafter
            candidates = self._drafter.model.run(drafts)
            pass_s = pass_seconds(drafts, self._drafter.curve)
            self._drafting_s += pass_s
            self._run_until(now + pass_s, partial(self._finish_pass, candidates))
            return
        batch = self.verifier.begin(now)
        if not batch:
            self._schedule_wake()
            return
        ends_at = now + batch.seconds(self._curve) + self._overhead_s
        for reply_id, tree in self.verifier.step.items():
            turn = self._callers[reply_id].turn
            turn.verify_s += ends_at - now
            turn.draft_s += self._drafting_s
            turn.drafted += len(tree.branches)
        self._drafting_s = 0.0
        results = self._target.run(batch)
        self._run_until(ends_at, partial(self._finish_step, results))

    def _run_until(self, ends_at: float, finish: Callable[[], None]) -> None:
        self._step_is_running = True
        self._busy_s += ends_at - self._clock.now
        self._busy_until = ends_at
        self._clock.at(ends_at, finish)

    def _finish_pass(self, candidates: Sequence[Sequence[Candidates]]) -> None:
        self.verifier.finish_pass(candidates, self._clock.now)
        self._step_is_running = False
        self._begin_step()

    def _finish_step(self, results: Sequence[TreeResult]) -> None:
        if self._failure:
            return
        self._send(self.verifier.finish(results, self._clock.now))
        self._step_is_running = False
        self._begin_step()

    def _schedule_wake(self) -> None:
        """Arranges to look again at the verifier's next deadline, unless that is arranged already."""
        wake_at = self.verifier.wake_at()
        if wake_at is not None and wake_at != self._wake_at:
            self._wake_at = wake_at
            self._clock.at(wake_at, self._begin_step)

    def _send(self, outgoing: Sequence[tuple[int, Down | Refusal | Silence]]) -> None:
        now = self._clock.now
        for reply_id, message in outgoing:
            caller = self._callers[reply_id]
            if caller.turns is not None and isinstance(message, Commit | Mismatches):
                caller.turn.ended_at = now
                caller.turns.append(caller.turn)
                caller.turn = ServerTurn(now)
            self._clock.at(now + self._latency_s, partial(caller.send, message))
