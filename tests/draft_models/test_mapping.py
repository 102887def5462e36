"""A draft model with another vocabulary reads the target's text in its own tokens, and guesses in the target's."""

import random
from contextlib import closing

import numpy as np
import pytest

from edgespec.core.interfaces import Candidates, DraftBatch, ReplyDraft
from edgespec.draft_models.guess_tokens import TokenGuesser
from edgespec.draft_models.loading import load_backend
from edgespec.draft_models.mapping import MappedDrafter, MappedServerDrafter, Room, TokenMap, map_backend
from edgespec.hub.pull import pull
from edgespec.models.drafter import DecoderServerDrafter
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.server.draft_model import MAPPED_ROOM
from edgespec.verifier.draft_passes import SEQUENCES, SLOTS
from tests.conftest import SMALL
from tests.fakes import server_guesser
from tests.tiny import tiny_model

BYTES = [bytes([byte]) for byte in range(256)]
# In both vocabularies, token 256 is a control token.
CONTROL = 256
OWN = [*BYTES, b"", b" t", b"he", b" the", b"19", b" 19", b" 1990", b"re", b"'re", "é".encode(), b"  "]
TARGET = [*BYTES, b"", b"th", b"the", b" the", b" then", b"er", b"\xa9 ", b"\n\n"]


def own(*pieces):
    return tuple(map(OWN.index, pieces))


def target(*pieces):
    return tuple(map(TARGET.index, pieces))


class Scripted:
    """Guesses the pieces of `guesses` with those probabilities, after any text. It records what it was asked."""

    def __init__(self, guesses=None, context=1000):
        self.context = context
        self.guesses = guesses or {b"a": 1.0}
        self.batch = None

    def run(self, batch):
        self.batch = batch
        guesses = sorted(zip(own(*self.guesses), self.guesses.values(), strict=True))
        ids, probabilities = zip(*guesses, strict=True)
        return [Candidates(np.array(ids, np.uint32), np.log(probabilities) + 7)] * len(batch.paths)

    @property
    def texts(self):
        return [self.batch.prefix + path for path in self.batch.paths]


def mapped(inner, start=()):
    return MappedDrafter(inner, TokenMap(OWN, start, TARGET))


def batch(prefix, *paths, width=4):
    return DraftBatch(tuple(prefix), paths or ((),), width, len(TARGET), prefill_rows=1000)


def guesses(candidates):
    probabilities = zip(candidates.ids, np.exp(candidates.logits), strict=True)
    return {TARGET[token]: probability for token, probability in probabilities if probability > 0.005}


def test_the_text_is_read_in_the_models_own_tokens_after_its_bos():
    inner = Scripted()
    prefix = target(b"a", b"", b" then", b" ", b"1", b"9")
    mapped(inner, start=(CONTROL,)).run(batch(prefix, (), target(b"9", b"0"), target(b"\xc3", b"\xa9 ")))
    start = (CONTROL, *own(b"a", b"\n", b" the", b"n"))
    assert inner.texts == [start + own(b" 19"), start + own(b" 1990"), start + own(b" 19", "é".encode(), b" ")]


def test_a_token_that_the_target_lacks_counts_for_the_first_token_of_its_spelling():
    inner = Scripted({b" the": 0.4, b" 1990": 0.2, b" 19": 0.1, "é".encode(): 0.1, b"": 0.2})
    [candidates] = mapped(inner).run(batch(b"in"))
    assert guesses(candidates) == pytest.approx({b" the": 0.5, b" ": 0.375, b"\xc3": 0.125})


def test_the_rest_of_such_a_token_is_guessed_next_whether_its_start_is_drafted_or_committed():
    inner = Scripted({b" 1990": 0.6, b" t": 0.2, b" ": 0.2})
    drafter = mapped(inner)
    drafter.run(batch(b"in"))
    inner.guesses = {b"x": 1.0}
    after_space, after_other = drafter.run(batch(b"in", tuple(b" "), tuple(b",")))
    assert guesses(after_space) == pytest.approx({b"1": 0.6, b"t": 0.2, b"x": 0.2})
    assert guesses(after_other) == pytest.approx({b"x": 1})
    for text, following in (b"in 1", b"9"), (b"in 19", b"9"), (b"in 199", b"0"), (b"in 1990", b"x"):
        assert list(guesses(drafter.run(batch(text))[0])) == [following]


def test_a_model_that_only_wants_to_stop_still_gives_a_full_row():
    [candidates] = mapped(Scripted({b"": 1.0})).run(batch(b"in"))
    assert (candidates.ids.tolist(), guesses(candidates)) == ([0, 1, 2, 3], {})


def test_a_path_that_merges_with_the_last_token_leaves_the_prefix_alone():
    inner = Scripted()
    drafter = mapped(inner)
    drafter.run(batch(b"over t"))
    prefix = inner.batch.prefix
    drafter.run(batch(b"over t", tuple(b"he")))
    assert inner.batch.prefix == prefix


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_batches_reads_the_same_bytes_as_a_fresh_start_and_gives_well_formed_candidates(seed):
    rng = random.Random(seed)
    alphabet = [*range(256, len(TARGET)), *b"  \n'rethe190.", *"é中".encode(), 0xFF]

    def tokens(least, most):
        return tuple(rng.choices(alphabet, k=rng.randint(least, most)))

    inner, fresh = Scripted(), Scripted()
    drafter = mapped(inner)
    prefix = tokens(8, 12)
    for _ in range(30):
        prefix = prefix[: rng.randint(8, len(prefix))] if rng.random() < 0.1 else prefix + tokens(0, 3)
        asked = batch(prefix, *(tokens(0, 4) for _ in range(rng.randint(1, 4))), width=rng.randint(1, 8))
        inner.guesses = {piece: rng.uniform(0.01, 1) for piece in rng.sample(OWN[250:], 5)}
        results = drafter.run(asked)
        mapped(fresh).run(asked)
        assert inner.texts == fresh.texts
        for path, text, (ids, logits, _) in zip(asked.paths, inner.texts, results, strict=True):
            assert b"".join(OWN[token] for token in text) == b"".join(TARGET[token] or b"\n" for token in prefix + path)
            assert len(ids) == asked.width and ids.tolist() == sorted(set(ids)) and ids.max() < len(TARGET)
            assert np.isfinite(logits).all() and np.exp(logits).sum() < 1.0001


