"""One seed's run: a few phones and a small server in virtual time, the faults that befall them, and the checks."""

import codecs
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve
from edgespec.core.errors import Refusal
from edgespec.core.messages import HORIZON, MAX_SOURCES, Draft, Hint, Hints
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.core.prompt import TokensPrompt
from edgespec.models.drafter import DecoderDrafter
from edgespec.schedulers.baselines import Fixed
from edgespec.schedulers.joint import Joint
from edgespec.sim.phone import Phone, PhoneDrafter, Route
from edgespec.sim.virtual_time import Clock
from edgespec.verifier.admission import Admission
from edgespec.verifier.lossy import Head
from edgespec.wire.link import parse_link
from tests.fakes import FLAT_CURVE, LETTERS, TARGET_CURVE, Hashing, Recurrent, guesser, plain, request, text
from tests.faults.network import Call, Daemon, Stalling

# "é" spans two tokens, and either may come alone.
PIECES = [*LETTERS[:11], b"ab", b"bca", b"\xc3", b"\xa9", b""]
VOCABULARY = Vocabulary(PIECES, PIECES, frozenset())
ENDING = replace(VOCABULARY, ends=frozenset({15}))
CURVES = [TARGET_CURVE, FLAT_CURVE, CostCurve({1: 0.03, 8: 0.031})]
# Only a few passes fit in a step, which keeps a seed cheap.
DRAFTER_CURVE = CostCurve({1: 0.013, 128: 0.03})
LINKS = [*map(parse_link, ["wifi", "wifi", "5g", "lte", "rtt=40ms,jitter=40ms,loss=10%,up=100kbit"])]
# Two short prompts are let in, and their replies then outgrow it.
TIGHT = 44
# It lets no mismatch stand, so its rule gives the exact text.
STRICT = Head(np.zeros(6), np.zeros(4), np.full(2, -1.0))
# Far beyond any stall, timeout or retry.
END_S = 2000.0


def expected(asked, vocabulary):
    """The tokens, text and finish reason of plain decoding."""
    tokens = plain(Hashing(), asked, vocabulary.ends)
    for count in range(1, len(tokens) + 1):
        said, _ = codecs.utf_8_decode(b"".join(PIECES[token] for token in tokens[:count]), "replace", False)
        for end in range(len(said) + 1):
            if stops := [len(stop) for stop in asked.stop if said[:end].endswith(stop)]:
                return tokens[:count], said[: end - max(stops)], "stop"
    return tokens, said, "stop" if tokens[-1] in vocabulary.ends else "length"


