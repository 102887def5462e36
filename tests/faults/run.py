"""One seed's fault run: a few phones and a small server in virtual time, the faults that hit them, and the checks.

The verifier, the proposer, the retry machine and the codec are the real ones. Only the models and the network are fake.
"""

import codecs
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve
from edgespec.core.errors import BusyError, Refusal
from edgespec.core.messages import HORIZON, MAX_SOURCES, Draft, Hint, Hints
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.core.prompt import TokensPrompt
from edgespec.drafting.retry import DEFAULT_RETRY_S
from edgespec.models.drafter import DecoderDrafter
from edgespec.schedulers.baselines import Fixed
from edgespec.schedulers.joint import Joint
from edgespec.sim.phone import Phone, PhoneDrafter
from edgespec.sim.route import PipeRoute
from edgespec.sim.virtual_time import Clock
from edgespec.verifier.admission import Admission
from edgespec.verifier.lossy import Head
from edgespec.wire.link import parse_link
from tests.fakes import (
    FLAT_CURVE,
    LETTERS,
    TARGET_CURVE,
    Hashing,
    PickyGrammar,
    Recurrent,
    guesser,
    plain,
    request,
    server_guesser,
    text,
)
from tests.faults.network import Address, Call, Daemon, StallingPipe

# "é" spans two tokens, and either may come alone.
PIECES = [*LETTERS[:11], b"ab", b"bca", b"\xc3", b"\xa9", b""]
VOCABULARY = Vocabulary(PIECES, PIECES, frozenset())
VOCABULARY_WITH_END = replace(VOCABULARY, ends=frozenset({15}))
QUICK_DRAFTER_CURVE = CostCurve({1: 0.001, 128: 0.004})
CURVES = [TARGET_CURVE, FLAT_CURVE, CostCurve({1: 0.03, 8: 0.031})]
# Only a few passes fit in a step, which keeps a seed cheap.
DRAFTER_CURVE = CostCurve({1: 0.013, 128: 0.03})
LINKS = [*map(parse_link, ["wifi", "wifi", "5g", "lte", "rtt=40ms,jitter=40ms,loss=10%,up=100kbit"])]
# A KV cache of this size admits two short prompts, and their replies then outgrow it.
TIGHT_CACHE_TOKENS = 44
# This WISV head accepts no mismatch, so its rule gives the exact text.
STRICT_HEAD = Head(np.zeros(6), np.zeros(4), np.full(2, -1.0))
# A stall or an outage of this length outlasts both a device's retries and the server's wait for a draft.
LONG_OUTAGE_S = 70
# A grammar's mask takes one of these times.
MASK_DELAYS_S = [0, 0, 0, 0.01, 0.1]
# This is far beyond any stall, timeout or retry.
END_S = 2000.0


def plain_decoding(decoder, asked, vocabulary):
    """Returns the tokens, text and finish reason that `decoder` gives with no speculation."""
    tokens = plain(decoder, asked, vocabulary.ends)
    for count in range(1, len(tokens) + 1):
        decoded, _ = codecs.utf_8_decode(b"".join(PIECES[token] for token in tokens[:count]), "replace", False)
        for end in range(len(decoded) + 1):
            stop_lengths = [len(stop) for stop in asked.stop if decoded[:end].endswith(stop)]
            if stop_lengths:
                return tokens[:count], decoded[: end - max(stop_lengths)], "stop"
    return tokens, decoded, "stop" if tokens[-1] in vocabulary.ends else "length"


