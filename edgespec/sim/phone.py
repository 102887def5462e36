"""Virtual time's shell around the device. Its messages cross the link at their real encoded sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve
from edgespec.core.errors import Refusal
from edgespec.core.interfaces import Candidates, DraftBatch, Drafter
from edgespec.core.messages import Cancel, Commit, Down, Open, Opened, Plan, Up
from edgespec.core.ngram import Corpus, Ngram
from edgespec.drafting.local import LocalDecoder
from edgespec.drafting.proposer import DEFAULT_TOP_K, Proposer
from edgespec.drafting.stats import DeviceStats
from edgespec.sim.virtual_time import Call, Clock, SimulatedServer
from edgespec.wire import codec

# The frame that resets a call.
_RESET_BYTES = 13


class Carrier(Protocol):
    """One direction of an ordered, reliable stream."""

    def arrival(self, size_bytes: int, now: float) -> float: ...


class Route(NamedTuple):
    """A phone's way to the server."""

    up: Carrier
    down: Carrier
    # As in Experience.
    channel: Callable[[float], tuple[float, float]] = lambda now: (0.0, 0.0)
    # Tells the radio the phone's share of the band: None while a reply has no plan yet, and 0 between replies.
    allot: Callable[[float | None], None] = lambda share: None


class PhoneDrafter(NamedTuple):
    """A phone's drafter, and the time that its passes take: when it drafts, and when it writes a reply alone."""

    drafter: Drafter
    curve: CostCurve
    vocabulary: Vocabulary
    alone_curve: CostCurve


@dataclass
class ReplyRecord:
    """One reply, as its device saw it."""

    asked_at: float
    commits: list[tuple[float, Commit]] = field(default_factory=list)
    refusal: Refusal | None = None
    busy_s: float = 0.0

    @property
    def tokens(self) -> list[int]:
        return [token for _, commit in self.commits for token in commit.tokens]

    @property
    def accepted(self) -> int:
        return sum(commit.accepted for _, commit in self.commits)

    @property
    def tokens_per_s(self) -> float:
        """After the first token. 0 if all came at once."""
        elapsed_s = self.commits[-1][0] - self.commits[0][0] if self.commits else 0.0
        return (len(self.tokens) - 1) / elapsed_s if elapsed_s else 0.0


