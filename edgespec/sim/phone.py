"""Virtual time's shell around the device. Its messages cross the link at their real encoded sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from edgespec.core.cost import CostCurve
from edgespec.core.messages import Cancel, Commit, Down, Open, Opened, Plan, Refusal, Up
from edgespec.core.models import Candidates, Drafter, Paths
from edgespec.core.vocabulary import Vocabulary
from edgespec.device.alone import Alone
from edgespec.device.experience import Experience
from edgespec.device.machine import DEFAULT_TOP_K, Device
from edgespec.models.ngram import Corpus, Ngram
from edgespec.sim.engine import Call, Clock, Server
from edgespec.wire import codec

# The frame that resets a call.
_RESET_BYTES = 13


class Pipe(Protocol):
    """One direction of an ordered, reliable stream."""

    def arrival(self, size_bytes: int, now: float) -> float: ...


class Route(NamedTuple):
    """A phone's way to the server."""

    up: Pipe
    down: Pipe
    # As in Experience.
    channel: Callable[[float], tuple[float, float]] = lambda now: (0.0, 0.0)
    # Tells the radio the phone's share of the band: None while a reply has no plan yet, and 0 between replies.
    allot: Callable[[float | None], None] = lambda share: None


class Model(NamedTuple):
    """A phone's drafter, and the time that its passes take: when it drafts, and when it writes a reply alone."""

    drafter: Drafter
    curve: CostCurve
    vocabulary: Vocabulary
    alone_curve: CostCurve


@dataclass
class Record:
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
        server: Server,
        route: Route,
        model: Model | None = None,
        experience: Experience | None = None,
        *,
        lookup: bool = False,
        top_k: int = DEFAULT_TOP_K,
    ) -> None:
        self.experience = experience or Experience()
        self.experience.channel = route.channel
        self.device: Device | None = None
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
        self._record = Record(0.0)
        self._call: Call | None = None
        self._done: Callable[[], None] | None = None
        self._drafting = self._on_air = False
        self._read = 0

    def ask(self, request: Open, done: Callable[[], None] | None = None) -> Record:
        context = self._model.drafter.context if self._model else 0
        self.device = Device(
            request, self.experience, context, Ngram(self.corpus) if self._lookup else None, self._top_k
        )
        self._record, self._done, self._read = Record(self._clock.now), done, 0
        self.experience.meter.open(self._clock.now)
        self._on_air = True
        self.resume(self._server)
        return self._record

    def resume(self, server: Server) -> None:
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
            self.experience.meter.close(self._clock.now)

    def _hang_up(self) -> None:
        if self._call:
            self._clock.at(self._route.up.arrival(_RESET_BYTES, self._clock.now), partial(self._call, Cancel()))
            self._call = None

    def _send(self, messages: list[Up]) -> None:
        for message in messages:
            assert self._call
            size, now = codec.framed_size(codec.encode_up(message)), self._clock.now
            self.uplink_bytes += size
            self.experience.meter.carried(size, 0, now)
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
        self.experience.meter.carried(0, size, self._clock.now)
        if isinstance(message, Refusal) and message.status == "DEADLINE_EXCEEDED":
            self.resume(self._server)
        elif isinstance(message, Refusal):
            self._record.refusal = message
            self._end()
        elif isinstance(message, Opened) and message.plan.alone and self._model:
            self._go_off_air()
            context = self._model.drafter.context
            self._write(Alone(self.device, self.experience.meter, self._model.vocabulary, context, message))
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

    def _write(self, alone: Alone) -> None:
        def finish(candidates: Sequence[Candidates]) -> None:
            if commit := alone.finish(candidates, self._clock.now):
                self._deliver(commit)
            self._write(alone)

        if self._model and (batch := alone.begin(self._clock.now)):
            self._pass(self._model.drafter, self._model.alone_curve, batch, finish)

    def _pass(
        self, drafter: Drafter, curve: CostCurve, batch: Paths, finish: Callable[[Sequence[Candidates]], None]
    ) -> None:
        """A pass reads some of the prompt, or has a row for each path. A few committed tokens were paths before."""
        candidates, unread = drafter.run(batch), len(batch.prefix) - self._read
        rows = len(batch.paths) + unread * (unread > 8) if candidates else batch.read_rows
        self._read = context = len(batch.prefix) if candidates else self._read + rows
        whole = min(rows, curve.max_rows)
        seconds = curve.seconds(whole, context, whole * context) * rows / whole
        self.busy_s += seconds
        self._record.busy_s += seconds
        self._clock.at(self._clock.now + seconds, partial(finish, candidates))