class FaultyReply:
    """A request on a phone of its own, the faults that can hit it, and the check of how it ended."""

    def __init__(self, run, asked):
        self.run = run
        self.asked = asked
        self.pipes = [*map(StallingPipe, run.rng.choice(LINKS).pipes(run.rng.getrandbits(32)))]
        self.drafter_error = run.rng.choice([0, 1.2, 1.2, 9])
        self.phone = self._make_phone()
        self.rounds = []
        self.phone.on_round = self.rounds.append
        self.tokens, self.text, self.finish_reason = plain_decoding(Hashing(), asked, run.vocabulary)
        self.record = None
        self.proposer = None
        self.last_call = None
        self.ended_at = None
        # Whether the last thing that the server said to it was that it is full.
        self.told_server_is_full = False
        self.cancelled = False
        # The statuses with which its own faults may cause the server to refuse it.
        self.excused_statuses = set()

    def _make_phone(self):
        rng = self.run.rng
        context = rng.choice([2048, 2048, 16])
        model = None
        if rng.random() < 0.7:
            drafter = DecoderDrafter(guesser(self.drafter_error), context)
            model = PhoneDrafter(drafter, DRAFTER_CURVE, self.run.vocabulary, DRAFTER_CURVE)
        live = Address("live", 0, lambda *ends: self._place_call(self.run.daemon, *ends))
        dead = Address("dead", 1, partial(self._place_call, None))
        first, *fallbacks = rng.choices([[live], [live, dead], [dead, live]], [6, 1, 1])[0]
        offline = self.run.allows_offline and model is not None and context == 2048
        route = PipeRoute(self.run.clock, *self.pipes)
        lookup = rng.random() < 0.5
        return Phone(self.run.clock, first, route, model, lookup=lookup, top_k=4, fallbacks=fallbacks, offline=offline)

    def ask(self):
        self.record = self.phone.ask(self.asked, self._note_end)
        self.proposer = self.phone.device

    def _note_end(self):
        self.ended_at = self.run.clock.now

    def _place_call(self, daemon, send, turns):
        def deliver(message):
            self.told_server_is_full = isinstance(message, Refusal) and bool(message.retry_after_s)
            send(message)

        call = self.last_call = Call(daemon, self.asked.credential.decode(), deliver, turns)
        if not call.connected:
            self.run.later(0.01, partial(self.lose, call, "connection refused"))
        return call

    def lose(self, call, reason):
        """The phone finds out that `call` is broken, unless it has left that call already."""
        if call is self.last_call:
            self.phone.lose_call(reason)

    # The faults

    def cancel(self):
        self.cancelled = True
        self.phone.cancel()

    def cut(self):
        self.lose(self.last_call, "connection reset")

    def stall(self):
        pipe = self.run.rng.choice(self.pipes)
        seconds = self.run.rng.choice([0.1, 0.5, LONG_OUTAGE_S])
        pipe.until = max(pipe.until, self.run.clock.now + seconds)
        # The stalled reply may hold the server's only place, and so keep others out for as long.
        self.run.had_long_outage |= seconds == LONG_OUTAGE_S

    def fall_silent(self):
        rng = self.run.rng
        call = self.last_call
        call.silent = True
        self.run.had_silent_lockstep_call |= self.asked.mode == "lockstep"
        self.run.later(rng.choice([0.01, 0.1, 0.5]), partial(self.lose, call, "no answer to pings"))
        if rng.random() < 0.3:
            # An Open that comes this late takes the reply back from its newer call.
            self.excused_statuses.add("ABORTED")
            self.run.later(rng.uniform(0, 0.6), call.release_held)

    def mislead(self):
        """Sends legal but false hints: some that follow the true text and then fork, some stale, and some far ahead."""
        if self.asked.mode == "lockstep":
            return
        rng = self.run.rng
        hints = []
        key = PROMPT_KEY
        for position, token in enumerate(self.tokens, len(self.asked.prompt_token_ids)):
            for guess in {token, *rng.choices(range(16), k=rng.randint(0, 3))}:
                hints.append(Hint(position, key, guess, rng.choice([0, 0.3, 1, 1]), rng.randrange(MAX_SOURCES)))
            key = child_key(key, token if rng.random() < 0.9 else guess)
        hints += [Hint(rng.randrange(3 * HORIZON), rng.choice([key, PROMPT_KEY]), 0, 1) for _ in range(4)]
        self._inject(Hints(tuple(hints)))

    def misbehave(self):
        """Sends something illegal, for which the server may end this reply and no other."""
        self.excused_statuses |= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
        position = len(self.asked.prompt_token_ids) + len(self.record.tokens)
        hint = Hint(position, PROMPT_KEY, 0, 1)
        unknown_hinted_token = [Hints((hint._replace(token=16),))]
        unknown_drafted_token = [Draft(position, (1, 16))]
        draft_out_of_turn = [Draft(position + 40, (1,))]
        flood = [Hints((hint,) * 512)] * 9
        offences = [unknown_hinted_token, unknown_drafted_token, draft_out_of_turn, flood]
        for message in self.run.rng.choices(offences, [5, 5, 5, 1])[0]:
            self._inject(message)

    def _inject(self, message):
        clock = self.run.clock
        clock.at(self.pipes[0].arrival(0, clock.now), partial(self.last_call, message))

    # The checks

    def outcome(self):
        """Checks that what arrived is plain decoding's, and is either whole or ended for a cause. Names the ending."""
        record = self.record
        assert not self.phone.device, "the reply never ended"
        tokens, whole_text, finish_reason = self.tokens, self.text, self.finish_reason
        offline = self.proposer.state.alone
        if offline:
            tokens, whole_text, finish_reason = plain_decoding(
                guesser(self.drafter_error), self.asked, self.run.vocabulary
            )
        assert record.tokens == tokens[: len(record.tokens)]
        assert whole_text.startswith(text(record))
        self._check_rounds()
        if record.error:
            return self._check_error()
        if self.cancelled:
            return "cancelled"
        assert (record.tokens, text(record), record.commits[-1][1].finish_reason) == (tokens, whole_text, finish_reason)
        return "whole: offline" if offline else f"whole: {finish_reason}"

    def _check_rounds(self):
        """Whatever broke, the parts of the rounds account for all the time up to the last commit."""
        parts_us = [part_us for round_ in self.rounds for part_us in round_.parts]
        if self.record.commits:
            assert min(parts_us) >= 0
            assert sum(parts_us) == round(1e6 * self.record.commits[-1][0]) - round(1e6 * self.record.asked_at)

    def _check_error(self):
        record = self.record
        assert "; " in str(record.error), "the error names no next step"
        if isinstance(record.error, BusyError):
            assert not record.commits, "a reply that had begun did not wait for a full server"
            return "refused: full"
        if "has not answered" in str(record.error):
            last_heard_at = record.commits[-1][0] if record.commits else record.asked_at
            assert self.ended_at - last_heard_at >= DEFAULT_RETRY_S, "the phone gave up too soon"
            # A silent lockstep call keeps its place until the server stops waiting for its draft. That can keep a small
            # server full for as long as a phone retries.
            kept_out = self.run.had_silent_lockstep_call and self.told_server_is_full
            assert self.run.had_long_outage or kept_out, "the phone gave up on a server that was there"
            return "gave up"
        assert record.refusal, record.error
        assert record.refusal.status in self.excused_statuses, record.refusal
        return f"refused: {record.refusal.status}"