class Phone:
    """Asks for one reply at a time. Its counts run over all replies."""

    def __init__(
        self,
        clock: Clock,
        server: SimulatedServer,
        route: Route,
        model: PhoneDrafter | None = None,
        stats: DeviceStats | None = None,
        *,
        lookup: bool = False,
        top_k: int = DEFAULT_TOP_K,
    ) -> None:
        self.stats = stats or DeviceStats()
        self.stats.channel = route.channel
        self.device: Proposer | None = None
        # What its lookup draws on, besides the reply.
        self.corpus: Corpus | None = None
        self.tokens = self.accepted = self.relaxed = self.uplink_bytes = self.downlink_bytes = 0
        self.busy_s = 0.0
        self._clock = clock
        self._server = server
        self._route = route
        self._model = model
        self._lookup = lookup
        self._top_k = top_k
        self._record = ReplyRecord(0.0)
        self._call: Call | None = None
        self._done: Callable[[], None] | None = None
        self._drafting = self._on_air = False
        self._read = 0

    def ask(self, request: Open, done: Callable[[], None] | None = None) -> ReplyRecord:
        context = self._model.drafter.context if self._model else 0
        self.device = Proposer(request, self.stats, context, Ngram(self.corpus) if self._lookup else None, self._top_k)
        self._record, self._done, self._read = ReplyRecord(self._clock.now), done, 0
        self.stats.meter.open(self._clock.now)
        self._on_air = True
        self.resume(self._server)
        return self._record

    def resume(self, server: SimulatedServer) -> None:
        """Drops the call, with all that is on its way down, and goes on with the reply on `server`."""
        if self.device:
            self._hang_up()
            call: Call = server.call(lambda message: self._carry_down(call, message))
            self._server, self._call = server, call
            self._route.allot(None)
            self._send([self.device.open(self._clock.now)])

    def cancel(self) -> None:
        self._hang_up()
        self._end()

    def _end(self) -> None:
        if self.device:
            self._go_off_air()
            self.device = None
            if self._done:
                self._done()

    def _go_off_air(self) -> None:
        if self._on_air:
            self._call, self._on_air = None, False
            self._route.allot(0.0)
            self.stats.meter.close(self._clock.now)

    def _hang_up(self) -> None:
        if self._call:
            self._clock.at(self._route.up.arrival(_RESET_BYTES, self._clock.now), partial(self._call, Cancel()))
            self._call = None

    def _send(self, messages: list[Up]) -> None:
        for message in messages:
            assert self._call
            size, now = codec.framed_size(codec.encode_up(message)), self._clock.now
            self.uplink_bytes += size
            self.stats.meter.carried(size, 0, now)
            self._clock.at(self._route.up.arrival(size, now), partial(self._call, message))

    def _carry_down(self, call: Call, message: Down | Refusal) -> None:
        # The radio learns of a plan as the server makes it.
        if call is self._call and isinstance(plan := message.plan if isinstance(message, Opened) else message, Plan):
            self._route.allot(plan.uplink_share)
        size = len(str(message)) if isinstance(message, Refusal) else codec.framed_size(codec.encode_down(message))
        self._clock.at(self._route.down.arrival(size, self._clock.now), partial(self._receive, call, message, size))

    def _receive(self, call: Call, message: Down | Refusal, size: int) -> None:
        if call is not self._call or not self.device:
            return
        self.downlink_bytes += size
        self.stats.meter.carried(0, size, self._clock.now)
        if isinstance(message, Refusal) and message.status == "DEADLINE_EXCEEDED":
            self.resume(self._server)
        elif isinstance(message, Refusal):
            self._record.refusal = message
            self._end()
        elif isinstance(message, Opened) and message.plan.alone and self._model:
            self._go_off_air()
            context = self._model.drafter.context
            self._write(LocalDecoder(self.device, self.stats.meter, self._model.vocabulary, context, message))
        else:
            self._send(self.device.receive(message, self._clock.now))
            if isinstance(message, Commit):
                self._deliver(message)
            self._draft()

    def _deliver(self, commit: Commit) -> None:
        self._record.commits.append((self._clock.now, commit))
        self.tokens, self.accepted = self.tokens + len(commit.tokens), self.accepted + commit.accepted
        self.relaxed += commit.relaxed
        if commit.finish_reason:
            self._end()

    def _draft(self) -> None:
        if self._model and not self._drafting and (device := self.device) and (batch := device.begin(self._clock.now)):
            self._drafting = True

            def finish(candidates: Sequence[Candidates]) -> None:
                self._drafting = False
                messages = device.finish(candidates, self._clock.now)
                if device is self.device:
                    self._send(messages)
                self._draft()

            self._pass(self._model.drafter, self._model.curve, batch, finish)

    def _write(self, alone: LocalDecoder) -> None:
        def finish(candidates: Sequence[Candidates]) -> None:
            if commit := alone.finish(candidates, self._clock.now):
                self._deliver(commit)
            self._write(alone)

        if self._model and (batch := alone.begin(self._clock.now)):
            self._pass(self._model.drafter, self._model.alone_curve, batch, finish)

    def _pass(
        self, drafter: Drafter, curve: CostCurve, batch: DraftBatch, finish: Callable[[Sequence[Candidates]], None]
    ) -> None:
        """A pass reads some of the prompt, or has a row for each path. A few committed tokens were paths before."""
        candidates, unread = drafter.run(batch), len(batch.prefix) - self._read
        rows = len(batch.paths) + unread * (unread > 8) if candidates else batch.prefill_rows
        self._read = context = len(batch.prefix) if candidates else self._read + rows
        whole = min(rows, curve.max_rows)
        seconds = curve.seconds(whole, context, whole * context) * rows / whole
        self.busy_s += seconds
        self._record.busy_s += seconds
        self._clock.at(self._clock.now + seconds, partial(finish, candidates))
