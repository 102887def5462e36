"""Fake models, and a `World` that runs the real verifier and proposer on them in virtual time.

A fake decoder's logits are a hash of the prefix that its KV cache really holds. So any mistake in managing the cache
changes the text, which a test can compare with `plain` decoding.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve
from edgespec.core.interfaces import TimedDrafter
from edgespec.core.messages import ModelInfo, Open
from edgespec.core.prompt import TokensPrompt
from edgespec.core.sampling import History, Sampling, pick
from edgespec.models import drafter
from edgespec.models.decoder import Decoder
from edgespec.models.target import DecoderTarget
from edgespec.schedulers.joint import Joint
from edgespec.sim.phone import Phone
from edgespec.sim.phone import PhoneDrafter as PhoneModel
from edgespec.sim.route import PipeRoute
from edgespec.sim.virtual_time import Clock, SimulatedServer
from edgespec.verifier.draft_passes import CACHE_TOKENS, SEQUENCES, SLOTS
from edgespec.verifier.planner import Planner
from edgespec.verifier.verifier import Verifier
from edgespec.wire.link import parse_link

# A CPU server and a drafter, near those in docs/reference/performance.md.
TARGET_CURVE = CostCurve({1: 0.034, 2: 0.037, 4: 0.047, 8: 0.067, 16: 0.129, 64: 0.48})
DRAFTER_CURVE = CostCurve({1: 0.005, 4: 0.006, 8: 0.008, 128: 0.08})
FLAT_CURVE = CostCurve({1: 0.03, 64: 0.03})
LETTERS = [bytes([letter]) for letter in b"abcdefghijklmnop"]


@lru_cache(1 << 16)
def _normal(key, size):
    return np.random.default_rng(key % 2**64).standard_normal(size).astype(np.float32)


def key_of(tokens):
    key = 0
    for token in tokens:
        key = hash((key, token))
    return key


@dataclass
class Hashing(Decoder):
    """Fails an assertion wherever llama.cpp would fail. A draft model has an `error`, which is noise on its logits."""

    vocabulary_size: int = 16
    cache_tokens: int = 4096
    sequences: int = 32
    error: float = 0.0
    cache: dict = field(default_factory=dict)
    state_size = 0
    padding_tokens = 0
    lora = ""

    def use_lora(self, name):
        self.lora = name

    def logits(self, key):
        logits = 3 * _normal(key, self.vocabulary_size)
        return logits + self.error * _normal(key + 1, self.vocabulary_size) if self.error else logits

    def decode(self, tokens, positions, sequences, outputs):
        rows = []
        for token, position, ids, output in zip(tokens, positions, sequences, outputs, strict=True):
            assert 0 <= token < self.vocabulary_size
            assert all(0 <= each < self.sequences for each in ids)
            held = [self.cache.setdefault(each, []) for each in ids]
            assert {len(each) for each in held} == {position}
            (parent,) = {each[-1][0] if each else 0 for each in held}
            cell = [hash((parent, token, len(self.lora))) if self.lora else hash((parent, token))]
            for each in held:
                each.append(cell)
            if output:
                rows.append(self.logits(cell[0]))
        room = self.cache_tokens + self.padding_tokens
        assert sum(map(len, self.cache.values())) <= room or self.used() <= room
        self.last = np.array(rows, np.float32).reshape(len(rows), self.vocabulary_size)
        return self.last

    def keep_states(self):
        self.state_size = 4

    def state(self, output):
        """The first few logits stand for a hidden state."""
        return self.last[output, : self.state_size]

    def copy(self, source, destination, end):
        assert not self.cache.get(destination)
        self.cache[destination] = self.cache.get(source, [])[:end]

    def remove(self, sequence, start):
        assert 0 <= sequence < self.sequences
        del self.cache.get(sequence, [])[start:]

    def used(self):
        return len({id(cell) for held in self.cache.values() for cell in held})


@dataclass
class Scripted(Hashing):
    """Predicts the next token of `script` with certainty, as long as the text so far has followed the script."""

    script: tuple = ()

    def logits(self, key):
        return super().logits(key) + 100 * (np.arange(self.vocabulary_size) == self.following.get(key)).astype("f4")

    @cached_property
    def following(self):
        return {key_of(self.script[:length]): token for length, token in enumerate(self.script)}


@dataclass
class Recurrent(Hashing):
    """Copies a state whole, and can roll back at most `max_rollback_tokens` of a sequence's last step."""

    max_rollback_tokens: int = 2
    floors: dict = field(default_factory=dict)
    is_recurrent = True

    def decode(self, tokens, positions, sequences, outputs):
        firsts = {}
        for position, (sequence,) in zip(positions, sequences, strict=True):
            assert position >= self.floors.get(sequence, 0), "the state holds later tokens"
            self.floors[sequence] = max(firsts.setdefault(sequence, position), position - self.max_rollback_tokens) + 1
        logits = super().decode(tokens, positions, sequences, outputs)
        # As in llama.cpp, a pass for several sequences spoils the others' snapshots, and an uneven one its own too.
        rows = Counter(sequence for (sequence,) in sequences)
        if len(rows) > 1:
            spoiled = self.cache.keys() - rows.keys() if len(set(rows.values())) == 1 else self.cache.keys()
            self.floors |= {sequence: len(self.cache[sequence]) for sequence in spoiled}
        return logits

    @property
    def padding_tokens(self):
        return self.sequences * self.max_rollback_tokens

    def copy(self, source, destination, end):
        super().copy(source, destination, end)
        self.floors[destination] = len(self.cache.get(source, []))

    def save_checkpoint(self, sequence):
        held = self.cache[sequence]
        return b"%d %d" % (len(held), held[-1][0])

    def restore_checkpoint(self, sequence, checkpoint):
        length, key = map(int, checkpoint.split())
        assert self.cache[sequence][length - 1][0] == key, "the state is that of other tokens"
        self.floors[sequence] = length

    def remove(self, sequence, start):
        assert not start or start >= self.floors[sequence]
        if not start:
            self.floors[sequence] = 0
        super().remove(sequence, start)