class Reply:
    """A request on a phone of its own. To that phone it is the server, since it places each call."""

    def __init__(self, run, asked):
        rng = run.rng
        self.run, self.asked = run, asked
        self.pipes = [*map(Stalling, rng.choice(LINKS).pipes(rng.getrandbits(32)))]
        drafter = DecoderDrafter(guesser(rng.choice([0, 1.2, 1.2, 9])), rng.choice([2048, 2048, 16]))
        model = PhoneDrafter(drafter, DRAFTER_CURVE, run.vocabulary, DRAFTER_CURVE) if rng.random() < 0.7 else None
        self.phone = Phone(run.clock, self, Route(*self.pipes), model, lookup=rng.random() < 0.5, top_k=4)
        self.tokens, self.text, self.finish_reason = expected(asked, run.vocabulary)
        self.record = self.last_call = None
        self.cancelled = False
        # The statuses that its faults have earned it.
        self.excuses = set()

    def ask(self):
        self.record = self.phone.ask(self.asked)

    def call(self, send):
        def deliver(message):
            # As the real driver does, a reply that has begun waits for a full server.
            if isinstance(message, Refusal) and message.retry_after_s and self.record.commits:
                self.run.later(message.retry_after_s, partial(self.resume, call))
            else:
                send(message)

        call = self.last_call = Call(self.run.daemon, self.asked.credential.decode(), deliver)
        return call

    def resume(self, broken):
        if broken is self.last_call:
            self.phone.resume(self)

    def cancel(self):
        self.cancelled = True
        self.phone.cancel()

    def cut(self):
        self.resume(self.last_call)

    def stall(self):
        pipe = self.run.rng.choice(self.pipes)
        pipe.until = max(pipe.until, self.run.clock.now + self.run.rng.choice([0.1, 0.5, 70]))

    def fall_silent(self):
        rng, call = self.run.rng, self.last_call
        call.silent = True
        self.run.later(rng.choice([0.01, 0.1, 0.5]), partial(self.resume, call))
        if rng.random() < 0.3:
            # An Open that comes this late takes the reply back from its newer call.
            self.excuses.add("ABORTED")
            self.run.later(rng.uniform(0, 0.6), call.thaw)

    def mislead(self):
        """Legal, but false: hints that follow the true text some way and then fork, stale ones, and far ones."""
        if self.asked.mode == "lockstep":
            return
        rng, hints, key = self.run.rng, [], PROMPT_KEY
        for position, token in enumerate(self.tokens, len(self.asked.prompt_token_ids)):
            for guess in {token, *rng.choices(range(16), k=rng.randint(0, 3))}:
                hints.append(Hint(position, key, guess, rng.choice([0, 0.3, 1, 1]), rng.randrange(MAX_SOURCES)))
            key = child_key(key, token if rng.random() < 0.9 else guess)
        hints += [Hint(rng.randrange(3 * HORIZON), rng.choice([key, PROMPT_KEY]), 0, 1) for _ in range(4)]
        self._inject(Hints(tuple(hints)))

    def misbehave(self):
        position = len(self.asked.prompt_token_ids) + len(self.record.tokens)
        hint = Hint(position, PROMPT_KEY, 0, 1)
        self.excuses |= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
        bad = [Hints((hint._replace(token=16),))], [Draft(position, (1, 16))], [Draft(position + 40, (1,))]
        for message in self.run.rng.choices([*bad, [Hints((hint,) * 512)] * 9], [5, 5, 5, 1])[0]:
            self._inject(message)

    def _inject(self, message):
        clock = self.run.clock
        clock.at(self.pipes[0].arrival(0, clock.now), partial(self.last_call, message))

    def outcome(self):
        """Fails unless what arrived is plain decoding's, and either whole or ended for a stated cause."""
        record = self.record
        assert not self.phone.device, "the reply never ended"
        assert record.tokens == self.tokens[: len(record.tokens)]
        assert self.text.startswith(text(record))
        if refusal := record.refusal:
            assert refusal.retry_after_s or refusal.status in self.excuses, refusal
            assert "; " in str(refusal)
            return "refused: full" if refusal.retry_after_s else f"refused: {refusal.status}"
        if self.cancelled:
            return "cancelled"
        whole = record.tokens, text(record), record.commits[-1][1].finish_reason
        assert whole == (self.tokens, self.text, self.finish_reason)
        return f"whole: {self.finish_reason}"


_FAULTS = {
    Reply.cut: 3,
    Reply.fall_silent: 4,
    Reply.stall: 3,
    Reply.mislead: 5,
    Reply.misbehave: 1,
    Reply.cancel: 1,
}