_FAULT_WEIGHTS = {
    FaultyReply.cut: 3,
    FaultyReply.fall_silent: 4,
    FaultyReply.stall: 3,
    FaultyReply.mislead: 5,
    FaultyReply.misbehave: 1,
    FaultyReply.cancel: 1,
}


class Run:
    """The seed picks the server's settings. `settings` overrides any of them, by the name of its attribute."""

    def __init__(self, seed, **settings):
        self.rng = rng = random.Random(seed)
        self.clock = Clock()
        self.vocabulary = rng.choice([VOCABULARY, VOCABULARY, VOCABULARY_WITH_END])
        self.cache_tokens = rng.choice([TIGHT_CACHE_TOKENS, 50, 64, 100, 128])
        self.sequences = rng.choice([1, 2, 3, 4, 8])
        self.max_rollback_tokens = rng.choice([None, None, None, None, 0, 2])
        self.curve = rng.choice(CURVES)
        self.policy = rng.choice([Joint(), Fixed(), Fixed(8), Fixed(barrier_s=0.05)])
        self.admission_limits = rng.choice([(1, 2), (2, 8), (64, 64), (64, 64)])
        self.allows_offline = rng.random() < 0.25
        # How far the server's own draft model errs, or None if it has none.
        self.server_drafter_error = rng.choice([None, 0, 1.2, 9])
        vars(self).update(settings)
        self.replies = []
        self.daemons = []
        self.faults = Counter()
        self.had_long_outage = False
        self.had_silent_lockstep_call = False
        self._start_daemon()

    @property
    def daemon(self):
        return self.daemons[-1]

    def later(self, seconds, event):
        self.clock.at(self.clock.now + seconds, event)

    def add(self, asked, at):
        reply = FaultyReply(self, asked)
        self.replies.append(reply)
        self.clock.at(at, reply.ask)

    def restart(self, down_s=0):
        """Kills the daemon, and starts another after `down_s`. Some calls hear that it stops, and others just break."""
        self.faults["restart"] += 1
        self.had_long_outage |= down_s == LONG_OUTAGE_S
        self.daemon.alive = False
        self.later(down_s, self._start_daemon)
        for reply in self.replies:
            call = reply.last_call
            if call and self.rng.random() < 0.3:
                call.deliver(Refusal("the server is stopping; resume the reply later", "UNAVAILABLE"))
            else:
                self.later(self.rng.choice([0, 0.1]), partial(reply.lose, call, "connection reset"))

    def inject(self, fault):
        """Hits one of the replies in progress with `fault`."""
        in_progress = [reply for reply in self.replies if reply.phone.device]
        if in_progress:
            self.faults[fault.__name__] += 1
            fault(self.rng.choice(in_progress))

    def finish(self):
        """Runs to the end, checks it, and counts what happened."""
        self.clock.run(END_S)
        counts = Counter(reply.outcome() for reply in self.replies)
        counts.update({f"fault: {name}": count for name, count in self.faults.items()})
        for name in ("preempted", "reused", "drafted", "accepted", "passes"):
            counts[f"server: {name}"] = sum(getattr(daemon.verifier.counts, name) for daemon in self.daemons)
        self._check_for_leaks()
        return counts

    def _start_daemon(self):
        sizes = {"cache_tokens": self.cache_tokens, "sequences": self.sequences}
        if self.max_rollback_tokens is None:
            decoder = Hashing(**sizes)
        else:
            decoder = Recurrent(max_rollback_tokens=self.max_rollback_tokens, **sizes)
        decoder.keep_states()
        daemon = Daemon(
            decoder,
            self.vocabulary,
            context=self.cache_tokens,
            clock=self.clock,
            curve=self.curve,
            policy=self.policy,
            max_rollback_tokens=self.max_rollback_tokens,
            admission=Admission(*self.admission_limits),
            lossy=True,
            head=STRICT_HEAD,
            draft_model=None if self.server_drafter_error is None else server_guesser(self.server_drafter_error),
            # This is so quick that passes pay even in these short replies.
            draft_curve=None if self.server_drafter_error is None else QUICK_DRAFTER_CURVE,
            grammars=lambda _: PickyGrammar(daemon, partial(self.rng.choice, MASK_DELAYS_S)),
        )
        self.daemons.append(daemon)

    def _check_for_leaks(self):
        """A prompt that fills the KV cache but for one token must run, and leave the decoder holding nothing else."""
        daemon = self.daemon
        received = []
        daemon.call(received.append)(request(prompt=[1] * (self.cache_tokens - 1), max_tokens=1))
        self.clock.run(2 * END_S)
        assert getattr(received[-1], "finish_reason", None), "an ended reply still holds KV cache"
        lengths = {sequence: len(entries) for sequence, entries in daemon.decoder.cache.items() if entries}
        cached_prefixes = [slot.cached for slot in daemon.verifier._kv_cache._idle]
        assert sorted(lengths.values()) == [*cached_prefixes, self.cache_tokens - 1], "KV cache has leaked"
        assert sorted([*lengths, *daemon.target._free]) == list(range(self.sequences)), "sequence ids have leaked"


