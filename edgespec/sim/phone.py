"""A simulated phone: the shell that runs the real state machines of drafting/ in virtual time.

It is the counterpart of device/driver.py. Its messages cross a modelled link at their real encoded sizes, and each pass
of its draft model takes the time that a cost curve gives.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple, Protocol

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve
from edgespec.core.errors import EdgespecError, Refusal
from edgespec.core.interfaces import Candidates, DraftBatch, Drafter
from edgespec.core.messages import Cancel, Commit, Down, Mismatches, Open, Opened, Plan, Up
from edgespec.core.ngram import Corpus, Ngram
from edgespec.drafting.local import LocalDecoder
from edgespec.drafting.proposer import DEFAULT_TOP_K, Proposer
from edgespec.drafting.retry import DEFAULT_RETRY_S, BrokenCall, GiveUp, GoOffline, Retry
from edgespec.drafting.server_ring import CONNECT_TIMEOUT_S, PING_PERIOD_S, ServerRing
from edgespec.drafting.stats import DeviceStats
from edgespec.sim.round_timer import RoundParts, RoundTimer, Turns
from edgespec.sim.route import Route
from edgespec.sim.virtual_time import Call, Clock, SendDown, Silence
from edgespec.wire import codec

# The size of the HTTP/2 frame that resets a call.
_RESET_BYTES = 13
# Up to this many newly committed tokens cost no rows, since the draft model has usually decoded them as drafts.
_FREE_CATCH_UP_TOKENS = 8


class Server(Protocol):
    address: str
    number: int

    def call(self, send: SendDown, turns: Turns) -> Call: ...


class Directory(Protocol):
    """Ranks the servers for one phone, as device/discovery.py does for a real one."""

    def for_new_reply(self) -> Sequence[Server]:
        """Returns the servers that a new reply is to try, or none if the phone keeps those that it has."""

    def available(self) -> Sequence[Server]:
        """Returns the servers that are announced now."""


class PhoneDrafter(NamedTuple):
    """A phone's draft model. `curve` times its passes when it drafts, and `alone_curve` when it decodes by itself."""

    drafter: Drafter
    curve: CostCurve
    vocabulary: Vocabulary
    alone_curve: CostCurve


class Round(NamedTuple):
    """A commit as it reached its phone. `reply` counts the phone's replies from 0, and `server` may be None."""

    reply: int
    server: int | None
    time_s: float
    is_first: bool
    commit: Commit
    drafted: int
    parts: RoundParts


@dataclass
class ReplyRecord:
    """One reply, as its phone saw it."""

    asked_at: float
    # Each commit, with the time at which it arrived.
    commits: list[tuple[float, Commit]] = field(default_factory=list)
    # If the phone gave up: the error that a real client would raise, and the refusal that ended its last call, if any.
    error: EdgespecError | None = None
    refusal: Refusal | None = None
    busy_s: float = 0.0
    # The number of the server of its last call, and how often it has changed servers.
    server: int | None = None
    moves: int = 0

    @property
    def tokens(self) -> list[int]:
        return [token for _, commit in self.commits for token in commit.tokens]

    @property
    def accepted(self) -> int:
        return sum(commit.accepted for _, commit in self.commits)

    @property
    def tokens_per_s(self) -> float:
        """The decode speed, counted from the first commit. It is 0 if all tokens came at once."""
        if not self.commits:
            return 0.0
        elapsed_s = self.commits[-1][0] - self.commits[0][0]
        later_tokens = sum(len(commit.tokens) for _, commit in self.commits[1:])
        return later_tokens / elapsed_s if elapsed_s else 0.0


@dataclass
class _ActiveReply:
    proposer: Proposer
    retry: Retry
    record: ReplyRecord
    timer: RoundTimer
    on_done: Callable[[], None] | None
    # This is None while the phone waits to try again, and once the draft model has taken the reply over.
    call: Call | None = None
    turns: Turns = field(default_factory=deque)
    # When the present call began, and whether its server has answered.
    called_at: float = 0.0
    is_connected: bool = False
    calls_made: int = 0
    uses_radio: bool = True