def picky_mask(reply_tokens):
    """The rule of the fake grammar, which forbids a third of the tokens, and another third after each token."""
    return (np.arange(16) + sum(reply_tokens) + len(reply_tokens)) % 3 != 0


class PickyGrammar:
    """Follows `picky_mask`. Each mask is ready `delay_s()` after the token before it, and then wakes the server."""

    def __init__(self, world, delay_s):
        self.world = world
        self.delay_s = delay_s
        self.tokens = []
        self.ready_at = 0

    def accept(self, token):
        assert picky_mask(self.tokens)[token]
        self.tokens.append(token)
        self.ready_at = self.world.clock.now + self.delay_s()
        self.world.clock.at(self.ready_at, self.world.server._begin_step)

    def forced(self):
        return ()

    def allowed(self):
        return picky_mask(self.tokens) if self.world.clock.now >= self.ready_at else None


def plain(decoder, request, ends=()):
    """Decodes one token at a time, with no verifier. Any JSON schema stands for the fake grammar."""
    history = History(request.sampling, len(request.prompt_token_ids), list(request.prompt_token_ids))
    decoder.remove(0, 0)
    done = 0
    while len(history.tokens) < len(request.prompt_token_ids) + request.max_tokens and (
        not done or history.tokens[-1] not in ends
    ):
        while done < len(history.tokens):
            part = history.tokens[done : done + 64]
            flags = [False] * (len(part) - 1) + [True]
            logits = decoder.decode(part, range(done, done + len(part)), [[0]] * len(part), flags)
            done += len(part)
        if request.json_schema:
            history.allowed = picky_mask(history.tokens[history.prompt_length :])
        history.tokens.append(pick(logits[0], history))
    decoder.remove(0, 0)
    return history.tokens[len(request.prompt_token_ids) :]


def request(seed=0, prompt=None, max_tokens=60, temperature=0.7, sampling=None, **settings):
    if prompt is None:
        prompt = np.random.default_rng(seed).integers(16, size=5 + seed % 23).tolist()
    sampling = Sampling(seed, temperature, **sampling or {})
    return Open(TokensPrompt(tuple(prompt)), sampling=sampling, max_tokens=max_tokens, **{"no_lookup": True} | settings)


class World:
    def __init__(self, decoder=None, vocabulary=None, *, curve=TARGET_CURVE, context=2048, clock=None, **options):
        self.clock = clock or Clock()
        self.decoder = decoder = decoder or Hashing()
        vocabulary = vocabulary or Vocabulary(LETTERS, LETTERS, frozenset())
        planner = options.pop("planner", None) or Planner(options.pop("policy", Joint()))
        options = {name: getattr(decoder, name, 0) for name in ("cache_tokens", "sequences")} | options
        self.vocabulary = vocabulary
        self.model = ModelInfo("fake", b"target", vocabulary.fingerprint, len(vocabulary.pieces), context, exact=True)
        self.model = replace(self.model, loras=options.pop("loras", ()))
        # The server's own draft model.
        self.drafter = timed = None
        if draft_model := options.pop("draft_model", None):
            self.drafter = drafter.DecoderServerDrafter(draft_model, SLOTS, SEQUENCES)
            timed = TimedDrafter(self.drafter, options.setdefault("draft_curve", DRAFTER_CURVE))
        self.verifier = Verifier(self.model, vocabulary, curve, planner, **options)
        self.target = DecoderTarget(decoder, options["sequences"])
        self.batches = []
        self.server = SimulatedServer(self.clock, self.verifier, self, curve, drafter=timed)

    def run(self, batch):
        self.batches.append(batch)
        return self.target.run(batch)

    def phone(self, model=None, link="rtt=20ms", *, curve=DRAFTER_CURVE, pipes=None, padding=(), **options):
        model = model and PhoneModel(drafter.DecoderDrafter(model, 2048, padding), curve, self.vocabulary, curve)
        route = PipeRoute(self.clock, *pipes or parse_link(link).pipes(0))
        return Phone(self.clock, self.server, route, model, **options)

    def reply(self, request, *args, **options):
        phone = self.phone(*args, **options)
        record = phone.ask(request)
        self.clock.run()
        record.uplink_bytes = phone.uplink_bytes
        return record


def guesser(error=1.2, **options):
    """Returns a fake draft model. At the default error, its first guess is right about 7 times in 10."""
    return Hashing(error=error, sequences=drafter.SEQUENCES, **options)


def server_guesser(error=1.2):
    """Returns a fake draft model for the server, with no more KV cache than the daemon gives a real one."""
    return Hashing(error=error, sequences=SEQUENCES, cache_tokens=CACHE_TOKENS)


def text(record):
    return "".join(commit.text for _, commit in record.commits)


def finish_reason(record):
    return record.commits[-1][1].finish_reason