class Run:
    """`chosen` sets any of the server's traits, which the seed otherwise picks."""

    def __init__(self, seed, **chosen):
        self.rng = rng = random.Random(seed)
        self.clock = Clock()
        self.vocabulary = rng.choice([VOCABULARY, VOCABULARY, ENDING])
        self.cache_tokens, self.sequences = rng.choice([TIGHT, 50, 64, 100, 128]), rng.choice([1, 2, 3, 4, 8])
        self.max_rollback_tokens = rng.choice([None, None, None, None, 0, 2])
        self.curve = rng.choice(CURVES)
        self.policy = rng.choice([Joint(), Fixed(), Fixed(8), Fixed(barrier_s=0.05)])
        self.limits = rng.choice([(1, 2), (2, 8), (64, 64), (64, 64)])
        vars(self).update(chosen)
        self.replies, self.daemons, self.faults = [], [], Counter()
        self._start()

    @property
    def daemon(self):
        return self.daemons[-1]

    def later(self, seconds, event):
        self.clock.at(self.clock.now + seconds, event)

    def add(self, asked, at):
        self.replies.append(reply := Reply(self, asked))
        self.clock.at(at, reply.ask)

    def restart(self):
        self.faults["restart"] += 1
        self.daemon.alive = False
        self._start()
        for reply in self.replies:
            self.later(self.rng.choice([0, 0.1]), partial(reply.resume, reply.last_call))

    def strike(self, fault):
        if live := [reply for reply in self.replies if reply.phone.device]:
            self.faults[fault.__name__] += 1
            fault(self.rng.choice(live))

    def finish(self):
        """Runs to the end, checks it, and counts what happened."""
        self.clock.run(END_S)
        counts = Counter(reply.outcome() for reply in self.replies)
        counts.update({f"fault: {name}": count for name, count in self.faults.items()})
        for name in ("preempted", "reused", "drafted", "accepted"):
            counts[f"server: {name}"] = sum(getattr(daemon.verifier.counts, name) for daemon in self.daemons)
        self._check_for_leaks()
        return counts

    def _start(self):
        sizes = {"cache_tokens": self.cache_tokens, "sequences": self.sequences}
        decoder = (
            Hashing(**sizes)
            if self.max_rollback_tokens is None
            else Recurrent(max_rollback_tokens=self.max_rollback_tokens, **sizes)
        )
        options = {
            "curve": self.curve,
            "policy": self.policy,
            "max_rollback_tokens": self.max_rollback_tokens,
            "admission": Admission(*self.limits),
        }
        decoder.keep_states()
        options |= {"lossy": True, "head": STRICT}
        self.daemons.append(Daemon(decoder, self.vocabulary, context=self.cache_tokens, clock=self.clock, **options))

    def _check_for_leaks(self):
        """A prompt that needs all cells but one must run, and leave the decoder holding nothing else."""
        daemon, heard = self.daemon, []
        daemon.call(heard.append)(request(prompt=[1] * (self.cache_tokens - 1), max_tokens=1))
        self.clock.run(2 * END_S)
        assert getattr(heard[-1], "finish_reason", None), "an ended reply still holds cache"
        held = {sequence: len(cache_tokens) for sequence, cache_tokens in daemon.decoder.cache.items() if cache_tokens}
        kept = [slot.cached for slot in daemon.verifier._kv_cache._idle]
        assert sorted(held.values()) == [*kept, self.cache_tokens - 1], "cells have leaked"
        assert sorted([*held, *daemon.target._free]) == list(range(self.sequences)), "sequence ids have leaked"


def _request(rng, stem, index, max_rollback_tokens):
    coupled = {
        "mode": "lockstep",
        "rule": rng.choice(["coupled", "wisv" if max_rollback_tokens is None else "wisv-full"]),
    }
    mode = rng.choice([{}, {"no_lookup": False}, {"no_lookup": False}, coupled, {"mode": "lockstep"}])
    if mode == {"mode": "lockstep"}:
        # These rules give plain decoding's own tokens only when it is greedy.
        mode |= {"rule": rng.choice(["rejection", "block"]), "temperature": 0}
    prompt = [*stem[: rng.choice([0, 3, 10, 20])], *rng.choices(range(15), k=rng.choice([0, 1, 2, 5]))]
    return request(
        rng.getrandbits(16),
        prompt or [0],
        rng.choice([1, 3, 6, 8, 12]),
        sampling=rng.choice([{}, {}, {}, {"frequency_penalty": 1, "top_k": 4}]),
        stop=rng.choice([(), (), ("ab", "é"), ("bcab", "ca", "de", "ffg")]),
        credential=rng.choice([b"", b"one", b"one", b"one", b"two"]),
        reply_id=bytes([index]),
        **mode,
    )


def prepare(seed):
    run = Run(seed)
    rng = run.rng
    stem = rng.choices(range(15), k=20)
    for index in range(rng.randint(2, 4)):
        asked, at = _request(rng, stem, index, run.max_rollback_tokens), rng.choice([0, rng.uniform(0, 0.4)])
        if run.cache_tokens == TIGHT and index < 2:
            asked, at = replace(asked, prompt=TokensPrompt(asked.prompt_token_ids[:2]), max_tokens=32, stop=()), 0
        elif index and rng.random() < 0.2:
            # A chat's next turn.
            earlier = run.replies[-1]
            prompt = (*earlier.asked.prompt_token_ids, *earlier.tokens, 1)[:25]
            asked = replace(asked, prompt=TokensPrompt(prompt), credential=earlier.asked.credential)
        run.add(asked, at)
    for fault in rng.choices([*_FAULTS], [*_FAULTS.values()], k=rng.randint(1, 8)):
        run.clock.at(rng.uniform(0, 0.6), partial(run.strike, fault))
    if rng.random() < 0.25:
        run.clock.at(rng.uniform(0, 0.6), run.restart)
    return run