class Phone:
    """Asks for one reply at a time. Its counts of tokens, bytes and time run over all of its replies.

    When calls keep breaking, it moves on from `server` through `fallbacks`, in a ring. A `directory` replaces those
    with the servers that are announced. `offline` is as in `Retry`.
    """

    def __init__(
        self,
        clock: Clock,
        server: Server,
        route: Route,
        model: PhoneDrafter | None = None,
        stats: DeviceStats | None = None,
        *,
        lookup: bool = False,
        top_k: int = DEFAULT_TOP_K,
        fallbacks: Sequence[Server] = (),
        directory: Directory | None = None,
        offline: bool = False,
    ) -> None:
        self.stats = stats or DeviceStats()
        self.stats.channel = route.channel
        self.route = route
        self.on_round: Callable[[Round], None] = lambda round_: None
        # The texts that prompt lookup searches, besides the reply itself.
        self.corpus: Corpus | None = None
        self.tokens = 0
        self.accepted = 0
        self.relaxed = 0
        self.uplink_bytes = 0
        self.downlink_bytes = 0
        self.busy_s = 0.0
        self._clock = clock
        self._ring = ServerRing([server, *fallbacks])
        self._directory = directory
        self._model = model
        self._lookup = lookup
        self._top_k = top_k
        self._offline = offline
        self._reply: _ActiveReply | None = None
        self._replies_asked = 0
        self._pass_is_running = False
        # How many tokens of the reply's prefix are in the draft model's KV cache.
        self._prefilled_tokens = 0

    @property
    def device(self) -> Proposer | None:
        """The proposer of the reply in progress, or None between replies."""
        return self._reply.proposer if self._reply else None

    @property
    def server(self) -> Server:
        """The server of its present or next call."""
        return self._ring.servers[0]

    def ask(self, request: Open, done: Callable[[], None] | None = None, waited_s: float = 0.0) -> ReplyRecord:
        """Starts a reply. The record fills as the clock runs, and `done` is called when the reply ends.

        `waited_s` is how long the request has already waited, behind this phone's earlier ones.
        """
        now = self._clock.now
        self._replies_asked += 1
        context = self._model.drafter.context if self._model else 0
        lookup = Ngram(self.corpus) if self._lookup else None
        proposer = Proposer(request, self.stats, context, lookup, self._top_k)
        retry = Retry(request, DEFAULT_RETRY_S, self._offline, Random(request.sampling.seed), now)
        reply = self._reply = _ActiveReply(proposer, retry, ReplyRecord(now), RoundTimer(now - waited_s), done)
        self._prefilled_tokens = 0
        self.stats.meter.open(now)
        if self._directory and (servers := self._directory.for_new_reply()):
            self._ring = ServerRing(servers)
        self._start_call(reply)
        return reply.record

    def cancel(self) -> None:
        if self._reply:
            self._hang_up(self._reply)
            self._end(self._reply)

    def lose_call(self, reason: str) -> None:
        """Breaks the current call, if there is one, as a failed link does. `Retry` decides what comes next."""
        if self._reply and self._reply.call:
            self._recover(self._reply, BrokenCall(reason))

    def resume(self, server: Server, *fallbacks: Server) -> None:
        """Moves the reply to `server` at once. The old call is dropped, with all that is on its way down."""
        if self._reply and self._reply.uses_radio:
            self._hang_up(self._reply)
            self._ring = ServerRing([server, *fallbacks])
            self._start_call(self._reply)

    # Calls

    def _start_call(self, reply: _ActiveReply) -> None:
        server = self.server
        if reply.record.server not in (None, server.number):
            reply.record.moves += 1
        reply.record.server = server.number
        reply.turns = deque()
        call: Call = server.call(lambda message: self._carry_down(reply, call, message), reply.turns)
        reply.call = call
        reply.calls_made += 1
        reply.called_at = self._clock.now
        reply.is_connected = False
        self.route.attach(server.number)
        self._send(reply, [reply.proposer.open(self._clock.now)])

    def _hang_up(self, reply: _ActiveReply) -> None:
        if reply.call:
            self.route.send_up(_RESET_BYTES, partial(reply.call, Cancel()))
            reply.call = None

    def _recover(self, reply: _ActiveReply, broken: BrokenCall, refusal: Refusal | None = None) -> None:
        """Carries out what `Retry` decides about a broken call."""
        self._hang_up(reply)
        if self._directory:
            self._ring.refresh(self._directory.available())
        decision = reply.retry.decide(broken, [server.address for server in self._ring.servers], self._clock.now)
        if decision.move_on:
            self._ring.move_on()
        if isinstance(decision, GiveUp):
            reply.record.error = decision.error
            reply.record.refusal = refusal
            self._end(reply)
        elif isinstance(decision, GoOffline):
            reply.proposer.go_offline()
            self._start_decoding_locally(reply)
        else:
            self._clock.at(self._clock.now + decision.wait_s, partial(self._try_again, reply, reply.calls_made))

    def _await_timeout(self, reply: _ActiveReply, call: Call) -> None:
        """Arranges for the call to break when the real client would find out that its server has fallen silent."""
        now = self._clock.now
        if reply.is_connected:
            next_ping_at = now + (reply.called_at - now) % PING_PERIOD_S
            breaks_at = next_ping_at + self._ring.ping_timeout_s
        else:
            breaks_at = reply.called_at + CONNECT_TIMEOUT_S

        def time_out() -> None:
            if call is reply.call:
                self._recover(reply, BrokenCall("timed out"))

        self._clock.at(breaks_at, time_out)

    def _try_again(self, reply: _ActiveReply, calls_made: int) -> None:
        # The reply may have been cancelled or moved during the wait.
        if reply is self._reply and reply.calls_made == calls_made:
            self._start_call(reply)

    def _release_radio(self, reply: _ActiveReply) -> None:
        if reply.uses_radio:
            reply.uses_radio = False
            reply.call = None
            self.route.release()
            self.stats.meter.close(self._clock.now)

    def _end(self, reply: _ActiveReply) -> None:
        self._release_radio(reply)
        self._reply = None
        if reply.on_done:
            reply.on_done()

    # Messages

    def _send(self, reply: _ActiveReply, messages: list[Up]) -> None:
        # With no call, the messages are lost, as they are on a real device. The next call starts afresh.
        if not reply.call:
            return
        now = self._clock.now
        for message in messages:
            size = codec.framed_size(codec.encode_up(message))
            reply.timer.sent(message, now)
            self.uplink_bytes += size
            self.stats.meter.carried(size, 0, now)
            self.route.send_up(size, partial(reply.call, message))

    def _carry_down(self, reply: _ActiveReply, call: Call, message: Down | Refusal | Silence) -> None:
        """Puts a message that the server has just sent on the downlink."""
        if isinstance(message, Silence):
            self._await_timeout(reply, call)
            return
        # The base station shares out the band, so it learns of a plan as soon as the server makes it.
        plan = message.plan if isinstance(message, Opened) else message
        if isinstance(plan, Plan) and call is reply.call:
            self.route.follow(plan)
        size = len(str(message)) if isinstance(message, Refusal) else codec.framed_size(codec.encode_down(message))
        self.route.send_down(size, partial(self._receive, reply, call, message, size))

    def _receive(self, reply: _ActiveReply, call: Call, message: Down | Refusal, size: int) -> None:
        if call is not reply.call:
            return
        reply.is_connected = True
        self.downlink_bytes += size
        self.stats.meter.carried(0, size, self._clock.now)
        if isinstance(message, Refusal):
            self._recover(reply, BrokenCall.from_refusal(message), message)
            return
        if isinstance(message, Commit | Mismatches):
            reply.timer.received(reply.turns.popleft(), self._clock.now)
        # The round ends before the proposer answers, since it may send the next round's draft at once.
        if isinstance(message, Commit):
            self._end_round(reply, message, reply.record.server)
        self._send(reply, reply.proposer.receive(message, self._clock.now))
        if reply.proposer.state.alone:
            self._start_decoding_locally(reply)
            return
        if isinstance(message, Commit):
            reply.retry.on_commit()
            self._ring.reset_ping_timeout()
            self._deliver(reply, message)
        self._draft()

    def _end_round(self, reply: _ActiveReply, commit: Commit, server: int | None) -> None:
        now = self._clock.now
        drafted = reply.timer.drafted
        parts = reply.timer.end_round(now)
        self.on_round(Round(self._replies_asked - 1, server, now, not reply.record.commits, commit, drafted, parts))

    def _deliver(self, reply: _ActiveReply, commit: Commit) -> None:
        reply.record.commits.append((self._clock.now, commit))
        self.tokens += len(commit.tokens)
        self.accepted += commit.accepted
        self.relaxed += commit.relaxed
        if commit.finish_reason:
            self._end(reply)

    # The draft model

    def _draft(self) -> None:
        """Begins a pass, if the draft model is free and the reply in progress has work for it."""
        reply = self._reply
        if not (reply and self._model) or self._pass_is_running:
            return
        batch = reply.proposer.begin(self._clock.now)
        if batch:
            self._pass_is_running = True
            candidates, ends_at = self._run_pass(reply, self._model.drafter, self._model.curve, batch)
            self._clock.at(ends_at, partial(self._finish_drafting_pass, reply, candidates))

    def _finish_drafting_pass(self, reply: _ActiveReply, candidates: Sequence[Candidates]) -> None:
        self._pass_is_running = False
        self._send(reply, reply.proposer.finish(candidates, self._clock.now))
        self._draft()

    def _start_decoding_locally(self, reply: _ActiveReply) -> None:
        self._release_radio(reply)
        reply.record.server = None
        reply.timer.begin_drafting(self._clock.now)
        if self._model:
            decoder = LocalDecoder(reply.proposer.state, self._model.vocabulary, self._model.drafter.context)
            self._decode_locally(reply, self._model, decoder)

    def _decode_locally(self, reply: _ActiveReply, model: PhoneDrafter, decoder: LocalDecoder) -> None:
        batch = decoder.begin(self._clock.now)
        if not batch:
            return
        candidates, ends_at = self._run_pass(reply, model.drafter, model.alone_curve, batch)

        def finish_pass() -> None:
            commit = decoder.finish(candidates, self._clock.now)
            if reply is not self._reply:  # It was cancelled during the pass.
                return
            if commit:
                reply.timer.drafted_until(self._clock.now)
                self._end_round(reply, commit, None)
                self._deliver(reply, commit)
            self._decode_locally(reply, model, decoder)

        self._clock.at(ends_at, finish_pass)

    def _run_pass(
        self, reply: _ActiveReply, drafter: Drafter, curve: CostCurve, batch: DraftBatch
    ) -> tuple[Sequence[Candidates], float]:
        """Runs the draft model now. Returns its candidates, and the virtual time at which the pass ends."""
        candidates = drafter.run(batch)
        seconds, self._prefilled_tokens = time_pass(curve, batch, self._prefilled_tokens, scored=bool(candidates))
        self.busy_s += seconds
        reply.record.busy_s += seconds
        return candidates, self._clock.now + seconds


def time_pass(curve: CostCurve, batch: DraftBatch, prefilled_tokens: int, *, scored: bool) -> tuple[float, int]:
    """Returns the time of a draft model's pass, and how many tokens of the prefix are in its KV cache afterwards.

    A pass that has not `scored` the batch's paths was only a chunk of prefill.
    """
    if scored:
        context = len(batch.prefix)
        new_tokens = context - prefilled_tokens
        rows = len(batch.paths) + (new_tokens if new_tokens > _FREE_CATCH_UP_TOKENS else 0)
    else:
        rows = batch.prefill_rows
        context = prefilled_tokens + rows
    # Past the curve's last point, the time grows in proportion to the rows.
    measured_rows = min(rows, curve.max_rows)
    return curve.seconds(measured_rows, context, measured_rows * context) * rows / measured_rows, context