def _random_mode(rng, is_recurrent):
    """Returns the settings of a mode and a rule that give plain decoding's own tokens."""
    shared_noise_rule = rng.choice(["coupled", "wisv-full" if is_recurrent else "wisv"])
    # These rules give plain decoding's own tokens only when it is greedy.
    weighted_rule = rng.choice(["rejection", "block"])
    return rng.choice(
        [
            {},
            {"no_lookup": False},
            {"no_lookup": False},
            {"no_lookup": False, "json_schema": "{}"},
            {"mode": "lockstep", "rule": "coupled", "json_schema": "{}"},
            {"mode": "lockstep", "rule": shared_noise_rule},
            {"mode": "lockstep", "rule": weighted_rule, "temperature": 0},
        ]
    )


def _random_request(run, shared_prefix, index):
    rng = run.rng
    prompt = [*shared_prefix[: rng.choice([0, 3, 10, 20])], *rng.choices(range(15), k=rng.choice([0, 1, 2, 5]))]
    return request(
        rng.getrandbits(16),
        prompt or [0],
        rng.choice([1, 3, 6, 8, 12]),
        sampling=rng.choice([{}, {}, {}, {"frequency_penalty": 1, "top_k": 4}]),
        stop=rng.choice([(), (), ("ab", "é"), ("bcab", "ca", "de", "ffg")]),
        credential=rng.choice([b"", b"one", b"one", b"one", b"two"]),
        reply_id=bytes([index]),
        **_random_mode(rng, is_recurrent=run.max_rollback_tokens is not None),
    )


def _add_replies(run):
    rng = run.rng
    shared_prefix = rng.choices(range(15), k=20)
    for index in range(rng.randint(2, 4)):
        asked = _random_request(run, shared_prefix, index)
        at = rng.choice([0, rng.uniform(0, 0.4)])
        if run.cache_tokens == TIGHT_CACHE_TOKENS and index < 2:
            # Two long replies start together, so that one of them is preempted.
            asked = replace(asked, prompt=TokensPrompt(asked.prompt_token_ids[:2]), max_tokens=32, stop=())
            at = 0
        elif index and rng.random() < 0.2:
            # This is a chat's next turn, which can reuse the prefix cache.
            earlier = run.replies[-1]
            prompt = (*earlier.asked.prompt_token_ids, *earlier.tokens, 1)[:25]
            asked = replace(asked, prompt=TokensPrompt(prompt), credential=earlier.asked.credential)
        run.add(asked, at)


def prepare(seed):
    """Returns the run of `seed`, with its requests and faults scheduled."""
    run = Run(seed)
    rng = run.rng
    _add_replies(run)
    for fault in rng.choices([*_FAULT_WEIGHTS], [*_FAULT_WEIGHTS.values()], k=rng.randint(1, 8)):
        run.clock.at(rng.uniform(0, 0.6), partial(run.inject, fault))
    if rng.random() < 0.25:
        down_s = rng.choice([0, 0, 0.5, 5, LONG_OUTAGE_S])
        run.clock.at(rng.uniform(0, 0.6), partial(run.restart, down_s))
    return run