@pytest.mark.parametrize("context", [2, 9, 40, 200])
def test_a_text_that_takes_more_of_its_own_tokens_stays_within_the_context(context):
    inner = Scripted(context=context)
    drafter = mapped(inner)
    for length in range(1, context):
        drafter.run(batch(target(b"er") * length, target(b"th") * 64, ()))
        assert inner.batch.prefix and max(map(len, inner.texts)) <= context
        assert length == 1 or inner.texts[1][-1:] in (own(b"r"), own(b"re"))


def test_on_the_server_each_slot_has_its_own_text_and_a_new_reply_inherits_nothing():
    inner = Scripted({b" 1990": 1.0})

    class Server:
        def run(self, drafts):
            return [inner.run(draft.batch) for draft in drafts]

    def draft(slot, text, is_new):
        return ReplyDraft(slot, is_new, batch(text), unread_tokens=0, seed=0, position=len(text), target_slot=slot)

    drafter = MappedServerDrafter(Server(), TokenMap(OWN, (), TARGET), Room(100, 10))
    drafter.run([draft(0, b"in", True), draft(1, b"in", True)])
    inner.guesses = {b"x": 1.0}
    results = drafter.run([draft(0, b"in ", False), draft(1, b"in ", True)])
    assert [list(guesses(candidates)) for [candidates] in results] == [[b"1"], [b"x"]]


@pytest.mark.long
def test_the_servers_kv_cache_holds_full_slots_of_a_text_that_takes_four_times_the_tokens():
    rng = random.Random(0)
    letters = [bytes([letter]) for letter in b"abcdefghijklmno "]
    pieces = [b"".join(rng.choices(letters, k=4)) for _ in range(64)]
    inner = DecoderServerDrafter(server_guesser(), SLOTS, SEQUENCES)
    drafter = MappedServerDrafter(inner, TokenMap(letters, (), pieces), MAPPED_ROOM)
    texts = [rng.choices(range(64), k=500) for _ in range(SLOTS)]
    for turn in range(24):
        drafts = []
        for slot, text in enumerate(texts):
            text += rng.choices(range(64), k=turn % 2)
            paths = tuple(tuple(rng.choices(range(64), k=16)) for _ in range(4))
            drafts.append(
                ReplyDraft(slot, turn == 0, DraftBatch(tuple(text), paths, 8, 64, 512), 0, 0, len(text), slot)
            )
        assert [len(candidates) for candidates in drafter.run(drafts)] == [4] * SLOTS


def open_tokenizer(path):
    return closing(Llama(path, cache_tokens=16, sequences=1, batch_rows=1, threads=1))


@pytest.mark.long
@pytest.mark.parametrize("vocabulary", ["gpt-2", "llama-spm", "llama-bpe", "qwen2"])
def test_guessed_tokens_are_those_of_llama_cpp(tmp_path, vocabulary):
    text = "In 1990, they're 12345 naïve cafés.\n\ndef f(x):\n    return x_1 + 2\n今天天气很好。 Привет 😀"
    with open_tokenizer(tiny_model(tmp_path / "tiny.gguf", vocabulary=vocabulary)) as llama:
        tokenizer = read_tokenizer(llama)
        expected = tokenizer.encode(text)
    pieces = tokenizer.vocabulary.pieces
    # SentencePiece puts a space before the text.
    assert TokenGuesser(pieces).encode(b"".join(pieces[token] for token in expected)) == expected


def greedy_text(drafter, tokens, pieces, count):
    prompt_length = len(tokens)
    for _ in range(count):
        [candidates] = drafter.run(DraftBatch(tuple(tokens), ((),), 48, len(pieces), prefill_rows=64))
        tokens = [*tokens, int(candidates.ids[candidates.logits.argmax()])]
    return b"".join(pieces[token] for token in tokens[prompt_length:])


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "vocabulary"),
    [(SMALL, "llama-spm"), (SMALL, "gpt-2"), (SMALL, "qwen2"), ("openai-community/gpt2", "llama-spm")],
)
def test_a_real_model_continues_a_text_in_another_vocabulary(tmp_path, model, vocabulary):
    with open_tokenizer(tiny_model(tmp_path / "tiny.gguf", vocabulary=vocabulary)) as llama:
        tokenizer = read_tokenizer(llama)
        prompt = [*tokenizer.start, *tokenizer.encode("A café in 1990. A café in 1990. A café in 1990. A")]
    pieces = tokenizer.vocabulary.ordinary
    with closing(load_backend(str(pull(model, "Q8_0")), 256, 1)) as backend:
        assert greedy_text(map_backend(backend, pieces), prompt, pieces, 12).startswith(" café in 1990.".encode())
